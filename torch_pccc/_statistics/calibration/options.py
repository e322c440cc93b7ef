"""The options of the calibration statistics, checked once."""

from typing import Literal, NamedTuple

from torch_pccc._input.rules import Rules, check_choice, checked_confidence, checked_integer

CalibrationAverage = Literal["top", "macro", "none", None]
MOST_BINS = 10_000


class CalibrationOptions(NamedTuple):
    """What is judged, and how finely."""

    rules: Rules
    n_bins: int
    average: CalibrationAverage
    confidence: float | None

    @property
    def judges_likeliest_class(self) -> bool:
        """Whether each position gives one forecast: that its likeliest class is right."""
        return self.rules.task == "multiclass" and self.average == "top"

    @property
    def problems(self) -> int:
        """The number of binary problems: one, or each class against the rest."""
        return 1 if self.average == "top" else self.rules.classes or 1

    def check_streamable(self, positions_per_row: int = 1) -> None:
        """Refuse intervals that would be too narrow, since a stream does not know which forecasts share a row."""
        pools_labels = self.rules.task == "multilabel" and self.average == "top" and self.rules.classes != 1
        if self.confidence is not None and (positions_per_row > 1 or pools_labels or self.average == "macro"):
            raise ValueError(
                "Streamed calibration intervals need one independent forecast per row, which images, sequences, pooled "
                "labels and macro averages do not have. Use `functional.calibration`, which allows for them, or drop "
                "`confidence`. For several classes or labels, `average=None` streams too."
            )


def checked_options(
    rules: Rules, n_bins: int, average: CalibrationAverage, confidence: float | None
) -> CalibrationOptions:
    """Build the options from a user's arguments."""
    check_choice("average", average, CalibrationAverage)
    if rules.task == "binary":
        average = "top"  # with one column, every average is the same
    bins = checked_integer("n_bins", n_bins, least=1, most=MOST_BINS)
    return CalibrationOptions(rules, bins, None if average == "none" else average, checked_confidence(confidence))
