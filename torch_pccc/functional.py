"""One-call forms. They take tensors, NumPy arrays, data frames and lists, and use no ranks.

They share their options with the metrics, and take their sizes from the shapes. Only class indices as `preds` need
`num_classes`. `cluster` names each row's independent unit, such as its patient, by ids of any type.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_pccc._inference.paired import Comparison, Difference
from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._input.arrays import Data
from torch_pccc._input.batch import Batch
from torch_pccc._input.one_call import read_input, read_models
from torch_pccc._input.rules import Rules, Task, checked_level, checked_rules
from torch_pccc._input.tracing import on_ordinary_tensors, uncompiled
from torch_pccc._report.judging import judge_models
from torch_pccc._report.record import Report
from torch_pccc._statistics.agreement import options as _agreement
from torch_pccc._statistics.agreement.options import Average, Estimator
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.calibration import options as _calibration
from torch_pccc._statistics.calibration.one_call import calibration_of
from torch_pccc._statistics.calibration.options import CalibrationAverage
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.confusion.one_call import confusion_of
from torch_pccc._statistics.confusion.record import Confusion
from torch_pccc._statistics.ranking import options as _ranking
from torch_pccc._statistics.ranking.one_call import auc_difference, has_hard_labels, ranking_of
from torch_pccc._statistics.ranking.options import RankingAverage
from torch_pccc._statistics.ranking.record import Ranking

__all__ = [
    "agreement",
    "brier_score",
    "calibration",
    "compare",
    "compare_auc",
    "confusion",
    "pccc",
    "ranking",
    "report",
]


def _agreement_state(
    rules: Rules, average: Average, estimator: Estimator, weights: Any, confidence: float | None
) -> StatisticAccumulator:
    options = _agreement.checked_options(rules, average, estimator, weights)
    return StatisticAccumulator(AgreementStatistic(rules, options), confidence)


@uncompiled
def agreement(
    preds: Data,
    target: Data,
    task: Task,
    *,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    average: Average = "micro",
    estimator: Estimator = "u",
    weights: Any = None,
    confidence: float | None = None,
) -> Agreement:
    """Return P-CCC, Brier and what they are made of.

    The arguments are those of `PCCC` and its `update`. The interval is exact for any number of classes and clusters.

    Example:
        >>> agreement([0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0], "binary")
        Agreement         value
        pccc             0.5023
        brier            0.1783
        chance_error     0.3583
        brier_skill      0.2867
        count                 6
        prediction_mean  0.4833
        label_mean       0.5000
        correlation      0.5369
        bias_correction  0.8509
        spread_ratio     0.5588
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    batch, rules = read_input(rules, preds, target, sample_weight, cluster)
    record: Agreement = _agreement_state(rules, average, estimator, weights, confidence).one_call(batch)
    return record


def pccc(preds: Data, target: Data, task: Task, **options: Any) -> Tensor:
    """Return the P-CCC, 1 − Brier / chance error. Higher is better, and it is differentiable.

    The options are those of `agreement`.

    Example:
        >>> pccc([0.75, 0.25], [1, 0], "binary")
        tensor(0.8889, dtype=torch.float64)
    """
    return agreement(preds, target, task, **options).pccc


def brier_score(preds: Data, target: Data, task: Task, **options: Any) -> Tensor:
    """Return the Brier score, the mean of |p − y|². Lower is better, and it is differentiable.

    The options are those of `agreement`, and the scales those of `BrierScore`.

    Example:
        >>> brier_score([0.75, 0.25], [1, 0], "binary")
        tensor(0.0625, dtype=torch.float64)
    """
    return agreement(preds, target, task, **options).brier


@uncompiled
@on_ordinary_tensors
def ranking(
    preds: Data,
    target: Data,
    task: Task = "binary",
    *,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    average: RankingAverage = "macro",
    bin_width: float | None = None,
    confidence: float | None = None,
) -> Ranking:
    """Return concordance, AUC, Gini, KS and average precision, with methods for the curves, tables and charts.

    The arguments are those of `Concordance`. For the interval, an image, a sequence or a cluster is one unit.

    Example:
        >>> ranking([700, 650, 680, 540], [1, 1, 0, 0]).gini
        tensor(0.5000, dtype=torch.float64)
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    options = _ranking.checked_options(rules, average, bin_width, confidence)
    batch, rules = read_input(options.rules, preds, target, sample_weight, cluster)
    return ranking_of(batch.detached(), options._replace(rules=rules))


@uncompiled
@on_ordinary_tensors
def calibration(
    preds: Data,
    target: Data,
    task: Task,
    *,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    n_bins: int = 15,
    average: CalibrationAverage = "top",
    confidence: float | None = None,
) -> Calibration:
    """Return the log loss, ECE, the isotonic split of the Brier score, the slope and intercept, and the curve.

    The arguments are those of `CalibrationError`. All values are exact, and for the intervals an image, a sequence or
    a cluster is one unit.

    Example:
        >>> calibration([0.9, 0.9, 0.9, 0.9], [1, 1, 1, 0], "binary").miscalibration  # (0.9 − 0.75)²
        tensor(0.0225, dtype=torch.float64)
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    batch, rules = read_input(rules, preds, target, sample_weight, cluster)
    return calibration_of(batch.detached(), _calibration.checked_options(rules, n_bins, average, confidence))[0]


@uncompiled
@on_ordinary_tensors
def confusion(
    preds: Data,
    target: Data,
    task: Task,
    *,
    threshold: float | None = None,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    confidence: float | None = None,
) -> Confusion:
    """Return the confusion matrix with sensitivity, specificity, precision and the other rates of a decision.

    A binary or multilabel event is flagged from a probability of `threshold` up, which is 0.5 by default. The
    multiclass decision is the first likeliest class. The other arguments are those of `agreement`.

    Example:
        >>> found = confusion([0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0], "binary", threshold=0.3)
        >>> found.matrix.tolist(), found.precision
        ([[2, 1], [0, 3]], tensor(0.7500, dtype=torch.float64))
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    batch, rules = read_input(rules, preds, target, sample_weight, cluster)
    return confusion_of(batch.detached(), rules, threshold, confidence)


@uncompiled
@on_ordinary_tensors
def compare(
    preds_a: Data,
    preds_b: Data,
    target: Data,
    task: Task,
    *,
    confidence: float = 0.95,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    average: Average = "micro",
    estimator: Estimator = "u",
    weights: Any = None,
) -> Comparison:
    """Compare two models on the same rows: a − b, with its interval and p-value.

    Errors that the models share cancel, so this is far sharper than comparing their two intervals. The
    other arguments are those of `agreement`, and apply to both. For scores that are no probabilities, use
    `compare_auc`.

    Example:
        >>> preds, target = [0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0]
        >>> compare(preds, preds, target, "binary").pccc.p_value
        tensor(1., dtype=torch.float64)
    """
    rules, level = (
        checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels),
        checked_level(confidence),
    )
    (a, b), rules = read_models(rules, {"preds_a": preds_a, "preds_b": preds_b}, target, sample_weight, cluster)
    found = _agreement_state(rules, average, estimator, weights, level).compare(a, b)
    return Comparison(found["pccc"], found["brier"], _binary_auc_difference(a, b, rules, level, found["brier"]))


def _binary_auc_difference(a: Batch, b: Batch, rules: Rules, level: float, brier: Difference) -> Difference | None:
    if rules.task != "binary" or not has_hard_labels(a, rules):
        return None
    if brier.difference.isnan():  # NaN predictions have had their one warning
        return brier
    return auc_difference(a, b, _ranking.checked_options(rules, "macro", None, level))


@uncompiled
@on_ordinary_tensors
def compare_auc(
    preds_a: Data,
    preds_b: Data,
    target: Data,
    task: Task = "binary",
    *,
    confidence: float = 0.95,
    sample_weight: Data | None = None,
    cluster: Any = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    average: RankingAverage = "macro",
) -> Difference:
    """Return AUC(a) − AUC(b) on the same rows, with DeLong's test. Binary scores may have any scale.

    The other arguments are those of `ranking`, and apply to both.

    Example:
        >>> points, risk, defaulted = [700, 650, 680, 540], [0.9, 0.8, 0.3, 0.1], [1, 1, 0, 0]
        >>> compare_auc(points, risk, defaulted).difference
        tensor(-0.2500, dtype=torch.float64)
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    options = _ranking.checked_options(rules, average, None, checked_level(confidence))
    (a, b), rules = read_models(options.rules, {"preds_a": preds_a, "preds_b": preds_b}, target, sample_weight, cluster)
    return auc_difference(a, b, options._replace(rules=rules))


@uncompiled
@on_ordinary_tensors
def report(
    preds: Data | Mapping[Any, Data],
    target: Data,
    task: Task,
    *,
    by: Any = None,
    cluster: Any = None,
    confidence: float | None = 0.95,
    sample_weight: Data | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
    num_classes: int | None = None,
    estimator: Estimator = "u",
    weights: Any = None,
    n_bins: int = 15,
) -> Report:
    """Judge one model or several: P-CCC, Brier, log loss, AUC, average precision, ECE and the calibration slope.

    Args:
        preds: One model's predictions, or a mapping of names to models. Each model is also compared with the first.
        by: A group for each row, such as its site, of any type and with at most 1,000 values. Each group is judged
            apart, after all rows together.

    The other arguments are those of `agreement` and `calibration`, whose default averages are used. Ranking takes the
    macro average, and is left out for soft labels.

    Example:
        >>> found = report([0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0], "binary").to_frame()
        >>> found.set_index("statistic")["value"].round(3).to_dict()["auc"]
        0.778
    """
    rules = checked_rules(task, num_classes, from_logits, ignore_index, class_dim, labels)
    models = preds if isinstance(preds, Mapping) else {"model": preds}
    return judge_models(rules, models, target, sample_weight, cluster, by, estimator, weights, n_bins, confidence)
