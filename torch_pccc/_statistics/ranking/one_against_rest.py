"""The pairs of every class against the rest, without a full table for each.

Between two events of a class, the order of the non-events does not matter. So where events are few, all the scores
between them are pooled into one column, and many classes are read at once.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_pccc._input.values import as_real
from torch_pccc._shortcut import Replaceable
from torch_pccc._state.threads import map_on_threads, threads_for
from torch_pccc._statistics.ranking.formulas import Pairs, count_pairs
from torch_pccc._statistics.ranking.rows import Rows
from torch_pccc._statistics.ranking.table import tabulate

# Scores in one group of classes, which should stay in the cache.
_GROUP = 2**18
# A class's full table is the quicker way once it has more events than one of these numbers, at more than that share of
# the rows. The second is where its events outgrow the cache.
_DENSE = ((2**10, 1 / 8), (2**14, 1 / 24))
# A table with weights takes a far slower sort.
_DENSE_WITH_WEIGHTS = ((2**13, 1 / 8), (2**14, 1 / 24))

type Matrix = NDArray[Any]


def pairs_by_class(rows: Rows) -> tuple[Pairs, Matrix]:
    """Return each class's pairs, and the score of the column at which its gap is widest."""
    rows = Rows(as_real(rows.scores.cpu()), rows.marks.cpu())
    classes, length = rows.scores.shape
    if not length:
        return count_pairs(np.zeros((2, classes, 1), np.int64)), np.full(classes, np.nan)
    threads = threads_for(classes * length, _GROUP)
    number = min(classes, threads * math.ceil(classes * length / _GROUP / threads))  # equally many for each thread
    if number == 1:
        *sums, thresholds = _of_group(rows)
    else:
        groups = [Rows(*group) for group in zip(*(tensor.tensor_split(number) for tensor in rows), strict=True)]
        found = map_on_threads(_of_group, groups, threads)
        *sums, thresholds = (np.concatenate(column) for column in zip(*found, strict=True))
    return Pairs(*sums), thresholds


def _of_group(rows: Rows) -> list[Matrix]:
    scores, marks = rows.scores.contiguous().numpy(), rows.marks.contiguous().numpy()
    places = np.flatnonzero(marks > 0)
    limits = _DENSE_WITH_WEIGHTS if rows.weighted else _DENSE
    if any(len(places) > max(events * len(marks), share * marks.size) for events, share in limits):
        each = (_of_one_class(Rows(*map(torch.from_numpy, pair))) for pair in zip(scores, marks, strict=True))
        return [np.array(column) for column in zip(*each, strict=True)]
    return pairs_between_events(scores, marks, places)


@Replaceable
def pairs_between_events(scores: Matrix, marks: Matrix, places: Matrix) -> list[Matrix]:
    """Return the fields of `Pairs` and the thresholds, given the places of the events in the flattened matrices."""
    mass, lowest_scores = _pooled_between_events(scores, marks, places)
    pairs = count_pairs(mass)
    return [*pairs, lowest_scores[np.arange(len(mass[0])), pairs.column]]


def _events_by_class(scores: Matrix, marks: Matrix, places: Matrix) -> tuple[Matrix, Matrix]:
    """Return each class's events at the left of its row, and then scores that sort last and have no mark."""
    classes, length = scores.shape
    owner = places // length
    number = np.bincount(owner, minlength=classes)
    slot = np.arange(len(places)) - (number.cumsum() - number)[owner]
    event_scores = np.full((classes, int(number.max(initial=1))), math.inf, scores.dtype)
    event_marks = np.zeros(event_scores.shape, marks.dtype)
    event_scores[owner, slot], event_marks[owner, slot] = scores.take(places), marks.take(places)
    return event_scores, event_marks


def _of_one_class(rows: Rows) -> tuple[Any, ...]:
    table = tabulate(rows)
    if not len(table.scores):
        return *count_pairs(np.zeros((2, 1), np.int64)), np.nan
    pairs = count_pairs(table.mass.numpy())
    return *pairs, table.scores[pairs.column].item()


def _pooled_between_events(scores: Matrix, marks: Matrix, places: Matrix) -> tuple[Matrix, Matrix]:
    """Return the mass of tables whose columns alternate between a gap and an event, and each column's lowest score."""
    event_scores, event_marks = _events_by_class(scores, marks, places)
    events = _Sorted(event_scores, event_marks)

    other_marks = marks.copy()
    other_marks.put(places, 0)
    non_events = _Sorted(scores, other_marks)

    # A column starts at each event's score and just above it. Equal events leave empty columns.
    is_repeat = np.zeros(event_scores.shape, bool)
    is_repeat[:, 1:] = events.scores[:, 1:] == events.scores[:, :-1]
    starts = [side.starts(events.scores, is_repeat) for side in (non_events, events)]
    mass = np.stack(
        [np.diff(side.weight_below(start)) for side, start in zip((non_events, events), starts, strict=True)]
    )
    lowest = [side.score_at(start[:, :-1]) for side, start in zip((non_events, events), starts, strict=True)]
    # Past its last row a table has only empty columns, which then stand for its highest score.
    return mass, np.fmax.accumulate(np.fmin(*lowest), axis=1)


class _Sorted:
    """The scores with a mark, in ascending order along each row of a matrix, and then infinities."""

    def __init__(self, scores: Matrix, marks: Matrix) -> None:
        unmarked = marks == 0
        self.number = scores.shape[1] - np.count_nonzero(unmarked, axis=1)[:, None]
        self._running: Matrix | None = None
        if marks.dtype.kind == "f":
            order = np.argsort(np.where(unmarked, np.nan, scores))
            self._running = np.zeros((len(scores), scores.shape[1] + 1))
            np.cumsum(np.take_along_axis(abs(marks), order, 1), axis=1, out=self._running[:, 1:])
        self.scores = scores.copy()
        np.copyto(self.scores, math.inf, where=unmarked)
        self.scores.sort()

    def starts(self, bounds: Matrix, is_repeat: Matrix) -> Matrix:
        """Return where each column starts among these scores, and then where the last one ends."""
        scores, queries = torch.from_numpy(self.scores), torch.from_numpy(bounds)
        at, above = (torch.searchsorted(scores, queries, right=right).numpy() for right in (False, True))
        starts = np.zeros((len(bounds), 2 * bounds.shape[1] + 2), np.int64)
        starts[:, 1:-1:2], starts[:, 2:-1:2], starts[:, -1:] = np.where(is_repeat, above, at), above, self.number
        return np.asarray(np.minimum(starts, self.number))

    def weight_below(self, places: Matrix) -> Matrix:
        """Return the weight of the scores before each place."""
        return places if self._running is None else np.take_along_axis(self._running, places, 1)

    def score_at(self, places: Matrix) -> Matrix:
        """Return the score at each place, or NaN past the last one."""
        found = np.take_along_axis(self.scores, np.minimum(places, self.scores.shape[1] - 1), 1)
        return np.where(places < self.number, found, np.nan)
