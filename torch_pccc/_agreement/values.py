"""The values of a block, made ready to sum: masked, activated, widened to float64 and checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc import _faults
from torch_pccc._agreement.options import Options
from torch_pccc._faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._inputs import Batch


class Values(NamedTuple):
    """Where an entry does not count, all of these are finite and `w` is 0."""

    p: Tensor  # a copy, so that it may be written to
    y: Tensor  # int64 class indices, or float64
    kept: Tensor | None  # None if every entry counts
    w: Tensor | None
    faults: Tensor | None  # None if there are known to be none


def prepare(block: Batch, options: Options) -> Values:
    """Apply the options to a block, and count its wrong values."""
    preds, target, weight = block
    multiclass = options.task == "multiclass"
    indices = multiclass and target.shape[1] == 1
    target = target.long() if indices and not target.is_floating_point() else target.double()
    preds = preds if preds.is_floating_point() and preds.itemsize > 1 else preds.double()

    ignored = None if options.ignore_index is None else target == options.ignore_index
    if ignored is not None and multiclass and not indices:
        ignored = ignored.all(1, keepdim=True)
    weight = None if weight is None else weight.double()
    kept, wrong_weight = _faults.screen(weight, ignored)
    if kept is not None:
        # Overwritten, not multiplied by 0: they may be NaN. The filler passes every check.
        filler = 1 / options.classes if multiclass else 0
        preds, target = torch.where(kept, preds, filler), torch.where(kept, target, 0 if indices else filler)
        weight = kept.double() if weight is None else torch.where(kept, weight, 0)

    p = _activate(preds, multiclass) if options.from_logits else preds.to(torch.float64, copy=True)

    # On the CPU, reading a few extremes is free, and far quicker than counting.
    if (
        p.is_cpu
        and (not p.sum().isnan() if options.from_logits else _are_probabilities(preds, p, multiclass))
        and (_are_indices(target, options.classes) if indices else _are_probabilities(target, target, multiclass))
        and (wrong_weight is None or not wrong_weight.any())
    ):
        return Values(p, target.long() if indices else target, kept, weight, None)

    if indices:
        y = target.long().clamp(0, options.classes - 1)
        wrong_target = y != target
    else:
        y, total = target, _total(target, multiclass)
        wrong_target = _improbable(target, total, multiclass) | total.isnan()
    total = _total(p, multiclass)
    wrong_preds = None if options.from_logits else _improbable(p, total, multiclass)
    return Values(p, y, kept, weight, _faults.count(wrong_preds, wrong_target, wrong_weight, total.isnan()))


def _activate(logits: Tensor, multiclass: bool) -> Tensor:
    logits = logits.float() if logits.itemsize < 4 else logits
    if not multiclass:
        return logits.sigmoid().double()
    # `softmax` would copy a transposed block, and its float32 total loses the tail of a large vocabulary.
    powers = (logits - logits.detach().amax(1, keepdim=True)).exp_().double()
    scale = powers.sum(1, keepdim=True).reciprocal()
    return powers * scale if powers.requires_grad else powers.mul_(scale)


def _total(values: Tensor, multiclass: bool) -> Tensor:
    return values.detach().sum(1, keepdim=True) if multiclass else values


def _improbable(values: Tensor, total: Tensor, multiclass: bool) -> Tensor:
    """Mark the entries, or the multiclass vectors, that are not probabilities. NaN is not marked."""
    if not multiclass:
        return _faults.improbable(values)
    least, most = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    return (least < LOWEST) | (most > HIGHEST) | ((total - 1).abs() > SUM_SLACK)


def sums_slowly(values: Tensor) -> bool:
    """Whether a product with ones beats `sum`, which on the CPU is slow over a narrow matrix."""
    return values.ndim == 2 and values.is_cpu and values.numel() > 2**15


def _row_sums(values: Tensor) -> Tensor:
    return values.mv(values.new_ones(values.shape[1])) if sums_slowly(values) else values.sum(1)


def _between(values: Tensor, low: float, high: float) -> bool:
    least, most = values.aminmax()
    return low <= least.item() and most.item() <= high


def _are_probabilities(narrow: Tensor, wide: Tensor, multiclass: bool) -> bool:
    return _between(narrow, LOWEST, HIGHEST) and (
        not multiclass or _between(_row_sums(narrow if narrow.itemsize >= 4 else wide), 1 - SUM_SLACK, 1 + SUM_SLACK)
    )


def _are_indices(target: Tensor, classes: int) -> bool:
    return _between(target, 0, classes - 1) and not (target.is_floating_point() and target.frac().any())
