"""The same sums as `AgreementStatistic.terms`, in PyTorch but with less memory traffic.

These make one full-size copy of a block and work on it in place, so they serve only where no gradient is wanted.
"""

import math

import torch
from torch import Tensor

from torch_pccc._input import blocks, faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import Screened, activated, improbable_preds, joined, screen
from torch_pccc._state.scatter import sums_by_index

# With fewer classes than this, the CPU is quicker with each class's predictions side by side in memory.
_FEW_CLASSES = 32
# A float32 matrix-vector product over this many rows still rounds well below the manual's tolerance.
_SHORT_RUN = 2048
# The bytes of the one copy on an accelerator.
_DEVICE_BYTES = 2**28


def block_limit(batch: Batch, rules: Rules) -> int:
    """Return how many elements to sum at a time."""
    if not batch.coding.target_is_indices:
        return blocks.block_limit(batch) // (2 if batch.preds.is_cpu else 1)
    narrow = rules.from_logits and batch.preds.itemsize <= 4
    if batch.preds.is_cpu:
        return min(blocks.CPU_BLOCK * (2 if narrow else 1), blocks.CPU_BLOCK // 4 * batch.coding.classes)
    # With very few classes, the four float64 values of each position outgrow the copy.
    return min(_DEVICE_BYTES // (4 if narrow else 8), _DEVICE_BYTES // 32 * batch.coding.classes)


def class_sums(block: Batch, rules: Rules, pooled: bool, by_row: bool) -> dict[str, Tensor]:
    """Sum a block with class indices, building no one-hot matrix.

    With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label).
    """
    screened = screen(block, rules)
    label, w, classes = screened.target, screened.weight, block.coding.classes
    over = _axes(label, by_row)
    others = _probabilities(screened.preds, rules)
    if rules.from_logits:
        own = others.gather(1, label)
        rest = others.scatter_(1, label, 0).sum(1, keepdim=True)
        # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
        scale = own.add_(rest).reciprocal_()
        marks = improbable_preds(others, rules, totals=scale)
        miss = rest.mul_(scale).double()
    else:
        marks = improbable_preds(others, rules)
        scale, miss = None, 1 - others.gather(1, label)
        others.scatter_(1, label, 0)

    def weighted(values: Tensor) -> Tensor:
        return values if w is None else values * w

    weighted_miss = weighted(miss)
    by_label = [miss.new_ones(()).expand_as(miss) if w is None else w, weighted_miss]
    if pooled:
        norms = _norms(others, scale)
        rr = _total(weighted_miss, miss, over) + _total(weighted(norms), norms, over)
        y, missed = _by_label(label, by_label, classes, by_row)
        ry, yy = -missed.sum(1, keepdim=True), y.sum(1, keepdim=True)
    else:
        y, missed, squared_misses = _by_label(label, [*by_label, weighted_miss * miss], classes, by_row)
        rr = squared_misses + _by_class(others.square(), None if scale is None else scale.square(), w, over)
        ry, yy = -missed, y
    sums = {"rr": rr, "ry": ry, "yy": yy, "r": _by_class(others, scale, w, over) - missed, "y": y}
    return _with_counts(sums, screened._replace(marks=joined(screened.marks, marks)), label, pooled, over)


def label_sums(block: Batch, rules: Rules, pooled: bool, by_row: bool) -> dict[str, Tensor]:
    """Sum a block that has a label for each class."""
    screened = screen(block, rules)
    y, w = screened.target, screened.weight
    p = activated(screened.preds, rules)
    p = p if p.is_floating_point() and p.itemsize >= 4 else p.double()
    marks = improbable_preds(
        p, rules, totals=p.sum(1, keepdim=True, dtype=torch.float64) if rules.task == "multiclass" else p
    )
    r = p.to(torch.float64, copy=True).sub_(y)
    weighted_r, weighted_y = (r, y) if w is None else (r * w, y * w)
    over = _axes(y, by_row)
    sums = {"r": _summed(weighted_r, over), "y": _summed(weighted_y, over)}

    def by_part(a: Tensor, b: Tensor) -> Tensor:
        return _total(a, b, over) if pooled else _summed(a * b, over)

    # For labels of 0 and 1, y² = y.
    hard = not block.target.is_floating_point() and (not pooled or block.coding.classes == 1)
    sums |= {"rr": by_part(weighted_r, r), "ry": by_part(weighted_r, y)}
    sums["yy"] = sums["y"] if hard else by_part(weighted_y, y)
    return _with_counts(sums, screened._replace(marks=joined(screened.marks, marks)), y, pooled, over)


def _with_counts(
    sums: dict[str, Tensor], screened: Screened, like: Tensor, pooled: bool, over: list[int]
) -> dict[str, Tensor]:
    """Add the sums that depend on the weights alone."""
    kept, w = screened.kept, screened.weight
    if kept is None:
        positions = count = sums["rr"].new_full((len(sums["rr"]), 1), math.prod(like.shape[axis] for axis in over))
    else:
        count = _summed(kept, over).double()
        positions = count if kept.shape[1] == 1 else _summed(kept.any(1, keepdim=True), over).double()
    weights = {"count": count, "w": count, "ww": count}
    if w is not None and not screened.unit_weights:
        weights |= {"w": _summed(w, over), "ww": _summed(w * w, over)}
    if not pooled:
        weights = {name: value.expand_as(sums["rr"]) for name, value in weights.items()}
    return {"faults": faults.counted(screened.marks, count), "positions": positions, **weights, **sums}


def _probabilities(preds: Tensor, rules: Rules) -> Tensor:
    """Return a new tensor of probabilities: float32 for logits that are no wider, and otherwise float64."""
    dtype = torch.float32 if rules.from_logits and preds.is_floating_point() and preds.itemsize <= 4 else torch.float64
    # PyTorch would copy the classes out of the last place in memory, so the axes are named in memory's order.
    if preds.stride(1) == 1 and not (preds.is_cpu and preds.shape[1] < _FEW_CLASSES):
        axis = preds.ndim - 1
    else:
        axis = 0 if preds.stride(1) == 1 else 1
    ordered = preds.movedim(1, axis)
    if rules.from_logits:
        return torch.softmax(ordered, axis, dtype=dtype).movedim(axis, 1)
    return ordered.to(dtype, copy=True, memory_format=torch.contiguous_format).movedim(axis, 1)


def _norms(others: Tensor, scale: Tensor | None) -> Tensor:
    """Return the length of each position's vector, in float64."""
    if others.is_cpu and others.stride(1) != 1:  # `vector_norm` is vectorised only along memory
        norms = others.square().sum(1, keepdim=True).sqrt_()
    else:
        norms = torch.linalg.vector_norm(others, dim=1, keepdim=True)
    return (norms if scale is None else norms.mul_(scale)).double()


def _by_class(values: Tensor, scale: Tensor | None, w: Tensor | None, over: list[int]) -> Tensor:
    """Return Σ w·scale·values for each class, in float64. `values` is overwritten."""
    unit = None
    if w is not None and values.dtype != torch.float64:
        # Weights of any size must survive float32.
        unit = w.amax().clamp_min(torch.finfo(torch.float64).tiny)
        w = (w / unit).float()
    factor = scale if w is None else w if scale is None else w * scale
    by_position = values.movedim(1, -1)
    short_matrix = 0 in over and values.numel() <= _SHORT_RUN * values.shape[1] and by_position.is_contiguous()
    if factor is not None and short_matrix and not values.is_cpu:
        matrix = by_position.view(-1, values.shape[1])
        sums = torch.mv(matrix.T, factor.reshape(-1), out=matrix.new_empty(matrix.shape[1]))[
            None
        ]  # `out` stops autocast
    else:
        sums = _summed(values if factor is None else values.mul_(factor), over)
    return sums.double() if unit is None else sums.double() * unit


def _by_label(label: Tensor, values: list[Tensor], classes: int, by_row: bool) -> tuple[Tensor, ...]:
    """Sum each of the values by class index, as (rows or 1, classes)."""
    rows = len(label) if by_row else 1
    index = label.reshape(rows, -1)
    if by_row:
        index = index + torch.arange(0, rows * classes, classes, device=label.device)[:, None]
    stacked = torch.stack(values).view(len(values), -1)
    return sums_by_index(index.reshape(-1), stacked, rows * classes).view(len(values), rows, classes).unbind()


def _axes(like: Tensor, by_row: bool) -> list[int]:
    return [*([] if by_row else [0]), *range(2, like.ndim)]


def _summed(values: Tensor, over: list[int]) -> Tensor:
    """Sum over some axes, as (rows or 1, classes or 1)."""
    if over == [0] and values.is_cpu and values.dtype == torch.float64 and values.shape[1] > 1:
        return values.T.mv(values.new_ones(len(values)))[None]  # `sum` is slow down a narrow matrix
    return (values.sum(over, keepdim=True) if over else values).flatten(1)


def _total(a: Tensor, b: Tensor, over: list[int]) -> Tensor:
    """Return Σ a·b over some axes and the classes, as (rows or 1, 1)."""
    if 0 in over and a.is_contiguous() and b.is_contiguous():
        return a.view(-1).dot(b.view(-1)).view(1, 1)
    products = a * b
    return _summed(products, over if a.shape[1] == 1 else [*over, 1])
