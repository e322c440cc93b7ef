"""Cutting a batch into blocks, so that no temporary grows with it."""

from collections.abc import Iterator

from torch_pccc._input.batch import Batch

# In elements. A CPU block should stay in the cache. An accelerator's must spread the cost of each launch.
CPU_BLOCK = 2**19
DEVICE_BLOCK = 2**24


def block_limit(batch: Batch) -> int:
    """Return the usual number of elements in a block of this batch."""
    return CPU_BLOCK if batch.preds.is_cpu else DEVICE_BLOCK


def row_blocks(batch: Batch, limit: int) -> Iterator[Batch]:
    """Yield runs of whole rows. A run passes the limit only if it is a single row."""
    return _slices(batch, limit, 0)


def blocks(batch: Batch, limit: int, axis: int = 0) -> Iterator[Batch]:
    """Yield blocks of at most `limit` elements, each with all the classes of its positions."""
    next_axis = max(2, axis + 1)
    for block in _slices(batch, limit, axis):
        if next_axis < block.preds.ndim:
            yield from blocks(block, limit, next_axis)
        else:
            yield block


def _slices(batch: Batch, limit: int, axis: int) -> Iterator[Batch]:
    size, length = batch.size, batch.preds.shape[axis]
    if size > limit:
        step = max(1, limit * length // size)
        for start in range(0, length, step):
            yield batch.narrow(axis, start, min(step, length - start))
    elif size:
        yield batch
