"""The record of `functional.confusion`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_pccc._inference.paired import Differences, KeptUnits, paired
from torch_pccc._report import confusion_chart, tables
from torch_pccc._report.axes import Chart
from torch_pccc._report.convertible import Convertible
from torch_pccc._statistics.confusion.statistic import RATES


@dataclass(frozen=True, repr=False, eq=False)
class Confusion(Convertible):
    """What a model decides, against what was observed.

    The rates are float64 tensors. With several classes or labels they have an entry for each against the rest, but for
    the multiclass `accuracy`. A rate of no cases is NaN. With `confidence`, each has a standard error and limits, in
    fields such as `sensitivity_se`, `sensitivity_low` and `sensitivity_high`; otherwise those are None.

    Attributes:
        matrix: Observed classes down, and decisions across: counts, or sums of weights. For binary input it is
            `[[tn, fp], [fn, tp]]`, and for multilabel there is one of those for each label.
        threshold: The probability from which the event is flagged, or None for multiclass input.
        count: The rows, pixels or tokens that were counted.
        sensitivity: The share of the events that are flagged, also called recall.
        specificity: The share of the non-events that are not flagged.
        precision: The share of the flagged cases that are events, also called the positive predictive value.
        npv: The negative predictive value: the share of the unflagged cases that are non-events.
        flagged_share: The share of all cases that are flagged, also called the alert rate.
        accuracy: The share of the decisions that are right.
    """

    matrix: Tensor
    threshold: float | None
    count: int
    sensitivity: Tensor
    specificity: Tensor
    precision: Tensor
    npv: Tensor
    flagged_share: Tensor
    accuracy: Tensor
    sensitivity_se: Tensor | None = None
    sensitivity_low: Tensor | None = None
    sensitivity_high: Tensor | None = None
    specificity_se: Tensor | None = None
    specificity_low: Tensor | None = None
    specificity_high: Tensor | None = None
    precision_se: Tensor | None = None
    precision_low: Tensor | None = None
    precision_high: Tensor | None = None
    npv_se: Tensor | None = None
    npv_low: Tensor | None = None
    npv_high: Tensor | None = None
    flagged_share_se: Tensor | None = None
    flagged_share_low: Tensor | None = None
    flagged_share_high: Tensor | None = None
    accuracy_se: Tensor | None = None
    accuracy_low: Tensor | None = None
    accuracy_high: Tensor | None = None
    _names: tuple[str, ...] | None = None
    _kept_units: tuple[KeptUnits, ...] = ()

    def compare(self, other: "Confusion") -> Differences:
        """Return each rate minus that of another model or threshold on the same rows, with its paired interval.

        Raises:
            ValueError: Unless both records have a `confidence`, and the same labels, weights and clusters.
        """
        mine, theirs = self._kept_units, getattr(other, "_kept_units", None)
        if not (mine and isinstance(other, Confusion) and theirs):
            raise ValueError("Both records must come from `functional.confusion` with a `confidence`.")
        pairs = zip(mine, theirs, strict=False)
        return Differences({name: found for pair in pairs for name, found in paired(*pair).items()})

    def plot(self, ax: Any = None, *, class_index: int | None = None, **style: Any) -> Chart:
        """Draw the matrix, shaded by the share of each observed class. Return the figure and axes.

        `class_index` chooses a label of multilabel input. Further keywords, such as `cmap=`, go to matplotlib.
        """
        if (self.matrix.ndim == 3) != (class_index is not None):
            raise ValueError("Multilabel input has a matrix for each label, and only it takes `class_index=`.")
        matrix = self.matrix if class_index is None else self.matrix[class_index]
        return confusion_chart.confusion(matrix.cpu().numpy(), self.threshold, self._names, ax, style)

    def __repr__(self) -> str:
        single = [name for name in RATES if not getattr(self, name).ndim]
        parts = [
            tables.with_limits(
                self, (*single, "threshold", "count") if self.threshold is not None else (*single, "count")
            )
        ]
        if self.sensitivity.ndim:
            ends = ("",) if self.sensitivity_low is None else ("", "_low", "_high")
            columns = {(end[1:] or name, name): getattr(self, name + end) for name in tuple(RATES)[:4] for end in ends}
            parts.append(tables.by_class(columns, self._names if self.threshold is None else None))
        if self.matrix.ndim == 2 and len(self.matrix) <= tables.MOST_ROWS // 2:
            names = self._names or [str(index) for index in range(len(self.matrix))]
            rows = ([name, *row] for name, row in zip(names, self.matrix, strict=True))
            parts.append(tables.table(["observed \\ decided", *names], rows))
        return "\n\n".join(parts)
