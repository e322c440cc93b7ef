"""The standard error and limits of the AUC.

For independent rows this is DeLong, DeLong and Clarke-Pearson (1988). For clusters it is Obuchowski (1997), which adds
the moves of a cluster's rows before squaring and is the same where every cluster has one row.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_pccc._inference.limits import effective_units, quantile, share_limits, unseen
from torch_pccc._state.arithmetic import ratio
from torch_pccc._statistics.ranking.formulas import below
from torch_pccc._statistics.ranking.table import Placed, Table

type Vector = NDArray[np.float64]


class AucSpread(NamedTuple):
    """What the limits of an AUC are made from."""

    se: Any
    unseen: Any  # the fraction of the rarer class that the sample may have missed
    units: Any = math.inf  # their number, if they are clusters


class AucMoves(NamedTuple):
    """How far each unit moves an AUC."""

    by_class: Vector  # (non-events, events) × units
    weights: Vector  # of the same shape

    def minus(self, other: "AucMoves") -> "AucMoves":
        """Return the moves of the difference of two AUCs."""
        return self._replace(by_class=self.by_class - other.by_class)


def placements(table: Table) -> Vector:
    """Return how far one unit of weight in each cell of a table moves the AUC.

    That is the share of the other class which the score gets right, minus the AUC, over its own class's weight.
    """
    moves = table.mass.cpu().numpy().astype(np.float64)
    non_events, events = moves
    non_total, total = moves.sum(1)
    beaten, beating = (below(non_events) + non_events / 2) / non_total, 1 - (below(events) + events / 2) / total
    auc = (beaten * events).sum() / total
    moves[0], moves[1] = (beating - auc) / non_total, (beaten - auc) / total
    return moves


def spread_of_rows(table: Table) -> AucSpread:
    """Return the spread of an AUC whose rows are independent."""
    squares = (table.counts if table.squared_weights is None else table.squared_weights).cpu().numpy()
    variance = ((squares * placements(table) ** 2).sum(1) * _bessel(table.counts.sum(1).cpu().numpy())).sum()
    return AucSpread(np.sqrt(variance), _unseen(table.mass.sum(1).cpu().numpy(), squares.sum(1)))


def moves_of(found: Placed, unit_of_row: NDArray[np.int64], units: int) -> AucMoves:
    """Add up the moves of each unit's rows."""
    index = unit_of_row.take(found.order) + units * (found.marks > 0)
    weights = abs(found.marks).astype(np.float64)
    moves = weights * placements(found.table).take(found.cells)
    sums = (np.bincount(index, values, 2 * units).astype(np.float64, copy=False) for values in (moves, weights))
    return AucMoves(*(by_unit.reshape(2, units) for by_unit in sums))


class WeightedMoves:
    """The moves of a weighted mean of AUCs that share their units, such as a macro average."""

    def __init__(self) -> None:
        self._moves: Any = 0.0
        self._counted: Any = False
        self._correction = self._unseen = 0.0

    def add(self, moves: AucMoves, share: float = 1.0) -> "WeightedMoves":
        """Add one AUC with its share of the mean."""
        present = moves.weights > 0
        counted = present[0] | present[1]
        factors = np.sqrt(_bessel(present.sum(1)))
        if share < 1:  # a class with one event has no variance of its own, and must not void the mean's
            factors = np.nan_to_num(factors, nan=1)
        self._moves = self._moves + share * (factors[0] * moves.by_class[0] + factors[1] * moves.by_class[1])
        # Each class's squares are corrected by its own number of units, and their products by the number of all.
        products = (moves.by_class[0] * moves.by_class[1]).sum()
        self._correction += 2 * share**2 * (_bessel(counted.sum()) - factors.prod()) * products
        self._counted = self._counted | counted
        self._unseen = max(self._unseen, share * _unseen(moves.weights.sum(1), (moves.weights**2).sum(1)))
        return self

    def add_moves_of_shares(self, moves: Vector) -> None:
        """Add how far each unit moves the mean by changing the shares themselves."""
        self._moves = self._moves + moves

    def effective_units(self) -> Any:
        """Return the number of units that the variance of the mean effectively rests on."""
        return effective_units(np.atleast_1d(self._moves), np.sum(self._counted))

    def spread(self, rows: int) -> AucSpread:
        """Return the spread of the mean, given how many rows the units hold."""
        units = np.sum(self._counted)
        se = np.sqrt(np.maximum(np.sum(self._moves**2) + self._correction, 0))
        return AucSpread(se, self._unseen, units if 1 < units < rows else math.inf)


def interval(auc: Any, tie_rate: Any, spread: AucSpread, level: float) -> dict[str, Any]:
    """Return the standard errors and limits of the AUC and of Gini, which is 2·AUC − 1."""
    se = np.where(np.isnan(auc), np.nan, spread.se)
    # Where most pairs tie, as under hard predictions of a rare event, a sample may show no hit and no variance at all.
    unseen_high = spread.unseen * np.fmax(1, 3 * tie_rate)
    low, high = share_limits(auc, se, spread.unseen, unseen_high, quantile(level, spread.units))
    return {
        "auc_se": se,
        "auc_low": low,
        "auc_high": high,
        "gini_se": 2 * se,
        "gini_low": 2 * low - 1,
        "gini_high": 2 * high - 1,
    }


def _unseen(weights: Any, squared_weights: Any) -> Any:
    """Suppose that a quarter of a case of the rarer class was missed. Uneven weights make a class rarer."""
    return unseen(np.float64(1 / 4), (weights * 1.0 * weights / squared_weights).min())


def _bessel(units: Any) -> Any:
    """Return m / (m − 1), or NaN where there are too few units for a variance."""
    return ratio(units, units - 1, units > 1)
