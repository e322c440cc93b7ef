"""The score table: the non-events and events at each distinct score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._shortcut import Replaceable
from torch_pccc._state.threads import map_on_threads, threads_for
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.rows import Rows

# Rows per thread below which the two classes are sorted one after the other.
_THREAD_WORK = 2**16


class Table(NamedTuple):
    """Ascending distinct scores along the last axis. Axis 0 of the other tensors is (non-events, events)."""

    scores: Tensor
    counts: Tensor  # int64
    weights: Tensor | None = None  # Σw; it and Σw² are None if every weight is 1
    squared_weights: Tensor | None = None

    @property
    def mass(self) -> Tensor:
        """The weights, or else the counts."""
        return self.counts if self.weights is None else self.weights

    @property
    def sums(self) -> list[Tensor]:
        """The tensors that have a value for each class and score."""
        return [tensor for tensor in self[1:] if tensor is not None]

    @property
    def nbytes(self) -> int:
        """The memory that this takes."""
        return self.scores.nbytes + sum(tensor.nbytes for tensor in self.sums)

    def with_weights(self) -> "Table":
        """Return the same table with its weights spelled out."""
        if self.weights is not None:
            return self
        return self._replace(weights=self.counts.double(), squared_weights=self.counts.double())

    def without_empty_columns(self) -> "Table":
        """Drop the scores that no row has. This reads their number from the device."""
        used = (self.counts[0] + self.counts[1]).nonzero()[:, 0]
        return Table(self.scores[used], *(tensor.gather(1, used.expand(2, -1)) for tensor in self.sums))


def column_for_each(rows: Rows) -> Table:
    """Return unsorted rows in the shape of a table, each in a column of its own."""
    counts = torch.stack([rows.marks < 0, rows.marks > 0]).long()
    if not rows.weighted:
        return Table(rows.scores, counts)
    weights = counts * rows.marks.abs()
    return Table(rows.scores, counts, weights, weights * weights)


def collapsed(unsorted: Table, order: Tensor | None = None) -> Table:
    """Sort and pool columns without reading from the device. The table keeps its length, and ends in empty columns."""
    order = unsorted.scores.argsort() if order is None else order
    scores = unsorted.scores.gather(-1, order) + 0  # adding 0 turns −0.0 into 0.0
    column = (scores != scores.roll(1, -1)).cumsum(-1)
    column = column - column[..., :1]
    sums = (
        torch.zeros_like(tensor).scatter_add_(-1, column.expand_as(tensor), tensor.gather(-1, order.expand_as(tensor)))
        for tensor in unsorted.sums
    )
    return Table(torch.zeros_like(scores).scatter_(-1, column, scores), *sums)


@Replaceable
def tabulate(rows: Rows) -> Table:
    """Return the table of the rows of one binary problem."""
    if not rows.scores.is_cpu:
        return collapsed(column_for_each(rows)).without_empty_columns()
    if rows.weighted:
        return placed(rows).table
    # Sorting the values of each class is several times as fast as ordering the rows, and leaves two runs to merge.
    scores, marks = rows.scores.numpy(), rows.marks.numpy()
    non_events, events = sorted_in_place([scores.compress(marks < 0), scores.compress(marks > 0)])
    both = np.concatenate([non_events, events])
    order = both.argsort(kind="stable")
    return _pooled(both.take(order), order >= len(non_events), None)[0]


@Replaceable
def table_in_one_go(batch: Batch, options: RankingOptions) -> Table | None:
    """Return `tabulate` of `mark` of a binary batch with no faults, if a kernel does both. The definition does not."""
    return None


class Placed(NamedTuple):
    """A table, with the rows that count in the order of their scores."""

    table: Table
    order: NDArray[np.int64]  # their indices
    marks: NDArray[Any]
    cells: NDArray[np.int64]  # their indices in the table's flattened counts


def placed(rows: Rows) -> Placed:
    """Return the table of some rows, and where each is in it."""
    scores, marks = rows.scores.cpu().numpy(), rows.marks.cpu().numpy()
    order = ascending_order(scores)
    if not marks.all():
        order = order[(marks != 0).take(order)]
    marks = marks.take(order)
    table, cells = _pooled(scores.take(order), marks > 0, marks if rows.weighted else None)
    return Placed(table, order, marks, cells)


def ascending_order(scores: NDArray[Any]) -> NDArray[np.int64]:
    """Return the indices that sort a vector."""
    if scores.dtype != np.float32 or not 2**12 < len(scores) < 2**32:
        return np.argsort(scores)
    # NumPy sorts values far faster than indices, so each index rides in the low half of an integer that sorts alike.
    bits = np.ascontiguousarray(scores).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(scores))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


def sorted_in_place(vectors: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """Sort the scores of two classes, side by side if both are many."""
    map_on_threads(np.ndarray.sort, vectors, threads_for(2 * min(map(len, vectors)), _THREAD_WORK))
    return vectors


@np.errstate(over="ignore")  # weights that large are refused when the table is read
def _pooled(scores: NDArray[Any], events: NDArray[Any], marks: NDArray[Any] | None) -> tuple[Table, NDArray[np.int64]]:
    """Return the table of sorted rows, and each row's index in its flattened counts."""
    is_first = np.ones(len(scores), bool)
    np.not_equal(scores[1:], scores[:-1], out=is_first[1:])
    distinct = scores.compress(is_first) + scores.dtype.type(0)  # adding 0 turns −0.0 into 0.0
    cells = events * len(distinct)
    cells += is_first.cumsum()
    cells -= 1

    def summed(values: NDArray[Any] | None) -> Tensor:
        sums = np.bincount(cells, values, 2 * len(distinct)).reshape(2, -1)
        return torch.from_numpy(sums if values is None else sums.astype(np.float64, copy=False))

    weights = () if marks is None else (summed(abs(marks)), summed(marks * marks))
    return Table(torch.from_numpy(distinct), summed(None), *weights), cells


@Replaceable
def merged(a: Table, b: Table) -> Table:
    """Return one table for two whose scores are both real or both integer."""
    if (a.weights is None) != (b.weights is None):
        a, b = a.with_weights(), b.with_weights()
    both = Table(*(torch.cat(pair, dim=-1) for pair in zip((a.scores, *a.sums), (b.scores, *b.sums), strict=True)))
    # NumPy's stable sort merges two sorted runs in linear time.
    order = torch.from_numpy(both.scores.numpy().argsort(kind="stable")) if both.scores.is_cpu else None
    return collapsed(both, order).without_empty_columns()


def merged_all(tables: Sequence[Table]) -> Table:
    """Merge tables in pairs, so that many ranks cost log(ranks) passes."""
    while len(tables) > 1:
        tables = [*tables[2:], merged(tables[0], tables[1])]
    return tables[0]


def on_one_scale(reals: Table, integers: Table) -> Table:
    """Merge a table of real scores with one of integers, in a type that holds both exactly."""
    if ((integers.scores >= -(2**53)) & (integers.scores <= 2**53)).all():
        return merged(reals, integers._replace(scores=integers.scores.double()))
    if ((reals.scores == reals.scores.round()) & (reals.scores.abs() < 2.0**63)).all():
        return merged(integers, reals._replace(scores=reals.scores.long()))
    raise ValueError(
        "`preds` mixed fractional scores with integers beyond 2**53, and no type holds both exactly. "
        "Give all batches one dtype."
    )
