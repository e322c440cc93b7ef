"""What happens at each threshold of one binary problem: the curves, the confusion matrix and net benefit."""

import bisect
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_pccc._input.faults import HIGHEST, LOWEST

type Vector = NDArray[Any]


class Thresholds(NamedTuple):
    """Ascending distinct scores, with the weight of (non-events, events) at each."""

    scores: Vector
    mass: Vector
    bin_width: float | None
    are_logits: bool

    def above(self) -> Vector:
        """Return the running weight of each class from the highest score down, starting at 0."""
        above = np.zeros((2, len(self.scores) + 1), self.mass.dtype)
        np.cumsum(self.mass[:, ::-1], axis=1, out=above[:, 1:])
        return above

    def columns_below(self, threshold: Any) -> int:
        """Return how many scores lie below a threshold, compared exactly."""
        bound = threshold.item() if hasattr(threshold, "item") else threshold
        if self.bin_width is not None and 0 < bound <= 1:
            edge = round(bound / self.bin_width)
            if not math.isclose(bound, edge * self.bin_width, rel_tol=1e-7):
                raise ValueError(f"`threshold` must be a multiple of `bin_width` ({self.bin_width}), got {bound}.")
            bound = edge * self.bin_width
        return bisect.bisect_left(self.scores, bound, key=lambda score: score.item())

    def roc(self) -> tuple[Vector, Vector, Vector]:
        """Return false and true positive rates, and their thresholds, from the highest down."""
        above, scores = self.above(), exported(self.scores[::-1])
        false, true = above / above[:, -1:]
        top = np.iinfo(np.int64).max if scores.dtype.kind == "i" else np.inf
        return false, true, np.concatenate([[top], scores])

    def precision_recall(self) -> tuple[Vector, Vector, Vector]:
        """Return precisions, recalls and their thresholds, from the lowest up. A last point is (1, 0)."""
        false, true = self.above()[:, ::-1]
        return np.append(true[:-1] / (true + false)[:-1], 1), true / true[0], exported(self.scores)

    def confusion(self, threshold: Any) -> Vector:
        """Return [[tn, fp], [fn, tp]]."""
        halves = np.split(self.mass, [self.columns_below(threshold)], axis=1)
        return np.stack([half.sum(1) for half in halves], axis=1)

    def net_benefit(self, risks: Vector) -> tuple[Vector, Vector]:
        """Return the net benefit of treating the rows at or above each risk, and that of treating all."""
        if not ((risks >= 0) & (risks < 1)).all():
            raise ValueError("`thresholds` must be risks, from 0 up to but not including 1.")
        if len(self.scores) and not self.are_logits and (self.scores[0] < LOWEST or self.scores[-1] > HIGHEST):
            raise ValueError("Net benefit needs scores that are probabilities. For logits, pass `from_logits=True`.")
        odds, above = risks / (1 - risks), self.above()
        bounds = np.log(odds) if self.are_logits else risks
        treated = np.array([len(self.scores) - self.columns_below(bound) for bound in bounds.flat], np.int64)
        false, true = above[:, treated.reshape(risks.shape)] / above[:, -1].sum()
        non_events, events = above[:, -1] / above[:, -1].sum()
        return true - false * odds, events - non_events * odds


def exported(scores: Vector) -> Vector:
    """Return sorted scores as float64, unless they are integers that it cannot hold."""
    large = scores.dtype.kind == "i" and len(scores) and max(abs(int(scores[0])), abs(int(scores[-1]))) > 2**53
    return scores.astype(np.int64 if large else np.float64)
