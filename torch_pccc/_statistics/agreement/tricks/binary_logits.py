"""One large sound block of narrow binary logits, in float32.

The size of each residual is the sigmoid of the logit, negated for an event, so it keeps its digits however small it is.
The events' sizes and the others' are summed apart, and then no sum has terms that cancel.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._state.scratch import SCRATCH_BYTES, carved, remembered
from torch_pccc._statistics.agreement.tricks import binary_rows
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32, may_be_constant
from torch_pccc._statistics.agreement.tricks.sound_block import NARROW_RUN_ELEMENTS, RUN_ELEMENTS, RunningSums

BLOCK = SCRATCH_BYTES // 8


class _Room(NamedTuple):
    """Views of two vectors in the scratch, each followed by zeros up to a whole number of runs."""

    size: Tensor
    y: Tensor
    size_runs: Tensor
    y_runs: Tensor
    long_y_runs: Tensor  # counts are exact in runs of any length, and long ones are quicker
    zeros: Any


def fits(preds: Tensor, from_logits: bool) -> bool:
    """Whether some rows are logits that are narrow, and enough to be worth float32."""
    return from_logits and preds.itemsize <= 4 and len(preds) >= LEAST_IN_FLOAT32


def add_block(sums: RunningSums, x: Tensor, labels: Tensor, from_logits: bool) -> bool:
    """Add some rows, and return whether they were sound. If not, the sums are spoiled."""
    if not may_be_constant(x) and _add_in_float32(sums, x.view(-1), labels):
        return True
    pieces = zip(x.split(binary_rows.BLOCK), labels.split(binary_rows.BLOCK), strict=True)
    return all(binary_rows.add_block(sums, *piece, from_logits) for piece in pieces)


def _add_in_float32(sums: RunningSums, x: Tensor, labels: Tensor) -> bool:
    """Add some rows, or add nothing and return False."""
    size, y, size_runs, y_runs, long_y_runs, zeros = _room(len(labels))
    zeros.fill(0)
    y.copy_(labels)
    events = long_y_runs.sum(1).numpy()
    # Of all integers, only 0 and 1 are no smaller than their squares.
    if not (np.square(torch.linalg.vector_norm(long_y_runs, dim=1).numpy(), dtype=np.float64) - events).max() < 1:
        return False
    torch.addcmul(x, x, y, value=-2, out=size).sigmoid_()
    rr = np.square(torch.linalg.vector_norm(size_runs, dim=1).numpy(), dtype=np.float64).sum()
    if not rr > 0:  # an infinite logit gives NaN here, and the squares of tiny errors vanish
        return False
    sums.rr += rr
    size.sub_(y.mul_(size))
    of_others, of_events = (runs.sum(1).numpy().sum(dtype=np.float64) for runs in (size_runs, y_runs))
    sums.r += of_others - of_events
    sums.ry -= of_events
    sums.y += events.sum(dtype=np.float64)
    return True


@remembered
def _room(rows: int) -> _Room:
    (both,) = carved(((2, -(-rows // RUN_ELEMENTS), RUN_ELEMENTS), np.float32))
    flat = both.view(2, -1)
    size_runs, y_runs = both.view(2, -1, NARROW_RUN_ELEMENTS)
    return _Room(flat[0, :rows], flat[1, :rows], size_runs, y_runs, both[1], flat.numpy()[:, rows:])
