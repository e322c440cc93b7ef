"""`PCCC` and `BrierScore`."""

from typing import Any

from torch_pccc._agreement.accumulator import AgreementSums
from torch_pccc._agreement.options import Average, Estimator, Options
from torch_pccc._agreement.record import Agreement
from torch_pccc._inputs import Task, check_state_size
from torch_pccc._streaming import Streaming

MOST_LOGGED_CLASSES = 256


class _AgreementMetric(Streaming[Agreement]):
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
        average: Average = "micro",
        estimator: Estimator = "u",
        confidence: float | None = None,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        size_name, classes = ("num_labels", num_labels) if task == "multilabel" else ("num_classes", num_classes)
        options = Options.checked(task, classes, from_logits, ignore_index, average, estimator, confidence)
        accumulator = AgreementSums(options)
        check_state_size(accumulator.length, f"`{size_name}={classes}`" + (" with `confidence`" if confidence else ""))
        super().__init__(accumulator, _scalars(options), drop_padding, **metric_kwargs)
        self.task, self.num_classes, self.num_labels = task, num_classes, num_labels


def _scalars(options: Options) -> dict[str, tuple[str, int | None]]:
    limits = () if options.confidence is None else ("pccc_low", "pccc_high", "brier_low", "brier_high")
    fields = ("pccc", "brier", *limits)
    if options.average is not None:
        return {field: (field, None) for field in fields}
    classes = range(options.classes if options.classes <= MOST_LOGGED_CLASSES else 0)
    return {f"{field}_{k}": (field, k) for field in fields for k in classes}


class PCCC(_AgreementMetric):
    """The probabilistic concordance correlation coefficient, streamed.

    P-CCC = 1 − Brier / (the Brier score of the same predictions against independent labels). It runs
    from −1 to 1, **higher is better**, and a forecast that ignores its input gets 0 under any class
    prior. It is not a proper score, so read it beside Brier, which `scalars` and `summary` also give.

    | `task` | `preds` | `target` |
    |---|---|---|
    | binary | `(N, ...)` | the same shape: 0, 1, or a soft label between |
    | multiclass | `(N, C, ...)` | `(N, ...)` class indices, or soft labels shaped like `preds` |
    | multilabel | `(N, L, ...)` | the same shape |

    Args:
        task: "binary", "multiclass" or "multilabel".
        num_classes: C, for multiclass.
        num_labels: L, for multilabel.
        from_logits: Whether `preds` are logits. This is never guessed.
        ignore_index: A label that marks entries to leave out.
        average: "micro" pools the classes. None scores each against the rest, and "macro" takes the
            mean of those scores over the classes that occur.
        estimator: "u" pairs each prediction with the labels of other rows; "v" with its own as well.
        confidence: A level such as 0.95, for standard errors and limits.
        drop_padding: Whether to leave out the rows that a distributed sampler repeats.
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
    _field, _limits = "pccc", ("pccc_low", "pccc_high")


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
    _field, _limits = "brier", ("brier_low", "brier_high")
