"""Handing the rows and tables of the ranking statistics to the fused passes."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._kernels.cpu import class_marks, pair_passes, table_passes, team
from torch_pccc._kernels.cpu.compiler import LANES
from torch_pccc._kernels.cpu.memory import Array
from torch_pccc._kernels.cpu.plan import Plan, Tiling, readable_walk, width_by_class
from torch_pccc._kernels.cpu.tiles import in_whole_vectors
from torch_pccc._kernels.walk import Form, forms_of
from torch_pccc._state.fields import Fields
from torch_pccc._statistics.ranking.formulas import Pairs
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.rows import Marked, Rows, integer_scale
from torch_pccc._statistics.ranking.table import Table, ascending_order, sorted_in_place

_SCORES = (torch.float32, torch.float64, torch.int64)
_LABELS = (*_SCORES, torch.int32, torch.uint8, torch.bool)


def mark(batch: Batch, options: RankingOptions) -> Marked | None:
    """Mark a batch, unless it has rare types or faults."""
    if not options.binary:
        return mark_whole_input(batch, options)
    marked = _marked(batch, options)
    if marked is None:
        return None
    scores = batch.preds.reshape(-1) if batch.preds.dtype in _SCORES else torch.from_numpy(marked[0])
    return Marked(Rows(scores, torch.from_numpy(marked[1])), None)


def table_in_one_go(batch: Batch, options: RankingOptions) -> Table | None:
    """Return the table of a binary batch, unless it has rare types or faults."""
    marked = _marked(batch, options)
    return None if marked is None else _table(*marked)


def _marked(batch: Batch, options: RankingOptions) -> tuple[Array, Array] | None:
    _, preds, target, weight, _ = batch
    if preds.dtype in (torch.bfloat16, torch.float16):
        preds = preds.float()
    if preds.dtype not in _SCORES or target.dtype not in _LABELS:
        return None
    scores, weights = _vector(preds), None if weight is None else _vector(weight.double())
    marks = np.empty(len(scores), np.int8 if weights is None else np.float64)
    ignore = math.nan if options.rules.ignored_code is None else options.rules.ignored_code * 1.0
    return (scores, marks) if table_passes.mark(scores, _vector(target), weights, ignore, marks) else None


def mark_whole_input(batch: Batch, options: RankingOptions) -> Marked | None:
    """Mark multiclass input, unless its layout does not fit or it has faults."""
    planned = _plan_of_marks(options.rules, forms_of(batch))
    if planned is None:
        return None
    plan, score_type, mark_type = planned
    size, classes = batch.size, batch.coding.classes
    memory = np.empty(_padded_bytes(size, score_type) + size * mark_type.itemsize, np.uint8)
    if not plan.add(torch.from_numpy(memory), batch.preds, batch.target, batch.weight):
        return None
    scores, marks = memory[: size * score_type.itemsize], memory[_padded_bytes(size, score_type) :]
    by_class = scores.view(score_type).reshape(classes, -1), marks.view(mark_type).reshape(classes, -1)
    return Marked(Rows(*map(torch.from_numpy, by_class)), None)


@functools.lru_cache(maxsize=1024)
def _plan_of_marks(rules: Rules, forms: tuple[Form, ...]) -> tuple[Plan, np.dtype[Any], np.dtype[Any]] | None:
    (shape, _, dtype), walk = forms[0], readable_walk(forms)
    # The result has the positions of each row together, so the rows must be the outer loop or the only one.
    if walk is None or (walk.outers > 1 and walk.inners != shape[2:].numel()):
        return None
    score_type = np.dtype(np.float64 if rules.from_logits or dtype == torch.float64 else np.float32)
    classes, width = shape[1], width_by_class(walk, shape[1])
    lines = class_marks.LINES * in_whole_vectors(width) + classes * LANES
    tiling = Tiling(
        team.CLASS_MARKS, width, False, lines, classes * in_whole_vectors(width), work_of_a_position=4 * classes
    )
    own = {"positions": walk.outers * walk.inners, "at_marks": _padded_bytes(shape.numel(), score_type)}
    plan = Plan(tiling, rules, Fields({}), forms, walk, integer_scale=integer_scale(classes), **own)
    return plan, score_type, np.dtype(np.float64 if len(forms) > 2 else np.int8)


def _padded_bytes(size: int, dtype: np.dtype[Any]) -> int:
    return in_whole_vectors(size) * dtype.itemsize


def pairs_between_events(scores: Array, marks: Array, places: Array) -> list[Array] | None:
    """Count each class's pairs, by finding every row's place among that class's events."""
    if scores.shape[1] * len(places) >= pair_passes.EXACT_PAIRS:
        return None
    bounds, numbers = pair_passes.events_by_class(scores, places)
    bounds.sort()
    sums = np.empty((len(Pairs._fields), len(scores)), np.float64 if marks.dtype.kind == "f" else np.int64)
    precision, thresholds = np.empty(len(scores)), np.empty(len(scores), scores.dtype)
    pair_passes.pairs_between_events(scores, marks, bounds, numbers, sums, precision, thresholds)
    return [*Pairs(*sums)._replace(precision=precision, column=sums[-1].astype(np.int64)), thresholds]


def tabulate(rows: Rows) -> Table:
    """Return the table of some rows."""
    return _table(_vector(rows.scores), _vector(rows.marks))


def _table(scores: Array, marks: Array) -> Table:
    if marks.dtype.kind == "f":
        order = ascending_order(scores)
        sorted_rows = scores.take(order), marks.take(order)
        del order
        table = [*_room(scores, len(scores)), np.empty((2, len(scores))), np.empty((2, len(scores)))]
        return _fitted(table, table_passes.pool_weighted(*sorted_rows, *table))
    non_events, events = sorted_in_place(table_passes.split(scores, marks))
    distinct, counts = _room(scores, len(non_events) + len(events))
    return _fitted([distinct, counts], table_passes.merge_classes(non_events, events, distinct, counts[0], counts[1]))


def merged(a: Table, b: Table) -> Table | None:
    """Merge two tables without weights whose scores have one dtype."""
    if a.weights is not None or b.weights is not None or a.scores.dtype != b.scores.dtype:
        return None
    first, second, *counts_of_both = map(_vector, (a.scores, b.scores, *a.counts, *b.counts))
    distinct, counts = _room(first, len(first) + len(second))
    used = table_passes.merge_tables(first, second, *counts_of_both, distinct, counts[0], counts[1])  # type: ignore[call-arg]
    return _fitted([distinct, counts], used)


def count_pairs(mass: Array) -> Pairs | None:
    """Sum over the pairs of one table, unless there are too many to count exactly."""
    non_events, events = np.ascontiguousarray(mass[0]), np.ascontiguousarray(mass[1])
    non_total, total = pair_passes.totals(non_events, events)
    if not non_total * total < (pair_passes.EXACT_PAIRS if mass.dtype.kind == "i" else math.inf):
        return None
    return Pairs(*pair_passes.count_pairs(non_events, events, non_total, total))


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
