"""Handing a batch to the Numba kernels, where they apply."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _fast
from torch_pccc._agreement import sums
from torch_pccc._agreement.options import Options
from torch_pccc._arrays import Array
from torch_pccc._fast import plain
from torch_pccc._faults import FAULTS, HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._inputs import as_batch
from torch_pccc._threads import openmp, threads_for

# Elements per thread below which starting a thread costs more than it saves.
THREAD_WORK = 2**13
# Bytes of scratch for all threads together, which limits their number where the classes are many.
SCRATCH = 2**25

Form = tuple[torch.Size, tuple[int, ...], torch.dtype]


class _Plan(NamedTuple):
    job: Array
    address: int
    size: int
    most_threads: int


def add_fused(state: Tensor, options: Options, preds: Any, target: Any, weight: Any) -> bool:
    """Add the sums of a user's input to `state` and return True, or leave it alone and return False.

    A loop repeats a few shapes, so all that depends on the form of the input is checked and planned once.
    """
    kernels = _fast.kernels("_agreement") if state.is_cpu else None
    if kernels is None or not (plain(preds) and plain(target) and (weight is None or plain(weight))):
        return False
    forms = (preds.shape, preds.stride(), preds.dtype), (target.shape, target.stride(), target.dtype)
    plan = _plan(options, *forms, None if weight is None else (weight.shape, weight.stride(), weight.dtype))
    if plan is None:
        return False
    addresses = preds.data_ptr(), target.data_ptr(), 0 if weight is None else weight.data_ptr()
    threads = min(threads_for(plan.size, THREAD_WORK), plan.most_threads)
    done: bool = kernels.run(plan.address, *addresses, state.data_ptr() + 8 * FAULTS, threads, openmp())
    return done


@functools.lru_cache(maxsize=1024)
def _plan(options: Options, *forms: Form | None) -> _Plan | None:
    kernels = _fast.kernels("_agreement")
    if any(form and form[2] not in kernels.KINDS for form in forms):
        return None
    stand_ins: list[Any] = [form and torch.empty_strided(*form[:2], dtype=form[2], device="meta") for form in forms]
    preds, target, weight = as_batch(options.task, stand_ins[0], stand_ins[1], stand_ins[2], options.classes)
    rows, classes, size = len(preds), options.classes, preds.numel()
    multiclass = options.task == "multiclass"
    if not size or (multiclass and target.shape[1] > 1):
        return None

    per_row = size // (rows * classes)
    rows_inside = per_row < 16 and rows > per_row  # the passes vectorise along the inner axis
    outers, inners = (per_row, rows) if rows_inside else (rows, per_row)
    along_classes = preds.stride(1) == 1 and classes >= (kernels.LANES if multiclass else kernels.LANES // 2)
    if along_classes:
        width = max(1, min(256, 2**12 // classes))
    else:
        width = max(32, min(512, 2**13 // classes // 32 * 32)) if multiclass else 256
    width = min(width, inners)

    job = np.zeros(1, kernels.JOB)
    for name, tensor in (("preds", preds), ("target", target), ("weight", weight)):
        if tensor is not None:
            step = _position_step(tensor)
            if step is None:
                return None
            outer_step, inner_step = (step, tensor.stride(0)) if rows_inside else (tensor.stride(0), step)
            job[name] = kernels.KINDS[tensor.dtype], 0, outer_step, tensor.stride(1) * (tensor.shape[1] > 1), inner_step
    fields = {
        "classes": classes,
        "parts": options.parts,
        "logits": options.from_logits,
        "along_classes": along_classes,
        "length": sums.size(options) - FAULTS,
        "worker": kernels.worker(multiclass, along_classes, preds.is_floating_point() and preds.itemsize <= 4),
        "inners": inners,
        "width": width,
        "tiles": outers * -(-inners // width),
        "run": 2048 // width if multiclass or along_classes else 256,
        "ignore": math.nan if options.ignore_index is None else options.ignore_index,
        "lowest": LOWEST,
        "highest": HIGHEST,
        "slack": SUM_SLACK,
    }
    for name, value in fields.items():
        job[name] = value
    scratch = 8 * (2 * sums.size(options) + classes * (1 if along_classes else width))
    # Each thread's sums are added up at the end, which needs several positions to pay off.
    return _Plan(job, job.ctypes.data, size, max(1, min(SCRATCH // scratch, rows * per_row // 4)))


def _position_step(tensor: Tensor) -> int | None:
    """Return the distance between a row's positions, or None if they are not evenly spaced."""
    step, span = 0, 1
    for length, stride in zip(tensor.shape[:1:-1], tensor.stride()[:1:-1], strict=True):
        if span == 1:
            step = stride
        elif length > 1 and stride != step * span:
            return None
        span *= length
    return step
