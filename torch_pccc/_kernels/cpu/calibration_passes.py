"""Fused passes that stand in for `forecasts_of` and `CalibrationAccumulator.add_block`, for one binary problem.

Like those of agreement, they answer whether the batch stayed within the bounds of the job.
"""

import numpy as np

from torch_pccc._kernels.cpu.compiler import helper, wide_vectors
from torch_pccc._kernels.cpu.memory import Array, aligned_zeros
from torch_pccc._kernels.cpu.tiles import (
    LANES,
    Job,
    in_whole_vectors,
    read_along_classes,
    read_along_positions,
    source_of,
    tile_of,
    weigh,
)
from torch_pccc._kernels.cpu.vector_math import exp, largest, log


@helper
def _add_forecasts(job: Job, out: Array, p: Array, y: Array, w: Array, loss: Array, logit: Array, n: int) -> None:
    """Add a line of forecasts to the sums of the loss, the bins and the histogram. `logit` is scratch."""
    wide_vectors()
    loss_w = losses = ww = ww_losses = squares = 0.0
    for i in range(n):
        p[i] = min(max(p[i], 0.0), 1.0) if w[i] > 0 else 0.0
        weighted = w[i] * loss[i] if w[i] > 0 else 0.0
        loss_w, losses = loss_w + w[i], losses + weighted
        ww, ww_losses, squares = ww + w[i] * w[i], ww_losses + w[i] * weighted, squares + weighted * weighted
    out[job.at_loss_w] += loss_w
    out[job.at_loss] += losses
    if job.at_loss_ww >= 0:
        out[job.at_loss_ww] += ww
        out[job.at_loss_ww_loss] += ww_losses
        out[job.at_loss_ww_loss_squared] += squares

    bins = job.bins
    count, bin_w, bin_ww = out[job.at_bin_count :], out[job.at_bin_w :], out[job.at_bin_ww :]
    wp, wy, wyy, wrr = out[job.at_bin_wp :], out[job.at_bin_wy :], out[job.at_bin_wyy :], out[job.at_bin_wrr :]
    for i in range(n):
        weight, forecast, outcome = w[i], p[i], y[i]
        at = np.uint64(min(int(forecast * bins), bins - 1))
        count[at] += weight > 0
        bin_w[at] += weight
        bin_ww[at] += weight * weight
        wp[at] += weight * forecast
        wy[at] += weight * outcome
        wyy[at] += weight * outcome * outcome
        wrr[at] += weight * (forecast - outcome) * (forecast - outcome)
    if job.at_cell_w >= 0:
        _add_to_histogram(job, out, p, y, w, logit, n)


@helper
def _add_to_histogram(job: Job, out: Array, p: Array, y: Array, w: Array, logit: Array, n: int) -> None:
    wide_vectors()
    edge, reach, cells, has_squares = job.edge, job.logit_range, job.cells, job.at_cell_ww >= 0
    for i in range(n):
        kept_from_the_ends = min(max(p[i], edge), 1 - edge)
        logit[i] = log(kept_from_the_ends / (1 - kept_from_the_ends))
    cell_w, wy, wp, wlogit = (
        out[job.at_cell_w :],
        out[job.at_cell_wy :],
        out[job.at_cell_wp :],
        out[job.at_cell_wlogit :],
    )
    ww, wwy, wwyy = out[job.at_cell_ww :], out[job.at_cell_wwy :], out[job.at_cell_wwyy :]
    per_logit = cells / 2 / reach
    for i in range(n):
        weight, outcome = w[i], y[i]
        at = np.uint64(max(0, min(int((logit[i] + reach) * per_logit), cells - 1)))
        cell_w[at] += weight
        wy[at] += weight * outcome
        wp[at] += weight * p[i]
        wlogit[at] += weight * logit[i]
        if has_squares:
            ww[at] += weight * weight
            wwy[at] += weight * weight * outcome
            wwyy[at] += weight * weight * outcome * outcome


@helper
def _of_logits(x: Array, y: Array, loss: Array, n: int) -> None:
    """Turn logits into probabilities, and fill in their losses."""
    wide_vectors()
    for i in range(n):
        power, other_side = exp(-abs(x[i])), 1 - y[i] if x[i] > 0 else y[i]
        loss[i] = log(1 + power) + (other_side * abs(x[i]) if other_side != 0 else 0.0)
        x[i] = (1.0 if x[i] >= 0 else power) / (1 + power)


@helper
def _of_probabilities(x: Array, y: Array, loss: Array, n: int) -> None:
    wide_vectors()
    for i in range(n):
        p = min(max(x[i], 0.0), 1.0)
        loss[i] = -(y[i] * log(p) if y[i] != 0 else 0.0) - ((1 - y[i]) * log(1 - p) if y[i] != 1 else 0.0)


@helper
def label_forecasts(job: Job, first: int, last: int, out: Array) -> bool:
    """Sum binary input, or multilabel input with its labels pooled."""
    wide_vectors()
    preds, target, weight = source_of(job.preds), source_of(job.target), source_of(job.weight)
    lowest, highest, width = job.lowest, job.highest, in_whole_vectors(job.width)
    lines = aligned_zeros(6 * width, out).reshape(6, width)
    p, y, w, loss, scratch, seen = lines[0], lines[1], lines[2], lines[3], lines[4], lines[5]
    out[job.at_rows] += job.rows if first == 0 else 0
    for index in range(first, last):
        outer, inner, n = tile_of(job, index)
        for k in range(job.classes):
            read_along_positions(target, outer, k, inner, y, n)
            if weight[1]:
                read_along_positions(weight, outer, k, inner, w, n)
            fine = weigh(y, w, n, weight[1] != 0, job.ignore)[0]
            read_along_positions(preds, outer, k, inner, p, n)
            if job.logits:
                _of_logits(p, y, loss, n)
            else:
                _of_probabilities(p, y, loss, n)
            for i in range(n):
                fine &= (w[i] == 0) | ((p[i] >= lowest) & (p[i] <= highest) & (y[i] >= lowest) & (y[i] <= highest))
                seen[i] = w[i] + (seen[i] if k else 0.0)
            if not fine:
                return False
            _add_forecasts(job, out, p, y, w, loss, scratch, n)
        positions = 0.0
        for i in range(n):
            positions += seen[i] > 0
        out[job.at_positions] += positions
    return True


@helper
def _scan_along_classes(job: Job, outer: int, inner: int, n: int, row: Array, lines: Array) -> None:
    """Fill in each position's largest entry, first likeliest class, labelled entry, total and least entry."""
    wide_vectors()
    label, w, top, likeliest, own, total, least = lines[0], lines[1], lines[2], lines[3], lines[4], lines[5], lines[6]
    preds, classes, logits = source_of(job.preds), job.classes, job.logits
    for i in range(n):
        if w[i] == 0:
            continue
        for k in range(LANES):
            row[np.uint64(len(row) - LANES + k)] = -np.inf if logits else 0
        read_along_classes(preds, outer, inner + i, row, classes)
        most, summed, is_low = largest(row), 0.0, False
        if logits:
            for k in range(len(row)):
                summed += exp(np.float64(row[k]) - np.float64(most))
        else:
            for k in range(len(row)):
                summed += np.float64(row[k])
                is_low |= np.float64(row[k]) < job.lowest
        top[i], own[i], total[i], least[i] = most, row[np.uint64(label[i])], summed, -1.0 if is_low else 0.0
        # Only whether it is the label matters, so the search is needed only where the label's entry is a largest one.
        is_first = own[i] == most
        for k in range(int(label[i]) if is_first else 0):
            is_first &= row[k] != most
        likeliest[i] = label[i] if is_first else -1


@helper
def _scan_along_positions(job: Job, outer: int, inner: int, n: int, tile: Array, lines: Array) -> None:
    """Do as `_scan_along_classes`, a class at a time."""
    wide_vectors()
    label, top, likeliest, own, total, least = lines[0], lines[2], lines[3], lines[4], lines[5], lines[6]
    preds = source_of(job.preds)
    for i in range(n):
        top[i], likeliest[i], total[i], least[i] = -np.inf, 0, 0, 0
    for k in range(job.classes):
        read_along_positions(preds, outer, k, inner, tile[k], n)
        for i in range(n):
            x = np.float64(tile[k, i])
            likeliest[i] = k if x > top[i] else likeliest[i]
            top[i] = x if x > top[i] else top[i]
            own[i] = x if label[i] == k else own[i]
    for k in range(job.classes):
        if job.logits:
            for i in range(n):
                total[i] += exp(np.float64(tile[k, i]) - top[i])
        else:
            for i in range(n):
                total[i] += tile[k, i]
                least[i] = tile[k, i] if tile[k, i] < least[i] else least[i]


@helper
def class_forecasts(job: Job, first: int, last: int, out: Array, like: Array) -> bool:
    """Sum the confidence in the likeliest class, for multiclass input with class indices."""
    wide_vectors()
    target, weight, classes, width = (
        source_of(job.target),
        source_of(job.weight),
        job.classes,
        in_whole_vectors(job.width),
    )
    lowest, highest, slack = job.lowest, job.highest, job.slack
    lines = aligned_zeros(7 * width, out).reshape(7, width)
    label, w, top, likeliest, own, total, least = lines[0], lines[1], lines[2], lines[3], lines[4], lines[5], lines[6]
    height, length = (1, in_whole_vectors(classes)) if job.along_classes else (classes, width)
    tile = aligned_zeros(height * length, like).reshape(height, length)
    out[job.at_rows] += job.rows if first == 0 else 0
    for index in range(first, last):
        outer, inner, n = tile_of(job, index)
        read_along_positions(target, outer, 0, inner, label, n)
        if weight[1]:
            read_along_positions(weight, outer, 0, inner, w, n)
        fine, count, _, _ = weigh(label, w, n, weight[1] != 0, job.ignore)
        for i in range(n):
            fine &= (label[i] >= 0) & (label[i] < classes) & (label[i] == np.floor(label[i]))
        if not fine:
            return False
        if job.along_classes:
            _scan_along_classes(job, outer, inner, n, tile[0], lines)
        else:
            _scan_along_positions(job, outer, inner, n, tile, lines)
        # From here on `top` is the forecast, `label` whether it came true, and `own` the loss.
        if job.logits:
            for i in range(n):
                fine &= (w[i] == 0) | (total[i] >= 1)
                own[i], top[i] = log(total[i]) - (own[i] - top[i]), 1 / total[i]
        else:
            for i in range(n):
                fine &= (w[i] == 0) | ((least[i] >= lowest) & (top[i] <= highest) & (abs(total[i] - 1) <= slack))
                own[i] = -log(min(max(own[i], 0.0), 1.0))
        for i in range(n):
            label[i] = likeliest[i] == label[i]
        if not fine:
            return False
        _add_forecasts(job, out, top, label, w, own, least, n)
        out[job.at_positions] += count
    return True
