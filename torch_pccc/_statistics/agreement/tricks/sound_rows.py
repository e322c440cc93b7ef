"""The pooled sums on the CPU in a handful of operations, for the usual batch: integer labels, no weights, no faults.

Extremes show whether a block is sound. If one is not, the whole batch is left to a way that can count its faults.

Each operation gives every thread the same rows as the last, so that they stay in that thread's cache.
"""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import CPU_BLOCK
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory
from torch_pccc._input.values import as_real
from torch_pccc._state.fields import Fields, Sums
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32

# Each row also takes several numbers of its own, so a block of short rows must have fewer elements.
_MOST_ROWS = 2**16
# Along fewer classes than this, PyTorch's softmax does not use vectors.
_LEAST_VECTOR = 16
# With fewer classes than this, the error of that softmax cannot matter to the sum of each class.
_LEAST_RESCALED = 2048
# Rows are summed in float32 here. So one that is near the limit is left to the definition.
_SLACK = SUM_SLACK - 1e-3
# PyTorch starts no thread for fewer elements than this.
_THREAD_WORK = 2**15
_of_thread = threading.local()

Labels = NDArray[np.int64]


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch is of the usual kind, with each position's classes side by side in memory."""
    coding, preds, target, weight, _ = batch
    if not preds.is_cpu or weight is not None or not preds.is_floating_point() or target.is_floating_point():
        return False
    if coding.preds_are_two_columns or coding.target_is_indices != (rules.task == "multiclass"):
        return False
    is_rows = (preds if preds.ndim == 2 else preds.movedim(1, -1)).is_contiguous()
    return is_rows and not preds.requires_grad and is_real_memory(preds) and is_real_memory(target)


def totals(batch: Batch, rules: Rules, fields: Fields) -> Tensor | None:
    """Return the sums as the flat vector, or None if the batch may have faults."""
    classes, flat = batch.coding.classes, np.zeros(fields.size)
    preds = batch.preds if batch.preds.ndim == 2 else batch.preds.movedim(1, -1).view(-1, classes)
    labels = batch.target.long().numpy().reshape(-1)
    # Slices, unlike the numbers that `Fields.view` would give, can be added to in place.
    sums = Sums(**{name: flat[span] for name, span in fields.spans.items()})
    add = _add_classes if rules.task == "multiclass" else _add_events
    step = CPU_BLOCK // 2 if classes == 1 else max(1, min(_MOST_ROWS, CPU_BLOCK // classes))
    for start in range(0, len(labels), step):
        x, y = preds if len(labels) <= step else preds[start : start + step], labels[start : start + step]
        if rules.ignored_code is not None:
            kept = np.flatnonzero(y != rules.ignored_code)
            x, y = x.index_select(0, torch.from_numpy(kept)), y.take(kept)
        if len(y) and not add(sums, as_real(x), y, rules.from_logits):
            return None
        sums.count += len(y)
    sums.positions[:] = sums.w[:] = sums.ww[:] = sums.count
    sums.yy[:] = sums.y.sum()
    return None if np.isnan(sums.rr[0]) else torch.from_numpy(flat)


def _add_events(sums: Sums, x: Tensor, labels: Labels, from_logits: bool) -> bool:
    r, y = _scratch((2, len(labels)), np.float64)
    p = (x.sigmoid() if from_logits else x).view(-1)
    events = y.copy_(torch.from_numpy(labels)).sum().item()
    # Of all integers, only 0 and 1 are no smaller than their squares.
    if y.dot(y).item() != events or not (from_logits or (p.amin().item() >= LOWEST and p.amax().item() <= HIGHEST)):
        return False
    r.copy_(p).sub_(y)
    sums.y += events
    sums.r += r.sum().item()
    sums.rr += r.dot(r).item()
    sums.ry += r.dot(y).item()
    return True


def _add_classes(sums: Sums, x: Tensor, labels: Labels, from_logits: bool) -> bool:
    """With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label)."""
    rows, classes = x.shape
    if labels.view(np.uint64).max() >= classes:  # as an unsigned number, a negative label is a huge one
        return False
    if not from_logits and not (x.amin().item() >= LOWEST and np.abs(x.sum(1).numpy() - 1).max() <= _SLACK):
        return False
    others = _probabilities(x, from_logits)
    row_step, class_step = others.stride() if rows > 1 else (1, 1)
    places = np.arange(0, rows * row_step, row_step) + (labels if class_step == 1 else labels * class_step)
    entries = others.numpy().ravel("K")
    own = entries.take(places).astype(np.float64, copy=False)
    entries[places] = 0

    if classes < _LEAST_VECTOR:
        miss, most = 1 - own, 0 if from_logits else others.amax().item()
        sums.rr += torch.from_numpy(entries).square().sum().item()
    else:
        lengths = torch.linalg.vector_norm(others, dim=1).numpy().astype(np.float64, copy=False)
        miss, most = 1 - own, lengths.max()  # no entry is larger than its vector is long
        if from_logits:
            # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
            rest = others.sum(1).numpy()
            scale = 1 / (own + rest)
            miss, lengths = rest * scale, lengths * scale
            if classes >= _LEAST_RESCALED:
                others.mul_(torch.from_numpy(scale.astype(entries.dtype))[:, None])
        sums.rr += np.square(lengths).sum()
    sums.rr += np.square(miss).sum()
    sums.ry -= miss.sum()
    sums.r += _by_class(others) - np.bincount(labels, miss, classes)
    sums.y += np.bincount(labels, minlength=classes)
    return bool(max(most, own.max()) <= HIGHEST)


def _probabilities(x: Tensor, from_logits: bool) -> Tensor:
    """Return a copy that may be changed. That of many narrow logits stays in float32."""
    if not from_logits:
        return _scratch(x.shape, np.float64).copy_(x)
    if x.shape[1] < _LEAST_VECTOR:
        p = x.T.softmax(0).T
    else:
        p = torch.softmax(x, 1, out=_scratch(x.shape, np.float32 if x.itemsize == 4 else np.float64))
    return p if x.numel() >= LEAST_IN_FLOAT32 else p.double()


def _by_class(p: Tensor) -> Any:
    """Sum over the rows. Left to itself, PyTorch would give each thread some columns."""
    rows, classes = p.shape
    threads = threads_for(p.numel(), _THREAD_WORK)
    even = rows - rows % threads
    if threads == 1 or rows < 4 * threads or not p.is_contiguous():
        return p.sum(0).numpy()
    by_thread = (p if even == rows else p[:even]).view(threads, -1, classes).sum(1).numpy().sum(0, np.float64)
    return by_thread if even == rows else by_thread + p.numpy()[even:].sum(0)


def _scratch(shape: tuple[int, ...], dtype: type[np.floating[Any]]) -> Tensor:
    """Return this thread's one block of memory. A new one for each block would be paged in anew, which costs more."""
    size = math.prod(shape)
    if size > CPU_BLOCK:
        return torch.from_numpy(np.empty(shape, dtype))
    if not hasattr(_of_thread, "memory"):
        _of_thread.memory = torch.empty(8 * CPU_BLOCK, dtype=torch.uint8, device="cpu").numpy()
    return torch.from_numpy(_of_thread.memory.view(dtype)[:size].reshape(shape))
