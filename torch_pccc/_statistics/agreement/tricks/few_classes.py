"""One sound block of binary input, or of so few classes that a row would not fill a vector.

Each thread gets a share of the rows, with the predictions of each class side by side. Every operation then runs along
whole vectors, and reads only what its own thread wrote.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.extremes import known_within
from torch_pccc._input.faults import HIGHEST, LOWEST
from torch_pccc._state.scratch import carved, remembered
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.many_classes import THREAD_WORK, BlockSums, are_probability_vectors

BLOCK = 2**18
# The float32 total inside `softmax` can lose a rounding for each class, which beyond this many must be put right.
_MOST_UNSCALED = 8


def fits(classes: int, from_logits: bool) -> bool:
    """Whether this is the quicker way. Along short rows, PyTorch's softmax is slower still than its sums."""
    return classes <= (15 if from_logits else 9)


class _Room(NamedTuple):
    """Scratch, shaped (shares, classes or 1, rows of a share) unless it is flat."""

    r: Tensor
    y: Tensor
    flat_r: Tensor
    flat_y: Tensor
    line: Tensor
    narrow: Tensor
    classes: Tensor


@remembered
def _room(shares: int, classes: int, rows: int) -> _Room:
    full = shares, classes, rows
    r, y, line, narrow = carved((full, float), (full, float), ((shares, 1, rows), float), (full, np.float32))
    return _Room(r, y, r.view(-1), y.view(-1), line, narrow, torch.from_numpy(np.arange(classes, dtype=float)[:, None]))


def of_events(x: Tensor, labels: Tensor, from_logits: bool) -> BlockSums | None:
    """Sum binary rows, unless they may have faults."""
    room = _room(1, 1, len(x))
    r, y, p = room.flat_r, room.flat_y, x.view(-1)
    if from_logits:
        p = torch.sigmoid(p, out=room.narrow.view(-1) if p.itemsize == 4 else r)
    elif not known_within(p, LOWEST, HIGHEST):
        return None
    r.copy_(p)
    # Of all integers, only 0 and 1 are no smaller than their squares.
    events = y.copy_(labels).sum().item()
    if y.dot(y).item() != events:
        return None
    return BlockSums(r.sub_(y).sum().item(), events, r.dot(r).item(), r.dot(y).item())


def of_classes(x: Tensor, labels: Tensor, from_logits: bool) -> BlockSums | None:
    """Sum multiclass rows, unless they may have faults."""
    rows, classes = x.shape
    shares = min(rows, threads_for(rows * classes, THREAD_WORK))
    # If the rows do not divide evenly, each share runs on into the next. Those rows are blanked below.
    step, extra = divmod(rows, shares)
    r, y, flat_r, flat_y, line, narrow, class_indices = _room(shares, classes, step + extra)
    by_class = x.as_strided(r.shape, (step * classes, 1, classes))
    if from_logits:
        logits = narrow if x.itemsize == 4 else r
        r.copy_(torch.softmax(logits.copy_(by_class), 1, out=logits))
        if classes > _MOST_UNSCALED:
            r.div_(torch.sum(r, 1, keepdim=True, out=line))
    elif not are_probability_vectors(x, x.amin().item(), torch.sum(r.copy_(by_class), 1, keepdim=True, out=line)):
        return None
    torch.eq(line.copy_(labels.as_strided(line.shape, (step, 0, 1))), class_indices, out=y)
    r.sub_(y)
    if extra:
        r[:-1, :, step:] = y[:-1, :, step:] = 0
    counts = _by_class(y)
    if counts.sum() != rows:  # a wrong label sets no class
        return None
    return BlockSums(_by_class(r), counts, flat_r.dot(flat_r).item(), flat_r.dot(flat_y).item())


def _by_class(values: Tensor) -> Any:
    return values.sum(2).numpy().sum(0)
