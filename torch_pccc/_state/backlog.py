"""Small batches that wait, so that the fixed cost of summing is paid once for many."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.familiar import Familiar

# In elements: the largest batch that waits, and how much may wait in all. Copying a larger batch would cost more than
# it saves. A CPU kernel has little fixed cost to save, whereas an accelerator copies quickly and launches slowly.
KERNEL_BATCH, CPU_BATCH, CPU_TOTAL = 2**12, 2**17, 2**19
DEVICE_BATCH, DEVICE_TOTAL = 2**21, 2**24
MOST_BATCHES = 256


def is_small(size: int, is_cpu: bool, has_kernel: bool = False) -> bool:
    """Whether a batch of this many elements should wait."""
    return size <= (DEVICE_BATCH if not is_cpu else KERNEL_BATCH if has_kernel else CPU_BATCH)


class Backlog:
    """Private copies of batches, since the caller may reuse its buffers. Those that can be joined are kept together."""

    def __init__(self) -> None:
        # For each kind of batch: how to make one from its tensors, and the tensors of each that waits.
        self._waiting: dict[Hashable, tuple[Callable[..., Batch], list[tuple[Any, ...]]]] = {}
        self._size = self._batches = 0
        self.full = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, batch: Batch) -> Batch:
        """Keep a copy of a batch, and return that copy."""
        copy = batch.map(Tensor.clone)
        coding, preds, target, weight, cluster = copy
        weights = None if weight is None else (weight.dtype, weight.shape[1])
        kind = coding, preds.shape[1:], preds.dtype, target.dtype, weights, cluster is None
        self._keep(kind, functools.partial(Batch, coding), copy[1:], copy.size, preds.is_cpu)
        return copy

    def put_familiar(self, familiar: Familiar, preds: Tensor, target: Tensor, weight: Tensor | None) -> None:
        """Keep copies of an input as it was given, to be viewed as a batch only once it is joined."""
        copies = preds.clone(), target.clone(), None if weight is None else weight.clone()
        self._keep(familiar, familiar.batch, copies, familiar.size, familiar.is_cpu)

    def drain(self) -> Iterator[Batch]:
        """Yield what waits, joined. A batch is forgotten only once the caller has come back, so an error loses none."""
        for kind, (as_batch, entries) in list(self._waiting.items()):
            columns = zip(*entries, strict=True)
            yield as_batch(*(one[0] if one[0] is None or len(one) == 1 else torch.cat(one) for one in columns))
            del self._waiting[kind]
        self._size = self._batches = 0
        self.full = False

    def _keep(
        self, kind: Hashable, as_batch: Callable[..., Batch], tensors: tuple[Any, ...], size: int, is_cpu: bool
    ) -> None:
        self._waiting.setdefault(kind, (as_batch, []))[1].append(tensors)
        self._size += size
        self._batches += 1
        self.full = self._batches >= MOST_BATCHES or self._size >= (CPU_TOTAL if is_cpu else DEVICE_TOTAL)
