"""One sound block of multiclass rows that are long enough to fill vectors, with no one-hot matrix.

Each operation gives every thread the same rows as the last, so that they stay in that thread's cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._state.scratch import SCRATCH_BYTES, carved, remembered
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32, may_be_constant
from torch_pccc._statistics.agreement.tricks.sound_block import (
    NARROW_RUN_ELEMENTS,
    RUN_ELEMENTS,
    THREAD_WORK,
    RunningSums,
    are_probability_vectors,
)

# The rest of the scratch is for the sums of rows, runs and columns.
BLOCK = SCRATCH_BYTES // 8 * 7 // 8
# A softmax whose rows sum to 1 this nearly keeps P-CCC within its 1e-6 as it is. Up to so many classes it always does.
_HARMLESS_SCALE, _MOST_UNSCALED = 6e-7, 48
# Rows are joined until they have about this many columns, and fewer rows than this are summed by a product.
_LEAST_COLUMNS, _FEW_ROWS = 64, 128


class _Squares(NamedTuple):
    """The sum of the squares of some runs in the scratch, with room for the norm of each."""

    runs: Tensor
    norms: Tensor
    norms_array: Any

    def total(self) -> float:
        torch.linalg.vector_norm(self.runs, dim=1, out=self.norms)
        return float(np.add.reduce(np.square(self.norms_array, dtype=np.float64)))


class _Columns(NamedTuple):
    """The sums over the rows of a matrix in the scratch.

    Left to itself, PyTorch would give each thread some columns, and be slow on a few of them. So each has a share of
    the rows here.
    """

    shares: Tensor
    ones: Tensor | None  # if the sums are a product
    parts: Tensor
    lines: list[Any]  # NumPy views of the parts, and of the rows that are in no share

    def add_to(self, total: Any) -> None:
        if self.ones is None:
            torch.sum(self.shares, 1, keepdim=True, out=self.parts)
        else:
            torch.bmm(self.ones, self.shares, out=self.parts)
        for line in self.lines:
            total += line if line.ndim == 1 else line.sum(0, np.float64)


class _Room(NamedTuple):
    """Views of the scratch."""

    matrix: Tensor
    entries: Any  # the same, as a flat NumPy array
    squares: _Squares  # of the same and the zeros that follow it
    zeros: Any
    columns: _Columns


def add_block(sums: RunningSums, x: Tensor, labels: Tensor, from_logits: bool) -> bool:
    """Add some rows, and return whether they were sound."""
    indices = labels.numpy()
    if indices.view(np.uint64).max() >= x.shape[1]:  # as an unsigned number, a negative label is a huge one
        return False
    if from_logits:
        _add_logits(sums, x.double() if may_be_constant(x) else x, indices)
    elif are_probability_vectors(x, x.sum(1).numpy()):
        _add_probabilities(sums, x, indices)
    else:
        return False
    np.add.at(sums.y, indices, 1.0)
    return True


def _add_probabilities(sums: RunningSums, p: Tensor, labels: Any) -> None:
    rows, classes = p.shape
    r, entries, squares, zeros, columns = _room(rows, classes, float, threads_for(rows * classes, THREAD_WORK))
    places = _places(labels, classes)
    r.copy_(p)
    zeros.fill(0)
    entries[places] = own = entries.take(places) - 1
    sums.ry += own.sum()
    sums.rr += squares.total()
    columns.add_to(sums.r)


def _add_logits(sums: RunningSums, x: Tensor, labels: Any) -> None:
    """With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label)."""
    rows, classes = x.shape
    is_narrow = x.itemsize == 4 and rows * classes >= LEAST_IN_FLOAT32
    dtype, threads = np.float32 if is_narrow else float, threads_for(rows * classes, THREAD_WORK)
    others, entries, squares, zeros, columns = _room(rows, classes, dtype, threads)
    zeros.fill(0)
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
    sums.rr += squares.total() + np.square(miss).sum()
    missed, by_class = miss.sum(), np.zeros(classes) if is_narrow else sums.r
    sums.ry -= missed
    columns.add_to(by_class)
    if is_narrow and (held := by_class.sum()):
        sums.r += by_class * (missed / held)  # the long float32 sums must hold just what the labels miss
    if rows < classes:  # `bincount` would go through every class
        np.subtract.at(sums.r, labels, miss)
    else:
        sums.r -= np.bincount(labels, miss, classes)


def _places(labels: Any, classes: int) -> Any:
    """Return where each row's labelled entry lies in the flat matrix."""
    return np.arange(0, len(labels) * classes, classes) + labels


@remembered
def _room(rows: int, classes: int, dtype: Any, threads: int) -> _Room:
    size, run = rows * classes, RUN_ELEMENTS if dtype is float else NARROW_RUN_ELEMENTS
    fold = max(1, _LEAST_COLUMNS // classes)
    if rows < 4 * threads * fold:
        threads = fold = 1
    number = -(-size // run)
    runs, norms, parts = carved(((number, run), dtype), ((number,), dtype), ((threads, 1, fold * classes), dtype))
    entries, matrix = runs.numpy().ravel(), runs.view(-1)[:size].view(rows, classes)

    even = rows - rows % (threads * fold)
    shares = matrix[:even].view(threads, -1, fold * classes)
    # A product reads long rows in the order of memory. In float32 it would obey the user's setting of its precision.
    ones = matrix.new_ones(threads, 1, shares.shape[1]) if rows < _FEW_ROWS and dtype is float and threads > 1 else None
    groups = parts.numpy().reshape(-1, classes), matrix.numpy()[even:]
    lines = [line for group in groups for line in ([group] if len(group) > 2 else group)]
    squares = _Squares(runs, norms, norms.numpy())
    return _Room(matrix, entries, squares, entries[size:], _Columns(shares, ones, parts, lines))
