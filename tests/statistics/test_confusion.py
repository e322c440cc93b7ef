"""The confusion matrix and its rates, against scikit-learn, SciPy and the ratio estimator's textbook variance."""

import pickle

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn import metrics

from samples import chance, close, draw, weights, with_ignored
from torch_pccc.functional import confusion

RATES = ("sensitivity", "specificity", "precision", "npv", "flagged_share", "accuracy")


def cases_of(matrix):
    (tn, fp), (fn, tp) = matrix
    rows = tn + fp + fn + tp
    return [(tp, tp + fn), (tn, tn + fp), (tp, tp + fp), (tn, tn + fn), (tp + fp, rows), (tp + tn, rows)]


@pytest.mark.parametrize("threshold", [0.05, 0.5, 0.8])
def test_independent_rows_get_wilsons_limits(threshold):
    p, y = draw("binary", 120)
    found = confusion(p, y, "binary", threshold=threshold, confidence=0.9)
    matrix = metrics.confusion_matrix(y, p >= threshold)
    assert found.matrix.tolist() == matrix.tolist()
    for rate, (right, cases) in zip(RATES, cases_of(matrix), strict=True):
        limits = scipy.stats.binomtest(int(right), int(cases)).proportion_ci(0.9, "wilson")
        close([getattr(found, rate + end) for end in ("", "_low", "_high")], [right / cases, *limits])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_several_classes(task, weighted):
    (x, y), w = draw(task, 200, logits=True), weights(200) if weighted else None
    found = confusion(x, y, task, from_logits=True, sample_weight=w, confidence=0.95)
    decided = x.argmax(1) if task == "multiclass" else (x >= 0).long()
    each = metrics.multilabel_confusion_matrix(y, decided, sample_weight=w)
    close(found.matrix, metrics.confusion_matrix(y, decided, sample_weight=w) if task == "multiclass" else each, 1e-11)
    expected = np.array([[right / cases for right, cases in cases_of(matrix)] for matrix in each]).T
    close([getattr(found, rate) for rate in RATES[:-1]], expected[:-1])
    close(found.accuracy, metrics.accuracy_score(y, decided, sample_weight=w) if task == "multiclass" else expected[-1])
    assert ((found.sensitivity_low < found.sensitivity) & (found.sensitivity < found.sensitivity_high)).all()
    assert "specificity" in repr(pickle.loads(pickle.dumps(found)))


def test_clusters_get_the_variance_of_a_ratio_and_a_paired_difference():
    (a, y), b, patient = draw("binary", 300), chance(300, 1), np.random.default_rng(0).integers(40, size=300)
    first, second = (confusion(p, y, "binary", cluster=patient.astype(str), confidence=0.95) for p in (a, b))
    events = np.bincount(patient, y)

    def moves(p):
        hits = np.bincount(patient, y * (p >= 0.5))
        return (hits - events * hits.sum() / events.sum()) / events.sum()

    close(first.sensitivity_se, np.sqrt(40 / 39 * (moves(a) ** 2).sum()))
    gap = first.compare(second)["sensitivity"]
    close(
        [gap.difference, gap.se],
        [first.sensitivity - second.sensitivity, np.sqrt(40 / 39 * ((moves(a) - moves(b)) ** 2).sum())],
    )
    with pytest.raises(ValueError, match="different labels"):
        first.compare(confusion(b, y.flip(0), "binary", cluster=patient.astype(str), confidence=0.95))
    with pytest.raises(ValueError, match="with a `confidence`"):
        first.compare(confusion(b, y, "binary"))


def test_a_perfect_rate_counts_its_clusters_and_not_its_rows():
    y, patient = np.repeat([1, 0], 100), np.arange(200) // 10
    found = confusion(y * 1.0, y, "binary", cluster=patient, confidence=0.95)
    assert 0.68 < found.sensitivity_low < scipy.stats.binomtest(10, 10).proportion_ci(0.95, "wilson").low


def test_text_labels_hard_predictions_images_and_the_chart():
    grades, (p, y) = np.array(["none", "$mild$", "severe"]), draw("multiclass", 60, 3)
    found = confusion(grades[p.argmax(1)], grades[y], "multiclass", labels=grades, confidence=0.95)
    assert found.matrix.tolist() == metrics.confusion_matrix(y, p.argmax(1)).tolist()
    assert "severe" in repr(found)
    assert "accuracy" in repr(found.compare(found))
    ax = found.plot(cmap="Greys")[1]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == list(grades)
    assert ax.texts[1].get_text().startswith(f"{found.matrix[0, 1]}\n")

    p, y = draw("multiclass", 5, 3, (4, 6))
    y = with_ignored(y)
    expected = metrics.confusion_matrix(y[y >= 0], p.argmax(1)[y >= 0])
    assert confusion(p, y, "multiclass", ignore_index=-100).matrix.tolist() == expected.tolist()


def test_wrong_input():
    p, y = draw("multiclass")
    with pytest.raises(ValueError, match="no `threshold`"):
        confusion(p, y, "multiclass", threshold=0.5)
    with pytest.raises(ValueError, match="must be a probability"):
        confusion([2.0], [1], "binary", from_logits=True, threshold=-1)
    with pytest.raises(ValueError, match="`target` has 1 invalid"):
        confusion([0.5], [3], "binary")
    p[3] = torch.nan
    with pytest.warns(UserWarning, match="NaN") as caught:
        found = confusion(p, y, "multiclass", confidence=0.95)
    assert len(caught) == 1
    assert all(value.isnan().all() for value in (found.matrix, found.accuracy, found.accuracy_low, found.precision))
    assert confusion([], [], "binary", confidence=0.95).sensitivity.isnan()


def test_records_whose_label_vectors_are_in_another_order_cannot_be_paired():
    (p, y), (q, z) = draw("multiclass", 60), draw("multilabel", 60)
    y = torch.eye(4)[y].long()
    for task, preds, target, axis in (("multiclass", p, y, 0), ("multilabel", q, z, 1)):
        record = confusion(preds, target, task, confidence=0.95)
        with pytest.raises(ValueError, match="cannot be paired"):
            record.compare(confusion(preds.flip(axis), target.flip(axis), task, confidence=0.95))
