"""`Concordance`."""

from typing import Any

from torch_pccc._accumulator import Accumulator
from torch_pccc._inputs import check_state_size, checked_confidence, checked_ignore_index
from torch_pccc._ranking.binned import BinnedScores
from torch_pccc._ranking.exact import ExactScores
from torch_pccc._ranking.record import Ranking
from torch_pccc._ranking.summary import LOGGED
from torch_pccc._streaming import Streaming


def accumulator_for(
    ignore_index: int | None, bin_width: float | None, confidence: float | None
) -> Accumulator[Any, Ranking]:
    """Check a user's options and return the state that they ask for."""
    ignore_index, confidence = checked_ignore_index(ignore_index), checked_confidence(confidence)
    if bin_width is None:
        return ExactScores(ignore_index, confidence)
    if isinstance(bin_width, str) or not 0 < bin_width <= 1:
        raise ValueError(f"`bin_width` must be above 0 and at most 1, got {bin_width!r}.")
    binned = BinnedScores(ignore_index, confidence, float(bin_width))
    check_state_size(binned.length, f"`bin_width={bin_width}`")
    return binned


class Concordance(Streaming[Ranking]):
    """The share of (event, non-event) pairs in which the event has the higher score. Higher is better.

    One exact state also gives AUC, Gini, KS, ROC, gains, lift and the confusion matrix, through
    `summary`. Scores are ranked as given, so probabilities, logits and credit scores all work.
    `preds` and `target` have the same shape `(N, ...)`, and labels are 0 or 1.

    Args:
        ignore_index: A label that marks entries to leave out.
        bin_width: Bins probabilities by `floor(p / bin_width)`, for a state of fixed size. The AUC is
            then off by at most `tie_rate / 2`.
        confidence: A level such as 0.95, for DeLong's interval of the AUC. Needs one score per row.
        drop_padding: Whether to leave out the rows that a distributed sampler repeats.
        **metric_kwargs: Options of `torchmetrics.Metric`, such as `process_group`.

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
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    _field = "concordance"

    def __init__(
        self,
        *,
        ignore_index: int | None = None,
        bin_width: float | None = None,
        confidence: float | None = None,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        scalars: dict[str, tuple[str, int | None]] = {name: (name, None) for name in LOGGED}
        super().__init__(accumulator_for(ignore_index, bin_width, confidence), scalars, drop_padding, **metric_kwargs)
