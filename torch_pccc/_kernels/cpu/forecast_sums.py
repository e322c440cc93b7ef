"""The fused passes of `forecasts_of` and `CalibrationAccumulator.add_block`, for one binary problem."""

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, inlined
from torch_pccc._kernels.cpu.job import ADDING, READING, WHOLE, Job
from torch_pccc._kernels.cpu.memory import Pointer, advanced, load, load_like, pointer, store
from torch_pccc._kernels.cpu.tiles import (
    AHEAD,
    Inputs,
    Tile,
    along_positions,
    in_whole_vectors,
    is_distribution,
    largest_in_row,
    line,
    offset_of,
    preds_along_positions,
    read_ahead,
    read_class_indices,
    read_classes,
    row_entries,
    tile_of,
    weighed,
    weights_along_positions,
)
from torch_pccc._kernels.cpu.vector_math import exp, log
from torch_pccc._kernels.cpu.vectors import (
    Vector,
    all_of,
    bits_of,
    converted,
    lane,
    larger,
    largest,
    one_where,
    smaller,
    smallest,
    spread,
    total,
    where,
)

# The lines. For multiclass input the first four start as the label, its weight, the largest entry and the label's.
_OUTCOME, _WEIGHT, _FORECAST, _LOSS, _LOGIT, _BIN, _CELL = range(7)
_TOTAL, _LEAST = _LOGIT, _BIN
LINES = 7  # and one more, which notes the positions that have counted


@inlined
def _within(x: Vector, low: float, high: float) -> Vector:
    return where(x < low, low, where(x > high, high, x))


@inlined
def forecast_sums(
    job: Job,
    inputs: Inputs,
    first_tile: int,
    last_tile: int,
    out: Pointer,
    lines: Pointer,
    values: Pointer,
    multiclass: bool,
) -> bool:
    """Sum some tiles: the confidence in the likeliest class, or else the forecasts of all labels, pooled."""
    columns = 1 if multiclass else job.classes
    for index in range(first_tile, last_tile):
        tile = tile_of(job, index)
        for k in range(columns):
            own = (
                lines
                if job.stage == WHOLE
                else line(job, pointer(job.kept_lines, np.float64), (index * columns + k) * LINES)
            )
            if job.stage != ADDING:
                fine = (
                    _fill_of_classes(job, inputs, tile, own, values)
                    if multiclass
                    else _fill_of_label(job, inputs, tile, k, own, values)
                )
                if not fine:
                    return False
                _find_places(job, tile.length, own)
            if job.stage != READING:
                _add_forecasts(job, tile.length, out, own)
                _count_positions(job, tile.length, out, line(job, own, _WEIGHT), line(job, lines, LINES), k, columns)
    if first_tile == 0 and job.stage != READING:
        out[job.at_rows] += job.rows
    return True


@helper
def _count_positions(job: Job, length: int, out: Pointer, w: Pointer, seen: Pointer, column: int, columns: int) -> None:
    """A position counts if any of its columns has a weight."""
    positions = spread(0.0)
    for i in range(0, length, LANES):
        most = larger(load(w, i), load(seen, i)) if column else load(w, i)
        store(seen, i, most)
        positions += one_where(most > 0)
    if column == columns - 1:
        out[job.at_positions] += total(positions)


@inlined
def _fill_of_label(job: Job, inputs: Inputs, tile: Tile, k: int, lines: Pointer, like: Pointer) -> bool:
    """Fill the lines of outcomes, weights, forecasts and losses. Return whether they are fine."""
    lowest, highest, fine = job.lowest, job.highest, spread(True)
    for i in range(0, tile.length, LANES):
        given = along_positions(inputs.target, tile, i, k)
        y, w, is_weight = weighed(job, inputs, given, weights_along_positions(inputs.weight, tile, i, k))
        x = where(w > 0, converted(preds_along_positions(like, inputs.preds, tile, i, k), np.float64), 0)
        p, loss = _of_logits(x, y) if inputs.logits else (x, _loss_of_probabilities(_within(x, 0, 1), y))
        fine &= is_weight & (p >= lowest) & (p <= highest) & (y >= lowest) & (y <= highest)
        store(line(job, lines, _OUTCOME), i, y)
        store(line(job, lines, _WEIGHT), i, w)
        store(line(job, lines, _FORECAST), i, p)
        store(line(job, lines, _LOSS), i, loss)
    return all_of(fine)


@inlined
def _of_logits(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Return the probabilities and their losses."""
    size, other_side = where(x > 0, x, 0 - x), where(x > 0, 1 - y, y)
    power = exp(0 - size)
    return where(x >= 0, 1, power) / (1 + power), log(1 + power) + where(other_side != 0, other_side * size, 0)


@inlined
def _loss_of_probabilities(p: Vector, y: Vector) -> Vector:
    if all_of((y == 0) | (y == 1)):
        return 0 - log(where(y == 1, p, 1 - p))
    return 0 - where(y != 0, y * log(p), 0) - where(y != 1, (1 - y) * log(1 - p), 0)


@inlined
def _fill_of_classes(job: Job, inputs: Inputs, tile: Tile, lines: Pointer, values: Pointer) -> bool:
    """Do as `_fill_of_label`, for the likeliest class."""
    weights, forecast, loss = line(job, lines, _WEIGHT), line(job, lines, _FORECAST), line(job, lines, _LOSS)
    if not read_class_indices(job, inputs, tile, line(job, lines, _OUTCOME), weights)[0]:
        return False
    if inputs.along_classes:
        _scan_by_position(job, inputs, tile, lines, values)
    else:
        _scan_by_class(job, inputs, tile, lines, values)
    fine = spread(True)
    for i in range(0, tile.length, LANES):
        counts = load(weights, i) > 0
        top, own = where(counts, load(forecast, i), 1), where(counts, load(loss, i), 1)
        summed = where(counts, load(line(job, lines, _TOTAL), i), 1)
        if inputs.logits:
            fine &= summed >= 1
            store(forecast, i, 1 / summed)
            store(loss, i, log(summed) - (own - top))
        else:
            fine &= is_distribution(job, where(counts, load(line(job, lines, _LEAST), i), 0), top, summed)
            store(loss, i, 0 - log(_within(own, 0, 1)))
    return all_of(fine)


@inlined
def _scan_by_position(job: Job, inputs: Inputs, tile: Tile, lines: Pointer, like: Pointer) -> None:
    """Fill in whether each label is the first likeliest class, and the largest, labelled, summed and least entries."""
    outcome, w = line(job, lines, _OUTCOME), line(job, lines, _WEIGHT)
    top, own = line(job, lines, _FORECAST), line(job, lines, _LOSS)
    summed, least = line(job, lines, _TOTAL), line(job, lines, _LEAST)
    preds, classes, logits = inputs.preds, job.classes, inputs.logits
    for i in range(tile.length):
        if w[i] == 0:
            continue
        start, label = offset_of(preds, tile, i, 0), int(outcome[i])
        if logits:
            top[i], powers = largest_in_row(like, preds, start, classes), spread(0.0)
            for k in range(0, classes, LANES):
                read_ahead(preds, start + k, max(AHEAD, preds.inner_step * preds.itemsize))
                values = row_entries(like, preds, start, k, classes, -np.inf)
                powers += exp(converted(values, np.float64) - top[i])
            summed[i] = total(powers)
        else:
            lowest = highest = running = row_entries(like, preds, 0, 0, 0, 0)
            for k in range(0, classes, LANES):
                read_ahead(preds, start + k, AHEAD)
                values = row_entries(like, preds, start, k, classes, 0)
                lowest, highest, running = smaller(values, lowest), larger(values, highest), running + values
            least[i], top[i], summed[i] = smallest(lowest), largest(highest), total(running)
        labelled, is_beaten = load_like(like, preds.kind, preds.address, start + label, 0, LANES), spread(False)
        own[i] = lane(labelled, 0)
        for k in range(0, label if own[i] == top[i] else 0, LANES):
            is_beaten |= row_entries(like, preds, start, k, label, np.nan) == labelled
        outcome[i] = (own[i] == top[i]) & (bits_of(is_beaten) == 0)


@inlined
def _scan_by_class(job: Job, inputs: Inputs, tile: Tile, lines: Pointer, values: Pointer) -> None:
    """Do as `_scan_by_position`, for a vector of positions at a time."""
    read_classes(job, inputs, tile, values)
    classes, pitch = job.classes, in_whole_vectors(job.width)
    for i in range(0, tile.length, LANES):
        label = converted(load(line(job, lines, _OUTCOME), i), np.int32)
        least = top = own = load(values, i)
        likeliest, summed = label * 0, spread(0.0)
        for k in range(1, classes):
            value = load(values, k * pitch + i)
            likeliest, own = where(value > top, k, likeliest), where(label == k, value, own)
            least, top = smaller(value, least), larger(value, top)
        for k in range(classes):
            wide = converted(load(values, k * pitch + i), np.float64)
            summed += exp(wide - converted(top, np.float64)) if inputs.logits else wide
        store(line(job, lines, _OUTCOME), i, converted(likeliest == label, np.float64))
        store(line(job, lines, _FORECAST), i, converted(top, np.float64))
        store(line(job, lines, _LOSS), i, converted(own, np.float64))
        store(line(job, lines, _TOTAL), i, summed)
        store(line(job, lines, _LEAST), i, converted(least, np.float64))


@helper
def _find_places(job: Job, length: int, lines: Pointer) -> None:
    """Fill in each forecast's bin, its logit and its cell of the histogram."""
    forecast, bins, cells, edge = line(job, lines, _FORECAST), job.bins, job.cells, job.edge
    bin_scale = job.bin_scale
    for i in range(0, length, LANES):
        p = where(load(line(job, lines, _WEIGHT), i) > 0, _within(load(forecast, i), 0, 1), 0)
        store(forecast, i, p)
        store(_as_integers(job, lines, _BIN), i, converted(_within(p * bin_scale, 0, bins - 1), np.int32))
        if job.at_cell_w >= 0:
            kept_from_the_ends = _within(p, edge, 1 - edge)
            logit = log(kept_from_the_ends / (1 - kept_from_the_ends))
            cell = _within((logit + job.cell_origin) * job.cells_per_logit, 0, cells - 1)
            store(line(job, lines, _LOGIT), i, logit)
            store(_as_integers(job, lines, _CELL), i, converted(cell, np.int32))


@inlined
def _as_integers(job: Job, lines: Pointer, number: int) -> Pointer:
    return pointer(line(job, lines, number), np.int32)


@helper
def _add_forecasts(job: Job, length: int, out: Pointer, lines: Pointer) -> None:
    """Add full lines to the sums of the loss, the bins and the histogram."""
    weights = losses = ww = ww_losses = squares = spread(0.0)
    are_counts = spread(True)
    for i in range(0, length, LANES):
        w, y = load(line(job, lines, _WEIGHT), i), load(line(job, lines, _OUTCOME), i)
        are_counts &= ((w == 0) | (w == 1)) & ((y == 0) | (y == 1))
        loss = where(w > 0, w * load(line(job, lines, _LOSS), i), 0)
        weights, losses = weights + w, losses + loss
        ww, ww_losses, squares = ww + w * w, ww_losses + w * loss, squares + loss * loss
    out[job.at_loss_w] += total(weights)
    out[job.at_loss] += total(losses)
    if job.at_loss_ww >= 0:
        out[job.at_loss_ww] += total(ww)
        out[job.at_loss_ww_loss] += total(ww_losses)
        out[job.at_loss_ww_loss_squared] += total(squares)
    if all_of(are_counts) and 8 * job.bins <= length:
        _count_in_bins(job, length, out, lines)
    else:
        _add_to_bins(job, length, out, lines)
    if job.at_cell_w >= 0:
        _add_to_histogram(job, length, out, lines)


@helper
def _add_to_bins(job: Job, length: int, out: Pointer, lines: Pointer) -> None:
    outcome, weight = line(job, lines, _OUTCOME), line(job, lines, _WEIGHT)
    forecast, place = line(job, lines, _FORECAST), _as_integers(job, lines, _BIN)
    count, bin_w, ww = advanced(out, job.at_bin_count), advanced(out, job.at_bin_w), advanced(out, job.at_bin_ww)
    wp, wy = advanced(out, job.at_bin_wp), advanced(out, job.at_bin_wy)
    wyy, wrr = advanced(out, job.at_bin_wyy), advanced(out, job.at_bin_wrr)
    for i in range(length):
        at, w, p, y = place[i], weight[i], forecast[i], outcome[i]
        count[at] += w > 0
        bin_w[at] += w
        ww[at] += w * w
        wp[at] += w * p
        wy[at] += w * y
        wyy[at] += w * y * y
        wrr[at] += w * (p - y) * (p - y)


@helper
def _count_in_bins(job: Job, length: int, out: Pointer, lines: Pointer) -> None:
    """Do as `_add_to_bins` for weights and outcomes of 0 and 1. Three sums for each bin and outcome then give all."""
    outcome, weight = line(job, lines, _OUTCOME), line(job, lines, _WEIGHT)
    forecast, place = line(job, lines, _FORECAST), _as_integers(job, lines, _BIN)
    table = line(job, lines, _LOSS)  # which has been summed, and is long enough
    for i in range(8 * job.bins):
        table[i] = 0
    for i in range(0, length, LANES):
        y = load(outcome, i) * load(weight, i)  # an entry that does not count then adds 0 to all three
        store(outcome, i, y)
        store(place, i, 8 * load(place, i) + 4 * converted(y, np.int32))
    for i in range(length):
        sums, p, error = advanced(table, place[i]), forecast[i], forecast[i] - outcome[i]
        sums[0], sums[1], sums[2] = sums[0] + weight[i], sums[1] + p, sums[2] + error * error
    for at in range(job.bins):
        misses, hits = advanced(table, 8 * at), advanced(table, 8 * at + 4)
        for field in (job.at_bin_count, job.at_bin_w, job.at_bin_ww):
            out[field + at] += misses[0] + hits[0]
        out[job.at_bin_wy + at] += hits[0]
        out[job.at_bin_wyy + at] += hits[0]
        out[job.at_bin_wp + at] += misses[1] + hits[1]
        out[job.at_bin_wrr + at] += misses[2] + hits[2]


@helper
def _add_to_histogram(job: Job, length: int, out: Pointer, lines: Pointer) -> None:
    y, w, place = line(job, lines, _OUTCOME), line(job, lines, _WEIGHT), _as_integers(job, lines, _CELL)
    p, logit = line(job, lines, _FORECAST), line(job, lines, _LOGIT)
    cell_w, wy = advanced(out, job.at_cell_w), advanced(out, job.at_cell_wy)
    wp, wlogit = advanced(out, job.at_cell_wp), advanced(out, job.at_cell_wlogit)
    for i in range(length):
        at, weight = place[i], w[i]
        cell_w[at], wy[at] = cell_w[at] + weight, wy[at] + weight * y[i]
    for i in range(length):
        at, weight = place[i], w[i]
        wp[at], wlogit[at] = wp[at] + weight * p[i], wlogit[at] + weight * logit[i]
    for i in range(length if job.at_cell_ww >= 0 else 0):
        at = place[i]
        out[job.at_cell_ww + at] += w[i] * w[i]
        out[job.at_cell_wwy + at] += w[i] * w[i] * y[i]
        out[job.at_cell_wwyy + at] += w[i] * w[i] * y[i] * y[i]
