"""Clusters, kept units, paired records, and the limits."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import oracle
from samples import AVERAGES, TASKS, A, B, close, draw, make, stream, weights
from torch_pccc import PCCC
from torch_pccc.functional import agreement, compare, ranking

PATIENTS = np.arange(60) ** 2 % 23  # 12 of unequal size, each spread over the rows


@pytest.mark.parametrize("average", ["micro", "macro"])
@pytest.mark.parametrize("task", TASKS)
def test_the_clustered_standard_error_is_that_of_nudging_each_clusters_weight(task, average):
    (p, y), w = draw(task, 60, 3, (2,)), weights(60) + 0.1
    record = agreement(p, y, task, average=average, sample_weight=w, cluster=PATIENTS, confidence=0.95)
    close(
        [record.pccc_se, record.brier_se],
        oracle.jackknife_of_weights(p, y, task, average, PATIENTS, sample_weight=w),
        1e-8,
    )


def test_the_clustered_standard_error_agrees_with_leaving_each_cluster_out():
    (p, y), cluster = draw("binary", 300), np.random.default_rng(0).integers(80, size=300)
    left_out = np.array(
        [oracle.agreement(p[cluster != c], y[cluster != c], "binary", estimator="v") for c in np.unique(cluster)]
    )
    record = agreement(p, y, "binary", cluster=cluster, confidence=0.95)
    np.testing.assert_allclose([record.pccc_se, record.brier_se], oracle.jackknife_se(left_out), rtol=0.02)


IDS = {
    "sparse": lambda ids: ids * 10**15 - 2**62,
    "unsigned": lambda ids: ids.astype(np.uint64) + np.uint64(2**63),
    "narrow": lambda ids: (ids * 11 - 120).astype(np.int8),
    "real": lambda ids: torch.tensor(ids / 3),
    "text": lambda ids: ids.astype(str),
    "mixed": lambda ids: [str(i // 2) if i % 2 else i // 2 for i in ids.tolist()],
    "tuples": lambda ids: [divmod(i, 5) for i in ids.tolist()],
    "dates": lambda ids: pd.Series([datetime.datetime(2020, 1, 1 + i) for i in ids.tolist()]),
    "categories": lambda ids: pd.Series(ids.astype(str), dtype="category"),
    "polars": lambda ids: pl.Series(ids.astype(str).tolist()),
}


@pytest.mark.parametrize("hold", IDS.values(), ids=IDS)
def test_ids_of_any_type(hold):
    p, y = draw("binary", 60)
    record = agreement(p, y, "binary", cluster=hold(PATIENTS), confidence=0.95)
    close(record.pccc_se, oracle.jackknife_of_weights(p, y, "binary", cluster=PATIENTS)[0], 1e-8)


def test_ids_for_each_position():
    p, y = draw("multiclass", 20, positions=(3,))
    record = agreement(p, y, "multiclass", cluster=PATIENTS.reshape(20, 3), confidence=0.95)
    close(
        record.pccc_se,
        oracle.jackknife_of_weights(p.mT.flatten(0, 1), y.flatten(), "multiclass", cluster=PATIENTS)[0],
        1e-8,
    )


def test_wrong_ids():
    for missing in ([1, 2, None, 1, 2, 3], [1, 2, np.nan, 1, 2, 3], pd.Series([*"abcab", None], dtype="string")):
        with pytest.raises(ValueError, match="`cluster` has missing values"):
            agreement(*A, "binary", cluster=missing, confidence=0.95)
    with pytest.raises(ValueError, match="`cluster` must have one value per row"):
        ranking(*A, cluster=[1, 2], confidence=0.95)
    with pytest.raises(TypeError, match="integer ids"):
        PCCC("binary", confidence=0.95, keep_units=True).update(*A, cluster=list("aabbcc"))
    with pytest.raises(ValueError, match="keep_units=True"):
        PCCC("binary", confidence=0.95).update(*A, cluster=[1, 1, 2, 2, 3, 3])
    with pytest.raises(ValueError, match="needs a `confidence`"):
        PCCC("binary", keep_units=True)


def kept(task, p, y, w, cluster=None, size=7, **options):
    metric = make(task, p.shape[1] if p.ndim > 1 else 1, confidence=0.9, keep_units=True, **options)
    return stream(metric, p, y, w, *[] if cluster is None else [cluster], size=size).summary()


@pytest.mark.parametrize("cluster", [None, PATIENTS * 1024 - 5000], ids=["rows", "patients"])
@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
def test_kept_units_give_the_one_call_interval_and_comparison(task, average, cluster):
    (a, y), w = draw(task, 60, 3), weights(60) + 0.1
    b, options = (
        (a + draw(task, 60, 3, seed=1)[0]) / 2,
        {"average": average, "sample_weight": w, "cluster": cluster, "confidence": 0.9},
    )
    first, second = (kept(task, p, y, w, cluster, size, average=average) for p, size in ((a, 7), (b, 60)))
    alone, paired = agreement(a, y, task, **options).to_dict(), compare(a, b, y, task, **options).to_dict()
    for name, value in first.to_dict().items():
        close(value, alone[name], 1e-10)
    for name, difference in pickle.loads(pickle.dumps(first)).compare(second).to_dict().items():
        close(list(difference.values()), list(paired[name].values()), 1e-10)


def test_units_that_share_slots_give_a_close_standard_error_even_if_they_are_alike():
    p, y = draw("binary", 16_381)
    p, y = p.repeat(4), y.repeat(4)  # each slot gets four copies of one row
    exact = agreement(p, y, "binary", confidence=0.9)
    np.testing.assert_allclose(kept("binary", p, y, torch.ones(len(p)), size=9999).pccc_se, exact.pccc_se, rtol=0.03)


def test_the_state_of_kept_units_has_a_fixed_size_and_continues_after_loading():
    p, y = draw("binary", 60)
    first, second = (PCCC("binary", confidence=0.95, keep_units=True) for _ in range(2))
    first.persistent(True)
    second.load_state_dict(stream(first, p[:25], y[:25]).state_dict())
    close(stream(second, p[25:], y[25:]).summary().pccc_se, oracle.jackknife_of_weights(p, y, "binary")[0], 1e-8)
    for classes in (2, 100, 1000):
        (state,) = PCCC("multiclass", classes, confidence=0.95, keep_units=True).metric_state.values()
        assert state.nbytes < 16.1 * 2**20


def test_records_of_other_rows_or_options_are_not_paired():
    (p, y), w = draw("multiclass", 60), torch.ones(60)
    record = kept("multiclass", p, y, w)
    for other in (
        kept("multiclass", p.flip(0), y.flip(0), w),
        kept("multiclass", p[:59], y[:59], w[:59]),
        kept("multiclass", p, y, 1 + (y == 0)),
    ):
        with pytest.raises(ValueError, match="different labels or weights"):
            record.compare(other)
    with pytest.raises(ValueError, match="different options"):
        record.compare(kept("multiclass", p, y, w, average="macro"))
    with pytest.raises(ValueError, match="keep_units=True"):
        record.compare(agreement(p, y, "multiclass", confidence=0.9))
    ids = torch.arange(60)
    assert (
        kept("multiclass", p, y, w, ids)
        .compare(kept("multiclass", p.flip(0), y.flip(0), w, ids.flip(0)))
        .pccc.difference.abs()
        < 1e-12
    )


def limits(record):
    return [record.pccc_low, record.pccc_high, record.brier_low, record.brier_high]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ((*A, "binary"), [-0.347235, 0.901839, 0.053995, 0.485995]),
        ((*B, "multiclass"), [-0.121324, 0.882790, 0.148538, 0.965827]),
        (([0.0, 1.0] * 50, [0, 1] * 50, "binary"), [0.907050, 1, 0, 0.023936]),
    ],
)
def test_worked_limits(inputs, expected):
    close(limits(agreement(*inputs, confidence=0.95)), expected, 1e-6)
    close(limits(stream(make(inputs[2], 3, confidence=0.95), *map(np.array, inputs[:2])).summary()), expected, 1e-6)


def test_worked_limits_of_real_predictions(reference):
    two, four = pd.read_csv(reference / "hsb2.csv"), pd.read_csv(reference / "yardstick_hpc_cv.csv")
    close(limits(agreement(two.p, two.y, "binary", confidence=0.95)), [0.392609, 0.597616, 0.104877, 0.162064], 1e-6)
    record = agreement(four[["VF", "F", "M", "L"]], four.y, "multiclass", confidence=0.95)
    close(limits(record), [0.516909, 0.554285, 0.403787, 0.440229], 1e-6)
    record = ranking(two.p, two.y, confidence=0.95)
    close([record.auc_low, record.auc_high], [0.787678, 0.904106], 1e-6)


def test_the_limits_tend_to_the_delta_interval():
    record = agreement(*draw("multiclass", 100_000), "multiclass", confidence=0.95).to_dict()
    for name in ("pccc", "brier", "brier_skill"):
        halves = [record[name] - record[f"{name}_low"], record[f"{name}_high"] - record[name]]
        np.testing.assert_allclose(halves, 1.96 * record[f"{name}_se"], rtol=0.01)


def test_the_skills_standard_error_agrees_with_the_jackknife_on_soft_labels():
    p, y = (tensor.numpy() for tensor in draw("binary", 400, soft=True))
    left_out = [1 - np.delete((p - y) ** 2, row).mean() / np.delete(y, row).var() for row in range(400)]
    np.testing.assert_allclose(
        agreement(p, y, "binary", confidence=0.95).brier_skill_se, oracle.jackknife_se(np.array(left_out)), rtol=0.01
    )


def test_a_class_that_never_occurs_and_a_perfect_ranking_get_some_width():
    p, y = draw("multiclass", 200)
    record = agreement(p, y.clamp(max=2), "multiclass", average=None, confidence=0.95)
    assert record.pccc[3] == record.pccc_se[3] == 0
    assert record.pccc_high[3] > 0.01
    assert ranking(np.arange(40), np.arange(40) >= 20, confidence=0.95).auc_low < 0.97


def test_intervals_hold_with_ten_events_and_an_overconfident_model():
    rng, grid = np.random.default_rng(0), torch.special.ndtri((torch.arange(10**5, dtype=torch.float64) + 0.5) / 10**5)

    def risk_and_forecast(x):
        return torch.sigmoid(1.5 * x - 5.65), torch.sigmoid(2.5 * (1.5 * x - 5.65))

    q, p = risk_and_forecast(grid)
    brier, removed = (q * (1 - p) ** 2 + (1 - q) * p**2).mean(), 2 * ((p * q).mean() - p.mean() * q.mean())
    covered = 0
    for _ in range(400):
        q, p = risk_and_forecast(torch.from_numpy(rng.standard_normal(1000)))
        record = agreement(p, rng.random(1000) < q.numpy(), "binary", confidence=0.95)
        covered += bool(record.pccc_low <= removed / (brier + removed) <= record.pccc_high)
    assert covered / 400 > 0.92


@pytest.mark.parametrize("rows", [150_000, 700_000])
@pytest.mark.usefixtures("backend")
def test_very_many_clusters_give_the_standard_error_of_the_definition(rows):
    p, y = (tensor.double().numpy() for tensor in draw("binary", rows))
    cluster = np.random.default_rng(0).integers(90_000, size=rows)
    errors = (p - y) ** 2
    moves = np.bincount(cluster, errors - errors.mean()) / rows
    clusters = len(np.unique(cluster))
    record = agreement(p, y, "binary", confidence=0.95, cluster=cluster)
    np.testing.assert_allclose(record.brier_se, np.sqrt(clusters / (clusters - 1) * (moves**2).sum()), rtol=1e-10)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.usefixtures("backend")
def test_hard_binary_labels_give_the_clustered_interval_of_the_same_labels_as_reals(weighted, from_logits):
    p, y = draw("binary", 60)
    p, y = torch.where(torch.tensor(PATIENTS == 3), torch.nan, p), torch.where(torch.tensor(PATIENTS == 3), -1, y)
    options = {"ignore_index": -1, "from_logits": from_logits, "cluster": PATIENTS, "confidence": 0.9}
    options["sample_weight"] = (PATIENTS != 5) * np.linspace(0.1, 3, 60) if weighted else None
    hard, real = (agreement(p, labels, "binary", **options) for labels in (y, y.double()))
    for name in ("pccc_se", "pccc_low", "brier_se", "brier_high", "brier_skill_se"):
        close(getattr(hard, name), getattr(real, name), 1e-12)


@pytest.mark.usefixtures("backend")
def test_wrong_binary_labels_in_clusters_are_reported():
    with pytest.raises(ValueError, match="`target` has 2 invalid entries"):
        agreement(A[0], [0, 1, 7, -3, 1, 0], "binary", cluster=[0, 0, 1, 1, 2, 2], confidence=0.95)


@pytest.mark.parametrize("with_ids", [False, True])
def test_merged_streams_keep_their_units_as_one_stream_would(with_ids):
    (p, y), ids = draw("binary", 60), torch.arange(60) % 7 if with_ids else None
    total, whole = (PCCC("binary", confidence=0.95, keep_units=True) for _ in range(2))
    whole.update(p, y, cluster=ids)
    for rows in torch.arange(60).split(4):
        shard = PCCC("binary", confidence=0.95, keep_units=True)
        shard.update(p[rows], y[rows], cluster=ids[rows] if with_ids else None)
        total.merge_state(shard)
    close(total.summary().pccc_se, agreement(p, y, "binary", confidence=0.95, cluster=ids).pccc_se)
    close(total.summary().compare(whole.summary()).pccc.se, 0)


def test_short_streams_of_very_many_classes_merge_into_a_sound_interval():
    (p, y), total = draw("multiclass", 120, 1100), PCCC("multiclass", 1100, confidence=0.95)
    for rows in torch.arange(120).split(1):
        shard = PCCC("multiclass", 1100, confidence=0.95)
        shard.update(p[rows], y[rows])
        total.merge_state(shard)
    close(total.summary().pccc_se / agreement(p, y, "multiclass", confidence=0.95).pccc_se, 1, 0.3)
