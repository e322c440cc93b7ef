"""The fused passes of `AgreementStatistic.terms` for multiclass input with class indices."""

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, inlined
from torch_pccc._kernels.cpu.job import Job
from torch_pccc._kernels.cpu.memory import Pointer, add_to, advanced, load, load_like, pointer, store
from torch_pccc._kernels.cpu.tiles import (
    AHEAD,
    Inputs,
    Tile,
    in_whole_vectors,
    is_distribution,
    largest_in_row,
    line,
    offset_of,
    read_ahead,
    read_class_indices,
    read_classes,
    row_entries,
    tile_of,
)
from torch_pccc._kernels.cpu.vector_math import exp
from torch_pccc._kernels.cpu.vectors import all_of, converted, lane, lanes, larger, smaller, spread, total, where

LINES = 4


@inlined
def class_sums(
    job: Job, inputs: Inputs, first_tile: int, last_tile: int, out: Pointer, lines: Pointer, values: Pointer
) -> bool:
    """Sum some tiles."""
    count = weights = squared_weights = 0.0
    for index in range(first_tile, last_tile):
        tile = tile_of(job, index)
        fine, counted, weighed, squared = read_class_indices(
            job, inputs, tile, line(job, lines, 0), line(job, lines, 1)
        )
        if fine and inputs.along_classes:
            fine = _by_position(job, inputs, tile, out, lines, values)
        elif fine:
            fine = _by_class(job, inputs, tile, out, lines, values)
        if not fine:
            return False
        count, weights, squared_weights = count + counted, weights + weighed, squared_weights + squared
    out[job.at_positions] += count
    for part in range(job.parts):
        out[job.at_count + part] += count
        out[job.at_w + part] += weights
        out[job.at_ww + part] += squared_weights
    return True


@inlined
def _by_position(job: Job, inputs: Inputs, tile: Tile, out: Pointer, lines: Pointer, row: Pointer) -> bool:
    """Add a tile whose classes are adjacent in memory.

    With the labelled entry set aside, r is p everywhere else. A row's last vector reaches past the end of a field, and
    only ever adds 0 there.
    """
    y, w, own, scales = line(job, lines, 0), line(job, lines, 1), line(job, lines, 2), line(job, lines, 3)
    preds, classes, logits, per_class, slack = inputs.preds, job.classes, inputs.logits, inputs.per_class, job.slack
    r, rr, pitch = advanced(out, job.at_r), advanced(out, job.at_rr), in_whole_vectors(classes)
    fine, pooled = True, spread(0.0)
    least = most = row_entries(row, preds, 0, 0, 0, 0)
    if logits:
        _powers_by_position(job, inputs, tile, w, scales, row)

    for i in range(tile.length):
        if w[i] == 0:
            own[i] = 1
            continue
        start, label, squares = offset_of(preds, tile, i, 0), int(y[i]), spread(0.0)
        scale, summed = scales[i] if logits else 1.0, row_entries(row, preds, 0, 0, 0, 0)
        factor = w[i] * scale
        for k in range(0, classes, LANES):
            if logits:
                values = load(row, i * pitch + k)
            else:
                read_ahead(preds, start + k, AHEAD)
                values = row_entries(row, preds, start, k, classes, 0)
                least, most, summed = smaller(values, least), larger(values, most), summed + values
            p = converted(where(lanes() == label - k, 0, values), np.float64)
            add_to(r, k, factor * p)
            if per_class:
                add_to(rr, k, factor * scale * p * p)
            else:
                squares += p * p
        pooled += factor * scale * squares
        if logits:
            own[i] = row[i * pitch + label] * scale
            fine &= scale > 0
        else:
            own[i] = lane(load_like(row, preds.kind, preds.address, start + label, 0, LANES), 0)
            fine &= abs(total(summed) - 1) <= slack
    rr[0] += total(pooled)
    _add_labelled_entries(job, inputs, tile, out, y, w, own)
    is_within = (converted(least, np.float64) >= job.lowest) & (converted(most, np.float64) <= job.highest)
    return fine and all_of(is_within)


@inlined
def _powers_by_position(job: Job, inputs: Inputs, tile: Tile, w: Pointer, scales: Pointer, powers: Pointer) -> None:
    """Fill in each position's softmax, as a row of powers and the reciprocal of their sum."""
    preds, classes = inputs.preds, job.classes
    pitch = in_whole_vectors(classes)
    # The steps have loops of their own, so that the processor can work on several short rows at once.
    for i in range(tile.length):
        if w[i] > 0:
            scales[i] = largest_in_row(powers, preds, offset_of(preds, tile, i, 0), classes)
    for i in range(tile.length):
        if w[i] > 0:
            start, top, summed = offset_of(preds, tile, i, 0), scales[i], spread(0.0)
            for k in range(0, classes, LANES):
                read_ahead(preds, start + k, tile.length * preds.inner_step * preds.itemsize)
                power = exp(row_entries(powers, preds, start, k, classes, -np.inf) - top)
                store(powers, i * pitch + k, power)
                summed += converted(power, np.float64)
            scales[i] = total(summed)
    for i in range(0, tile.length, LANES):
        store(scales, i, 1 / load(scales, i))


@inlined
def _add_labelled_entries(
    job: Job, inputs: Inputs, tile: Tile, out: Pointer, y: Pointer, w: Pointer, own: Pointer
) -> None:
    r, y_sum, per_class = advanced(out, job.at_r), advanced(out, job.at_y), inputs.per_class
    rr, ry, yy = advanced(out, job.at_rr), advanced(out, job.at_ry), advanced(out, job.at_yy)
    squared_misses = misses = weights = 0.0
    for i in range(tile.length):
        label, weight, residual = int(y[i]), w[i], own[i] - 1
        r[label] += weight * residual
        y_sum[label] += weight
        if per_class:
            rr[label] += weight * residual * residual
            ry[label] += weight * residual
            yy[label] += weight
        else:
            squared_misses += weight * residual * residual
            misses, weights = misses + weight * residual, weights + weight
    rr[0] += squared_misses
    ry[0] += misses
    yy[0] += weights


@inlined
def _by_class(job: Job, inputs: Inputs, tile: Tile, out: Pointer, lines: Pointer, values: Pointer) -> bool:
    """Add a tile a class at a time: for images, and for too few classes to fill a vector."""
    y, w, scales = line(job, lines, 0), line(job, lines, 1), line(job, lines, 2)
    read_classes(job, inputs, tile, values)
    if not _activate_by_class(job, inputs, tile, w, scales, values):
        return False
    pitch = in_whole_vectors(job.width)
    for k in range(job.classes):
        r_sum = y_sum = rr = ry = spread(0.0)
        for i in range(0, tile.length, LANES):
            weight, is_label = load(w, i), load(y, i) == k
            p = converted(load(values, k * pitch + i), np.float64) * load(scales, i)
            residual = where(is_label, p - 1, p)
            weighted = weight * residual
            r_sum, rr = r_sum + weighted, rr + weighted * residual
            y_sum, ry = y_sum + where(is_label, weight, 0), ry + where(is_label, weighted, 0)
        out[job.at_r + k] += total(r_sum)
        out[job.at_y + k] += total(y_sum)
        if not job.cost_map:
            part = k if inputs.per_class else 0
            out[job.at_rr + part] += total(rr)
            out[job.at_ry + part] += total(ry)
            out[job.at_yy + part] += total(y_sum)
    if job.cost_map:
        _add_costs(job, tile, out, y, w, scales, values)
    return True


@inlined
def _activate_by_class(job: Job, inputs: Inputs, tile: Tile, w: Pointer, scales: Pointer, values: Pointer) -> bool:
    """Make `values` times `scales` the probabilities, or 0 where they do not count. Return whether they are fine."""
    classes, pitch, fine = job.classes, in_whole_vectors(job.width), spread(True)
    for i in range(0, tile.length, LANES):
        counts, summed = load(w, i) > 0, spread(0.0)
        least = most = load(values, i)
        for k in range(1, classes):
            least, most = smaller(load(values, k * pitch + i), least), larger(load(values, k * pitch + i), most)
        # Choosing between 0 and what is stored would compile to a masked store, which AMD's processors do slowly.
        low, high = where(counts, least - np.inf, 0), where(counts, most, 0)  # NaN then becomes −∞, and is refused
        for k in range(classes):
            value = load(values, k * pitch + i)
            value = where(counts, exp(value - most), 0) if inputs.logits else smaller(larger(value, low), high)
            store(values, k * pitch + i, value)
            summed += converted(value, np.float64)
        if inputs.logits:
            is_sound = summed >= 1
            store(scales, i, 1 / where(counts, summed, 1))
        else:
            is_sound = is_distribution(job, converted(least, np.float64), converted(most, np.float64), summed)
            store(scales, i, spread(1.0))
        fine &= is_sound | (load(w, i) == 0)
    return all_of(fine)


@helper
def _add_costs(job: Job, tile: Tile, out: Pointer, y: Pointer, w: Pointer, scales: Pointer, values: Pointer) -> None:
    """Add the products of ordered classes, whose residuals and labels go through a linear map first."""
    cost_map, columns, pitch = pointer(job.cost_map, np.float64), job.cost_columns, in_whole_vectors(job.width)
    rr = ry = yy = spread(0.0)
    for i in range(0, tile.length, LANES):
        label, weight, scale = load(y, i), load(w, i), load(scales, i)
        for column in range(columns):
            mapped_r = mapped_y = spread(0.0)
            for k in range(job.classes):
                p, entry = converted(load(values, k * pitch + i), np.float64) * scale, cost_map[k * columns + column]
                mapped_r += where(label == k, p - 1, p) * entry
                mapped_y = where(label == k, entry, mapped_y)
            rr += weight * mapped_r * mapped_r
            ry += weight * mapped_r * mapped_y
            yy += weight * mapped_y * mapped_y
    out[job.at_rr] += total(rr)
    out[job.at_ry] += total(ry)
    out[job.at_yy] += total(yy)
