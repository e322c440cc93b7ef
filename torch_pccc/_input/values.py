"""The values of a block: decoded, masked and checked, and then activated and widened to float64."""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.extremes import known_within
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._input.rules import Rules

type FaultMasks = dict[str, Tensor]
"""For each kind of fault that was looked for, the entries that have it."""


class Screened(NamedTuple):
    """A block with its labels and weights checked. Entries that do not count hold harmless values."""

    preds: Tensor  # a value for each class, not yet activated or checked
    target: Tensor  # int64 class indices within range if the block has indices, and otherwise reals
    kept: Tensor | None  # None if every entry counts
    weight: Tensor | None  # 0 where an entry does not count; None if every entry counts once
    unit_weights: bool  # whether every weight is 0 or 1
    fault_masks: FaultMasks


class Values(NamedTuple):
    """A block as the formulas write it, in float64 and shaped (rows, classes, positions...)."""

    p: Tensor
    y: Tensor
    w: Tensor  # axis 1 has size 1, unless each label has its own weight; so has that of `counted`
    counted: Tensor  # 1 where `w` is above 0, and 0 elsewhere
    fault_masks: FaultMasks


def values_of(block: Batch, rules: Rules) -> Values:
    """Return the probabilities, label vectors and weights of a block."""
    preds, target, kept, weight, _, fault_masks = screen(block, rules)
    p = activated(preds, rules).double()
    fault_masks = joined(fault_masks, improbable_preds(p, rules))
    y = one_hot(target, block.coding.classes).double() if block.coding.target_is_indices else target
    counted = p.new_ones(()).expand_as(p[:, :1]) if kept is None else kept.double()
    return Values(p, y, counted if weight is None else weight, counted, fault_masks)


def screen(block: Batch, rules: Rules, dtype: torch.dtype = torch.float64) -> Screened:
    """Leave out what is ignored or has no weight, and mark wrong labels and weights. Those come back as `dtype`."""
    coding, multiclass = block.coding, rules.task == "multiclass"
    target = block.target.double() if block.target.is_floating_point() else block.target.long()
    kept, weight, fault_masks = _weighed(block, target, rules, dtype)
    preds = block.preds
    if kept is not None:
        # These entries may hold NaN, so multiplying by 0 would not do. The fillers pass every check.
        uniform = 1 / preds.shape[1] if multiclass or coding.preds_are_two_columns else 0
        preds = torch.where(kept, _comparable(preds), 0 if coding.preds_are_indices or rules.from_logits else uniform)
        target = torch.where(kept, target, 1 / coding.classes if multiclass and not coding.target_is_indices else 0)

    if coding.target_is_indices:
        target, wrong = _class_indices(target, coding.classes)
    else:
        if target.is_floating_point() and not block.preds.is_floating_point() and not rules.any_scores:
            fractional = (block.target > 0) & (block.target < 1)
            fault_masks["swapped"] = fractional if kept is None else fractional & kept
        target = target.to(dtype)
        wrong = _improbable(target, multiclass, nan_too=True)
    if wrong is not None:
        fault_masks["target"] = wrong

    wrong = None
    if coding.preds_are_indices:
        indices, wrong = _class_indices(preds.long(), coding.classes)
        preds = one_hot(indices, coding.classes).double()
    elif coding.preds_are_two_columns and rules.from_logits:
        preds = preds[:, 1:].double() - preds[:, :1].double()  # its sigmoid is the softmax of the two
    elif coding.preds_are_two_columns:
        preds, wrong = preds[:, 1:], _improbable(preds.double(), vectors=True)
    if wrong is not None:
        fault_masks["preds"] = wrong
    return Screened(preds, target, kept, weight, block.weight is None, fault_masks)


def activated(preds: Tensor, rules: Rules) -> Tensor:
    """Return probabilities. Those of logits are float64, though narrower logits take their powers in float32."""
    if not rules.from_logits:
        return preds
    if rules.task != "multiclass":
        return preds.double().sigmoid()  # in float32, a confident model's 1 − p would be mostly rounding
    logits = as_real(preds)
    # The float32 total of `softmax` would lose the tail of a large vocabulary.
    powers = (logits - logits.detach().amax(1, keepdim=True)).exp().double()
    return powers / powers.sum(1, keepdim=True)


def as_real(preds: Tensor) -> Tensor:
    """Return predictions as float32 if that holds them exactly, and otherwise as float64."""
    return preds.float() if preds.is_floating_point() and preds.itemsize <= 4 else preds.double()


def improbable_preds(p: Tensor, rules: Rules, totals: Tensor | None = None) -> FaultMasks:
    """Mark the predictions that are NaN, and those that should be probabilities and are not.

    `totals` are the sums over the classes, if the caller has them.
    """
    multiclass = rules.task == "multiclass"
    p = p.detach()
    if totals is None:
        totals = p.sum(1, keepdim=True) if multiclass else p
    if rules.from_logits:
        return {} if known_within(totals, -math.inf, math.inf) else {"nan": totals.isnan()}
    wrong = _improbable(p, multiclass, totals=totals)
    return {} if wrong is None else {"preds": wrong, "nan": totals.isnan()}


def joined(fault_masks: FaultMasks, more: FaultMasks) -> FaultMasks:
    """Return the masks of two checks on the same entries."""
    return fault_masks | {
        name: mask | fault_masks[name] if name in fault_masks else mask for name, mask in more.items()
    }


def one_hot(indices: Tensor, classes: int) -> Tensor:
    """Spread class indices along axis 1, as booleans."""
    return indices == torch.arange(classes, device=indices.device).view(-1, *[1] * (indices.ndim - 2))


def _comparable(preds: Tensor) -> Tensor:
    """Widen the dtypes that PyTorch can store but hardly computes with."""
    if preds.is_floating_point():
        return preds if preds.itemsize > 1 else preds.float()
    return preds.long()


def _weighed(
    block: Batch, target: Tensor, rules: Rules, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None, FaultMasks]:
    """Return which entries count, their weights, and the masks of weights that are not allowed."""
    kept = None if rules.ignored_code is None else target != rules.ignored_code
    if kept is not None and rules.task == "multiclass" and not block.coding.target_is_indices:
        kept = kept.any(1, keepdim=True)
    if block.weight is None:
        return kept, None if kept is None else kept.to(dtype), {}
    weight = block.weight.double()
    if kept is not None:
        weight = torch.where(kept, weight, 0)
    if kept is None and known_within(weight, sys.float_info.min, sys.float_info.max):
        return None, weight, {}
    kept = (weight > 0) & (weight < math.inf)
    return kept, torch.where(kept, weight, 0), {"sample_weight": ~kept & (weight != 0)}


def _class_indices(codes: Tensor, classes: int) -> tuple[Tensor, Tensor | None]:
    """Return int64 indices within range, and a mask of the codes that were not."""
    if not codes.is_floating_point() and known_within(codes, 0, classes - 1):
        return codes, None
    indices = codes.long().clamp(0, classes - 1)
    return indices, indices != codes


def _improbable(values: Tensor, vectors: bool, nan_too: bool = False, totals: Tensor | None = None) -> Tensor | None:
    """Mark the entries, or the vectors along axis 1, that are not probabilities. Return None if all are known to be."""
    values = values.detach()
    if totals is None:
        totals = values.sum(1, keepdim=True) if vectors else values
    if known_within(values, LOWEST, HIGHEST) and (not vectors or known_within(totals, 1 - SUM_SLACK, 1 + SUM_SLACK)):
        return None
    if vectors:
        least, most = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        wrong = (least < LOWEST) | (most > HIGHEST) | ((totals - 1).abs() > SUM_SLACK)
    else:
        wrong = (values < LOWEST) | (values > HIGHEST)
    return wrong | totals.isnan() if nan_too else wrong
