"""One sound block of multiclass rows that are long enough to fill vectors, with no one-hot matrix.

Each operation gives every thread the same rows as the last, so that they stay in that thread's cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._state.scratch import SCRATCH_BYTES, carved, remembered
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32

BLOCK = SCRATCH_BYTES // 8
# PyTorch starts no thread for fewer elements than this.
THREAD_WORK = 2**15
# Squares are summed in runs, since the rounding of one long sum could pass 1e-12.
RUN = 2**12
# A softmax whose rows sum to 1 this nearly keeps P-CCC within its 1e-6 as it is.
_HARMLESS_SCALE = 6e-7
_MOST_ADDED_IN_TURN = 32
# Rows are joined until they have about this many columns, and fewer rows than this are summed by a product.
_LEAST_COLUMNS, _FEW_ROWS = 64, 128
# Rows may be summed in float32 here. So one that is this near a limit is left to the definition.
_ROUNDING = 1e-4


class BlockSums(NamedTuple):
    """The sums that do not follow from the number of rows. NaN predictions show in `rr`."""

    r: Any
    y: Any
    rr: float
    ry: float


class _Room(NamedTuple):
    """Views of the scratch, and what else follows from a block's shape."""

    matrix: Tensor
    entries: Any  # the same, as a flat NumPy array
    runs: Tensor  # the same and the zeros that follow it, in runs of equal length
    zeros: Any
    row_starts: Any


def block_sums(x: Tensor, labels: Tensor, from_logits: bool) -> BlockSums | None:
    """Sum some rows, unless they may have faults."""
    indices = labels.numpy()
    if indices.view(np.uint64).max() >= x.shape[1]:  # as an unsigned number, a negative label is a huge one
        return None
    return _of_logits(x, indices) if from_logits else _of_probabilities(x, indices)


def are_probability_vectors(p: Tensor, row_sums: Tensor) -> bool:
    """Whether rows with these sums are known to be sound."""
    least, (low, high) = p.amin().item(), map(Tensor.item, row_sums.aminmax())
    if not (least >= LOWEST and low >= 1 - SUM_SLACK + _ROUNDING and high <= 1 + SUM_SLACK - _ROUNDING):
        return False
    # An entry can pass the sum of its row only by as much as the others are below 0.
    return high - p.shape[1] * min(least, 0) <= HIGHEST - _ROUNDING or p.amax().item() <= HIGHEST


def _of_probabilities(p: Tensor, labels: Any) -> BlockSums | None:
    if not are_probability_vectors(p, p.sum(1)):
        return None
    r, entries, runs, zeros, row_starts = _room(*p.shape, float)
    r.copy_(p)
    places = row_starts + labels
    entries[places] = own = entries.take(places) - 1
    zeros.fill(0)
    rr = np.square(torch.linalg.vector_norm(runs, dim=1).numpy()).sum()
    return BlockSums(_by_class(r), np.bincount(labels, minlength=p.shape[1]), rr, own.sum())


def _of_logits(x: Tensor, labels: Any) -> BlockSums:
    """With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label)."""
    rows, classes = x.shape
    others, entries, _, _, row_starts = _room(rows, classes, np.float32 if x.itemsize == 4 else float)
    torch.softmax(x, 1, out=others)
    if rows * classes < LEAST_IN_FLOAT32:
        others = others.double()
        entries = others.numpy().ravel()
    places = row_starts + labels
    own = entries.take(places).astype(np.float64, copy=False)
    entries[places] = 0

    # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
    rest = others.sum(1).numpy()
    scale = 1 / (own + rest)
    miss, lengths = rest * scale, torch.linalg.vector_norm(others, dim=1).numpy() * scale
    if not abs(scale - 1).max() <= _HARMLESS_SCALE:
        others = _scaled_and_partly_summed(others, scale.astype(entries.dtype))
    r = _by_class(others) - np.bincount(labels, miss, classes)
    return BlockSums(r, np.bincount(labels, minlength=classes), (miss * miss + lengths * lengths).sum(), -miss.sum())


@remembered
def _room(rows: int, classes: int, dtype: Any) -> _Room:
    size = rows * classes
    (runs,) = carved(((-(-size // RUN), RUN), dtype))
    entries, matrix = runs.numpy().ravel(), runs.view(-1)[:size].view(rows, classes)
    return _Room(matrix, entries, runs, entries[size:], np.arange(0, size, classes))


def _scaled_and_partly_summed(p: Tensor, scale: Any) -> Tensor:
    """Do both in one pass. It adds rows one after another, so in float32 it is given only a few for each sum."""
    rows = p.shape[0]
    threads = threads_for(p.numel(), THREAD_WORK)
    starts = np.arange(0, rows, min(_MOST_ADDED_IN_TURN, -(-rows // threads)))
    indices, offsets, weights = map(torch.from_numpy, (np.arange(rows), starts, scale))
    return torch.embedding_bag(p, indices, offsets, per_sample_weights=weights)[0]


def _by_class(p: Tensor) -> Any:
    """Sum over the rows. Left to itself, PyTorch would give each thread some columns, and be slow on a few of them."""
    rows, classes = p.shape
    threads, fold = threads_for(rows * classes, THREAD_WORK), max(1, _LEAST_COLUMNS // classes)
    if threads * fold == 1 or rows < 4 * threads * fold:
        return p.sum(0).numpy()
    even = rows - rows % (threads * fold)
    shares = (p if even == rows else p[:even]).view(threads, -1, fold * classes)
    # A product reads long rows in the order of memory. In float32 it would obey the user's setting of its precision.
    is_wide = rows < _FEW_ROWS and p.itemsize == 8
    parts = p.new_ones(threads, 1, shares.shape[1]).bmm(shares) if is_wide else shares.sum(1)
    sums = parts.numpy().reshape(-1, classes).sum(0, np.float64)
    return sums if even == rows else sums + p.numpy()[even:].sum(0, np.float64)
