"""Average precision, net benefit, clustered AUCs, and each class against the rest."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import oracle
from samples import A, close, draw, make, stream, weights, with_ignored
from torch_pccc import Concordance
from torch_pccc._statistics.ranking import exact_classes
from torch_pccc.functional import agreement, calibration, compare_auc, ranking

pytestmark = pytest.mark.usefixtures("backend")
CLASSES = ["VF", "F", "M", "L"]


@pytest.mark.parametrize("weighted", [False, True])
def test_average_precision_and_its_curve_are_scikit_learns(weighted):
    s, y = draw("binary", 300)
    s, w = s.round(decimals=2), weights(300) + 0.1 if weighted else None
    record = ranking(s, y, sample_weight=w)
    close(record.average_precision, metrics.average_precision_score(y, s, sample_weight=w))
    for ours, theirs in zip(
        record.precision_recall(), metrics.precision_recall_curve(y, s, sample_weight=w), strict=True
    ):
        close(ours, theirs)


def test_published_net_benefit(reference):
    frame, published = (pd.read_csv(reference / f"dcurves_{name}.csv") for name in ("binary", "expected"))
    for variable, risk in (("famhistory", frame.famhistory), ("all", np.ones(len(frame)))):
        rows = published[published.variable == variable]
        close(ranking(risk, frame.y).net_benefit(rows.threshold), rows.net_benefit)


def test_net_benefit_takes_risks_whatever_the_scores_are():
    by_hand = [(3 - 1 * 0.4 / 0.6) / 6, (2 - 1) / 6]
    close(ranking(*A).net_benefit([0.4, 0.5]), by_hand)
    close(ranking(torch.tensor(A[0]).logit() + 1e-6, A[1], from_logits=True).net_benefit([0.4, 0.5]), by_hand)
    with pytest.raises(ValueError, match="from_logits=True"):
        ranking([700, 650], [1, 0]).net_benefit([0.5])
    with pytest.raises(ValueError, match="must be risks"):
        ranking(*A).net_benefit([10, 20])


def test_published_values_of_yardstick_and_its_folds(reference):
    two, four, folds = (
        pd.read_csv(reference / f"yardstick_{name}.csv") for name in ("two_class", "hpc_cv", "folds_expected")
    )
    close(ranking(two.p, two.y).average_precision, 0.946557024, 1e-9)

    def ranked(frame):
        records = [ranking(frame[CLASSES], frame.y, "multiclass", average=average) for average in ("macro", "weighted")]
        return [getattr(record, name) for name in ("auc", "average_precision") for record in records]

    close(ranked(four), [0.8692636277, 0.8683178674, 0.6235660786, 0.7388957372], 1e-10)
    for row in folds.itertuples():
        fold = four[four.fold == row.fold]
        p, y = fold[CLASSES].to_numpy(), fold.y
        close(
            ranked(fold),
            [
                row.roc_auc_macro,
                row.roc_auc_macro_weighted,
                row.average_precision_macro,
                row.average_precision_macro_weighted,
            ],
            5.1e-4,
        )
        others = [
            agreement(p, y, "multiclass", weights="linear").brier,
            agreement(p.argmax(1), y, "multiclass", num_classes=4, estimator="v").pccc,
            agreement(p, y, "multiclass").brier / 2,
            calibration(p.clip(2.0**-52), y, "multiclass").log_loss,  # yardstick floors the probabilities
        ]
        close(others, [row.ranked_prob_score, row.kap, row.brier_class, row.mn_log_loss], 5.1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("average", ["macro", "weighted", None])
@pytest.mark.parametrize(
    ("task", "rows", "classes"),
    [("multiclass", 200, 7), ("multiclass", 3000, 3), ("multilabel", 200, 5), ("multilabel", 2000, 2)],
)
def test_each_class_against_the_rest_is_scikit_learns(task, rows, classes, average, weighted):
    p, y = draw(task, rows, classes)
    p, w = p.round(decimals=3), weights(rows) if weighted else None
    hot = np.eye(classes)[y] if task == "multiclass" else y.numpy()
    expected = [
        f(hot, p, average=average, sample_weight=w) for f in (metrics.roc_auc_score, metrics.average_precision_score)
    ]
    metric = make(task, classes, Concordance, average=average)
    for record in (
        ranking(p, y, task, average=average, sample_weight=w),
        stream(metric, p, y, *[w] * weighted, size=97).summary(),
    ):
        close([record.auc, record.average_precision], expected)
        assert record.count == (rows if w is None else (w > 0).sum())


ENTRIES = st.tuples(st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 0.5, 2.0, np.inf]), st.sampled_from([0, 0, 1, -100]))


@given(st.lists(st.lists(ENTRIES, min_size=3, max_size=3), min_size=1, max_size=20), st.booleans())
def test_reading_all_classes_at_once_equals_reading_each_alone(rows, weighted):
    s, y = np.moveaxis(np.array(rows), -1, 0)
    options = {"ignore_index": -100, "sample_weight": (np.arange(len(s)) % 3) / 2 if weighted else None}
    together = ranking(s, y, "multilabel", average=None, **options)
    for k in range(3):
        alone = ranking(s[:, k], y[:, k], **options).to_dict()
        assert repr(together.for_class(k).to_dict()) == repr(alone)
        for name in alone.keys() - {"count"}:
            np.testing.assert_allclose(getattr(together, name)[k], alone[name], atol=1e-12, err_msg=name)


def test_logits_gain_no_ties_from_rounding_and_equal_rows_tie():
    x = torch.stack([torch.zeros(8), torch.linspace(18, 21, 8)], 1)
    for scale in (1, 100):
        record = ranking(scale * x, [0] * 4 + [1] * 4, "multiclass", from_logits=True)
        assert record.auc == record.average_precision == ranking(x[:, 1], [0] * 4 + [1] * 4).auc == 1
    constant = stream(
        Concordance("multiclass", 37, from_logits=True),
        torch.randn(37).expand(111, 37),
        torch.arange(111) % 37,
        size=13,
    )
    close(constant.summary().tie_rate, 1)


def test_a_class_that_never_occurs_is_left_out_of_the_mean():
    p, y = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]] * 2, [0, 1] * 2
    assert ranking(p, y, "multiclass").auc == 1
    assert ranking(p, y, "multiclass", average=None).auc.isnan().tolist() == [False, False, True]


def test_multiclass_scores_must_be_probabilities_or_declared_logits():
    x, y = draw("multiclass", logits=True)
    with pytest.raises(ValueError, match="from_logits=True"):
        ranking(x, y, "multiclass")
    x[2, 1] = np.nan
    with pytest.warns(UserWarning, match="1 NaN"):
        assert ranking(x, y, "multiclass", from_logits=True, confidence=0.9).auc.isnan()
    with pytest.raises(ValueError, match=r"for_class\(0\)"):
        ranking(*draw("multiclass"), "multiclass").roc()


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_bins_for_several_classes(task):
    x, y = draw(task, 90, positions=(2,), logits=True)
    y, w, options = (
        with_ignored(y),
        weights(90),
        {"from_logits": True, "ignore_index": -100, "bin_width": 0.1, "average": None},
    )
    record = stream(make(task, cls=Concordance, **options), x, y, w).summary()
    close(record.concordance, oracle.concordance(x, y, task, sample_weight=w, **options))
    close(record.for_class(2).auc, record.auc[2])
    close(record.ks_threshold, ranking(x, y, task, sample_weight=w, confidence=0.9, **options).ks_threshold)


def test_limits_are_refused_at_once(monkeypatch):
    with pytest.raises(ValueError, match="at most 100,000"):
        ranking(*A).gains(groups=10**9)
    huge = torch.full((1, 1), 0.001).expand(300_000, 1000), torch.zeros(300_000, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"at most 268,435,456.*`bin_width`"):
        ranking(*huge, "multiclass")
    monkeypatch.setattr(exact_classes, "MOST_SCORES", 150)
    metric = stream(make("multiclass", cls=Concordance), *draw("multiclass", 30))
    with pytest.raises(ValueError, match="`bin_width`"):
        metric.update(*draw("multiclass", 30))
    assert metric.summary().count == 30


def test_obuchowskis_aucs_and_covariances_of_mitotic_figures(reference):
    frame, published = (
        pd.read_csv(reference / "mitotic.csv"),
        pd.read_csv(reference / "mitotic_expected.csv", index_col="reader"),
    )
    for reader in published.index:
        record = ranking(frame[reader], frame.y, cluster=frame.slide, confidence=0.95)
        close([record.auc, record.auc_se**2], [published.auc[reader], published[reader][reader]])
        for other in published.index:
            variance = compare_auc(frame[reader], frame[other], frame.y, cluster=frame.slide).se ** 2
            close(variance, published[reader][reader] + published[other][other] - 2 * published[reader][other])


def test_images_are_units_as_clusters_are():
    s, y = draw("binary", 40, positions=(6,))
    images = ranking(s, y, confidence=0.95)
    named = ranking(s.T.flatten(), y.T.flatten(), cluster=[f"image {row}" for row in range(40)] * 6, confidence=0.95)
    close([images.auc_se, images.auc_low], [named.auc_se, named.auc_low])
    copies = ranking(s[:, :1].expand(40, 6), y[:, :1].expand(40, 6), confidence=0.95)
    close(copies.auc_se, oracle.delong(y[:, 0], s[:, 0])[1].item() ** 0.5)


@pytest.mark.parametrize("average", ["macro", "weighted", None])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_the_standard_error_of_several_classes_agrees_with_the_jackknife(task, average):
    (a, y), cluster = draw(task, 240, 3), np.arange(240) // 2
    b = (a + draw(task, 240, 3, seed=1)[0]) / 2
    hot = np.eye(3)[y] if task == "multiclass" else y.numpy()
    left_out = [
        np.array([ranking(p[cluster != c], y[cluster != c], task, average=average).auc for c in range(120)])
        for p in (a, b)
    ]
    record = ranking(a, y, task, average=average, cluster=cluster, confidence=0.95)
    paired = compare_auc(a, b, y, task, average=average, cluster=cluster)
    close(paired.difference, np.subtract(*(metrics.roc_auc_score(hot, p, average=average) for p in (a, b))))
    np.testing.assert_allclose(
        [record.auc_se, paired.se],
        [oracle.jackknife_se(left_out[0]), oracle.jackknife_se(left_out[0] - left_out[1])],
        rtol=0.04,
    )


def test_limits_of_auc_and_gini_are_logged():
    metric = Concordance(confidence=0.95)
    metric(*A)
    record, scalars = metric.summary(), metric.scalars()
    for name in ("auc_low", "auc_high", "gini_low", "gini_high"):
        close([scalars[name].compute(), scalars[name]._forward_cache], [getattr(record, name)] * 2)
    close([record.gini_low, record.gini_se], [2 * record.auc_low - 1, 2 * record.auc_se])


@pytest.mark.parametrize("average", ["macro", "weighted", None])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_compute_gives_the_summarys_value_and_its_complaints(task, average):
    x, y = draw(task, 200, logits=True)

    def fed(*batch):
        return stream(make(task, cls=Concordance, from_logits=True, average=average), *batch)

    for batch in [(x, y), (x, y, weights(200))]:
        assert torch.equal(fed(*batch).compute(), fed(*batch).summary().concordance)
    with pytest.raises(ValueError, match="too large or small"):
        fed(x, y, weights(200) * 1e200).compute()
    with pytest.raises(ValueError, match="`target` has"):
        fed(x, y + 7).compute()
    x[3, 1] = float("nan")
    with pytest.warns(UserWarning, match="1 NaN"):
        assert fed(x, y).compute().isnan().all()
