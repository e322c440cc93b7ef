"""Concordance, AUC, KS, ROC, gains and confusion against counting all pairs and other libraries."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import oracle
from samples import A, chance, close, draw, stream, weights
from torch_pccc import Concordance
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._state import backlog
from torch_pccc._statistics.ranking import exact, formulas, table
from torch_pccc._statistics.ranking.options import checked_options
from torch_pccc._statistics.ranking.rows import mark
from torch_pccc.functional import compare, ranking

pytestmark = pytest.mark.usefixtures("backend")
NAN, INF = float("nan"), float("inf")


def counts(record):
    return record.concordant, record.discordant, record.tied


def state_bytes(metric):
    (state,) = metric.metric_state.values()
    return sum(tensor.untyped_storage().nbytes() for tensor in state)


def test_the_articles_counts():
    beaten = [9, 9, 8, 7, 6, 5, 5, 4, 2, 1]  # the non-events below each event, 56 in all
    record = ranking([n - 0.5 for n in beaten] + list(range(9)), [1] * 10 + [0] * 9)
    assert (record.pairs, *counts(record)) == (90, 56, 34, 0)
    assert all(type(n) is int for n in (record.pairs, record.count, *counts(record)))
    close([record.concordance, record.discordance], [0.62, 0.38], 0.005)


def test_worked_values():
    record = ranking(*A)
    assert counts(record) == (7, 2, 0)
    close([record.gini, record.ks, record.ks_threshold, record.tau_a], [5 / 9, 2 / 3, 0.4, 5 / 15])


def test_hsb2(reference):
    frame, published = (pd.read_csv(reference / name) for name in ("hsb2.csv", "hsb2_gains_expected.csv"))
    r = ranking(frame.p, frame.y)
    assert r.pairs == 7791
    values = [r.concordance, r.discordance, r.tie_rate, r.gini, r.gamma, r.tau_a, r.auc]
    close(values, [0.8561, 0.1425, 0.0014, 0.7136, 0.7147, 0.2794, 0.8568], 5e-5)
    assert r.confusion(0.5).tolist() == [[135, 12], [26, 27]]
    gains = pd.DataFrame(r.gains())
    close(gains[["group", "count", "events", "non_events"]], published[["decile", "total", "events", "non_events"]])
    close(100 * gains[["ks", "gain"]], published[["ks", "sensitivity"]], 1e-5)
    close(gains[["events", "non_events"]].cumsum(), published[["tp", "fp"]])
    binned = ranking(frame.p, frame.y, bin_width=0.002)
    close([binned.concordance, binned.discordance, binned.tie_rate], [0.856, 0.142, 0.002], 5e-4)
    assert binned.confusion(0.5).tolist() == [[135, 12], [26, 27]]


def test_published_auc(reference):
    frame = pd.read_csv(reference / "yardstick_two_class.csv")
    close(ranking(frame.p, frame.y).auc, 0.939, 5e-4)


SCORES = st.sampled_from([-INF, -3.5, -1.0, -0.0, 0.0, 0.25, 2.0, INF]) | st.floats(-5, 5, width=32)
ROWS = st.lists(st.tuples(SCORES, st.sampled_from([0, 1, 1, 0, -100]), st.sampled_from([0, 0.3, 1, 2.5])), max_size=40)


@given(ROWS, st.booleans(), st.sampled_from([torch.float32, torch.float64]), st.data())
def test_any_rows_in_any_order_and_batches(rows, weighted, dtype, data):
    rows = data.draw(st.permutations([*rows, (0.25, 0, 1), (1.0, 1, 1)]))
    s, y, w = torch.tensor(rows, dtype=torch.float64).T
    w = w if weighted else torch.ones_like(w)
    shards = [Concordance(ignore_index=-100) for _ in range(2)]
    for part in torch.arange(len(s)).tensor_split(sorted(data.draw(st.lists(st.integers(0, len(s)), max_size=4)))):
        shard = shards[data.draw(st.integers(0, 1))]
        data.draw(st.sampled_from([shard.update, shard]))(s[part].to(dtype), y[part], w[part] if weighted else None)
    shards[0].merge_state(shards[1])
    record = shards[0].summary()

    kept = (y != -100) & (w > 0)
    s, y, w = s[kept].numpy(), y[kept].numpy(), w[kept].numpy()
    close(counts(record), oracle.pairs(s, y, w), 1e-10)
    assert record.count == len(s)
    finite = s.clip(-9, 9)  # scikit-learn refuses infinity
    close(record.auc, metrics.roc_auc_score(y, finite, sample_weight=w))
    false, true, thresholds = metrics.roc_curve(y, finite, sample_weight=w, drop_intermediate=False)
    close(record.roc()[:2], [false, true])
    close(record.roc()[2][1:].clamp(-9, 9), thresholds[1:])
    close(record.ks, abs(true - false).max() if weighted else scipy.stats.ks_2samp(s[y == 1], s[y == 0]).statistic)
    matrix = record.confusion(record.ks_threshold)
    close(matrix, metrics.confusion_matrix(y, s >= record.ks_threshold.item(), sample_weight=w))
    close(abs(matrix[1, 1].double() / matrix[1].sum() - matrix[0, 1].double() / matrix[0].sum()), record.ks)
    row_pairs = np.triu(np.outer(w, w), 1).sum()
    close(record.tau_a, (record.concordant - record.discordant) / row_pairs)


def test_somers_d_matches_scipy():
    s, y = (t.numpy() for t in draw("binary", 300))
    close(ranking((s * 9).round(), y).gini, scipy.stats.somersd(y, (s * 9).round()).statistic)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("size", [37, 5000, 90_000])
def test_compaction_changes_nothing(size, mixed, monkeypatch):
    monkeypatch.setattr(exact, "CPU_WAITING", 2**12)
    monkeypatch.setattr(backlog, "CPU_TOTAL", 100)
    s, y = draw("binary", 90_000, logits=True, dtype=torch.float32)
    s[:60_000] = s[:60_000].round(decimals=1)
    metric = Concordance()
    for index, (scores, labels) in enumerate(zip(s.split(size), y.split(size), strict=True)):
        if mixed and index % 3 == 1:
            metric.update(scores.double(), labels, torch.ones(len(labels)) if index % 2 else None)
        else:
            metric.update(scores, labels)
    close(metric.summary().auc, metrics.roc_auc_score(y, s))
    assert metric.summary().count == 90_000
    assert len(*metric.metric_state.values()) <= 3 * exact.MOST_PIECES


@pytest.mark.parametrize("call", ["update", "forward"])
def test_memory_follows_the_distinct_scores(call):
    s, y = draw("binary", 20_000, logits=True, dtype=torch.bfloat16)
    metric = Concordance()
    for _ in range(100):
        getattr(metric, call)(s, y)
        assert state_bytes(metric) < 2**20
    close(metric.summary().auc, metrics.roc_auc_score(y, s.float()))


def test_forward_does_not_copy_history():
    metric = stream(Concordance(), *draw("binary", 100_000), size=100_000)
    before = [tensor.data_ptr() for tensor in next(iter(metric.metric_state.values()))[1:]]
    close(metric(*A), 7 / 9)
    assert [tensor.data_ptr() for tensor in next(iter(metric.metric_state.values()))[1:3]] == before


@pytest.mark.parametrize("weighted", [False, True])
def test_the_table_for_accelerators_gives_the_same_values(weighted):
    s, y = (chance(200, 0) * 20).round(), draw("binary", 200)[1]
    s[:9], y[:9] = NAN, -100
    w = weights(200) if weighted else None
    options = checked_options(checked_rules("binary", ignore_index=-100), "macro", None, None)
    padded = table.collapsed(table.column_for_each(mark(read_input(options.rules, s, y, w)[0], options).rows))
    assert len(padded.scores) == 200
    concordant, discordant, tied = oracle.pairs(s.tolist(), y.tolist(), w if w is None else w.tolist())
    close(formulas.count_pairs(padded.mass)[:3], [concordant, discordant, tied], 1e-9)


def test_pair_counts_cannot_overflow():
    metric = stream(Concordance(), *A)
    for _ in range(45):
        metric.merge_state(metric.clone())
    record = metric.summary()
    assert (*counts(record), record.count) == (7 * 4**45, 2 * 4**45, 0, 6 * 2**45)
    close([record.auc, record.ks], [7 / 9, 2 / 3])


@pytest.mark.parametrize(
    "scores",
    [
        torch.tensor([7, 8, 9, 10], dtype=torch.bfloat16),
        1 - np.array([4, 3, 2, 1]) * 1e-15,
        2**62 + np.arange(4),
        (2**62 + np.arange(4)).astype(np.uint64),
        [-(2**63), -(2**63) + 1, 2**63 - 2, 2**63 - 1],
    ],
)
def test_scores_keep_their_precision(scores):
    record = ranking(scores, [0, 0, 1, 1])
    assert counts(record) == (4, 0, 0)
    assert (
        record.ks_threshold.item()
        == torch.as_tensor(np.array(scores) if isinstance(scores, list) else scores)[2].item()
    )
    assert record.confusion(record.ks_threshold).tolist() == [[2, 0], [0, 2]]


def test_batches_of_different_types_are_compared_exactly():
    batches = [np.float32([0.1, 3.0]), np.float64([0.1, 3.0]), np.int64([3, 2**53]), np.float16([0.1, -1])]
    metric = Concordance()
    for index, scores in enumerate(batches):
        metric.update(scores, [index % 2, 1 - index % 2])
    assert counts(metric.summary()) == oracle.pairs([v for b in batches for v in b.tolist()], [0, 1, 1, 0] * 2)

    metric = Concordance()
    metric.update([2**60 + 1], [1])
    metric.update([2.0**60], [0])
    assert counts(metric.summary()) == (1, 0, 0)
    metric.update([0.5], [0])
    with pytest.raises(ValueError, match="no type holds both"):
        metric.compute()


def test_logits_in_small_batches():
    assert stream(Concordance(), [0.1, 0.2, -0.5, -1], [1, 1, 0, 0], size=2).summary().auc == 1


def test_a_reused_buffer_is_not_aliased():
    metric, scores, labels = Concordance(), torch.empty(3), torch.empty(3, dtype=torch.int8)
    for start in (0, 3):
        metric.update(
            scores.copy_(torch.tensor(A[0][start : start + 3])), labels.copy_(torch.tensor(A[1][start : start + 3]))
        )
    close(metric.compute(), 7 / 9)


@pytest.mark.parametrize("labels", [[0] * 7 + [1] * 3, [1] * 3 + [0] * 7])
def test_a_constant_score_ranks_nothing(labels):
    record = ranking([0.0, -0.0] * 5, labels)
    assert (record.ks, record.auc, record.tied) == (0, 0.5, 21)
    assert record.gamma.isnan()
    close(record.gains()["lift"], np.ones(10))


@pytest.mark.parametrize("bin_width", [None, 0.1])
@pytest.mark.parametrize("labels", [[], [1, 1, 1], [0, 0, 0]])
def test_a_missing_class_gives_nan_ratios(labels, bin_width):
    record = ranking([0.1, 0.5, 0.9][: len(labels)], labels, confidence=0.95, bin_width=bin_width)
    assert (record.pairs, record.count) == (0, len(labels))
    assert (
        torch.stack([record.auc, record.gini, record.ks, record.tau_a, record.ks_threshold, record.auc_low])
        .isnan()
        .all()
    )
    assert record.confusion(0.5).sum() == len(labels)
    assert np.isnan(record.gains()["ks"]).all()
    assert torch.stack(record.roc()[:2]).isnan().any()


@pytest.mark.parametrize("bin_width", [None, 0.1])
def test_nan_scores_give_nan_and_a_warning(bin_width):
    metric = Concordance(bin_width=bin_width, confidence=0.95)
    assert metric([NAN, 0.2, 0.7, 0.4], [1, 0, 1, 0]).isnan()
    with pytest.warns(UserWarning, match="1 NaN"):
        record = metric.summary()
    assert torch.stack([record.auc, record.ks, record.auc_se, *record.confusion(0.5).flatten()]).isnan().all()
    assert np.isnan(record.gains()["lift"]).all()
    assert ranking([NAN, 0.2, 0.7], [-100, 0, 1], ignore_index=-100, bin_width=bin_width).auc == 1


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (([0.1, 0.2], [0.5, 1]), {}, "`target` has 1 invalid entry. Ranking needs hard labels"),
        (([0.1, 0.2], [-1, 2]), {}, "`target` has 2 invalid entries"),
        (([0.1, 0.2], [NAN, 1]), {"bin_width": 0.1}, "`target` has 1 invalid"),
        (([0.1, 0.2], [0, 1], [1, -1]), {}, "`sample_weight` has 1 invalid"),
        (([-0.1, INF], [0, 1]), {"bin_width": 0.1}, "`preds` has 2 invalid entries. With `bin_width`"),
        ((np.uint64([2**63, 1]), [0, 1]), {}, r"below 2\*\*63"),
    ],
)
def test_wrong_values(inputs, options, message):
    metric = Concordance(**options)
    assert metric(*inputs).isnan()
    with pytest.raises(ValueError, match=message):
        metric.compute()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("width", [1, 0.3, 0.01])
def test_bins_are_floor_of_p_over_width(width, weighted):
    p, y = draw("binary", 150)
    p[:2], w = torch.tensor([0.0, 1.0]), weights(150) if weighted else torch.ones(150)
    metric = Concordance(bin_width=width)
    (size,) = (state.shape for state in metric.metric_state.values())
    record = stream(metric, p, y, *([w] if weighted else [])).summary()
    close(counts(record), oracle.pairs((p / width).floor().tolist(), y.tolist(), w.tolist()), 1e-8)
    assert isinstance(record.pairs, float if weighted else int)
    assert abs(record.auc - metrics.roc_auc_score(y, p, sample_weight=w)) <= record.tie_rate / 2
    assert [state.shape for state in metric.metric_state.values()] == [size]


def test_a_threshold_inside_a_bin_is_refused():
    with pytest.raises(ValueError, match="multiple of `bin_width`"):
        ranking(*A, bin_width=0.3).confusion(0.5)


def test_gains_share_a_tie_pro_rata():
    gains = ranking([9, 5, 5, 5, 5, 1], [1, 1, 0, 0, 0, 0]).gains(groups=3)
    expected = {
        "group": [1, 2, 3],
        "min_score": [5, 5, 1],
        "max_score": [9, 5, 5],
        "count": [2, 2, 2],
        "events": [1.25, 0.5, 0.25],
        "non_events": [0.75, 1.5, 1.75],
        "event_rate": [0.625, 0.25, 0.125],
        "population": [1 / 3, 2 / 3, 1],
        "gain": [0.625, 0.875, 1],
        "lift": [1.875, 0.75, 0.375],
        "cumulative_lift": [1.875, 1.3125, 1],
        "ks": [0.4375, 0.3125, 0],
    }
    assert list(gains) == list(expected)
    close(pd.DataFrame(gains), pd.DataFrame(expected))
    assert repr(gains).splitlines()[1].split()[:5] == ["1", "5.0000", "9.0000", "2", "1.2500"]


def test_weighted_gains_equal_repeated_rows():
    s, y = draw("binary", 50)
    w = (2 * weights(50)).round().long()
    repeated = ranking(s.repeat_interleave(w), y.repeat_interleave(w)).gains(7)
    close(pd.DataFrame(ranking(s, y, sample_weight=w).gains(7)), pd.DataFrame(repeated))


def test_delong():
    (a, y), noise = draw("binary", 120), chance(120, 3)
    a, b = (a * 10).round() / 10, (a + noise) / 2
    aucs, covariance = oracle.delong(y, a, b)
    for record in (ranking(a, y, confidence=0.9), ranking(a, y, confidence=0.9, sample_weight=[0.3] * 120)):
        close([record.auc, record.auc_se], [aucs[0], covariance[0, 0] ** 0.5])
        close(record.auc_low, ranking(a, y, confidence=0.9).auc_low)
    se = ([1, -1] @ covariance @ [1, -1]) ** 0.5
    expected = [aucs[0] - aucs[1], se, 2 * scipy.stats.norm.sf(abs(aucs[0] - aucs[1]) / se)]
    # Copies of a pixel add no information.
    for inputs in ((a, b, y), [t[:, None].expand(120, 9) for t in (a, b, y)]):
        result = compare(*inputs, "binary").auc
        close([result.difference, result.se, result.p_value], expected)
    assert compare(a, b, noise, "binary").auc is None
    assert ranking([0.1, 0.2, 0.3], [0, 0, 1], confidence=0.95).auc_low.isnan()


def test_weighted_delong_agrees_with_the_jackknife():
    s, y, w = (t.numpy() for t in (*draw("binary", 200), weights(200) + 0.1))
    left_out = [metrics.roc_auc_score(y, s, sample_weight=w * (np.arange(200) != row)) for row in range(200)]
    se = ranking(s, y, sample_weight=w, confidence=0.95).auc_se
    np.testing.assert_allclose(se, oracle.jackknife_se(np.array(left_out)), rtol=0.03)


def test_the_auc_comparison_allows_for_both_classes_sharing_an_image():
    rng = np.random.default_rng(0)
    y = rng.random((80, 30)) < 0.4
    # An easy image moves its events up and its non-events down together.
    a, b = ((y - 0.5) * rng.uniform(0, 3, (80, 1)) + rng.standard_normal(y.shape) for _ in range(2))

    def difference(rows):
        return np.subtract(*(metrics.roc_auc_score(y[rows].ravel(), s[rows].ravel()) for s in (a, b)))

    expected = oracle.jackknife_se(np.array([difference(np.arange(80) != row) for row in range(80)]))
    np.testing.assert_allclose(compare(a, b, y, "binary", from_logits=True).auc.se, expected, rtol=0.02)


def test_a_streamed_interval_refuses_correlated_pixels():
    p, y = draw("binary", 5, positions=(4, 4))
    with pytest.raises(ValueError, match="16 per row"):
        Concordance(confidence=0.95).update(p, y)
    close(ranking(p, y).auc, metrics.roc_auc_score(y.flatten(), p.flatten()))
