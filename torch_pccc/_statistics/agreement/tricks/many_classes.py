"""One sound block of multiclass rows that are long enough to fill vectors, with no one-hot matrix.

Each operation gives every thread the same rows as the last, so that they stay in that thread's cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._state.scratch import SCRATCH_BYTES, carved, remembered
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32
from torch_pccc._statistics.agreement.tricks.sound_block import (
    NARROW_RUN_ELEMENTS,
    RUN_ELEMENTS,
    THREAD_WORK,
    RunningSums,
    are_probability_vectors,
)

BLOCK = SCRATCH_BYTES // 8
# A softmax whose rows sum to 1 this nearly keeps P-CCC within its 1e-6 as it is. Up to so many classes it always does.
_HARMLESS_SCALE, _MOST_UNSCALED = 6e-7, 48
# Rows are joined until they have about this many columns, and fewer rows than this are summed by a product.
_LEAST_COLUMNS, _FEW_ROWS = 64, 128


class _Room(NamedTuple):
    """Views of the scratch."""

    matrix: Tensor
    entries: Any  # the same, as a flat NumPy array
    runs: Tensor  # the same and the zeros that follow it, in runs of equal length
    zeros: Any


def add_block(sums: RunningSums, x: Tensor, labels: Tensor, from_logits: bool) -> bool:
    """Add some rows, and return whether they were sound."""
    indices = labels.numpy()
    # As an unsigned number, a negative label is a huge one.
    if indices.view(np.uint64).max() >= x.shape[1] or not (from_logits or are_probability_vectors(x, x.sum(1))):
        return False
    (_add_logits if from_logits else _add_probabilities)(sums, x, indices)
    np.add.at(sums.y, indices, 1.0)
    return True


def _add_probabilities(sums: RunningSums, p: Tensor, labels: Any) -> None:
    rows, classes = p.shape
    r, entries, *_ = room = _room(rows, classes, float)
    r.copy_(p)
    places = _places(labels, classes)
    entries[places] = own = entries.take(places) - 1
    sums.rr += _sum_of_squares(room)
    sums.ry += own.sum()
    _add_by_class(sums.r, r)


def _add_logits(sums: RunningSums, x: Tensor, labels: Any) -> None:
    """With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label)."""
    rows, classes = x.shape
    is_narrow = x.itemsize == 4 and rows * classes >= LEAST_IN_FLOAT32
    others, entries, *_ = room = _room(rows, classes, np.float32 if is_narrow else float)
    if others.dtype == x.dtype:
        torch.softmax(x, 1, out=others)
    else:
        others.copy_(x.softmax(1))
    places = _places(labels, classes)
    own = entries.take(places) if classes > _MOST_UNSCALED else None
    entries[places] = 0
    miss = others.sum(1).numpy().astype(np.float64, copy=False)
    if own is not None:
        # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
        scale = 1 / (own + miss)
        miss = miss * scale
        if not abs(scale - 1).max() <= _HARMLESS_SCALE:
            others.mul_(torch.from_numpy(scale.astype(entries.dtype)[:, None]))
    sums.rr += _sum_of_squares(room) + np.square(miss).sum()
    missed, by_class = miss.sum(), np.zeros(classes) if is_narrow else sums.r
    sums.ry -= missed
    _add_by_class(by_class, others)
    if is_narrow and (held := by_class.sum()):
        sums.r += by_class * (missed / held)  # the long float32 sums must hold just what the labels miss
    if rows < classes:  # `bincount` would go through every class
        np.subtract.at(sums.r, labels, miss)
    else:
        sums.r -= np.bincount(labels, miss, classes)


def _sum_of_squares(room: _Room) -> Any:
    room.zeros.fill(0)
    return np.square(torch.linalg.vector_norm(room.runs, dim=1).numpy(), dtype=np.float64).sum()


def _places(labels: Any, classes: int) -> Any:
    """Return where each row's labelled entry lies in the flat matrix."""
    return np.arange(0, len(labels) * classes, classes) + labels


@remembered
def _room(rows: int, classes: int, dtype: Any) -> _Room:
    size = rows * classes
    run = RUN_ELEMENTS if dtype is float else NARROW_RUN_ELEMENTS
    (runs,) = carved(((-(-size // run), run), dtype))
    entries, matrix = runs.numpy().ravel(), runs.view(-1)[:size].view(rows, classes)
    return _Room(matrix, entries, runs, entries[size:])


def _add_by_class(total: Any, p: Tensor) -> None:
    """Sum over the rows. Left to itself, PyTorch would give each thread some columns, and be slow on a few of them."""
    rows, classes = p.shape
    threads, fold = threads_for(rows * classes, THREAD_WORK), max(1, _LEAST_COLUMNS // classes)
    if threads * fold == 1 or rows < 4 * threads * fold:
        total += p.sum(0).numpy()
        return
    even = rows - rows % (threads * fold)
    shares = (p if even == rows else p[:even]).view(threads, -1, fold * classes)
    # A product reads long rows in the order of memory. In float32 it would obey the user's setting of its precision.
    is_wide = rows < _FEW_ROWS and p.itemsize == 8
    parts = p.new_ones(threads, 1, shares.shape[1]).bmm(shares) if is_wide else shares.sum(1)
    for rest in (parts.numpy().reshape(-1, classes), p.numpy()[even:]):
        if len(rest) > 2:
            total += rest.sum(0, np.float64)
        else:
            for row in rest:
                total += row
