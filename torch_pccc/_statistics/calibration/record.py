"""The record of `CalibrationError`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_pccc._input.rules import checked_integer
from torch_pccc._report import calibration_charts, tables
from torch_pccc._report.axes import Chart
from torch_pccc._report.convertible import Convertible
from torch_pccc._statistics.calibration.formulas import FIELDS
from torch_pccc._statistics.calibration.reliability import MOST_GROUPS, Reliability


@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Convertible):
    """How well stated probabilities match observed frequencies.

    Statistics are float64 tensors. With `average=None`, all but `log_loss` have an entry for each class. With
    `confidence`, `log_loss`, `slope`, `intercept` and `observed_over_expected` each have a standard error and limits,
    in fields such as `slope_se`, `slope_low` and `slope_high`; otherwise those are None.

    Attributes:
        log_loss: The mean of −log p(label) over all classes, in nats; for multilabel, over all entries that count.
            It is infinite if a label had a probability of 0. Lower is better.
        ece: The expected calibration error: the mean gap between forecast and frequency, in bins of equal width.
        brier: The Brier score of the forecasts that were judged, such as those of the likeliest class. It equals
            `miscalibration` − `discrimination` + `uncertainty`.
        miscalibration: What isotonic recalibration would take off `brier`. Lower is better.
        discrimination: What the recalibrated forecast gains over a constant one. Higher is better.
        uncertainty: The Brier score of always forecasting the mean label.
        recalibrated_pccc: The P-CCC of the isotonic fit: what is left once overconfidence is taken out.
        slope: Of a logistic regression of the label on logit(p). It is 1 for a calibrated model, below 1 for an
            overconfident one, and infinite if a threshold separates the classes.
        intercept: Of that regression with its slope held at 1. It is below 0 if the forecasts are too high.
        observed_over_expected: The mean label over the mean forecast.
        count: The rows, pixels or tokens that were counted.
    """

    log_loss: Tensor
    ece: Tensor
    brier: Tensor
    miscalibration: Tensor
    discrimination: Tensor
    uncertainty: Tensor
    recalibrated_pccc: Tensor
    slope: Tensor
    intercept: Tensor
    observed_over_expected: Tensor
    count: int
    log_loss_se: Tensor | None = None
    log_loss_low: Tensor | None = None
    log_loss_high: Tensor | None = None
    slope_se: Tensor | None = None
    slope_low: Tensor | None = None
    slope_high: Tensor | None = None
    intercept_se: Tensor | None = None
    intercept_low: Tensor | None = None
    intercept_high: Tensor | None = None
    observed_over_expected_se: Tensor | None = None
    observed_over_expected_low: Tensor | None = None
    observed_over_expected_high: Tensor | None = None
    _curves: tuple[Reliability, ...] = ()
    _top: bool = False
    _names: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        if not self.ece.ndim:
            note = "\nAll but log_loss judge the confidence in the likeliest class." if self._top else ""
            return tables.with_limits(self, ("log_loss", "ece", *FIELDS, "count")) + note
        names = ("ece", "miscalibration", "discrimination", "slope", "slope_low", "slope_high", "intercept")
        columns = {name: value for name in names if (value := getattr(self, name)) is not None}
        return f"{tables.with_limits(self, ('log_loss', 'count'))}\n\n{tables.by_class(columns, self._names)}"

    def curve(self, class_index: int | str | None = None, *, groups: int | None = None) -> tables.Columns:
        """Return the reliability curve, with a row for each bin that has forecasts.

        The columns are `bin_start`, `bin_end`, `count`, `share` (of the weight), `prediction` and `observed` (the
        bin's means), and `low` and `high`, a band for `observed` at the record's `confidence` or else at 95%. A stream
        of images or sequences has no band.

        Args:
            class_index: Which class's curve, if each was judged against the rest: its place, or its text label.
            groups: Cut the forecasts into this many groups of equal weight, as into deciles, in place of the bins.
                That suits rare events. A group's start and end are then its lowest and highest forecast.
        """
        if groups is not None:
            return self._of(class_index).in_groups(checked_integer("groups", groups, least=1, most=MOST_GROUPS))
        return tables.Columns({name: column.copy() for name, column in self._of(class_index).bins.items()})

    def plot_reliability(
        self,
        ax: Any = None,
        *,
        class_index: int | str | None = None,
        groups: int | None = None,
        label: str | None = None,
        **style: Any,
    ) -> Chart:
        """Draw the reliability curve with its band and the histogram of forecasts. Return the figure and axes.

        With `groups`, it draws those of `curve` on logarithmic axes. So it does, with ten, if over 90% of the
        forecasts are in the first bin. Further keywords, such as `color=`, go to matplotlib.
        """
        curve, place = self._of(class_index), self._place(class_index)
        if class_index is None or self.ece.ndim:
            ece, slope = (value[place] if value.ndim else value for value in (self.ece, self.slope))
            caption = f"ECE {ece:.3f}, slope {slope:.2f}"
        else:
            caption = f"Class {class_index}"
        groups = 10 if groups is None and curve.is_crowded else groups
        chart = calibration_charts.reliability if groups is None else calibration_charts.reliability_of_groups
        return chart(self.curve(class_index, groups=groups), curve.level, self._top, caption, label, ax, style)

    def _of(self, class_index: int | str | None) -> Reliability:
        return self._curves[self._place(class_index)]

    def _place(self, class_index: int | str | None) -> int:
        curves = len(self._curves)
        if class_index is None and curves > 1:
            raise ValueError("Each class has its own curve. Choose one with `class_index=`.")
        if curves == 1 and class_index not in (None, 0, -1):
            raise ValueError("This record has one curve. For that of each class, pass `average=None` to make it.")
        place = tables.place_of_class(0 if class_index is None else class_index, self._names)
        return checked_integer("class_index", place, least=-curves, most=curves - 1)
