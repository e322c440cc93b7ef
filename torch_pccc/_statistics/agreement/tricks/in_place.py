"""The same sums as `AgreementStatistic.terms`, in PyTorch but with less memory traffic.

These make one full-size copy of a block and work on it in place, so they serve only where no gradient is wanted. For
a large block of narrow multiclass logits that copy mostly stays in float32, and only the sums are widened.
"""

import math

import torch
from torch import Tensor

from torch_pccc._input import blocks, faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import FaultMasks, Screened, activated, improbable_preds, joined, screen
from torch_pccc._state.scatter import sums_by_index

# With fewer classes than this, the CPU is quicker with each class's predictions side by side, and one-hot labels.
_FEW_CLASSES = 12
# A smaller block gains too little from float32 to give up any precision for it.
LEAST_IN_FLOAT32 = 2**16
# The bytes of the one copy on an accelerator.
_DEVICE_BYTES = 2**28


def block_limit(batch: Batch, rules: Rules) -> int:
    """Return how many elements to sum at a time."""
    narrow = _stays_in_float32(batch, rules)
    if batch.preds.is_cpu:
        limit = 2 * blocks.CPU_BLOCK if narrow else blocks.CPU_BLOCK  # the same bytes either way
        return limit if _sets_the_label_aside(batch) else limit // 2  # otherwise the labels take as many again
    if not batch.coding.target_is_indices:
        return blocks.DEVICE_BLOCK
    # With very few classes, the values of each position outgrow the copy.
    return min(_DEVICE_BYTES // (4 if narrow else 8), _DEVICE_BYTES // 32 * batch.coding.classes)


def block_sums(block: Batch, rules: Rules, pooled: bool, by_row: bool) -> dict[str, Tensor]:
    """Return the sums as matrices, with a row for each row of the block or else a single one."""
    if may_sum_in_float32(block, rules) and block.preds.is_cpu and block.size and may_be_constant(block.preds):
        block = block._replace(preds=block.preds.double())
    sums_are_small = not (by_row and block.preds.ndim == 2)
    narrow = _stays_in_float32(block, rules) and block.size >= LEAST_IN_FLOAT32 and sums_are_small
    dtype = torch.float32 if narrow else torch.float64
    screened, over = screen(block, rules, dtype), [*([] if by_row else [0]), *range(2, block.preds.ndim)]
    summed = _sums_beside_the_label if _sets_the_label_aside(block) else _sums_of_residuals
    sums, fault_masks = summed(block, screened, rules, pooled, over, dtype)

    kept, w = screened.kept, screened.weight
    if kept is None:
        positions = math.prod(block.preds.shape[axis] for axis in over)
        counts = dict.fromkeys(("positions", "count"), sums["rr"].new_full((len(sums["rr"]), 1), positions))
    else:
        counts = dict.fromkeys(("positions", "count"), _summed(kept, over))
        if kept.shape[1] > 1:
            counts["positions"] = _summed(kept.any(1, keepdim=True), over)
    if w is None or screened.unit_weights:
        counts |= dict.fromkeys(("w", "ww"), counts["count"])
    else:
        counts |= {"w": _summed(w, over), "ww": _summed(w * w, over)}
    if not pooled:
        counts |= {name: counts[name].expand_as(sums["rr"]) for name in ("count", "w", "ww")}
    return {"faults": faults.counted(joined(screened.fault_masks, fault_masks), sums["rr"]), **counts, **sums}


def may_sum_in_float32(batch: Batch, rules: Rules) -> bool:
    """Whether these are unweighted logits of at most 32 bits. Probabilities and weights need float64."""
    return rules.from_logits and batch.preds.is_floating_point() and batch.preds.itemsize <= 4 and batch.weight is None


def may_be_constant(logits: Tensor) -> bool:
    """Whether the first and last positions begin alike. A constant forecast needs float64 to score exactly 0."""
    first, last = (0,) * logits.ndim, (-1, 0, *[-1] * (logits.ndim - 2))
    return logits[first].item() == logits[last].item()


def _stays_in_float32(batch: Batch, rules: Rules) -> bool:
    """With a label for each class, the residuals of a class that is nearly always right would cancel in float32."""
    return may_sum_in_float32(batch, rules) and _sets_the_label_aside(batch)


def _sets_the_label_aside(block: Batch) -> bool:
    return block.coding.target_is_indices and not (block.preds.is_cpu and block.coding.classes < _FEW_CLASSES)


def _sums_of_residuals(
    block: Batch, screened: Screened, rules: Rules, pooled: bool, over: list[int], dtype: torch.dtype
) -> tuple[dict[str, Tensor], FaultMasks]:
    """Sum r = p − y, with a label for each class."""
    y, w = screened.target, screened.weight
    if block.coding.target_is_indices:
        p = _probabilities(screened.preds, rules, dtype)
        classes = torch.arange(p.shape[1], dtype=dtype, device=p.device).view(-1, *[1] * (p.ndim - 2))
        y = torch.eq(y.to(dtype), classes, out=torch.empty_like(p))
        totals = p.sum(1, keepdim=True)
        fault_masks = improbable_preds(p, rules, totals)
        if rules.from_logits:  # a confident model's 1 − p would otherwise be mostly the rounding of float32
            p.div_(totals)
    else:
        given = activated(screened.preds, rules)
        p = given.to(dtype, copy=given is screened.preds)
        fault_masks = improbable_preds(
            given if given.dtype == torch.float32 and rules.task != "multiclass" else p, rules
        )
    r = p.sub_(y)
    weighted_r, weighted_y = (r, y) if w is None else (r * w, y * w)

    def by_part(a: Tensor, b: Tensor) -> Tensor:
        return _summed(a * b, [*over, 1] if pooled else over)

    sums = {"r": _summed(weighted_r, over), "y": _summed(weighted_y, over)}
    sums |= {"rr": by_part(weighted_r, r), "ry": by_part(weighted_r, y)}
    if block.coding.target_is_indices or not block.target.is_floating_point():  # then y² = y
        sums["yy"] = sums["y"].sum(1, keepdim=True) if pooled and r.shape[1] > 1 else sums["y"]
    else:
        sums["yy"] = by_part(weighted_y, y)
    return sums, fault_masks


def _sums_beside_the_label(
    block: Batch, screened: Screened, rules: Rules, pooled: bool, over: list[int], dtype: torch.dtype
) -> tuple[dict[str, Tensor], FaultMasks]:
    """Sum with class indices, building no one-hot matrix.

    With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label).
    """
    label, w = screened.target, screened.weight
    others = _probabilities(screened.preds, rules, dtype)
    own = others.gather(1, label)
    if rules.from_logits:
        rest = others.scatter_(1, label, 0).sum(1, keepdim=True)
        # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
        scale = own.add_(rest).reciprocal_()
        fault_masks, miss = improbable_preds(others, rules, totals=scale), rest.mul_(scale)
    else:
        narrowest = screened.preds if screened.preds.dtype == torch.float32 else others  # its extremes are quicker
        fault_masks = improbable_preds(narrowest, rules, totals=others.sum(1, keepdim=True))
        scale, miss = None, 1 - own
        others.scatter_(1, label, 0)

    by_label = [miss.new_ones(()).expand_as(miss) if w is None else w, miss if w is None else miss * w]
    factor = _product(w, scale)
    if pooled:
        squares = _squared_lengths(others, scale).addcmul_(miss, miss)
        y, missed = _by_label(label, by_label, block.coding.classes, over)
        rr = _summed((squares if w is None else squares.mul_(w)).double(), over)
        ry, yy = -missed.sum(1, keepdim=True), y.sum(1, keepdim=True)
    else:
        y, missed, squared_misses = _by_label(label, [*by_label, by_label[1] * miss], block.coding.classes, over)
        squared_factor = _product(factor, scale)
        rr, ry, yy = squared_misses + _by_class(others.square(), squared_factor, over), -missed, y
    held = _by_class(others, factor, over)
    if dtype == torch.float32:  # these long sums must hold just what the labels miss
        held *= (missed.sum(1, keepdim=True) / held.sum(1, keepdim=True)).nan_to_num_(nan=1, posinf=1)
    return {"rr": rr, "ry": ry, "yy": yy, "r": held - missed, "y": y}, fault_masks


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Multiply two factors, where None stands for 1."""
    if a is None or b is None:
        return b if a is None else a
    return a * b


def _probabilities(preds: Tensor, rules: Rules, dtype: torch.dtype) -> Tensor:
    """Return a new tensor of probabilities. Logits narrower than float64 are activated in float32."""
    # PyTorch would copy the classes out of the last place in memory, so the axes are named in memory's order.
    axis = 1 if preds.stride(1) != 1 else preds.ndim - 1
    if preds.stride(1) == 1 and preds.is_cpu and preds.shape[1] < _FEW_CLASSES:
        axis = 0  # here that copy is wanted, since so few classes would not fill a vector
    ordered = preds if axis == 1 else preds.movedim(1, axis)
    if rules.from_logits:
        activation = torch.float32 if preds.is_floating_point() and preds.itemsize <= 4 else torch.float64
        p = torch.softmax(ordered, axis, dtype=activation).to(dtype)
    else:
        p = ordered.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return p if axis == 1 else p.movedim(axis, 1)


def _squared_lengths(others: Tensor, scale: Tensor | None) -> Tensor:
    """Return |scale · vector|² for each position."""
    # On the CPU, `vector_norm` uses vectors only along memory, and in float32 it loses digits on long rows.
    if others.is_cpu and (others.stride(1) != 1 or others.dtype == torch.float32):
        squares = others.square().sum(1, keepdim=True)
        return squares if scale is None else squares.mul_(scale).mul_(scale)
    lengths = torch.linalg.vector_norm(others, dim=1, keepdim=True)
    return (lengths if scale is None else lengths.mul_(scale)).square_()  # type: ignore[no-any-return]


def _by_class(values: Tensor, factor: Tensor | None, over: list[int]) -> Tensor:
    """Return Σ factor·values for each class. `values` is overwritten."""
    return _summed(values if factor is None else values.mul_(factor), over)


def _by_label(label: Tensor, values: list[Tensor], classes: int, over: list[int]) -> tuple[Tensor, ...]:
    """Sum each of the values by class index."""
    rows = 1 if 0 in over else len(label)
    if rows > 1:
        label = label.flatten(1) + torch.arange(0, rows * classes, classes, device=label.device)[:, None]
    stacked = torch.stack(values).view(len(values), -1).double()
    return sums_by_index(label.reshape(-1), stacked, rows * classes).view(len(values), rows, classes).unbind()


def _summed(values: Tensor, over: list[int]) -> Tensor:
    """Sum over some axes, as a float64 matrix. PyTorch's `sum` works in short runs, so float32 loses little in it."""
    summed = values.sum(over, keepdim=True) if over else values
    return (summed if summed.ndim == 2 else summed.flatten(1)).double()
