"""The streaming metrics."""

from typing import Any

from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._input.rules import Rules, Task, check_state_size, checked_classes, checked_rules
from torch_pccc._metric import old_pickles
from torch_pccc._metric.saving import SavableMetric
from torch_pccc._metric.scalars import logged_fields
from torch_pccc._statistics.agreement import options as agreement
from torch_pccc._statistics.agreement.options import Average, Estimator
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.calibration import options as calibration
from torch_pccc._statistics.calibration import summary as calibration_summary
from torch_pccc._statistics.calibration.histogram_state import CalibrationAccumulator
from torch_pccc._statistics.calibration.options import CalibrationAverage
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.ranking import options as ranking
from torch_pccc._statistics.ranking import summary as ranking_summary
from torch_pccc._statistics.ranking.one_call import accumulator_for
from torch_pccc._statistics.ranking.options import RankingAverage
from torch_pccc._statistics.ranking.record import Ranking

__all__ = ["PCCC", "BrierScore", "CalibrationError", "Concordance"]


def _rules(task: Task, num_classes: int | None, num_labels: int | None, *others: Any) -> Rules:
    rules = checked_rules(task, num_labels if task == "multilabel" else num_classes, *others)
    return rules if task == "binary" else rules._replace(classes=checked_classes(task, rules.classes))


def _arguments(rules: Rules, num_classes: int | None, num_labels: int | None) -> dict[str, Any]:
    """Return the arguments that all metrics share, as plain values."""
    sizes = {"num_classes": num_classes, "num_labels": num_labels}
    return {
        "task": rules.task,
        **{name: None if size is None else int(size) for name, size in sizes.items()},
        "from_logits": rules.from_logits,
        "ignore_index": rules.ignore_index,
        "class_dim": rules.class_dim,
        "labels": rules.labels and rules.labels.values,
    }


def _size_option(rules: Rules) -> str:
    return f"`{'num_labels' if rules.task == 'multilabel' else 'num_classes'}={rules.classes}`"


class _AgreementMetric(SavableMetric[Agreement]):
    is_differentiable = True
    plot_legend_name = "Class"

    def __init__(
        self,
        task: Task,
        num_classes: int | None = None,
        num_labels: int | None = None,
        *,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_dim: int | None = None,
        labels: Any = None,
        average: Average = "micro",
        estimator: Estimator = "u",
        weights: Any = None,
        confidence: float | None = None,
        keep_units: bool = False,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        rules = _rules(task, num_classes, num_labels, from_logits, ignore_index, class_dim, labels)
        options = agreement.checked_options(rules, average, estimator, weights)
        accumulator = StatisticAccumulator(AgreementStatistic(rules, options), confidence, keep_units)
        check_state_size(accumulator.fields.size, _size_option(rules) + (" with `confidence`" if confidence else ""))
        limits = () if confidence is None else ("pccc_low", "pccc_high", "brier_low", "brier_high")
        logged = logged_fields(("pccc", "brier", *limits), rules.classes if options.average is None else None)
        super().__init__(accumulator, logged, drop_padding, **metric_kwargs)
        self.task, self.num_classes, self.num_labels = task, num_classes, num_labels
        self._remember(
            **_arguments(rules, num_classes, num_labels),
            average=options.average,
            estimator=estimator,
            weights=options.costs and options.costs.argument,
            confidence=accumulator.confidence,
            keep_units=bool(keep_units),
        )


class PCCC(_AgreementMetric):
    """The probabilistic concordance correlation coefficient, streamed.

    P-CCC = 1 − Brier / (the Brier score of the same predictions against independent labels). It runs
    from −1 to 1, **higher is better**, and a forecast that ignores its input gets 0 under any class
    prior. It is not a proper score, so read it beside Brier, which `scalars` and `summary` also give.

    | `task` | `preds` | `target` |
    |---|---|---|
    | binary | `(N, ...)`, or with an axis of two columns | `(N, ...)`: 0, 1, or a soft label between |
    | multiclass | `(N, C, ...)`, `(N, ..., C)` or class indices | Class indices, or soft labels like `preds` |
    | multilabel | `(N, L, ...)` or `(N, ..., L)` | the same shape |

    Args:
        task: "binary", "multiclass" or "multilabel".
        num_classes: C, for multiclass.
        num_labels: L, for multilabel.
        from_logits: Whether `preds` are logits. This is never guessed.
        ignore_index: A label that marks entries to leave out.
        class_dim: The class axis of `preds`. It is needed only if both axis 1 and the last axis fit.
        labels: The label values in class order, if they are not 0, 1, 2 and so on. For binary and multilabel they
            are `(non_event, event)`.
        average: "micro" pools the classes. None scores each against the rest, and "macro" takes the
            mean of those scores over the classes that occur.
        estimator: "u" pairs each prediction with the labels of other rows; "v" with its own as well.
        weights: For ordered classes, the cost of confusing two: "linear", "quadratic" or a symmetric matrix.
        confidence: A level such as 0.95, for standard errors and limits.
        keep_units: Whether to keep the independent units apart, for `cluster=` in `update` and for
            `Agreement.compare`.
        drop_padding: Whether to heed the loop, by leaving out the rows that a distributed sampler repeats.
        **metric_kwargs: Options of `torchmetrics.Metric`, such as `process_group`.

    Example:
        Each forecast misses its own label by 0.25 and the other's by 0.75, and 1 − 0.25² / 0.75² = 8/9.

        >>> metric = PCCC("binary")
        >>> metric.update([0.75, 0.25], [1, 0])
        >>> metric.compute()
        tensor(0.8889, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = -1.0, 1.0
    _field = "pccc"


class BrierScore(_AgreementMetric):
    """The Brier score, streamed: the mean of |p − y|². **Lower is better.**

    Binary scores run from 0 to 1. Multiclass scores are summed over the classes and run from 0 to 2, also
    for two classes. Multilabel scores are the mean over the labels. The arguments, the state and the
    summary are those of `PCCC`.

    Example:
        >>> metric = BrierScore("multiclass", num_classes=3)
        >>> metric.update([[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]], [0, 2])
        >>> metric.compute()
        tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    _field = "brier"


class Concordance(SavableMetric[Ranking]):
    """The share of (event, non-event) pairs in which the event has the higher score. **Higher is better.**

    One exact state also gives AUC, Gini, KS, average precision, the curves, gains, lift and the confusion matrix,
    through `summary`. Binary and multilabel scores are ranked as given, so probabilities, logits and credit scores all
    work. Multiclass scores must be probabilities, or `from_logits`. Labels must be hard.

    Args:
        task: "binary", or "multiclass" or "multilabel" for each class against the rest.
        average: "macro" is the mean over the classes that have both events and non-events, "weighted" weighs those
            by their events, and None gives each class's value.
        bin_width: Bins probabilities by `floor(p / bin_width)`, for a state of fixed size. The AUC is
            then off by at most `tie_rate / 2`.
        confidence: A level such as 0.95, for the intervals of AUC and Gini. It needs one score per row and class.

    The other arguments are those of `PCCC`.

    Example:
        >>> metric = Concordance()
        >>> metric.update([0.9, 0.6, 0.7, 0.1], [1, 1, 0, 0])
        >>> metric.summary().concordant, metric.summary().pairs
        (3, 4)
        >>> metric.compute()
        tensor(0.7500, dtype=torch.float64)
    """

    is_differentiable = False
    higher_is_better = True
    plot_lower_bound, plot_upper_bound, plot_legend_name = 0.0, 1.0, "Class"
    _field = "concordance"

    def __init__(
        self,
        task: Task = "binary",
        num_classes: int | None = None,
        num_labels: int | None = None,
        *,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_dim: int | None = None,
        labels: Any = None,
        average: RankingAverage = "macro",
        bin_width: float | None = None,
        confidence: float | None = None,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        rules = _rules(task, num_classes, num_labels, from_logits, ignore_index, class_dim, labels)
        options = ranking.checked_options(rules, average, bin_width, confidence)
        fields = ranking_summary.LOGGED + (() if confidence is None else ranking_summary.LOGGED_LIMITS)
        logged = logged_fields(fields, rules.classes if options.average is None and not options.binary else None)
        super().__init__(accumulator_for(options), logged, drop_padding, **metric_kwargs)
        self._remember(
            **_arguments(rules, num_classes, num_labels),
            average=options.average,
            bin_width=options.bin_width,
            confidence=options.confidence,
        )


class CalibrationError(SavableMetric[Calibration]):
    """The expected calibration error, streamed in a state of fixed size. **Lower is better.**

    ECE is the mean gap between the forecast and the frequency of the event, in bins of equal width. `summary` adds
    the log loss, the isotonic split of the Brier score, the calibration slope and intercept, and the reliability curve.
    ECE and the log loss are exact; the rest is read from a fine histogram.

    Args:
        n_bins: The number of bins for ECE. Each is closed on the left, and 1 is in the last.
        average: "top" judges the confidence in the likeliest class, or for multilabel all labels pooled. None judges
            each class against the rest, and "macro" takes the mean of those over the classes that occur.
        confidence: A level such as 0.95, for the intervals of the log loss, slope, intercept and observed over
            expected. It needs one forecast per row and problem, so not a macro average or pooled labels.

    The other arguments are those of `PCCC`.

    Example:
        Four forecasts of 0.9, of which three come true.

        >>> metric = CalibrationError("binary")
        >>> metric.update([0.9, 0.9, 0.9, 0.9], [1, 1, 1, 0])
        >>> metric.compute()
        tensor(0.1500, dtype=torch.float64)
    """

    is_differentiable = False
    higher_is_better = False
    plot_lower_bound, plot_upper_bound, plot_legend_name = 0.0, 1.0, "Class"
    _field = "ece"

    def __init__(
        self,
        task: Task,
        num_classes: int | None = None,
        num_labels: int | None = None,
        *,
        from_logits: bool = False,
        ignore_index: int | None = None,
        class_dim: int | None = None,
        labels: Any = None,
        n_bins: int = 15,
        average: CalibrationAverage = "top",
        confidence: float | None = None,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        rules = _rules(task, num_classes, num_labels, from_logits, ignore_index, class_dim, labels)
        options = calibration.checked_options(rules, n_bins, average, confidence)
        options.check_streamable()
        accumulator = CalibrationAccumulator(options)
        check_state_size(accumulator.fields.size, f"{_size_option(rules)} with `average={average!r}`")
        classes = rules.classes if options.average is None else None
        logged = logged_fields(calibration_summary.LOGGED, classes, shared=("log_loss",))
        super().__init__(accumulator, logged, drop_padding, **metric_kwargs)
        self._remember(
            **_arguments(rules, num_classes, num_labels),
            n_bins=options.n_bins,
            average=options.average,
            confidence=options.confidence,
        )


old_pickles.register(PCCC=PCCC, BrierScore=BrierScore, Concordance=Concordance)
