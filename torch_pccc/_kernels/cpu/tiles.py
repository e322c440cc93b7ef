"""Reading the tiles of a job. A tile is up to `width` neighbouring positions of the inner loop.

A *line* is scratch space with a float64 for each position of a tile, padded to whole vectors with entries of weight 0.
"""

from typing import NamedTuple

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, inlined, shared
from torch_pccc._kernels.cpu.job import UNKNOWN, Job, Known
from torch_pccc._kernels.cpu.memory import Array, Pointer, advanced, load_as_float64, load_like, prefetch, store
from torch_pccc._kernels.cpu.vectors import (
    Vector,
    all_of,
    converted,
    lanes,
    larger,
    largest,
    one_where,
    spread,
    total,
    where,
)

# How far ahead, in bytes, memory is asked for what will be read next.
AHEAD = 2048


class Source(NamedTuple):
    """A tensor. Its steps are in elements, and one that was not given has an `itemsize` of 0."""

    kind: int
    address: int
    itemsize: int
    outer_step: int
    class_step: int
    inner_step: int


class Inputs(NamedTuple):
    """The tensors of a job, and the settings that its innermost loops ask for. Many of them may be constants."""

    preds: Source
    target: Source
    weight: Source
    logits: bool
    ignores: bool  # whether there is a label to ignore
    along_classes: bool  # whether a vector runs over the classes of one position
    per_class: bool  # whether each class has its own products


class Tile(NamedTuple):
    """Some neighbouring positions."""

    outer: int
    inner: int  # the first
    length: int


@shared
def in_whole_vectors(length: int) -> int:
    """Round up to whole vectors."""
    return (length + LANES - 1) & -LANES


@inlined
def _known_or(known: int, read: int) -> int:
    return read if known == UNKNOWN else known


@inlined
def _source_of(fields: Array, known: tuple[int, ...]) -> Source:
    kind, itemsize, inner_step = known
    return Source(
        _known_or(kind, fields[0]),
        fields[1],
        _known_or(itemsize, fields[2]),
        fields[3],
        fields[4],
        _known_or(inner_step, fields[5]),
    )


@inlined
def inputs_of(job: Job, known: Known) -> Inputs:
    """Return a job's inputs. What is `known` when the pass is compiled takes its branches out of the loops."""
    preds, target, weight, (logits, ignores, along_classes, per_class) = known
    return Inputs(
        _source_of(job.preds, preds),
        _source_of(job.target, target),
        _source_of(job.weight, weight),
        _known_or(logits, job.logits) != 0,
        _known_or(ignores, job.ignores) != 0,
        _known_or(along_classes, job.along_classes) != 0,
        _known_or(per_class, job.per_class) != 0,
    )


@inlined
def tile_of(job: Job, index: int) -> Tile:
    """Return one of a job's tiles."""
    per_outer = (job.inners + job.width - 1) // job.width
    inner = index % per_outer * job.width
    return Tile(index // per_outer, inner, min(job.width, job.inners - inner))


@inlined
def line(job: Job, lines: Pointer, number: int) -> Pointer:
    """Return one of the lines."""
    return advanced(lines, number * in_whole_vectors(job.width))


@inlined
def offset_of(source: Source, tile: Tile, position: int, class_index: int) -> int:
    """Return where an entry of a tile is."""
    inner = tile.inner + position
    return tile.outer * source.outer_step + class_index * source.class_step + inner * source.inner_step


@inlined
def read_ahead(source: Source, offset: int, distance: int) -> None:
    """Ask for the vector that lies some bytes beyond an entry."""
    address = source.address + offset * source.itemsize + distance
    prefetch(address)
    if source.itemsize * LANES > 64:
        prefetch(address + 64)


@inlined
def preds_along_positions(like: Pointer, preds: Source, tile: Tile, position: int, class_index: int) -> Vector:
    """Return one class's predictions, from one position on."""
    offset = offset_of(preds, tile, position, class_index)
    return load_like(like, preds.kind, preds.address, offset, preds.inner_step, tile.length - position)


@inlined
def along_positions(source: Source, tile: Tile, position: int, class_index: int) -> Vector:
    """Return one class's labels or weights, from one position on."""
    offset = offset_of(source, tile, position, class_index)
    read_ahead(source, offset, AHEAD)
    return load_as_float64(source.kind, source.address, offset, source.inner_step, tile.length - position)


@inlined
def weights_along_positions(weight: Source, tile: Tile, position: int, class_index: int) -> Vector:
    """Return the weights as they were given, or else 1 for each position of the tile."""
    if weight.itemsize:
        return along_positions(weight, tile, position, class_index)
    return converted(lanes() < tile.length - position, np.float64)


@inlined
def are_weights(w: Vector) -> Vector:
    """Return which weights a pass may take. LLVM would turn a comparison with infinity into slow tests of bits."""
    return (w >= 0) & (w < 1e308)


@inlined
def weighed(job: Job, inputs: Inputs, y: Vector, w: Vector) -> tuple[Vector, Vector, Vector]:
    """Return labels and weights that are 0 where an entry does not count, and which weights are fine."""
    if inputs.ignores:
        w = where(y == job.ignore, 0, w)
    return where(w > 0, y, 0), w, are_weights(w) if inputs.weight.itemsize else spread(True)


@inlined
def read_class_indices(
    job: Job, inputs: Inputs, tile: Tile, y_line: Pointer, w_line: Pointer
) -> tuple[bool, float, float, float]:
    """Fill two lines as `weighed` says. Return whether they are fine, the count, Σw and Σw²."""
    target, weight, classes = inputs.target, inputs.weight, job.classes
    fine = spread(True)
    count = weights = squares = spread(0.0)
    for i in range(0, tile.length, LANES):
        y, w, is_weight = weighed(
            job, inputs, along_positions(target, tile, i, 0), weights_along_positions(weight, tile, i, 0)
        )
        is_in_range = (y >= 0) & (y < classes)
        is_whole = y == converted(converted(where(is_in_range, y, 0), np.int32), np.float64)
        fine &= is_weight & is_in_range & is_whole
        store(y_line, i, y)
        store(w_line, i, w)
        count, weights, squares = count + one_where(w > 0), weights + w, squares + w * w
    return all_of(fine), total(count), total(weights), total(squares)


@inlined
def read_classes(job: Job, inputs: Inputs, tile: Tile, values: Pointer) -> None:
    """Copy a tile's predictions, so that each class has a run of whole vectors."""
    preds, pitch, whole = inputs.preds, in_whole_vectors(job.width), tile.length & -LANES
    next_tile = job.width * preds.inner_step * preds.itemsize
    # Memory fetches the next tile most quickly in its own order.
    class_ahead, inner_ahead = (pitch, 1) if preds.class_step == 1 else (preds.class_step, preds.inner_step)
    for k in range(job.classes):
        start, ahead = offset_of(preds, tile, 0, k), offset_of(preds, tile, 0, 0) + k * class_ahead
        for i in range(0, whole, LANES):  # with the last, short vector in it, this loop would run out of registers
            read_ahead(preds, ahead + i * inner_ahead, next_tile)
            at = start + i * preds.inner_step
            store(values, k * pitch + i, load_like(values, preds.kind, preds.address, at, preds.inner_step, LANES))
        if whole < tile.length:
            store(values, k * pitch + whole, preds_along_positions(values, preds, tile, whole, k))


@inlined
def row_entries(like: Pointer, preds: Source, start: int, k: int, classes: int, filler: float) -> Vector:
    """Return one position's predictions from class k on, with a filler past the last class."""
    values = load_like(like, preds.kind, preds.address, start + k, 1, classes - k)
    return values if classes - k >= LANES else where(lanes() < classes - k, values, filler)


@inlined
def largest_in_row(like: Pointer, preds: Source, start: int, classes: int) -> float:
    """Return one position's largest logit."""
    top = row_entries(like, preds, start, 0, classes, -np.inf)
    for k in range(LANES, classes, LANES):
        top = larger(row_entries(like, preds, start, k, classes, -np.inf), top)
    return largest(top)  # type: ignore[no-any-return]


@inlined
def is_distribution(job: Job, least: Vector, most: Vector, summed: Vector) -> Vector:
    """Return which positions have probabilities that sum to 1, given their extremes and sums."""
    return (least >= job.lowest) & (most <= job.highest) & (summed >= 1 - job.slack) & (summed <= 1 + job.slack)
