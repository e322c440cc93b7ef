"""A batch as flat rows, each a score and a mark.

A mark is +weight for an event, −weight for a non-event and 0 for a row that does not count, so no step
needs to know how many rows count. Without weights the marks are int8.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _fast, _faults
from torch_pccc._inputs import Batch

_SCORES = (torch.float32, torch.float64, torch.int64)
_LABELS = (*_SCORES, torch.int32, torch.uint8, torch.bool)


class Rows(NamedTuple):
    """The scores may share memory with the input. `faults` is None if there are known to be none."""

    scores: Tensor
    marks: Tensor
    faults: Tensor | None


def fused_rows(scores: Any, target: Any, ignore_index: int | None) -> Rows | None:
    """Mark two plain vectors with the kernel, unless it does not apply or they have faults."""
    kernels = _fast.kernels("_ranking") if _fast.plain(scores) and _fast.plain(target) else None
    if kernels is None or scores.requires_grad or target.requires_grad:
        return None
    if scores.ndim != 1 or scores.shape != target.shape or scores.dtype not in _SCORES or target.dtype not in _LABELS:
        return None
    marks = np.empty(scores.shape[0], np.int8)
    ignore = math.nan if ignore_index is None else float(ignore_index)
    fine = kernels.mark(_fast.dense(scores), _fast.dense(target), ignore, marks)
    return Rows(scores, torch.from_numpy(marks), None) if fine else None


def rows_of(batch: Batch, ignore_index: int | None, probabilities: bool = False) -> Rows:
    """Flatten and check a binary batch. With `probabilities`, scores must lie in [0, 1]."""
    preds, target, weight = batch.preds.reshape(-1), batch.target.reshape(-1), batch.weight
    scores = preds if preds.is_floating_point() else preds.long()
    if scores.itemsize < 4:  # widening is exact, and NumPy sorts float32 fastest
        scores = scores.float()
    plain = weight is None and not probabilities and preds.dtype != torch.uint64
    if plain and (fused := fused_rows(scores, target, ignore_index)):
        return fused

    target = target.double() if target.is_floating_point() else target.long()
    weight = None if weight is None else weight.reshape(-1).double()
    kept, wrong_weight = _faults.screen(weight, None if ignore_index is None else target == ignore_index)
    marks = (target == 1).to(torch.int8) - (target == 0).to(torch.int8)
    wrong_preds, wrong_target, nan = None, marks == 0, scores.isnan()
    if probabilities:
        wrong_preds = _faults.improbable(scores)
    elif preds.dtype == torch.uint64:  # from 2**63 up they have wrapped round
        wrong_preds = scores < 0
    if kept is not None:
        wrong_preds = None if wrong_preds is None else wrong_preds & kept
        wrong_target, nan, marks = wrong_target & kept, nan & kept, marks * kept
    marks = marks * ~nan
    faults = _faults.count(wrong_preds, wrong_target, wrong_weight, nan)
    return Rows(scores, marks if weight is None else torch.where(marks != 0, marks * weight, 0), faults)


def report(faults: Tensor, ignore_index: int | None, probabilities: bool) -> bool:
    """Raise on wrong values, and return whether scores were NaN."""
    binned = "With `bin_width`, scores must be probabilities in [0, 1]. Apply a sigmoid, or drop `bin_width`."
    return _faults.report(
        faults,
        binned if probabilities else "Integer scores must be below 2**63.",
        f"Ranking needs hard labels: 0, 1 or `ignore_index` ({ignore_index}).",
    )
