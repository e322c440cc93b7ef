"""The fused pass of `rows.mark` for multiclass input with class indices.

Its "state" is the memory of the result: the scores of each class, and after them the marks of each class.
"""

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, inlined
from torch_pccc._kernels.cpu.job import Job
from torch_pccc._kernels.cpu.memory import Pointer, load, pointer, pointer_like, store_some
from torch_pccc._kernels.cpu.tiles import (
    Inputs,
    Tile,
    in_whole_vectors,
    is_distribution,
    line,
    read_class_indices,
    read_classes,
    tile_of,
)
from torch_pccc._kernels.cpu.vector_math import exp, log, log1p
from torch_pccc._kernels.cpu.vectors import all_of, converted, larger, smaller, spread, where

LINES = 2


@inlined
def class_marks(job: Job, inputs: Inputs, first_tile: int, last_tile: int, lines: Pointer, values: Pointer) -> bool:
    """Write the scores and marks of some tiles."""
    y, w = line(job, lines, 0), line(job, lines, 1)
    for index in range(first_tile, last_tile):
        tile = tile_of(job, index)
        if not read_class_indices(job, inputs, tile, y, w)[0]:
            return False
        read_classes(job, inputs, tile, values)
        if inputs.logits:
            fine = _write_log_odds(job, tile, w, values, line(job, lines, LINES))
        else:
            fine = _write_probabilities(job, tile, w, values)
        if not fine:
            return False
        _write_marks(job, inputs, tile, y, w)
    return True


@helper
def _write_probabilities(job: Job, tile: Tile, w: Pointer, values: Pointer) -> bool:
    scores, start = pointer_like(job.state, values), tile.outer * job.inners + tile.inner
    pitch, fine = in_whole_vectors(job.width), spread(True)
    for i in range(0, tile.length, LANES):
        least = most = load(values, i)
        summed = spread(0.0)
        for k in range(job.classes):
            value = load(values, k * pitch + i)
            least, most, summed = smaller(value, least), larger(value, most), summed + converted(value, np.float64)
        is_sound = is_distribution(job, converted(least, np.float64), converted(most, np.float64), summed)
        fine &= is_sound | (load(w, i) == 0)
    for k in range(job.classes):
        for i in range(0, tile.length, LANES):
            value = where(load(w, i) > 0, load(values, k * pitch + i), 0)
            store_some(scores, k * job.positions + start + i, value, tile.length - i)
    return all_of(fine)


@helper
def _write_log_odds(job: Job, tile: Tile, w: Pointer, values: Pointer, powers: Pointer) -> bool:
    """This follows `rows.log_odds`, which says why each step is as it is."""
    scores, start = pointer(job.state, np.float64), tile.outer * job.inners + tile.inner
    classes, pitch, scale, fine = job.classes, in_whole_vectors(job.width), job.integer_scale, spread(True)
    for i in range(0, tile.length, LANES):
        counts = load(w, i) > 0
        top = second = spread(-np.inf)
        likeliest, summed = spread(0), spread(0)
        for k in range(classes):
            x = where(counts, converted(load(values, k * pitch + i), np.float64), 0)
            fine &= x < np.inf
            likeliest = where(x > top, k, likeliest)
            top, second = larger(x, top), larger(smaller(x, top), second)
        fine &= top > -np.inf
        if not all_of(fine):
            return False
        second = larger(spread(-1e300), second)
        for k in range(classes):
            x = where(counts, converted(load(values, k * pitch + i), np.float64), 0)
            power = where(likeliest == k, 0, exp(x - second))
            store_some(powers, k * LANES, power, LANES)
            summed += converted(power * scale, np.int64)
        rest, shrinking = converted(summed, np.float64) / scale, exp(second - top)
        odds_of_likeliest = top - second - log(rest)
        for k in range(classes):
            x = where(counts, converted(load(values, k * pitch + i), np.float64), 0)
            odds = x - top - log1p((rest - load(powers, k * LANES)) * shrinking)
            odds = where(likeliest == k, odds_of_likeliest, odds)
            store_some(scores, k * job.positions + start + i, odds, tile.length - i)
    return True


@inlined
def _write_marks(job: Job, inputs: Inputs, tile: Tile, y: Pointer, w: Pointer) -> None:
    marks, start = job.state + job.at_marks, tile.outer * job.inners + tile.inner
    for k in range(job.classes):
        for i in range(0, tile.length, LANES):
            mark, at = where(load(y, i) == k, load(w, i), 0 - load(w, i)), k * job.positions + start + i
            if inputs.weight.itemsize:
                store_some(pointer(marks, np.float64), at, mark, tile.length - i)
            else:
                store_some(pointer(marks, np.int8), at, converted(converted(mark, np.int32), np.int8), tile.length - i)
