"""Fused passes that stand in for `AgreementStatistic.terms`.

A pass does not know what makes a value wrong, or what to say about it. It is given bounds, and answers whether the
batch stayed within them. If it did not, its sums are thrown away and the definition counts the faults.

Each pass adds the tiles `first` to `last` of a job to `out`, a vector of the statistic's fields, and activates logits
in the dtype of `like`.
"""

import numba
import numpy as np

from torch_pccc._kernels.cpu.compiler import helper, wide_vectors
from torch_pccc._kernels.cpu.memory import FLOAT32, FLOAT64, Array, aligned_zeros, pointer, read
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
from torch_pccc._kernels.cpu.vector_math import exp, largest


@helper
def _along_classes(
    job: Job, outer: int, inner: int, n: int, y: Array, w: Array, row: Array, own: Array, r: Array, rr: Array
) -> bool:
    """Add all but the labelled entries, a position at a time, and leave those in `own`.

    `row` and `r` are padded to whole vectors, with entries of probability 0.
    """
    wide_vectors()
    kind, address, outer_step, class_step, inner_step = source_of(job.preds)
    classes, logits, lowest, highest = job.classes, job.logits, job.lowest, job.highest
    in_place = kind == (FLOAT32 if row.itemsize == 4 else FLOAT64) and len(rr) == 1 and classes >= 256
    fine, pooled = True, 0.0
    for i in range(n):
        weight, label, scale = w[i], int(y[i]), 1.0
        start = outer * outer_step + (inner + i) * inner_step
        total = squares = own[i] = 0.0
        if weight == 0:
            continue
        if logits:
            for k in range(LANES):
                row[np.uint64(len(row) - LANES + k)] = -np.inf
            read(kind, address, start, class_step, row, classes)
            top = largest(row)
            for k in range(len(row)):  # alone in its loop: a float64 sum would halve the vector width
                row[k] = exp(row[k] - top)
            for k in range(len(row)):
                total += row[k]
            scale = 1 / total
            fine &= scale > 0
            own[i], row[label] = row[label] * scale, 0
            for k in range(len(row)):
                p = row[k] * 1.0
                r[k] += weight * scale * p
                squares += p * p
        else:
            values = row
            if in_place:  # long rows: summing as they arrive hides the wait for memory
                values = numba.carray(pointer(address + start * row.itemsize, row.dtype), classes)
            else:
                read(kind, address, start, class_step, row, classes)
            own[i] = values[label]
            for k in range(len(values)):
                p = values[k] * 1.0
                total += p
                fine &= (p >= lowest) & (p <= highest)
                p = p if k != label else 0.0
                r[k] += weight * p
                squares += p * p
            fine &= abs(total - 1) <= job.slack
        pooled += weight * scale * scale * squares
        if len(rr) > 1:
            for k in range(classes):
                p = scale * row[k] if k != label else 0.0
                rr[k] += weight * p * p
    if len(rr) == 1:
        rr[0] += pooled
    return fine


@helper
def _along_positions(
    job: Job, outer: int, inner: int, n: int, y: Array, w: Array, tile: Array, own: Array, r: Array, rr: Array,
    scale: Array, total: Array,
) -> bool:  # fmt: skip
    """Do as `_along_classes`, a class at a time: for images, and for too few classes to fill a vector."""
    wide_vectors()
    preds, classes, lowest, highest, slack = source_of(job.preds), job.classes, job.lowest, job.highest, job.slack
    fine, top = True, tile[classes]
    for i in range(n):
        top[i], total[i], scale[i] = -np.inf, 0.0, 1.0
    for k in range(classes):
        read_along_positions(preds, outer, k, inner, tile[k], n)
    if job.logits:
        for k in range(classes):
            for i in range(n):
                top[i] = tile[k, i] if tile[k, i] > top[i] else top[i]
        for k in range(classes):
            for i in range(n):
                tile[k, i] = exp(tile[k, i] - top[i])
            for i in range(n):
                total[i] += tile[k, i]
        for i in range(n):
            scale[i] = 1 / total[i]
    for i in range(n):
        label = np.uint64(y[i])
        own[i] = total[i] = tile[label, i] * scale[i] if w[i] > 0 else 0.0
        tile[label, i] = 0
    for k in range(classes):
        sums = squares = 0.0
        for i in range(n):
            p = tile[k, i] * scale[i]
            p = p if w[i] > 0 else 0.0
            sums += w[i] * p
            squares += w[i] * p * p
            total[i] += p
            fine &= (p >= lowest) & (p <= highest)
        r[k] += sums
        rr[k if len(rr) > 1 else 0] += squares
    for i in range(n):
        fine &= (w[i] == 0) | (abs(total[i] - 1) <= slack)
    return fine


@helper
def class_sums(job: Job, first: int, last: int, out: Array, like: Array) -> bool:
    """Sum multiclass input with class indices."""
    wide_vectors()
    target, weight, classes, parts = source_of(job.target), source_of(job.weight), job.classes, job.parts
    lowest, highest, width = job.lowest, job.highest, in_whole_vectors(job.width)
    # A row is padded to whole vectors, so it reaches past the end of `r`. It only ever adds 0 there.
    r, y_sum, rr = out[job.at_r :], out[job.at_y :], out[job.at_rr : job.at_rr + parts]
    ry, yy = out[job.at_ry :], out[job.at_yy :]
    lines = aligned_zeros(5 * width, out).reshape(5, width)
    y, w, own, scale, total = lines[0], lines[1], lines[2], lines[3], lines[4]
    height, length = (1, in_whole_vectors(classes)) if job.along_classes else (classes + 1, width)
    tile = aligned_zeros(height * length, like).reshape(height, length)
    count = weights = squared_weights = 0.0
    for index in range(first, last):
        outer, inner, n = tile_of(job, index)
        read_along_positions(target, outer, 0, inner, y, n)
        if weight[1]:
            read_along_positions(weight, outer, 0, inner, w, n)
        fine, counted, weighed, squared = weigh(y, w, n, weight[1] != 0, job.ignore)
        for i in range(n):
            fine &= (y[i] >= 0) & (y[i] < classes) & (y[i] == np.floor(y[i]))
        if not fine:
            return False
        if job.along_classes:
            fine = _along_classes(job, outer, inner, n, y, w, tile[0], own, r, rr)
        else:
            fine = _along_positions(job, outer, inner, n, y, w, tile, own, r, rr, scale, total)
        misses = squared_misses = 0.0
        for i in range(n):
            fine &= (own[i] >= lowest) & (own[i] <= highest)
            own[i] -= 1
            misses += w[i] * own[i]
            squared_misses += w[i] * own[i] * own[i]
        if not fine:
            return False
        for i in range(n):
            label, miss = np.uint64(y[i]), w[i] * own[i]
            r[label] += miss
            y_sum[label] += w[i]
            if parts > 1:
                rr[label] += miss * own[i]
                ry[label] += miss
                yy[label] += w[i]
        if parts == 1:
            rr[0] += squared_misses
            ry[0] += misses
            yy[0] += weighed
        count, weights, squared_weights = count + counted, weights + weighed, squared_weights + squared
    out[job.at_positions] += count
    for part in range(parts):
        out[job.at_count + part] += count
        out[job.at_w + part] += weights
        out[job.at_ww + part] += squared_weights
    return True


@helper
def _sigmoid(x: Array, n: int) -> None:
    wide_vectors()
    one = x.dtype.type(1)
    for i in range(n):
        power = exp(-abs(x[i]))
        x[i] = (one if x[i] >= 0 else power) / (one + power)


@helper
def _terms(
    x: float, y: float, w: float, lowest: float, highest: float
) -> tuple[bool, float, float, float, float, float]:
    """Return whether one entry is within bounds, and its share of rr, ry, yy, r and y."""
    p = x * 1.0 if w > 0 else 0.0
    r = p - y
    return (
        (p >= lowest) & (p <= highest) & (y >= lowest) & (y <= highest),
        w * r * r,
        w * r * y,
        w * y * y,
        w * r,
        w * y,
    )


@helper
def _offsets(job: Job) -> tuple[int, ...]:
    """Return where the sums go: those of `weigh`, and then those of `_terms`."""
    return job.at_count, job.at_w, job.at_ww, job.at_rr, job.at_ry, job.at_yy, job.at_r, job.at_y


@helper
def label_sums(job: Job, first: int, last: int, out: Array, like: Array) -> bool:
    """Sum binary and multilabel input, a label at a time."""
    wide_vectors()
    preds, target, weight = source_of(job.preds), source_of(job.target), source_of(job.weight)
    classes, lowest, highest, width = job.classes, job.lowest, job.highest, in_whole_vectors(job.width)
    offsets, lines = _offsets(job), aligned_zeros(3 * width, out).reshape(3, width)
    x, y, w, seen = aligned_zeros(width, like), lines[0], lines[1], lines[2]
    masked = weight[1] != 0 or not np.isnan(job.ignore)
    for index in range(first, last):
        outer, inner, n = tile_of(job, index)
        fine, count, total, squares = True, float(n), float(n), float(n)
        for k in range(classes):
            read_along_positions(target, outer, k, inner, y, n)
            if weight[1]:
                read_along_positions(weight, outer, k, inner, w, n)
            if masked:
                fine, count, total, squares = weigh(y, w, n, weight[1] != 0, job.ignore)
            read_along_positions(preds, outer, k, inner, x, n)
            if job.logits:
                _sigmoid(x, n)
            rr = ry = yy = r_sum = y_sum = 0.0
            for i in range(n):
                within, a, b, c, d, e = _terms(x[i], y[i], w[i] if masked else 1.0, lowest, highest)
                fine, rr, ry, yy, r_sum, y_sum = fine & within, rr + a, ry + b, yy + c, r_sum + d, y_sum + e
            if not fine:
                return False
            for row, value in enumerate((count, total, squares, rr, ry, yy, r_sum, y_sum)):
                out[offsets[row] + k] += value
            if masked and classes > 1:
                for i in range(n):
                    seen[i] = w[i] + (seen[i] if k else 0.0)
        if masked and classes > 1:
            count = 0.0
            for i in range(n):
                count += seen[i] > 0
        out[job.at_positions] += count
    return True


@helper
def label_row_sums(job: Job, first: int, last: int, out: Array, like: Array) -> bool:
    """Sum multilabel input whose labels are adjacent in memory, a position at a time."""
    wide_vectors()
    preds, target, weight = source_of(job.preds), source_of(job.target), source_of(job.weight)
    classes, lowest, highest, width = job.classes, job.lowest, job.highest, in_whole_vectors(job.classes)
    # Lines are padded with entries of weight 0. A spare vector each keeps them off the same cache sets.
    lines = aligned_zeros(10 * (width + 8), out).reshape(10, width + 8)
    x, y, w = aligned_zeros(width, like), lines[8], lines[9]
    masked, fine, positions = weight[1] != 0 or not np.isnan(job.ignore), True, 0
    w[:classes] = 1
    for index in range(first, last):
        outer, inner, n = tile_of(job, index)
        for position in range(inner, inner + n):
            read_along_classes(target, outer, position, y, classes)
            if weight[1]:
                read_along_classes(weight, outer, position, w, classes)
            count = 1.0
            if masked:
                within, count, _, _ = weigh(y, w, classes, weight[1] != 0, job.ignore)
                fine &= within
                for k in range(width):
                    lines[0, k] += w[k] > 0
                    lines[1, k] += w[k]
                    lines[2, k] += w[k] * w[k]
            positions += count > 0
            read_along_classes(preds, outer, position, x, classes)
            if job.logits:
                _sigmoid(x, width)
            for k in range(width):
                within, a, b, c, d, e = _terms(x[k], y[k], w[k], lowest, highest)
                fine &= within
                lines[3, k] += a
                lines[4, k] += b
                lines[5, k] += c
                lines[6, k] += d
                lines[7, k] += e
    out[job.at_positions] += positions
    for row in range(8):
        for k in range(classes):
            out[_offsets(job)[row] + k] += lines[row, k] if masked or row > 2 else positions
    return fine
