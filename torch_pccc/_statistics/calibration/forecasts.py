"""A block as binary forecasts with their outcomes, and its log loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.tracing import has_values
from torch_pccc._input.values import FaultMasks, Screened, as_real, improbable_preds, joined, one_hot, screen
from torch_pccc._statistics.calibration.options import CalibrationOptions


class Forecasts(NamedTuple):
    """Float64 tensors shaped (rows, classes or 1, positions...)."""

    p: Tensor  # within [0, 1]
    y: Tensor
    w: Tensor | None  # None if every entry counts once
    loss: Tensor  # of each position over all classes, or for multilabel of each entry; it may be infinite
    fault_masks: FaultMasks


def forecasts_of(block: Batch, options: CalibrationOptions, with_loss: bool = True) -> Forecasts:
    """Return the probability of each event, or of the likeliest class, and whether it came true.

    Without `with_loss` the loss may be left empty, since for a binary task it is most of the work.
    """
    screened = screen(block, options.rules)
    if options.rules.task == "multiclass":
        p, y, loss, fault_masks = _of_classes(screened, options, block.coding.target_is_indices)
    else:
        # In float32, the last bit of a sigmoid depends on where in the batch it stands.
        x, y = screened.preds.double(), screened.target
        p = x.sigmoid() if options.rules.from_logits else x
        p, fault_masks = p.clamp(0, 1), improbable_preds(p, options.rules)
        loss = _binary_loss(x, p, y, options.rules.from_logits) if with_loss else p[:0]
    if fault_masks:
        p = p.nan_to_num()  # it is used as an index
    return Forecasts(p, y, screened.weight, loss, joined(screened.fault_masks, fault_masks))


def _binary_loss(x: Tensor, p: Tensor, y: Tensor, from_logits: bool) -> Tensor:
    if not from_logits:
        return -(_times(y, p.log()) + _times(1 - y, p.neg().log1p_()))
    # log(1 + e^−|x|) is the loss of a label on the logit's own side, and the other side's is |x| more.
    other_side = torch.where(x > 0, 1 - y, y)
    return x.abs().neg_().exp_().log1p_() + _times(other_side, x.abs())


def _of_classes(
    screened: Screened, options: CalibrationOptions, indices: bool
) -> tuple[Tensor, Tensor, Tensor, FaultMasks]:
    x, target = as_real(screened.preds), screened.target
    likeliest = _likeliest(x)
    top = x.gather(1, likeliest)
    picked = x.gather(1, target) if indices else x  # what the labels need the logarithm of
    if options.rules.from_logits:
        # On the CPU, float64 makes the result independent of which exponential is used, PyTorch's or a kernel's.
        powers = (x.to(torch.float64, copy=True).sub_(top) if x.is_cpu else x - top).mul_(1 / math.log(2)).exp2_()
        # Without the top class's 1, the total keeps its precision however confident the model is.
        rest = powers.scatter_(1, likeliest, 0).sum(1, keepdim=True, dtype=torch.float64) + top * 0
        fault_masks = improbable_preds(x, options.rules, totals=rest)
        log_p = picked.double() - top - rest.log1p()
        p = (1 if options.average == "top" else powers.scatter_(1, likeliest, 1)) / (1 + rest)
    else:
        fault_masks = improbable_preds(x, options.rules)
        log_p = picked.double().clamp(0, 1).log_()
        p = (top if options.average == "top" else x).double().clamp(0, 1)
    loss = -(log_p if indices else _times(target, log_p).sum(1, keepdim=True))
    if options.average == "top":
        y = (likeliest == target).double() if indices else target.gather(1, likeliest)
    else:
        y = one_hot(target, x.shape[1]).double() if indices else target
    return p, y, loss, fault_masks


def _likeliest(x: Tensor) -> Tensor:
    """Return the first of the likeliest classes. Along memory, NumPy finds it ten times as fast as PyTorch."""
    if x.is_cpu and x.stride(1) == 1 and has_values(x):
        return torch.from_numpy(x.movedim(1, -1).numpy().argmax(-1)).unsqueeze(1)
    return x.max(1, keepdim=True).indices


def _times(weight: Tensor, logarithm: Tensor) -> Tensor:
    """Return the product, with 0 · ∞ = 0. A NaN among the predictions is counted elsewhere."""
    return (weight * logarithm).nan_to_num_(0, math.inf, -math.inf)


def weighted_loss(forecasts: Forecasts) -> Tensor:
    """Return w · loss, which is 0 where an entry does not count."""
    return forecasts.loss if forecasts.w is None else _times(forecasts.w, forecasts.loss)
