"""The fused passes of `AgreementStatistic.terms` for binary and multilabel input."""

from typing import NamedTuple

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, inlined
from torch_pccc._kernels.cpu.job import Job
from torch_pccc._kernels.cpu.memory import (
    Pointer,
    add_to,
    advanced,
    is_integer,
    load,
    load_as_float64,
    load_like,
    store,
)
from torch_pccc._kernels.cpu.tiles import (
    AHEAD,
    Inputs,
    Tile,
    along_positions,
    are_weights,
    in_whole_vectors,
    offset_of,
    preds_along_positions,
    read_ahead,
    tile_of,
    weighed,
    weights_along_positions,
)
from torch_pccc._kernels.cpu.vector_math import packed_sigmoid, unpacked_sigmoid
from torch_pccc._kernels.cpu.vectors import (
    Vector,
    all_of,
    converted,
    first_half,
    lane,
    lanes,
    larger,
    one_where,
    second_half,
    spread,
    total,
    where,
)


class _Sums(NamedTuple):
    """Running sums, by lane. NaN and infinity show in `rr`."""

    counted: Vector
    w: Vector
    ww: Vector
    rr: Vector
    ry: Vector
    yy: Vector
    r: Vector
    y: Vector
    excess: Vector  # the largest x² − x of any prediction or label, which is above 0 only outside [0, 1]


FIELDS = 8
_COUNTING_FIELDS = 3  # the first few, which without a mask all equal the number of positions


@inlined
def _offsets(job: Job) -> tuple[int, ...]:
    """Return where the first `FIELDS` of `_Sums` go."""
    return job.at_count, job.at_w, job.at_ww, job.at_rr, job.at_ry, job.at_yy, job.at_r, job.at_y


@inlined
def _no_sums() -> _Sums:
    zero = spread(0.0)
    return _Sums(zero, zero, zero, zero, zero, zero, zero, zero, zero)


@inlined
def _excess(inputs: Inputs, s: _Sums, p: Vector, y: Vector, is_weighted: bool) -> Vector:
    """Track only what can leave the bounds, and both bounds at once, since registers are few.

    A sigmoid cannot leave them. Without weights, `_are_fine` sees a wrong integer label in the sums.
    """
    excess = s.excess if inputs.logits else larger(p * p - p, s.excess)
    return larger(y * y - y, excess) if is_weighted or not is_integer(inputs.target.kind) else excess


@inlined
def _with_weighted(inputs: Inputs, s: _Sums, p: Vector, y: Vector, w: Vector, counts: bool) -> _Sums:
    """Add entries that are already 0 where they have no weight. Their counting may be left to the caller."""
    r = p - y
    wr, wy = w * r, w * y
    counted, weight, ww = (s.counted + one_where(w > 0), s.w + w, s.ww + w * w) if counts else s[:3]
    excess = _excess(inputs, s, p, y, True)
    y_sum = s.y + wy
    yy = y_sum if is_integer(inputs.target.kind) else s.yy + wy * y
    return _Sums(counted, weight, ww, s.rr + wr * r, s.ry + wr * y, yy, s.r + wr, y_sum, excess)


@inlined
def _with_plain(inputs: Inputs, s: _Sums, p: Vector, y: Vector) -> _Sums:
    """Add entries of weight 1, and leave their counting to the caller."""
    r = p - y
    excess = _excess(inputs, s, p, y, False)
    return _Sums(s.counted, s.w, s.ww, s.rr + r * r, s.ry + r * y, s.yy + y * y, s.r + r, s.y + y, excess)


@inlined
def _with_weighted_in_any_lane(inputs: Inputs, s: _Sums, p: Vector, y: Vector, w: Vector, counts: bool) -> _Sums:
    """Do as `_with_weighted`, for sums whose lanes will be totalled.

    AVX2 has too few registers for whole vectors of them, so there both halves of the entries go to the first half.
    """
    if LANES == 16:
        return _with_weighted(inputs, s, p, y, w, counts)
    s = _with_weighted(inputs, _first_halves(s), first_half(p), first_half(y), first_half(w), counts)
    return _first_halves(_with_weighted(inputs, s, second_half(p), second_half(y), second_half(w), counts))


@inlined
def _with_plain_in_any_lane(inputs: Inputs, s: _Sums, p: Vector, y: Vector) -> _Sums:
    """Do as `_with_plain`, for sums whose lanes will be totalled."""
    if LANES == 16:
        return _with_plain(inputs, s, p, y)
    s = _with_plain(inputs, _first_halves(s), first_half(p), first_half(y))
    return _first_halves(_with_plain(inputs, s, second_half(p), second_half(y)))


@inlined
def _first_halves(s: _Sums) -> _Sums:
    """Show the compiler that the second half of each sum is 0, and needs no register."""
    counting = first_half(s.counted), first_half(s.w), first_half(s.ww)
    products = first_half(s.rr), first_half(s.ry), first_half(s.yy)
    return _Sums(*counting, *products, first_half(s.r), first_half(s.y), first_half(s.excess))


@inlined
def _are_fine(job: Job, inputs: Inputs, s: _Sums) -> bool:
    # The bounds lie equally far from 0 and 1, and a value that is all but on one is left to the definition.
    fine = (s.excess <= -job.lowest) & (s.rr < np.inf)
    if is_integer(inputs.target.kind):
        fine &= s.yy == s.y
    return all_of(fine)


@inlined
def _sigmoid_of_some(logits: Vector, count: int) -> Vector:
    """This runs in loops of its own. Beside the sums, its long chain of steps would hold them up."""
    return packed_sigmoid(logits) if count >= LANES else where(lanes() < count, packed_sigmoid(logits), 0)


@inlined
def label_sums(
    job: Job, inputs: Inputs, first_tile: int, last_tile: int, out: Pointer, seen: Pointer, values: Pointer
) -> bool:
    """Sum some tiles, a label at a time."""
    preds, target, weight, offsets = inputs.preds, inputs.target, inputs.weight, _offsets(job)
    # One weight for a whole tile, such as that of an image, can be applied to its sums.
    is_uniform = not inputs.ignores and (not weight.itemsize or weight.inner_step == 0)
    for index in range(first_tile, last_tile):
        tile, any_counts = tile_of(job, index), False
        for k in range(job.classes):
            factor = lane(weights_along_positions(weight, tile, 0, k), 0) if is_uniform else 1.0
            if not 0 <= factor < np.inf:
                return False
            if factor == 0:
                continue
            sums, weights_are_fine, any_counts = _no_sums(), spread(True), True
            if inputs.logits:
                _activate_label(inputs, tile, k, values)
            for i in range(0, tile.length, LANES):
                read_ahead(preds, offset_of(preds, tile, i, k), AHEAD)
                if inputs.logits:
                    p = unpacked_sigmoid(load(values, i))
                else:
                    p = converted(preds_along_positions(values, preds, tile, i, k), np.float64)
                y = along_positions(target, tile, i, k)
                if is_uniform:
                    sums = _with_plain_in_any_lane(inputs, sums, p, y)
                else:
                    y, w, is_weight = weighed(job, inputs, y, weights_along_positions(weight, tile, i, k))
                    sums = _with_weighted_in_any_lane(inputs, sums, where(w > 0, p, 0), y, w, True)
                    weights_are_fine &= is_weight
                    store(seen, i, larger(w, load(seen, i)) if k else w)
            if not (all_of(weights_are_fine) and _are_fine(job, inputs, sums)):
                return False
            counting = float(tile.length), tile.length * factor, tile.length * factor * factor
            for field in range(FIELDS):
                is_known = is_uniform and field < _COUNTING_FIELDS
                out[offsets[field] + k] += counting[field] if is_known else factor * total(sums[field])
        out[job.at_positions] += tile.length * any_counts if is_uniform else _count_above_zero(seen, tile.length)
    return True


@inlined
def _activate_label(inputs: Inputs, tile: Tile, k: int, values: Pointer) -> None:
    preds, target = inputs.preds, inputs.target
    for i in range(0, tile.length, LANES):
        read_ahead(preds, offset_of(preds, tile, i, k), AHEAD)
        read_ahead(target, offset_of(target, tile, i, k), 0)
        store(values, i, _sigmoid_of_some(preds_along_positions(values, preds, tile, i, k), tile.length - i))


@inlined
def _count_above_zero(line: Pointer, length: int) -> float:
    count = spread(0.0)
    for i in range(0, length, LANES):
        count += one_where(load(line, i) > 0)
    return total(count)  # type: ignore[no-any-return]


@inlined
def label_row_sums(
    job: Job, inputs: Inputs, first_tile: int, last_tile: int, out: Pointer, lines: Pointer, values: Pointer
) -> bool:
    """Sum some tiles of multilabel input whose labels are adjacent in memory.

    So that few labels still fill the vectors, `fold` neighbouring positions make one long row. Each of its columns has
    its own sums, which go to their labels at the end.
    """
    columns, offsets = job.fold * job.classes, _offsets(job)
    pitch, positions, w, ww = in_whole_vectors(columns), 0.0, 0.0, 0.0
    # Unless the labels of a position can differ in weight, they share the counting fields.
    by_label = inputs.ignores or (inputs.weight.itemsize != 0 and inputs.weight.class_step != 0)
    for at in range(0, FIELDS * pitch, LANES):
        store(lines, at, spread(0.0))
    of_positions = advanced(lines, FIELDS * pitch)
    weights = advanced(of_positions, in_whole_vectors(job.width))
    for index in range(first_tile, last_tile):
        tile = tile_of(job, index)
        if by_label:
            if inputs.weight.itemsize:
                _spread_weights(job, inputs, tile, weights)
            fine = _add_columns(job, inputs, tile, lines, weights, values, True)
            positions += _positions_that_count(job, tile, weights)
        else:
            fine, tile_count, tile_w, tile_ww = _weigh_positions(job, inputs, tile, of_positions, weights)
            fine &= _add_columns(job, inputs, tile, lines, weights if job.fold > 1 else of_positions, values, False)
            positions, w, ww = positions + tile_count, w + tile_w, ww + tile_ww
        if not fine:
            return False
    out[job.at_positions] += positions
    for field in range(FIELDS):
        sums = advanced(out, offsets[field])
        if by_label or field >= _COUNTING_FIELDS:
            for start in range(0, columns, job.classes):
                for k in range(job.classes):
                    sums[k] += lines[field * pitch + start + k]
        else:
            shared = (positions, w, ww)[field]
            for k in range(job.classes):
                sums[k] += shared
    return True


@inlined
def _weigh_positions(
    job: Job, inputs: Inputs, tile: Tile, line: Pointer, weights: Pointer
) -> tuple[bool, float, float, float]:
    """Put the weights in a line, and if folded by each label. Return whether they are fine, the count, Σw and Σw²."""
    if not inputs.weight.itemsize:
        return True, float(tile.length), float(tile.length), float(tile.length)
    fine = spread(True)
    count = w_sum = ww_sum = spread(0.0)
    for i in range(0, tile.length, LANES):
        w = along_positions(inputs.weight, tile, i, 0)
        store(line, i, w)
        fine &= are_weights(w)
        count, w_sum, ww_sum = count + one_where(w > 0), w_sum + w, ww_sum + w * w
    if job.fold > 1:
        for i in range(tile.length):
            for k in range(0, job.classes, LANES):
                store(weights, i * job.classes + k, spread(line[i]))
    return all_of(fine), total(count), total(w_sum), total(ww_sum)


@inlined
def _weight_pitch(job: Job) -> int:
    """Return the distance between two positions in the scratch copy of the weights."""
    return job.classes if job.fold > 1 else in_whole_vectors(job.classes)


@inlined
def _spread_weights(job: Job, inputs: Inputs, tile: Tile, weights: Pointer) -> None:
    weight, classes, pitch = inputs.weight, job.classes, _weight_pitch(job)
    for i in range(tile.length):
        w = spread(1.0)
        for k in range(0, classes, LANES):
            if weight.class_step or not k:
                count = classes - k if weight.class_step else LANES
                w = load_as_float64(
                    weight.kind, weight.address, offset_of(weight, tile, i, k), weight.class_step, count
                )
            store(weights, i * pitch + k, w)


@inlined
def _add_columns(
    job: Job, inputs: Inputs, tile: Tile, lines: Pointer, weights: Pointer, values: Pointer, by_label: bool
) -> bool:
    preds, target, classes, fold = inputs.preds, inputs.target, job.classes, job.fold
    pitch, weight_pitch, fine = in_whole_vectors(fold * classes), _weight_pitch(job), True
    if inputs.logits:
        _activate_rows(job, inputs, tile, values)
    ahead = 0  # this tile is read down its columns, but memory fetches the next more quickly in its own order
    for column in range(0, fold * classes, LANES):
        sums, weights_are_fine = _no_sums(), spread(True)
        for row, i in enumerate(range(0, tile.length, fold)):
            count = min(fold, tile.length - i) * classes - column
            if count <= 0:
                break
            at_preds, at_target = offset_of(preds, tile, i, column), offset_of(target, tile, i, column)
            if inputs.logits:
                p = unpacked_sigmoid(load(values, row * pitch + column))
            else:
                read_ahead(preds, offset_of(preds, tile, tile.length, ahead), 0)
                read_ahead(target, offset_of(target, tile, tile.length, ahead), 0)
                ahead += LANES
                p = converted(load_like(values, preds.kind, preds.address, at_preds, 1, count), np.float64)
            y = load_as_float64(target.kind, target.address, at_target, 1, count)
            if by_label:
                w = load(weights, i * weight_pitch + column) if inputs.weight.itemsize else spread(1.0)
                y, w, is_weight = weighed(job, inputs, y, w if count >= LANES else where(lanes() < count, w, 0))
                sums = _with_weighted(inputs, sums, where(w > 0, p, 0), y, w, True)
                weights_are_fine &= is_weight
                if inputs.ignores:
                    store(weights, i * weight_pitch + column, w)
            elif not inputs.weight.itemsize:
                sums = _with_plain(inputs, sums, p, y)
            elif fold > 1:
                w = where(lanes() < count, load(weights, i * classes + column), 0)
                sums = _with_weighted(inputs, sums, where(w > 0, p, 0), where(w > 0, y, 0), w, False)
            elif weights[i] > 0:
                sums = _with_weighted(inputs, sums, p, y, spread(weights[i]), False)
        fine &= all_of(weights_are_fine) and _are_fine(job, inputs, sums)
        for field in range(FIELDS):
            if by_label or field >= _COUNTING_FIELDS:
                add_to(lines, field * pitch + column, sums[field])
    return fine


@inlined
def _activate_rows(job: Job, inputs: Inputs, tile: Tile, values: Pointer) -> None:
    preds, target, classes, fold = inputs.preds, inputs.target, job.classes, job.fold
    for row, i in enumerate(range(0, tile.length, fold)):
        start, length = offset_of(preds, tile, i, 0), min(fold, tile.length - i) * classes
        for column in range(0, length, LANES):
            read_ahead(preds, start + column, AHEAD)
            read_ahead(target, offset_of(target, tile, i, column), 0)
            logits = load_like(values, preds.kind, preds.address, start + column, 1, length - column)
            store(values, row * in_whole_vectors(fold * classes) + column, _sigmoid_of_some(logits, length - column))


@helper
def _positions_that_count(job: Job, tile: Tile, weights: Pointer) -> int:
    positions, pitch = 0, _weight_pitch(job)
    for i in range(tile.length):
        for k in range(job.classes):
            if weights[i * pitch + k] > 0:
                positions += 1
                break
    return positions
