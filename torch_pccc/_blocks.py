"""Cutting a batch into blocks, so that no temporary grows with it."""

from collections.abc import Iterator

from torch_pccc._inputs import Batch

# In elements. Large enough to spread the fixed cost of each operation, which is higher on an accelerator.
CPU_BLOCK = 2**20
DEVICE_BLOCK = 2**24


def _slices(batch: Batch, axis: int) -> Iterator[Batch]:
    size, length = batch.preds.numel(), batch.preds.shape[axis]
    limit = CPU_BLOCK if batch.preds.is_cpu else DEVICE_BLOCK
    if size > limit // 8 and batch.preds.is_cpu and batch.target.numel() == size:
        # With labels as large as the predictions, malloc would return the temporaries and fault them in again.
        limit //= 8
    if size > limit:
        step = max(1, limit * length // size)
        for start in range(0, length, step):
            yield batch.narrow(axis, start, min(step, length - start))
    elif size:
        yield batch


def row_blocks(batch: Batch) -> Iterator[Batch]:
    """Yield runs of whole rows. A run is too large only if it is a single row."""
    return _slices(batch, 0)


def blocks(batch: Batch, axis: int = 0) -> Iterator[Batch]:
    """Yield blocks of bounded size, each with all the classes of its positions."""
    following = max(2, axis + 1)
    for block in _slices(batch, axis):
        if following < block.preds.ndim:
            yield from blocks(block, following)
        else:
            yield block
