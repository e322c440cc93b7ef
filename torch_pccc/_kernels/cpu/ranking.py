"""Handing the rows and tables of one binary problem to the fused passes."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cpu import ranking_passes as passes
from torch_pccc._kernels.cpu.memory import Array
from torch_pccc._statistics.ranking.formulas import Pairs
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.rows import Marked, Rows
from torch_pccc._statistics.ranking.table import Table, ascending_order, sorted_in_place

_SCORES = (torch.float32, torch.float64, torch.int64)
_LABELS = (*_SCORES, torch.int32, torch.uint8, torch.bool)


def mark(batch: Batch, options: RankingOptions) -> Marked | None:
    """Mark a batch, unless it has rare types or faults."""
    scores = batch.preds.reshape(-1)
    if scores.dtype in (torch.bfloat16, torch.float16):
        scores = scores.float()
    if scores.dtype not in _SCORES or batch.target.dtype not in _LABELS:
        return None
    weights = None if batch.weight is None else _vector(batch.weight.double())
    marks = np.empty(scores.shape[0], np.int8 if weights is None else np.float64)
    ignore = options.rules.ignored_code
    if not passes.mark(
        _vector(scores), _vector(batch.target), weights, math.nan if ignore is None else ignore * 1.0, marks
    ):
        return None
    return Marked(Rows(scores, torch.from_numpy(marks)), None)


def tabulate(rows: Rows) -> Table:
    """Return the table of some rows."""
    scores, marks = _vector(rows.scores), _vector(rows.marks)
    if rows.weighted:
        order = ascending_order(scores)
        sorted_rows = scores.take(order), marks.take(order)
        del order
        table = [*_room(scores, len(scores)), np.empty((2, len(scores))), np.empty((2, len(scores)))]
        return _fitted(table, passes.pool_weighted(*sorted_rows, *table))
    non_events, events = sorted_in_place(passes.split(scores, marks))
    distinct, counts = _room(scores, len(non_events) + len(events))
    return _fitted([distinct, counts], passes.merge_classes(non_events, events, distinct, counts[0], counts[1]))


def merged(a: Table, b: Table) -> Table | None:
    """Merge two tables without weights whose scores have one dtype."""
    if a.weights is not None or b.weights is not None or a.scores.dtype != b.scores.dtype:
        return None
    first, second, *counts_of_both = map(_vector, (a.scores, b.scores, *a.counts, *b.counts))
    distinct, counts = _room(first, len(first) + len(second))
    used = passes.merge_tables(first, second, *counts_of_both, distinct, counts[0], counts[1])  # type: ignore[call-arg]
    return _fitted([distinct, counts], used)


def count_pairs(mass: Array) -> Pairs | None:
    """Sum over the pairs of one table, unless there are too many for int64."""
    non_total, total = mass.sum(1).tolist()
    if not non_total * total < (2**62 if mass.dtype.kind == "i" else math.inf):
        return None
    return Pairs(*passes.count_pairs(np.ascontiguousarray(mass[0]), np.ascontiguousarray(mass[1]), non_total, total))


def _vector(tensor: Tensor) -> Array:
    """Return a contiguous vector, since each other layout would cost a compilation."""
    return tensor.numpy().ravel()


def _room(like: Array, columns: int) -> tuple[Array, Array]:
    return np.empty(columns, like.dtype), np.empty((2, columns), np.int64)


def _fitted(table: list[Array], used: int) -> Table:
    mostly_empty = 2 * used < len(table[0])  # then a copy lets memory follow the distinct scores
    return Table(
        *(torch.from_numpy(array[..., :used].copy() if mostly_empty else array[..., :used]) for array in table)
    )
