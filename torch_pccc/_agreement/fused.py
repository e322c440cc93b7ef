"""Handing a batch to the Numba kernels, where they apply."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _fast
from torch_pccc._agreement import sums
from torch_pccc._agreement.options import Options
from torch_pccc._arrays import Array
from torch_pccc._faults import FAULTS, HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._inputs import Batch

# Elements per thread below which waking a thread costs more than it saves.
THREAD_WORK = 2**18
_BOUNDS = (LOWEST, HIGHEST, SUM_SLACK)
_SINGLE, _DOUBLE = np.empty(0, np.float32), np.empty(0, np.float64)
_ABSENT = (0, 0, 0, 0, 0)


def add_fused(state: Tensor, batch: Batch, options: Options) -> bool:
    """Add the batch's sums to `state` and return True, or leave it alone and return False."""
    preds, target, weight = batch
    kernels = _fast.kernels("_agreement") if preds.is_cpu else None
    multiclass = options.task == "multiclass"
    if kernels is None or (multiclass and target.shape[1] > 1):
        return False
    rows, classes = preds.shape[0], options.classes
    size = preds.numel()
    per_row = size // (rows * classes)
    rows_inside = per_row < 16 and rows > per_row  # the kernels vectorise along the inner axis
    sources = [_source(tensor, kernels.KINDS, rows_inside) for tensor in (preds, target, weight)]
    if None in sources:
        return False

    outers, inners = (per_row, rows) if rows_inside else (rows, per_row)
    width = min(inners, max(32, min(512, 2**14 // classes)) if multiclass else 512)
    tiles = outers * -(-inners // width)
    run = partial(
        kernels.class_sums if multiclass else kernels.label_sums,
        *sources,
        classes,
        options.parts,
        inners,
        width,
        options.from_logits,
        math.nan if options.ignore_index is None else float(options.ignore_index),
        _BOUNDS,
        _SINGLE if preds.dtype in (torch.float32, torch.bfloat16, torch.float16) else _DOUBLE,
    )
    length = sums.size(options) - FAULTS
    threads = min(tiles, _fast.threads_for(size, THREAD_WORK))
    out: Array = np.zeros(length if threads == 1 else (threads, length))
    if threads == 1:
        fine = run(0, tiles, out)
    else:
        jobs = [partial(run, tiles * i // threads, tiles * (i + 1) // threads, out[i]) for i in range(threads)]
        fine = all(_fast.in_parallel(jobs))
        out = out.sum(0)
    if fine:
        state.numpy()[FAULTS : FAULTS + length] += out
    return bool(fine)


def _source(tensor: Tensor | None, kinds: dict[torch.dtype, int], rows_inside: bool) -> tuple[int, ...] | None:
    """Describe a tensor's memory, unless its dtype is rare or its positions are not evenly spaced."""
    if tensor is None:
        return _ABSENT
    kind = kinds.get(tensor.dtype)
    if kind is None or type(tensor) is not Tensor or tensor.is_neg():
        return None
    shape = tensor.shape
    row_step, class_step, *steps = tensor.stride()
    step, span = 0, 1
    for length, stride in zip(shape[:1:-1], reversed(steps), strict=True) if steps else ():
        if span == 1:
            step = stride
        elif length > 1 and stride != step * span:
            return None
        span *= length
    outer_step, inner_step = (step, row_step) if rows_inside else (row_step, step)
    return kind, tensor.data_ptr(), outer_step, class_step if shape[1] > 1 else 0, inner_step
