"""Fused passes that make and merge the tables of one binary problem.

The loops avoid branches on the data, which a processor cannot predict when the classes interleave.
"""

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, kernel
from torch_pccc._kernels.cpu.memory import Array, Pointer, load, pointer_to, store
from torch_pccc._kernels.cpu.vectors import all_of, lane


@kernel
def mark(scores: Array, labels: Array, weights: Array | None, ignore: float, marks: Array) -> bool:
    """Fill in the marks. Return whether each row is ignored or has a score, a label of 0 or 1 and a sound weight."""
    fine = True
    for i in range(len(marks)):
        label = np.float64(labels[i])
        counts = label != ignore
        weight = 1 if weights is None else weights[i]
        marks[i] = (weight if label == 1 else -weight) if counts else 0
        is_sound = ((label == 0) | (label == 1)) & (scores[i] == scores[i]) & (weight >= 0) & (weight < np.inf)
        fine &= (not counts) | is_sound
    return fine


@kernel
def split(scores: Array, marks: Array) -> tuple[Array, Array]:
    """Return the scores of the non-events and of the events."""
    total = 0
    for i in range(len(marks)):
        total += marks[i] < 0
    both = np.empty(len(marks) + 2, scores.dtype)  # each class has a spare slot for the unwanted write
    low, high = np.uint64(0), np.uint64(total + 1)  # unsigned, so that indexing needs no test for negatives
    for i in range(len(marks)):
        both[low] = both[high] = scores[i]
        low += np.uint64(marks[i] < 0)
        high += np.uint64(marks[i] > 0)
    return both[:total], both[total + 1 : high]


@kernel
def merge_classes(first: Array, second: Array, scores: Array, non_events: Array, events: Array) -> int:
    """Tabulate the sorted scores of two classes, and return the number of columns used."""
    if len(scores) == 0:
        return 0
    zero, one, end_i, end_j = np.uint64(0), np.uint64(1), np.uint64(len(first)), np.uint64(len(second))
    i = j = zero
    while i < end_i and j < end_j:
        a, b = first[i], second[j]
        event = np.uint64(b < a)
        scores[i + j], events[i + j] = b if b < a else a, event
        i, j = i + one - event, j + event
        if i < end_i and j < end_j:  # each step waits for the last, so work from both ends at once
            a, b, last = first[end_i - one], second[end_j - one], end_i + end_j - one
            event = np.uint64(b > a)
            scores[last], events[last] = b if b > a else a, event
            end_i, end_j = end_i - one + event, end_j - event
    for k in range(i, end_i):
        scores[k + j], events[k + j] = first[k], 0
    for k in range(j, end_j):
        scores[i + k], events[i + k] = second[k], 1

    return _pool_equal_scores(pointer_to(scores), pointer_to(non_events), pointer_to(events), len(scores))


@helper
def _pool_equal_scores(scores: Pointer, non_events: Pointer, events: Pointer, length: int) -> int:
    """Turn sorted rows, whose `events` are 0 or 1, into columns in place. Return their number."""
    column, rows, hits, previous = 0, 1, events[0], scores[0]
    scores[0], non_events[0] = previous + 0, 1 - hits  # adding 0 turns −0.0 into 0.0
    for start in range(1, length, LANES):
        if start + LANES < length:
            values = load(scores, start)
            if scores[start] != previous and all_of(values != load(scores, start + 1)):  # most real scores are distinct
                labels = load(events, start)
                store(scores, column + 1, values + 0)
                store(events, column + 1, labels)
                store(non_events, column + 1, 1 - labels)
                column, rows, hits, previous = column + LANES, 1, lane(labels, LANES - 1), lane(values, LANES - 1)
                continue
        for k in range(start, min(start + LANES, length)):
            value = scores[k]
            fresh = int(value != previous)
            carried = fresh - 1  # all bits set within a run of equal scores
            column, rows, hits = column + fresh, (rows & carried) + 1, (hits & carried) + events[k]
            scores[column], non_events[column], events[column], previous = value + 0, rows - hits, hits, value
    return column + 1


@kernel
def pool_weighted(values: Array, marks: Array, scores: Array, counts: Array, weights: Array, squares: Array) -> int:
    """Tabulate sorted rows, and return the number of columns used."""
    used = 0
    for i in range(len(values)):
        if marks[i] != 0:
            if used == 0 or values[i] != scores[used - 1]:
                scores[used] = values[i] + 0
                for side in range(2):
                    counts[side, used], weights[side, used], squares[side, used] = 0, 0, 0
                used += 1
            side, weight = int(marks[i] > 0), abs(marks[i])
            counts[side, used - 1] += 1
            weights[side, used - 1] += weight
            squares[side, used - 1] += weight * weight
    return used


@kernel
def merge_tables(
    first: Array, second: Array, non_a: Array, events_a: Array, non_b: Array, events_b: Array,
    scores: Array, non_events: Array, events: Array,
) -> int:  # fmt: skip
    """Merge two tables, and return the number of columns used."""
    i = j = column = np.uint64(0)
    while i < len(first) and j < len(second):
        a, b = first[i] <= second[j], second[j] <= first[i]
        scores[column] = min(first[i], second[j])
        non_events[column] = a * non_a[i] + b * non_b[j]
        events[column] = a * events_a[i] + b * events_b[j]
        i, j, column = i + np.uint64(a), j + np.uint64(b), column + np.uint64(1)
    used = np.int64(column)
    for k in range(np.int64(i), len(first)):
        scores[used], non_events[used], events[used] = first[k], non_a[k], events_a[k]
        used += 1
    for k in range(np.int64(j), len(second)):
        scores[used], non_events[used], events[used] = second[k], non_b[k], events_b[k]
        used += 1
    return int(used)
