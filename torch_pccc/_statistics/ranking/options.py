"""The options of the ranking statistics, checked once."""

from typing import Literal, NamedTuple

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules, check_choice, checked_confidence

RankingAverage = Literal["macro", "weighted", "none", None]


class RankingOptions(NamedTuple):
    """How scores are kept and read."""

    rules: Rules
    average: RankingAverage
    bin_width: float | None
    confidence: float | None

    @property
    def binary(self) -> bool:
        """Whether there is one problem, rather than each class against the rest."""
        return self.rules.task == "binary"

    @property
    def name_parts(self) -> dict[str, object]:
        """The options that change what a state means, for its name."""
        task = {} if self.binary else {self.rules.task: self.rules.classes}
        return task | self.rules.name_parts | {"independent": self.confidence is not None}

    def check_streamed(self, batch: Batch) -> None:
        """Refuse a batch whose interval would be too narrow, since a stream does not know its rows apart."""
        if self.confidence is not None and (positions := batch.preds[:1, :1].numel()) > 1:
            raise ValueError(
                f"A streamed interval of the AUC needs one independent score per row, but `preds` has {positions} per "
                "row. Pixels or tokens of one row are correlated, so it would be too narrow. Use `functional.ranking`, "
                "which allows for that, or drop `confidence`."
            )


def checked_options(
    rules: Rules, average: RankingAverage, bin_width: float | None, confidence: float | None
) -> RankingOptions:
    """Build the options from a user's arguments."""
    check_choice("average", average, RankingAverage)
    if bin_width is not None and (isinstance(bin_width, str) or not 0 < bin_width <= 1):
        raise ValueError(f"`bin_width` must be above 0 and at most 1, got {bin_width!r}.")
    # One class's raw logit does not rank the rows, so multiclass scores must be probabilities or declared as logits.
    rules = rules._replace(any_scores=bin_width is None and rules.task != "multiclass")
    width = None if bin_width is None else float(bin_width)
    return RankingOptions(rules, None if average == "none" else average, width, checked_confidence(confidence))
