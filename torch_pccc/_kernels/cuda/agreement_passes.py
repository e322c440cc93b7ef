"""Triton passes that stand in for `AgreementStatistic.terms`.

A GPU cannot hand a faulty batch back without stalling, so these count the values outside the bounds that they are
given. Each program sums a tile in the precision of the activation, and carries its totals in float64.

`P`, `T` and `W` in a name are the predictions, labels and weights, and `AT_` the offset of a field in the state.
"""

# Triton reads the annotations, and takes none but `constexpr`.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _weigh(labels, weights, inside, IGNORE: tl.constexpr):
    """Return the weights with 0 where an entry does not count, and which of them are not allowed."""
    if IGNORE is not None:
        inside = inside & (labels.to(tl.float64) != IGNORE)
    kept = inside & (weights > 0) & (weights < float("inf"))
    return tl.where(kept, weights, 0.0), inside & ~kept & (weights != 0)


@triton.jit
def _count(state, at, marks):
    found = tl.sum(marks.to(tl.int32))
    if found > 0:
        tl.atomic_add(state + at, found.to(tl.float64), sem="relaxed")


@triton.jit
def _add(state, at, classes, values, inside, POOLED: tl.constexpr):
    """Add a value for each class to a field that has one number, or one for each class."""
    if POOLED:
        tl.atomic_add(state + at, tl.sum(tl.where(inside, values, 0.0)), sem="relaxed")
    else:
        tl.atomic_add(state + at + classes, values, mask=inside, sem="relaxed")


@triton.jit
def _bound(value: tl.constexpr):
    """Return a constant in float64. A plain literal would be rounded to float32."""
    return tl.full((), value, tl.float64)


@triton.jit(do_not_specialize=["positions"])
def scan_positions(
    state, notes, preds, target, weight, positions, inners, P_outer, P_inner, T_outer, T_inner, W_outer, W_inner,
    P_class, CLASSES: tl.constexpr, IGNORE: tl.constexpr, LOGITS: tl.constexpr, REAL: tl.constexpr,
    LOWEST: tl.constexpr, HIGHEST: tl.constexpr, SLACK: tl.constexpr,
    AT_PREDS: tl.constexpr, AT_TARGET: tl.constexpr, AT_WEIGHT: tl.constexpr, AT_NAN: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Check each position, and note its weight, label, largest logit, 1 / total, and miss = 1 − p(label)."""
    tiles = tl.cdiv(inners, TILE)
    outer = (tl.program_id(0) // tiles).to(tl.int64)
    inner = (tl.program_id(0) % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = inner < inners
    given = tl.load(target + outer * T_outer + inner * T_inner, inside, 0)
    w = tl.full((TILE,), 1, tl.float64)
    if weight is not None:
        w = tl.load(weight + outer * W_outer + inner * W_inner, inside, 0).to(tl.float64)
    w, wrong_weight = _weigh(given, w, inside, IGNORE)
    kept = w > 0
    label = tl.minimum(tl.maximum(given.to(tl.int64), 0), CLASSES - 1).to(tl.int32)
    _count(state, AT_WEIGHT, wrong_weight)
    _count(state, AT_TARGET, kept & (label.to(tl.float64) != given.to(tl.float64)))

    rows = preds + outer * P_outer + inner * P_inner
    own = tl.load(rows + label.to(tl.int64) * P_class, inside, 0).to(REAL)
    # The floor keeps a run of masked classes from giving −inf − (−inf).
    top = tl.maximum(own, -3e38) if LOGITS else own
    least = own
    rest = tl.zeros((TILE,), REAL)
    for start in range(0, CLASSES, WIDTH):
        classes = start + tl.arange(0, WIDTH)
        there = inside[:, None] & (classes < CLASSES)[None, :]
        x = tl.load(rows[:, None] + classes.to(tl.int64)[None, :] * P_class, there, float("-inf") if LOGITS else 0)
        x = x.to(REAL)
        others = classes[None, :] != label[:, None]
        new_top = tl.maximum(top, tl.max(x, 1))
        if LOGITS:
            rest = rest * tl.exp(top - new_top) + tl.sum(tl.where(others, tl.exp(x - new_top[:, None]), 0.0), 1)
        else:
            rest += tl.sum(tl.where(others, x, 0.0), 1)
            least = tl.minimum(least, tl.min(x, 1))
        top = new_top

    rest = rest.to(tl.float64)
    if LOGITS:
        total = rest + tl.exp(own - top).to(tl.float64)
        scale = 1 / total
        miss = rest * scale
        _count(state, AT_NAN, kept & ~(total > 0))
    else:
        total = rest + own
        scale = total
        miss = 1 - own
        wrong = (least < _bound(LOWEST)) | (top > _bound(HIGHEST)) | (tl.abs(total - 1) > _bound(SLACK))
        _count(state, AT_PREDS, kept & wrong & (total == total))
        _count(state, AT_NAN, kept & (total != total))
    place = notes + outer * inners + inner
    step = positions.to(tl.int64)
    tl.store(place, w, inside)
    tl.store(place + step, label.to(tl.float64), inside)
    tl.store(place + 2 * step, miss, inside)
    if LOGITS:
        tl.store(place + 3 * step, top.to(tl.float64), inside)
        tl.store(place + 4 * step, scale, inside)


@triton.jit(do_not_specialize=["positions", "all_tiles"])
def sum_classes(
    state, notes, preds, positions, all_tiles, inners, P_outer, P_inner, P_class,
    CLASSES: tl.constexpr, LOGITS: tl.constexpr, POOLED: tl.constexpr, REAL: tl.constexpr, PRODUCT: tl.constexpr,
    AT_POSITIONS: tl.constexpr, AT_COUNT: tl.constexpr, AT_W: tl.constexpr, AT_WW: tl.constexpr, AT_RR: tl.constexpr,
    AT_RY: tl.constexpr, AT_YY: tl.constexpr, AT_R: tl.constexpr, AT_Y: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sum `WIDTH` classes over a share of the positions that `scan_positions` has noted."""
    classes = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    real_class = classes < CLASSES
    tiles, step = tl.cdiv(inners, TILE), positions.to(tl.int64)
    r_sum, y_sum = tl.zeros((WIDTH,), tl.float64), tl.zeros((WIDTH,), tl.float64)
    rr, ry = tl.zeros((WIDTH,), tl.float64), tl.zeros((WIDTH,), tl.float64)
    count, w_sum, ww = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for forwards in range(tl.program_id(1), all_tiles, tl.num_programs(1)):
        tile = all_tiles - 1 - forwards  # the positions that were scanned last may still be in the cache
        outer = (tile // tiles).to(tl.int64)
        inner = (tile % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
        inside = inner < inners
        place = notes + outer * inners + inner
        rows = preds + outer * P_outer + inner * P_inner
        there = inside[:, None] & real_class[None, :]
        p = tl.load(rows[:, None] + classes.to(tl.int64)[None, :] * P_class, there, 0).to(REAL)
        w = tl.load(place, inside, 0)
        hit = classes[None, :] == tl.load(place + step, inside, 0).to(tl.int32)[:, None]
        miss = tl.load(place + 2 * step, inside, 0).to(REAL)
        if LOGITS:
            top, scale = tl.load(place + 3 * step, inside, 0).to(REAL), tl.load(place + 4 * step, inside, 0).to(REAL)
            p = tl.exp(p - top[:, None]) * scale[:, None]
        r = tl.where((w > 0)[:, None], tl.where(hit, -miss[:, None], p), 0.0).to(PRODUCT)
        weights = w.to(PRODUCT)[:, None]
        weighted = weights * r
        r_sum += tl.sum(weighted, 0).to(tl.float64)
        rr += tl.sum(weighted * r, 0).to(tl.float64)
        ry += tl.sum(tl.where(hit, weighted, 0.0), 0).to(tl.float64)
        y_sum += tl.sum(tl.where(hit, weights, 0.0), 0).to(tl.float64)
        count += (w > 0).to(tl.float64)
        w_sum += w
        ww += w * w

    _add(state, AT_R, classes, r_sum, real_class, False)
    _add(state, AT_Y, classes, y_sum, real_class, False)
    _add(state, AT_RR, classes, rr, real_class, POOLED)
    _add(state, AT_RY, classes, ry, real_class, POOLED)
    _add(state, AT_YY, classes, y_sum, real_class, POOLED)
    # The sums of the weights are the same for every class, and pooled classes share one.
    takes_weights = classes == 0 if POOLED else real_class
    zeros = tl.zeros((WIDTH,), tl.float64)
    _add(state, AT_POSITIONS, classes, zeros + tl.sum(count), classes == 0, False)
    _add(state, AT_COUNT, classes, zeros + tl.sum(count), takes_weights, False)
    _add(state, AT_W, classes, zeros + tl.sum(w_sum), takes_weights, False)
    _add(state, AT_WW, classes, zeros + tl.sum(ww), takes_weights, False)


@triton.jit(do_not_specialize=["all_tiles"])
def sum_labels(
    state, preds, target, weight, all_tiles, inners, P_outer, P_inner, T_outer, T_inner, W_outer, W_inner,
    P_class, T_class, W_class, CLASSES: tl.constexpr, IGNORE: tl.constexpr, LOGITS: tl.constexpr, REAL: tl.constexpr,
    LOWEST: tl.constexpr, HIGHEST: tl.constexpr, SHARED_WEIGHTS: tl.constexpr,
    AT_PREDS: tl.constexpr, AT_TARGET: tl.constexpr, AT_WEIGHT: tl.constexpr, AT_NAN: tl.constexpr,
    AT_POSITIONS: tl.constexpr, AT_COUNT: tl.constexpr, AT_W: tl.constexpr, AT_WW: tl.constexpr, AT_RR: tl.constexpr,
    AT_RY: tl.constexpr, AT_YY: tl.constexpr, AT_R: tl.constexpr, AT_Y: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sum all the labels of binary or multilabel input over a share of the positions."""
    classes = tl.arange(0, WIDTH)
    real_class, column = classes < CLASSES, classes.to(tl.int64)[None, :]
    tiles = tl.cdiv(inners, TILE)
    zeros, none = tl.zeros((TILE, WIDTH), tl.float64), tl.zeros((TILE, WIDTH), tl.int32)
    w_sum, ww, rr, ry, yy, r_sum, y_sum = zeros, zeros, zeros, zeros, zeros, zeros, zeros
    count, wrong_preds, wrong_target, wrong_weights, nan = none, none, none, none, none
    positions = tl.zeros((TILE,), tl.int32)
    for tile in range(tl.program_id(0), all_tiles, tl.num_programs(0)):
        outer = (tile // tiles).to(tl.int64)
        inner = ((tile % tiles).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
        there = (inner < inners) & real_class[None, :]
        p = tl.load(preds + outer * P_outer + inner * P_inner + column * P_class, there, 0).to(REAL)
        y = tl.load(target + outer * T_outer + inner * T_inner + column * T_class, there, 0).to(tl.float64)
        w = zeros + 1
        if weight is not None:
            w = tl.load(weight + outer * W_outer + inner * W_inner + column * W_class, there, 0).to(tl.float64)
        w, wrong_weight = _weigh(y, w, there, IGNORE)
        kept = w > 0
        p = tl.where(kept, tl.sigmoid(p) if LOGITS else p, 0.0).to(tl.float64)
        y = tl.where(kept, y, 0.0)
        wrong_weights += (wrong_weight & (column == 0) if SHARED_WEIGHTS else wrong_weight).to(tl.int32)
        wrong_preds += ((p < _bound(LOWEST)) | (p > _bound(HIGHEST))).to(tl.int32)
        wrong_target += (~((y >= _bound(LOWEST)) & (y <= _bound(HIGHEST)))).to(tl.int32)
        nan += (p != p).to(tl.int32)
        r = p - y
        positions += tl.max(kept.to(tl.int32), 1)
        count += kept.to(tl.int32)
        w_sum += w
        ww += w * w
        rr += w * r * r
        ry += w * r * y
        yy += w * y * y
        r_sum += w * r
        y_sum += w * y

    _count(state, AT_PREDS, wrong_preds)
    _count(state, AT_TARGET, wrong_target)
    _count(state, AT_WEIGHT, wrong_weights)
    _count(state, AT_NAN, nan)
    _count(state, AT_POSITIONS, positions)
    _add(state, AT_COUNT, classes, tl.sum(count, 0).to(tl.float64), real_class, False)
    _add(state, AT_W, classes, tl.sum(w_sum, 0), real_class, False)
    _add(state, AT_WW, classes, tl.sum(ww, 0), real_class, False)
    _add(state, AT_RR, classes, tl.sum(rr, 0), real_class, False)
    _add(state, AT_RY, classes, tl.sum(ry, 0), real_class, False)
    _add(state, AT_YY, classes, tl.sum(yy, 0), real_class, False)
    _add(state, AT_R, classes, tl.sum(r_sum, 0), real_class, False)
    _add(state, AT_Y, classes, tl.sum(y_sum, 0), real_class, False)
