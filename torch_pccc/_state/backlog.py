"""Small batches that wait, so that the fixed cost of summing is paid once for many."""

from collections.abc import Hashable, Iterator

from torch import Tensor

from torch_pccc._input.batch import Batch, concatenate

# In elements: the largest batch that waits, and how much may wait in all. Copying a larger batch would cost more than
# it saves. An accelerator copies quickly and launches slowly, so its limits are higher.
CPU_BATCH, CPU_TOTAL = 2**15, 2**19
DEVICE_BATCH, DEVICE_TOTAL = 2**21, 2**24
MOST_BATCHES = 256


class Backlog:
    """Private copies of batches, kept apart by what would stop them from being joined."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[Batch]] = {}
        self._size = self._batches = 0
        self.full = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @staticmethod
    def takes(batch: Batch) -> bool:
        """Whether a batch is small enough to wait."""
        return batch.size <= (CPU_BATCH if batch.preds.is_cpu else DEVICE_BATCH)

    def put(self, batch: Batch) -> Batch:
        """Keep a copy of a batch, since the caller may reuse its buffers, and return that copy."""
        copy = batch.map(Tensor.clone)
        coding, preds, target, weight, cluster = copy
        weights = None if weight is None else (weight.dtype, weight.shape[1])
        kind = coding, preds.shape[1:], preds.dtype, target.dtype, weights, cluster is None
        self._waiting.setdefault(kind, []).append(copy)
        self._size += copy.size
        self._batches += 1
        self.full = self._batches >= MOST_BATCHES or self._size >= (CPU_TOTAL if preds.is_cpu else DEVICE_TOTAL)
        return copy

    def drain(self) -> Iterator[Batch]:
        """Yield what waits, joined. A batch is forgotten only once the caller has come back, so an error loses none."""
        for kind in list(self._waiting):
            yield concatenate(self._waiting[kind])
            del self._waiting[kind]
        self._size = self._batches = 0
        self.full = False
