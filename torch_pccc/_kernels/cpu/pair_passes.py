"""Fused passes that count the pairs of a table, or of each class against the rest."""

from typing import Any

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, kernel
from torch_pccc._kernels.cpu.memory import (
    Array,
    Pointer,
    advanced,
    gather,
    load,
    load_reals,
    load_some,
    pointer_to,
    store,
)
from torch_pccc._kernels.cpu.vectors import bits_of, converted, lanes, larger, largest, smaller, smallest, spread, where
from torch_pccc._kernels.cpu.vectors import total as sum_of

# Below this, float64 holds every count of pairs exactly.
EXACT_PAIRS = 2**53
# Columns of a table that are worked on at a time.
_STRETCH = 512
# Up to this many scores, comparing a vector with each is quicker than a search.
_FEW_BOUNDS = 16


@kernel
def totals(non_events: Array, events: Array) -> tuple[Any, Any]:
    """Return the weight of each class."""
    non_total = total = spread(events.dtype.type(0))
    for i in range(0, len(events), LANES):
        non_total += load_some(pointer_to(non_events), i, 1, len(events) - i)
        total += load_some(pointer_to(events), i, 1, len(events) - i)
    return sum_of(non_total), sum_of(total)


@kernel
def count_pairs(non_events: Array, events: Array, non_total: Any, total: Any) -> tuple[Any, ...]:
    """Return the fields of `Pairs`, for weights or for counts with fewer than `EXACT_PAIRS` pairs.

    The sums are taken in float64, since only AVX-512 multiplies and converts vectors of int64.
    """
    sums = _count_pairs(non_events, events, non_total * 1.0, total * 1.0, np.empty((2, _STRETCH + LANES)))
    concordant, discordant, tied, gap, precision, column = sums
    like = events.dtype.type
    return like(concordant), like(discordant), like(tied), like(gap), precision, total, non_total, column


@helper
def _count_pairs(non_events: Array, events: Array, non_total: float, total: float, scratch: Array) -> tuple[Any, ...]:
    """The scratch is an argument, since Numba would free its own array as soon as only pointers to it were left."""
    non_events_below, events_below = pointer_to(scratch[0]), pointer_to(scratch[1])
    concordant = discordant = tied = widest = widest_column = precision = spread(0.0)
    non_below = below = events.dtype.type(0)
    for start in range(0, len(events), _STRETCH):
        # Only the running sums must be made one at a time.
        length = min(_STRETCH, len(events) - start)
        given_non_events, given_events = pointer_to(non_events[start:]), pointer_to(events[start:])
        for i in range(length):
            non_events_below[i], events_below[i] = non_below, below
            non_below, below = non_below + given_non_events[i], below + given_events[i]
        for i in range(0, length, LANES):
            here, hits_here = load_reals(given_non_events, i, length - i), load_reals(given_events, i, length - i)
            lower, hits_lower = load_some(non_events_below, i, 1, length - i), load_some(events_below, i, 1, length - i)
            concordant, discordant = concordant + hits_here * lower, discordant + here * hits_lower
            tied += here * hits_here
            hits = total - hits_lower
            flagged = hits + (non_total - lower)
            precision += where(flagged > 0, hits_here * (hits / flagged), 0)
        for i in range(0, length, LANES):
            lower, hits_lower = load_some(non_events_below, i, 1, length - i), load_some(events_below, i, 1, length - i)
            gap = lower * total - hits_lower * non_total
            gap = where(lanes() < length - i, larger(gap, 0 - gap), -1)
            widest_column = where(gap >= widest, converted(lanes(), np.float64) + (start + i), widest_column)
            widest = larger(gap, widest)
    gap = largest(widest)
    column = int(largest(where(widest == gap, widest_column, 0)))
    return sum_of(concordant), sum_of(discordant), sum_of(tied), gap, sum_of(precision), column


@kernel
def events_by_class(scores: Array, places: Array) -> tuple[Array, Array]:
    """Return a row for each class that starts with its events' scores and ends in infinities, and their numbers."""
    classes, length = scores.shape
    starts = np.searchsorted(places, length * np.arange(classes + 1))
    numbers = starts[1:] - starts[:-1]
    events = np.full((classes, max(1, numbers.max())), np.inf, scores.dtype)
    for k in range(classes):
        for index in range(numbers[k]):
            events[k, index] = scores[k, places[starts[k] + index] - k * length]
    return events, numbers


@kernel
def pairs_between_events(
    scores: Array, marks: Array, bounds: Array, numbers: Array, sums: Array, precision: Array, thresholds: Array
) -> None:
    """Fill in each class's pairs and threshold. Its `bounds` start with its events' scores, sorted, and are changed."""
    mass = np.empty((2, 2 * bounds.shape[1] + 1), sums.dtype)
    places = np.empty(_STRETCH + LANES, np.int32)
    for k in range(len(scores)):
        distinct = _keep_distinct(bounds[k], numbers[k])
        columns = 2 * distinct + 1
        mass[:, :columns] = 0
        _pool(scores[k], marks[k], bounds[k], distinct, mass, places)
        if columns > 1 and mass[0, columns - 1] == 0:  # no score lies above the last event
            columns -= 1
        non_events, events = mass[0, :columns], mass[1, :columns]
        found = count_pairs(non_events, events, *totals(non_events, events))
        sums[0, k], sums[1, k], sums[2, k], sums[3, k], precision[k], sums[5, k], sums[6, k], column = found
        sums[7, k], thresholds[k] = column, _lowest_in(column, scores[k], marks[k], bounds[k])


@helper
def _keep_distinct(bounds: Array, number: int) -> int:
    distinct = min(1, number)
    for i in range(1, number):
        bounds[distinct] = bounds[i]
        distinct += bounds[distinct] != bounds[distinct - 1]
    return distinct


@helper
def _pool(scores: Array, marks: Array, bounds: Array, distinct: int, mass: Array, places: Array) -> None:
    """Add each row to its column: 2j + 1 if it equals bound j, and 2j if it lies in the gap below that."""
    own_bounds, table, column, side = pointer_to(bounds), pointer_to(mass), pointer_to(places), mass.shape[1]
    for start in range(0, len(scores), _STRETCH):
        length = min(_STRETCH, len(scores) - start)
        score, mark = advanced(pointer_to(scores), start), advanced(pointer_to(marks), start)
        _find_columns(score, length, own_bounds, distinct, column)
        for i in range(length):
            table[column[i] + side * (mark[i] > 0)] += abs(mark[i])


@helper
def _find_columns(score: Pointer, length: int, bounds: Pointer, distinct: int, column: Pointer) -> None:
    """Count the bounds below each score, by comparing it with a few evenly spaced ones and then by halving.

    Each step has a loop of its own, so that the processor can work on several vectors at once.
    """
    stride, last = 1, lanes() * 0 + max(0, distinct - 1)
    while stride * _FEW_BOUNDS < distinct:
        stride *= 2
    for i in range(0, length, LANES):
        values, below = load_some(score, i, 1, length - i), lanes() * 0
        for j in range(stride - 1, distinct, stride):
            below = where(values > bounds[j], below + stride, below)
        store(column, i, below)
    while stride > 1:
        stride //= 2
        for i in range(0, length, LANES):
            below = load(column, i)
            probe = below + (stride - 1)
            is_above = (probe < distinct) & (load_some(score, i, 1, length - i) > gather(bounds, smaller(probe, last)))
            store(column, i, where(is_above, below + stride, below))
    for i in range(0, length, LANES):
        below = load(column, i)
        is_equal = (below < distinct) & (load_some(score, i, 1, length - i) == gather(bounds, smaller(below, last)))
        store(column, i, where(is_equal, 2 * below + 1, 2 * below))


@helper
def _lowest_in(column: int, scores: Array, marks: Array, bounds: Array) -> Any:
    """Return the lowest score of a column, or NaN if no row counts."""
    if column % 2:
        return bounds[column // 2] + 0  # adding 0 turns −0.0 into 0.0
    floor, lowest, found = bounds[max(0, column // 2 - 1)], spread(scores.dtype.type(np.inf)), spread(False)
    for i in range(0, len(scores), LANES):
        score = load_some(pointer_to(scores), i, 1, len(scores) - i)
        is_candidate = (load_some(pointer_to(marks), i, 1, len(marks) - i) != 0) & (
            (score > floor) | spread(column == 0)
        )
        lowest, found = where(is_candidate & (score < lowest), score, lowest), found | is_candidate
    return smallest(lowest) + 0 if bits_of(found) else np.nan
