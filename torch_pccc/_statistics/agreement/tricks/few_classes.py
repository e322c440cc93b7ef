"""One sound block of so few classes that a row would not fill a vector.

The rows are cut into runs, and in each the predictions of a class lie side by side. Every operation then goes along
whole vectors, and each thread reads only the runs that it wrote.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._state.scratch import carved, remembered
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.in_place import may_be_constant
from torch_pccc._statistics.agreement.tricks.sound_block import (
    RUN_ELEMENTS,
    THREAD_WORK,
    RunningSums,
    are_probability_vectors,
)

BLOCK = 2**18


class _Room(NamedTuple):
    """Views of the scratch. Most are shaped (runs, classes or 1, rows of a run)."""

    step: int  # from the first row of one run to that of the next
    r: Tensor
    y: Tensor
    line: Tensor
    narrow: Tensor  # in float32
    both: Tensor  # r and y, on a further axis after the runs
    overlap: Tensor | None  # the end of each run, if the next holds those rows too
    factors: tuple[Tensor, Tensor]  # whose product is r·r and r·y
    class_indices: Tensor


def fits(classes: int, from_logits: bool) -> bool:
    """Whether this is the quicker way. Along short rows, PyTorch's softmax is slower still than its sums."""
    return classes < (16 if from_logits else 10)


def add_block(sums: RunningSums, x: Tensor, labels: Tensor, from_logits: bool) -> bool:
    """Add some rows, and return whether they were sound. If not, the sums are spoiled."""
    rows, classes = x.shape
    room = _room(rows, classes, threads_for(rows * classes, THREAD_WORK))
    _, r, y, line, _, both, overlap, factors, class_indices = room
    if not _fill_with_probabilities(room, x, from_logits):
        return False
    labels = labels.as_strided(line.shape, (room.step, 1, 1))
    torch.eq(line.copy_(labels), class_indices, out=y)
    r.sub_(y)
    if overlap is not None:
        overlap.zero_()
    r_sums, counts = both.sum(3).numpy().sum(0)
    rr, ry = torch.bmm(*factors).numpy().sum((0, 1))
    sums.r += r_sums
    sums.y += counts
    sums.rr += rr
    sums.ry += ry
    return bool(counts.sum() == rows)  # a wrong label sets no class


def _fill_with_probabilities(room: _Room, x: Tensor, from_logits: bool) -> bool:
    """Put them into `r`, and return whether they are sound."""
    r, classes = room.r, x.shape[1]
    runs = x.as_strided(r.shape, (room.step * classes, 1, classes))
    if not from_logits:
        r.copy_(runs)
        return are_probability_vectors(x, torch.sum(r, 1, keepdim=True, out=room.line).numpy())
    if x.itemsize == 8 or may_be_constant(x):
        r.copy_(runs.softmax(1, torch.float64))
    else:
        r.copy_(torch.softmax(room.narrow.copy_(runs), 1, out=room.narrow))
        # A confident model's 1 − p would otherwise be mostly the rounding of float32.
        r.div_(torch.sum(r, 1, keepdim=True, out=room.line))
    return True


@remembered
def _room(rows: int, classes: int, threads: int) -> _Room:
    runs = min(rows, threads * -(-rows * classes // (threads * RUN_ELEMENTS)))
    step, extra = divmod(rows, runs)
    length = step + extra
    both, line, narrow = carved(
        ((runs, 2, classes, length), float), ((runs, 1, length), float), ((runs, classes, length), np.float32)
    )
    flat, overlap = both.flatten(2), both[:-1, :, :, step:] if extra else None
    class_indices = torch.from_numpy(np.arange(classes, dtype=float)[:, None])
    return _Room(step, both[:, 0], both[:, 1], line, narrow, both, overlap, (flat[:, :1], flat.mT), class_indices)
