"""The record of `Concordance`."""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _text
from torch_pccc._arrays import Array
from torch_pccc._inputs import checked_integer
from torch_pccc._plain import Plain
from torch_pccc._ranking import charts
from torch_pccc._ranking.charts import Chart
from torch_pccc._ranking.gains import Gains, gains_table

_quietly = np.errstate(invalid="ignore", divide="ignore")  # a missing class gives NaN


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Plain):
    """How well scores rank events above non-events.

    A pair is one event and one non-event. Pair counts are integers of any size, or with weights the
    float sums of w_i·w_j. Statistics are float64 tensors, and NaN if a class is missing.

    Attributes:
        concordant: Pairs in which the event has the higher score.
        discordant: Pairs in which it has the lower score.
        tied: Pairs with equal scores.
        pairs: All pairs.
        count: The rows that were counted.
        concordance: `concordant` / `pairs`.
        discordance: `discordant` / `pairs`.
        tie_rate: `tied` / `pairs`.
        auc: The area under the ROC curve, or c-statistic: `concordance` + `tie_rate` / 2.
        gini: Somers' D: `concordance` − `discordance`, or 2·`auc` − 1.
        gamma: Goodman and Kruskal's: (`concordant` − `discordant`) / untied pairs.
        tau_a: Kendall's: (`concordant` − `discordant`) / all pairs of rows.
        ks: The largest gap between the two classes' score distributions.
        ks_threshold: The highest score at which `score >= threshold` opens that gap.
        auc_se: DeLong's standard error. This and the limits are None without `confidence`.
        auc_low: The lower confidence limit of `auc`.
        auc_high: The upper confidence limit of `auc`.
    """

    concordant: int | float
    discordant: int | float
    tied: int | float
    pairs: int | float
    count: int
    concordance: Tensor
    discordance: Tensor
    tie_rate: Tensor
    auc: Tensor
    gini: Tensor
    gamma: Tensor
    tau_a: Tensor
    ks: Tensor
    ks_threshold: Tensor
    _scores: Array  # ascending
    _weights: Array  # of non-events and events at each
    _bin_width: float | None
    auc_se: Tensor | None = None
    auc_low: Tensor | None = None
    auc_high: Tensor | None = None

    def __repr__(self) -> str:
        counts = ("count", "pairs", "concordant", "discordant", "tied")
        shares = ("concordance", "discordance", "tie_rate", "auc", "gini", "gamma", "tau_a", "ks", "ks_threshold")
        return _text.with_limits(self, counts + shares)

    def _above(self) -> Array:
        """Return the running weight of each class from the highest score down, starting at 0."""
        above = np.zeros((2, len(self._scores) + 1), self._weights.dtype)
        np.cumsum(self._weights[:, ::-1], axis=1, out=above[:, 1:])
        return above

    def _column(self, threshold: float | Tensor) -> int:
        """Return how many scores lie below the threshold, compared exactly."""
        bound = threshold.item() if hasattr(threshold, "item") else threshold
        if self._bin_width is not None and 0 < bound <= 1:
            edge = round(bound / self._bin_width)
            if not math.isclose(bound, edge * self._bin_width, rel_tol=1e-7):
                raise ValueError(f"`threshold` must be a multiple of `bin_width` ({self._bin_width}), got {bound}.")
            bound = edge * self._bin_width
        return bisect.bisect_left(self._scores, bound, key=lambda score: score.item())

    @_quietly
    def roc(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return false positive rates, true positive rates and thresholds, from (0, 0) to (1, 1).

        There is a point for each distinct score, after a first whose threshold is above them all.
        """
        above, scores = self._above(), exported(self._scores[::-1])
        false, true = torch.from_numpy(above / above[:, -1:])
        top = np.iinfo(np.int64).max if scores.dtype.kind == "i" else np.inf
        return false, true, torch.from_numpy(np.concatenate([[top], scores]))

    def confusion(self, threshold: float | Tensor) -> Tensor:
        """Return `[[tn, fp], [fn, tp]]` with `score >= threshold` as the event: counts, or sums of weights."""
        if threshold != threshold and not self.ks.isnan():
            raise ValueError("`threshold` must be a number, got NaN.")
        halves = np.split(self._weights, [self._column(threshold)], axis=1)
        counts = torch.from_numpy(np.stack([half.sum(1) for half in halves], axis=1))
        return counts if self.pairs == self.pairs else counts * math.nan

    @_quietly
    def gains(self, groups: int = 10) -> Gains:
        """Return the gains table for groups of equal size, with the highest scores first.

        The columns are `group`, `min_score`, `max_score`, `count`, `events`, `non_events`, `event_rate`,
        `population`, `gain`, `lift`, `cumulative_lift` and `ks`. A score that straddles a boundary is
        shared pro rata, so counts may be fractional.
        """
        scores = exported(self._scores[::-1]) if len(self._scores) else np.array([np.nan])
        return gains_table(scores, self._above(), checked_integer("groups", groups, least=1))

    @_quietly
    def plot_roc(self, ax: Any = None, *, label: str | None = None) -> Chart:
        """Draw the ROC curve with its AUC, and return the figure and axes."""
        limits = "" if self.auc_low is None else f" ({self.auc_low:.3f} to {self.auc_high:.3f})"
        return charts.roc(self._above(), f"AUC {self.auc:.3f}{limits}, Gini {self.gini:.3f}", label, ax)

    @_quietly
    def plot_gains(self, groups: int = 10, ax: Any = None, *, label: str | None = None) -> Chart:
        """Draw the cumulative gains with the first group marked, and return the figure and axes."""
        table = self.gains(groups)
        return charts.gains(self._above(), table["population"][0], table["gain"][0], label, ax)

    def plot_lift(self, groups: int = 10, ax: Any = None, *, label: str | None = None) -> Chart:
        """Draw the lift of each group and the cumulative lift, and return the figure and axes."""
        table = self.gains(groups)
        return charts.lift(table["population"], table["lift"], table["cumulative_lift"], label, ax)

    @_quietly
    def plot_ks(self, ax: Any = None, *, label: str | None = None) -> Chart:
        """Draw both classes' distributions and their widest gap, and return the figure and axes."""
        column = len(self._scores) - self._column(self.ks_threshold)
        return charts.ks(self._above(), column, f"KS {self.ks:.3f} at score {self.ks_threshold:.4g}", label, ax)

    @_quietly
    def plot_confusion(self, threshold: float | Tensor = 0.5, ax: Any = None) -> Chart:
        """Draw the confusion matrix at a threshold, and return the figure and axes."""
        return charts.confusion(self.confusion(threshold).numpy(), float(threshold), ax)


def exported(scores: Array) -> Array:
    """Return sorted scores as float64, unless they are integers that it cannot hold."""
    large = scores.dtype.kind == "i" and len(scores) and max(abs(int(scores[0])), abs(int(scores[-1]))) > 2**53
    return scores.astype(np.int64 if large else np.float64)
