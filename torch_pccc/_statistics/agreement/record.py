"""The record of `PCCC` and `BrierScore`."""

from dataclasses import dataclass

from torch import Tensor

from torch_pccc._inference.paired import Comparison, KeptUnits, paired
from torch_pccc._report import tables
from torch_pccc._report.convertible import Convertible


@dataclass(frozen=True, repr=False, eq=False)
class Agreement(Convertible):
    """P-CCC and Brier of one set of predictions.

    Statistics are float64 tensors: scalars, or one entry per class with `average=None`. The standard
    errors and limits are None without `confidence`.

    Attributes:
        pccc: 1 − `brier` / `chance_error`, from −1 to 1. Higher is better, and 0 is chance.
        brier: The mean squared error: 0 to 2 for pooled classes, and otherwise 0 to 1. Lower is better.
        chance_error: The Brier score of the same predictions against independent labels.
        brier_skill: 1 − `brier` / the Brier score of always forecasting `label_mean`.
        count: The rows, pixels or tokens that were counted. For multilabel with `average=None`, a
            tensor with the count of each label.
        prediction_mean: The mean prediction of each class.
        label_mean: The mean label of each class.
        correlation: Of predictions and labels: C / √(V_p·V_y), with total variances and their covariance C.
        bias_correction: What unequal means and spreads cost. Times `correlation`, it is the "v" P-CCC.
        spread_ratio: √(V_p / V_y). It equals `correlation` for a calibrated model, and is larger for an
            overconfident one.
        pccc_se: The standard error of `pccc`, with rows or clusters as the independent units.
        pccc_low: The lower confidence limit of `pccc`.
        pccc_high: The upper confidence limit of `pccc`.
        brier_se: The standard error of `brier`.
        brier_low: The lower confidence limit of `brier`.
        brier_high: The upper confidence limit of `brier`.
        brier_skill_se: The standard error of `brier_skill`.
        brier_skill_low: The lower confidence limit of `brier_skill`.
        brier_skill_high: The upper confidence limit of `brier_skill`.
    """

    pccc: Tensor
    brier: Tensor
    chance_error: Tensor
    brier_skill: Tensor
    count: int | Tensor
    prediction_mean: Tensor
    label_mean: Tensor
    correlation: Tensor
    bias_correction: Tensor
    spread_ratio: Tensor
    pccc_se: Tensor | None = None
    pccc_low: Tensor | None = None
    pccc_high: Tensor | None = None
    brier_se: Tensor | None = None
    brier_low: Tensor | None = None
    brier_high: Tensor | None = None
    brier_skill_se: Tensor | None = None
    brier_skill_low: Tensor | None = None
    brier_skill_high: Tensor | None = None
    _kept_units: KeptUnits | None = None
    _names: tuple[str, ...] | None = None

    def compare(self, other: "Agreement") -> Comparison:
        """Return this record minus another of the same rows, with paired intervals and p-values.

        Both must come from metrics with `keep_units=True`, such as one metric in two epochs.

        Raises:
            ValueError: If their units hold different labels or weights.
        """
        found = paired(self._kept_units, getattr(other, "_kept_units", None))
        return Comparison(found["pccc"], found["brier"])

    def __repr__(self) -> str:
        if not self.pccc.ndim:
            means = () if self.label_mean.ndim else ("prediction_mean", "label_mean")
            factors = ("correlation", "bias_correction", "spread_ratio")
            return tables.with_limits(self, ("pccc", "brier", "chance_error", "brier_skill", "count", *means, *factors))
        names = ("pccc", "pccc_low", "pccc_high", "brier", "brier_low", "brier_high", "label_mean", "count")
        columns = {name: value for name in names if (value := getattr(self, name)) is not None}
        return tables.by_class(columns, self._names)
