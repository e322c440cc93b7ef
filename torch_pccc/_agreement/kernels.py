"""Fused CPU passes that stand in for `sums.block_sums`.

They know no rule. They are given bounds, and answer whether the batch stayed within them; if it did
not, the caller discards their sums and asks the definition.

A tensor arrives as (kind, address, outer step, class step, inner step): its positions form an outer
and an inner axis, and the work is cut into tiles along the inner one.
"""

import numpy as np

from torch_pccc._arrays import Array
from torch_pccc._simd import KINDS, aligned_zeros, exp, kernel, largest, read, wide_vectors

__all__ = ["KINDS", "class_sums", "label_sums"]

Source = tuple[int, int, int, int, int]
Bounds = tuple[float, float, float]  # lowest value, highest value, slack of a row's sum

COUNT, W, WW, RR, RY, YY = range(6)
# Sums are totalled in two levels, so rounding does not build up over a huge batch.
FLUSH_POSITIONS = 2048
LANES = 32


@kernel
def _whole(length: int) -> int:
    return -(-length // LANES) * LANES


@kernel
def _line(source: Source, outer: int, column: int, inner: int, out: Array, length: int) -> None:
    kind, address, outer_step, class_step, inner_step = source
    read(kind, address, outer * outer_step + column * class_step + inner * inner_step, inner_step, out, length)


@kernel
def _labels_and_weights(
    target: Source, weight: Source, ignore: float, outer: int, column: int, inner: int, y: Array, w: Array, n: int
) -> tuple[bool, float, float, float]:
    """Load a line, with 0 in both arrays where a position does not count. Return count, Σw and Σw²."""
    wide_vectors()
    _line(target, outer, column, inner, y, n)
    weighted = weight[1] != 0
    if weighted:
        _line(weight, outer, column, inner, w, n)
    fine, count, total, squares = True, 0.0, 0.0, 0.0
    for i in range(n):
        value = 0.0 if y[i] == ignore else (w[i] if weighted else 1.0)
        fine &= (value >= 0) & (value < np.inf)
        w[i] = value
        y[i] = y[i] if value > 0 else 0.0
        count += 1.0 if value > 0 else 0.0
        total += value
        squares += value * value
    return fine, count, total, squares


@kernel
def _flush(recent: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] += recent[i]
        recent[i] = 0.0


@kernel
def _along_classes(
    preds: Source, outer: int, inner: int, n: int, logits: bool, bounds: Bounds, y: Array, w: Array,
    classes: int, row: Array, own: Array, r: Array, rr: Array,
) -> bool:  # fmt: skip
    """Add all but the labelled entries, a position at a time, and leave those in `own`.

    `row` and `r` are padded to whole vectors, with entries of probability 0.
    """
    wide_vectors()
    kind, address, outer_step, class_step, inner_step = preds
    lowest, highest, slack = bounds
    fine, pooled = True, 0.0
    for i in range(n):
        weight, label, scale = w[i], int(y[i]), 1.0
        own[i] = 0.0
        if weight == 0:
            continue
        if logits:
            for k in range(LANES):
                row[np.uint64(len(row) - LANES + k)] = -np.inf
        read(kind, address, outer * outer_step + (inner + i) * inner_step, class_step, row, classes)
        total = squares = 0.0
        if logits:
            top = largest(row)
            for k in range(len(row)):  # alone in its loop: a float64 sum would halve the vector width
                row[k] = exp(row[k] - top)
            for k in range(len(row)):
                total += row[k]
            scale = 1 / total
            fine &= scale > 0
        own[i] = row[label] * scale
        row[label] = 0
        if logits:
            for k in range(len(row)):
                p = row[k] * 1.0
                r[k] += weight * scale * p
                squares += p * p
        else:
            for k in range(len(row)):
                p = row[k] * 1.0
                r[k] += weight * p
                squares += p * p
                total += p
                fine &= (p >= lowest) & (p <= highest)
            fine &= abs(total + own[i] - 1) <= slack
        pooled += weight * scale * scale * squares
        if len(rr) > 1:
            for k in range(classes):
                rr[k] += weight * scale * scale * row[k] * row[k]
    if len(rr) == 1:
        rr[0] += pooled
    return fine


@kernel
def _along_positions(
    preds: Source, outer: int, inner: int, n: int, logits: bool, bounds: Bounds, y: Array, w: Array,
    tile: Array, own: Array, r: Array, rr: Array, scale: Array, total: Array,
) -> bool:  # fmt: skip
    """Do as `_along_classes`, a class at a time: for images, and for too few classes to fill a vector."""
    wide_vectors()
    lowest, highest, slack = bounds
    classes, fine = len(r), True
    top = tile[classes]
    for i in range(n):
        top[i], total[i], scale[i] = -np.inf, 0.0, 1.0
    for k in range(classes):
        line = tile[k]
        _line(preds, outer, k, inner, line, n)
        if logits:
            for i in range(n):
                top[i] = line[i] if line[i] > top[i] else top[i]
    if logits:
        for k in range(classes):
            for i in range(n):
                tile[k, i] = exp(tile[k, i] - top[i])
                total[i] += tile[k, i]
        for i in range(n):
            scale[i] = 1 / total[i]
    for i in range(n):
        label = int(y[i])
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


@kernel
def class_sums(
    preds: Source, target: Source, weight: Source, classes: int, parts: int, inners: int, width: int,
    logits: bool, ignore: float, bounds: Bounds, like: Array, first: int, last: int, out: Array,
) -> bool:  # fmt: skip
    """Add tiles `first` to `last` of a batch with class indices to `out`, activating in the dtype of `like`."""
    recent = np.zeros(len(out))
    scalars = recent[1 : 1 + 6 * parts].reshape(6, parts)
    y_sum, rr = recent[-classes:], scalars[RR]
    lines = aligned_zeros(5 * _whole(width), recent).reshape(5, -1)
    y, w, own, scale, total = lines[0], lines[1], lines[2], lines[3], lines[4]
    contiguous = preds[3] == 1 and classes >= LANES
    height, length = (1, _whole(classes)) if contiguous else (classes + 1, _whole(width))
    tile = aligned_zeros(height * length, like).reshape(height, length)
    r = aligned_zeros(length if contiguous else classes, recent)
    per_outer, pending = -(-inners // width), 0
    count = weights = squared_weights = 0.0
    for index in range(first, last):
        outer, inner = index // per_outer, index % per_outer * width
        n = min(width, inners - inner)
        fine, counted, weighed, squared = _labels_and_weights(target, weight, ignore, outer, 0, inner, y, w, n)
        for i in range(n):
            fine &= (y[i] >= 0) & (y[i] < classes) & (y[i] == np.floor(y[i]))
        if not fine:
            return False
        if contiguous:
            fine = _along_classes(preds, outer, inner, n, logits, bounds, y, w, classes, tile[0], own, r, rr)
        else:
            fine = _along_positions(preds, outer, inner, n, logits, bounds, y, w, tile, own, r, rr, scale, total)
        misses = squared_misses = 0.0
        for i in range(n):
            fine &= (own[i] >= bounds[0]) & (own[i] <= bounds[1])
            own[i] -= 1
            misses += w[i] * own[i]
            squared_misses += w[i] * own[i] * own[i]
        if not fine:
            return False
        for i in range(n):
            label, miss = int(y[i]), w[i] * own[i]
            r[label] += miss
            y_sum[label] += w[i]
            if parts > 1:
                rr[label] += miss * own[i]
                scalars[RY, label] += miss
                scalars[YY, label] += w[i]
        if parts == 1:
            rr[0] += squared_misses
            scalars[RY, 0] += misses
            scalars[YY, 0] += weighed
        count, weights, squared_weights = count + counted, weights + weighed, squared_weights + squared
        pending += n
        if pending >= FLUSH_POSITIONS or index == last - 1:
            recent[0] = count
            for part in range(parts):
                scalars[COUNT, part], scalars[W, part], scalars[WW, part] = count, weights, squared_weights
            _flush(recent, out)
            _flush(r, out[-2 * classes : -classes])
            count = weights = squared_weights = 0.0
            pending = 0
    return True


@kernel
def label_sums(
    preds: Source, target: Source, weight: Source, classes: int, parts: int, inners: int, width: int,
    logits: bool, ignore: float, bounds: Bounds, like: Array, first: int, last: int, out: Array,
) -> bool:  # fmt: skip
    """Do as `class_sums` for binary and multilabel input, where every entry has a label of its own."""
    wide_vectors()
    lowest, highest, _ = bounds
    recent = np.zeros(len(out))
    sums = recent[1:].reshape(8, classes)
    lines = aligned_zeros(3 * _whole(width), recent).reshape(3, -1)
    x, y, w, seen = aligned_zeros(width, like), lines[0], lines[1], lines[2]
    one = np.ones(1, like.dtype)[0]
    per_outer = -(-inners // width)
    for index in range(first, last):
        outer, inner = index // per_outer, index % per_outer * width
        n = min(width, inners - inner)
        for k in range(classes):
            fine, count, total, squares = _labels_and_weights(target, weight, ignore, outer, k, inner, y, w, n)
            _line(preds, outer, k, inner, x, n)
            if logits:
                for i in range(n):
                    power = exp(-abs(x[i]))
                    x[i] = (one if x[i] >= 0 else power) / (one + power)
            rr = ry = yy = r_sum = y_sum = 0.0
            for i in range(n):
                p = x[i] * 1.0
                p = p if w[i] > 0 else 0.0
                fine &= (p >= lowest) & (p <= highest) & (y[i] >= lowest) & (y[i] <= highest)
                r = p - y[i]
                wr, wy = w[i] * r, w[i] * y[i]
                rr, ry, yy, r_sum, y_sum = rr + wr * r, ry + wr * y[i], yy + wy * y[i], r_sum + wr, y_sum + wy
            if not fine:
                return False
            for row, value in enumerate((count, total, squares, rr, ry, yy, r_sum, y_sum)):
                sums[row, k] += value
            if classes > 1:
                for i in range(n):
                    seen[i] = w[i] + (seen[i] if k else 0.0)
        if classes > 1:
            count = 0.0
            for i in range(n):
                count += seen[i] > 0
        recent[0] += count
        if index % 64 == 63 or index == last - 1:
            _flush(recent, out)
    return True
