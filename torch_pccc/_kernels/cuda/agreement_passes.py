"""Triton passes that stand in for `AgreementStatistic.terms`.

A GPU cannot hand a faulty batch back without stalling, so these count the values outside the bounds that they are
given. Each program activates a tile in the precision `REAL`, sums it in `PRODUCT`, and carries its totals in float64.

`P`, `T` and `W` in a name are the predictions, labels and weights, and `AT` has the offset of each sum and fault.
"""

# Triton reads the annotations, and takes none but `constexpr`.
# mypy: ignore-errors

import triton
import triton.language as tl

NOTES = tl.constexpr(5)  # words of 8 bytes for each position
# A running maximum starts here, so that a run of masked classes does not give −inf − (−inf).
_FLOOR = tl.constexpr(-3e38)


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


@triton.jit
def _labelled(state, target, weight, inside, CLASSES: tl.constexpr, IGNORE: tl.constexpr, AT: tl.constexpr):
    """Return the class index and the weight of some positions, given the addresses of theirs."""
    given = tl.load(target, inside, 0)
    w = tl.full(given.shape, 1, tl.float64) if weight is None else tl.load(weight, inside, 0).to(tl.float64)
    w, wrong_weight = _weigh(given, w, inside, IGNORE)
    label = tl.minimum(tl.maximum(given.to(tl.int64), 0), CLASSES - 1).to(tl.int32)
    _count(state, AT.sample_weight, wrong_weight)
    _count(state, AT.target, (w > 0) & (label.to(tl.float64) != given.to(tl.float64)))
    return label, w


@triton.jit
def _normalised(state, kept, own, rest, least, top, LOGITS: tl.constexpr, BOUNDS: tl.constexpr, AT: tl.constexpr):
    """Check some positions. Return 1 / total and miss = 1 − p(label), from the label's entry and the others' sum."""
    if LOGITS:
        total = rest + tl.exp(own - top)
        _count(state, AT.nan, kept & ~(total > 0))
        scale = 1 / total
        miss = rest * scale
    else:
        total = rest + own
        wrong = (least < _bound(BOUNDS.lowest)) | (top > _bound(BOUNDS.highest))
        wrong = wrong | (tl.abs(total - 1) > _bound(BOUNDS.slack))
        _count(state, AT.preds, kept & wrong & (total == total))
        _count(state, AT.nan, kept & (total != total))
        scale = tl.full(own.shape, 1, own.dtype)
        miss = 1 - own
    return scale, miss


@triton.jit
def _add_weights(state, count, w, ww, PARTS: tl.constexpr, AT: tl.constexpr):
    """Add the sums of the weights, which are the same for every class."""
    tl.atomic_add(state + AT.positions, count, sem="relaxed")
    for start in range(0, PARTS, 256):
        parts = start + tl.arange(0, 256)
        tl.atomic_add(state + AT.counted + parts, count, mask=parts < PARTS, sem="relaxed")
        tl.atomic_add(state + AT.w + parts, w, mask=parts < PARTS, sem="relaxed")
        tl.atomic_add(state + AT.ww + parts, ww, mask=parts < PARTS, sem="relaxed")


@triton.jit
def sum_positions(
    state, preds, target, weight, inners, P_outer, P_inner, T_outer, T_inner, W_outer, W_inner, P_class,
    CLASSES: tl.constexpr, PARTS: tl.constexpr, IGNORE: tl.constexpr, LOGITS: tl.constexpr, REAL: tl.constexpr,
    PRODUCT: tl.constexpr, BOUNDS: tl.constexpr, AT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Sum a tile of multiclass positions, a class at a time. This suits images, and rows of few classes."""
    tiles = tl.cdiv(inners, TILE)
    outer = (tl.program_id(0) // tiles).to(tl.int64)
    inner = (tl.program_id(0) % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = inner < inners
    weights = None if weight is None else weight + outer * W_outer + inner * W_inner
    label, w = _labelled(state, target + outer * T_outer + inner * T_inner, weights, inside, CLASSES, IGNORE, AT)
    kept = w > 0
    _add_weights(state, tl.sum(kept.to(tl.int32)).to(tl.float64), tl.sum(w), tl.sum(w * w), PARTS, AT)

    column, step = preds + outer * P_outer + inner * P_inner, tl.full((), 0, tl.int64) + P_class
    own, rest = tl.zeros((TILE,), REAL), tl.zeros((TILE,), REAL)
    top, least = tl.full((TILE,), _FLOOR, REAL), tl.zeros((TILE,), REAL)
    for k in tl.range(0, CLASSES, loop_unroll_factor=4):
        x = tl.load(column + k * step, inside, 0).to(REAL)
        own = tl.where(label == k, x, own)
        new_top = tl.maximum(top, x)
        if LOGITS:
            rest = rest * tl.exp(top - new_top) + tl.where(label == k, 0.0, tl.exp(x - new_top))
        else:
            rest += tl.where(label == k, 0.0, x)
            least = tl.minimum(least, x)
        top = new_top
    scale, miss = _normalised(state, kept, own, rest, least, top, LOGITS, BOUNDS, AT)

    w, squares = w.to(PRODUCT), tl.zeros((TILE,), PRODUCT)
    weighted_miss = tl.where(kept, w * miss, 0.0)
    for k in tl.range(0, CLASSES, loop_unroll_factor=2):
        p = tl.load(column + k * step, inside, 0).to(REAL)
        if LOGITS:
            p = tl.exp(p - top) * scale
        r = tl.where(kept, tl.where(label == k, -miss, p), 0.0).to(PRODUCT)
        y_sum = tl.sum(tl.where(label == k, w, 0.0)).to(tl.float64)
        tl.atomic_add(state + AT.r + k, tl.sum(w * r).to(tl.float64), sem="relaxed")
        tl.atomic_add(state + AT.y + k, y_sum, sem="relaxed")
        if PARTS == 1:
            squares += tl.where(label == k, 0.0, r * r)
        else:
            missed = tl.sum(tl.where(label == k, weighted_miss, 0.0)).to(tl.float64)
            tl.atomic_add(state + AT.rr + k, tl.sum(w * r * r).to(tl.float64), sem="relaxed")
            tl.atomic_add(state + AT.ry + k, -missed, sem="relaxed")
            tl.atomic_add(state + AT.yy + k, y_sum, sem="relaxed")
    if PARTS == 1:
        rr = tl.where(kept, w * squares + weighted_miss * miss, 0.0)
        tl.atomic_add(state + AT.rr, tl.sum(rr.to(tl.float64)), sem="relaxed")
        tl.atomic_add(state + AT.ry, -tl.sum(weighted_miss.to(tl.float64)), sem="relaxed")
        tl.atomic_add(state + AT.yy, tl.sum(w.to(tl.float64)), sem="relaxed")


@triton.jit
def _note(notes, position, which: tl.constexpr, dtype: tl.constexpr):
    """Return the address of a position's note: 0 its weight, 1 label, 2 largest logit, 3 scale and 4 miss."""
    return (notes + position * NOTES + which).to(tl.pointer_type(dtype))


@triton.jit
def scan_rows(
    state, notes, preds, target, weight, inners, P_outer, P_inner, T_outer, T_inner, W_outer, W_inner,
    CLASSES: tl.constexpr, IGNORE: tl.constexpr, LOGITS: tl.constexpr, REAL: tl.constexpr, PRODUCT: tl.constexpr,
    BOUNDS: tl.constexpr, AT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Check one position whose classes lie side by side, and note what `sum_columns` needs to know of it."""
    outer, inner = (tl.program_id(0) // inners).to(tl.int64), (tl.program_id(0) % inners).to(tl.int64)
    one = tl.arange(0, 1)
    weights = None if weight is None else weight + outer * W_outer + inner * W_inner + one
    label, w = _labelled(
        state, target + outer * T_outer + inner * T_inner + one, weights, one == 0, CLASSES, IGNORE, AT
    )
    index, row = tl.sum(label), preds + outer * P_outer + inner * P_inner
    own = tl.load(row + index).to(REAL)
    top, least, rest = tl.maximum(own, _FLOOR), own, tl.zeros((), REAL)
    for start in range(0, CLASSES, WIDTH):
        classes = start + tl.arange(0, WIDTH)
        x = tl.load(row + classes, classes < CLASSES, float("-inf") if LOGITS else 0).to(REAL)
        new_top = tl.maximum(top, tl.max(x))
        if LOGITS:
            rest = rest * tl.exp(top - new_top) + tl.sum(tl.where(classes == index, 0.0, tl.exp(x - new_top)))
        else:
            rest += tl.sum(tl.where(classes == index, 0.0, x))
            least = tl.minimum(least, tl.min(x))
        top = new_top
    scale, miss = _normalised(state, w > 0, own + tl.zeros((1,), REAL), rest, least, top, LOGITS, BOUNDS, AT)
    position = tl.program_id(0).to(tl.int64) + one
    tl.store(_note(notes, position, 0, PRODUCT), w.to(PRODUCT))
    tl.store(_note(notes, position, 1, tl.int32), label)
    tl.store(_note(notes, position, 2, REAL), top)
    tl.store(_note(notes, position, 3, REAL), scale)
    tl.store(_note(notes, position, 4, REAL), miss)


@triton.jit(do_not_specialize=["outers"])
def sum_columns(
    state, notes, preds, outers, inners, P_outer, P_inner, CLASSES: tl.constexpr, PARTS: tl.constexpr,
    LOGITS: tl.constexpr, REAL: tl.constexpr, PRODUCT: tl.constexpr, AT: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sum `WIDTH` classes over a share of the scanned positions. One more column of programs sums the notes alone."""
    if tl.program_id(0) * WIDTH >= CLASSES:
        _sum_notes(state, notes, outers * inners, PARTS, REAL, PRODUCT, AT, WIDTH)
    else:
        classes = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        real_class, tiles = classes < CLASSES, tl.cdiv(inners, TILE)
        r_total, rr_total = tl.zeros((WIDTH,), tl.float64), tl.zeros((WIDTH,), tl.float64)
        for forwards in range(tl.program_id(1), outers * tiles, tl.num_programs(1)):
            tile = outers * tiles - 1 - forwards  # the positions that were scanned last may still be in the cache
            outer, first = (tile // tiles).to(tl.int64), (tile % tiles).to(tl.int64) * TILE
            r_sum, rr = tl.zeros((WIDTH,), PRODUCT), tl.zeros((WIDTH,), PRODUCT)
            for offset in tl.static_range(TILE):
                inner = tl.minimum(first + offset, inners - 1)  # past the end, the last one is read with no weight
                position = outer * inners + inner
                p = tl.load(preds + outer * P_outer + inner * P_inner + classes, real_class, 0).to(REAL)
                w = tl.where(first + offset < inners, tl.load(_note(notes, position, 0, PRODUCT)), 0.0)
                if LOGITS:
                    top, scale = tl.load(_note(notes, position, 2, REAL)), tl.load(_note(notes, position, 3, REAL))
                    p = tl.exp(p - top) * scale
                is_label = classes == tl.load(_note(notes, position, 1, tl.int32))
                r = tl.where(is_label, -tl.load(_note(notes, position, 4, REAL)), p)
                r = tl.where(w > 0, r, 0.0).to(PRODUCT)
                r_sum += w * r
                rr += w * r * r
            r_total += r_sum.to(tl.float64)
            rr_total += rr.to(tl.float64)
        _add(state, AT.r, classes, r_total, real_class, False)
        _add(state, AT.rr, classes, rr_total, real_class, PARTS == 1)


@triton.jit
def _sum_notes(
    state, notes, positions, PARTS: tl.constexpr, REAL: tl.constexpr, PRODUCT: tl.constexpr, AT: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    for start in range(tl.program_id(1) * WIDTH, positions, tl.num_programs(1) * WIDTH):
        position = (start + tl.arange(0, WIDTH)).to(tl.int64)
        w = tl.load(_note(notes, position, 0, PRODUCT), position < positions, 0).to(tl.float64)
        kept = w > 0
        label = tl.load(_note(notes, position, 1, tl.int32), kept, 0)
        miss = tl.load(_note(notes, position, 4, REAL), kept, 0).to(tl.float64)
        _add_weights(state, tl.sum(kept.to(tl.float64)), tl.sum(w), tl.sum(w * w), PARTS, AT)
        _add(state, AT.y, label, w, kept, False)
        _add(state, AT.yy, label, w, kept, PARTS == 1)
        _add(state, AT.ry, label, -w * miss, kept, PARTS == 1)


@triton.jit(do_not_specialize=["all_tiles"])
def sum_labels(
    state, preds, target, weight, all_tiles, inners, P_outer, P_inner, T_outer, T_inner, W_outer, W_inner,
    P_class, T_class, W_class, CLASSES: tl.constexpr, IGNORE: tl.constexpr, LOGITS: tl.constexpr, REAL: tl.constexpr,
    SHARED_WEIGHTS: tl.constexpr, BOUNDS: tl.constexpr, AT: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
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
        wrong_preds += ((p < _bound(BOUNDS.lowest)) | (p > _bound(BOUNDS.highest))).to(tl.int32)
        wrong_target += (~((y >= _bound(BOUNDS.lowest)) & (y <= _bound(BOUNDS.highest)))).to(tl.int32)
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

    _count(state, AT.preds, wrong_preds)
    _count(state, AT.target, wrong_target)
    _count(state, AT.sample_weight, wrong_weights)
    _count(state, AT.nan, nan)
    _count(state, AT.positions, positions)
    _add(state, AT.counted, classes, tl.sum(count, 0).to(tl.float64), real_class, False)
    _add(state, AT.w, classes, tl.sum(w_sum, 0), real_class, False)
    _add(state, AT.ww, classes, tl.sum(ww, 0), real_class, False)
    _add(state, AT.rr, classes, tl.sum(rr, 0), real_class, False)
    _add(state, AT.ry, classes, tl.sum(ry, 0), real_class, False)
    _add(state, AT.yy, classes, tl.sum(yy, 0), real_class, False)
    _add(state, AT.r, classes, tl.sum(r_sum, 0), real_class, False)
    _add(state, AT.y, classes, tl.sum(y_sum, 0), real_class, False)
