"""Whether the labels that a metric was given are those of the loader's batch, and in its order.

The answers stay on the device, so that asking never stalls it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.arrays import as_tensor

type Path = tuple[Any, ...]
_DEEPEST = 4


def tensors_in(batch: Any, path: Path = ()) -> list[tuple[Path, Tensor]]:
    """Return each tensor of a loader's batch that has an axis, with the keys that lead to it."""
    if isinstance(batch, Tensor):
        is_plain = batch.layout is torch.strided and not (batch.is_nested or batch.is_complex() or batch.is_quantized)
        if not (batch.ndim and is_plain):
            return []
        return [(path, batch if type(batch) is Tensor else as_tensor("batch", batch))]
    if isinstance(batch, np.ndarray):
        return [(path, as_tensor("batch", np.asarray(batch)))] if batch.ndim and batch.dtype.kind in "biuf" else []
    may_be_numbers = isinstance(batch, list | tuple) and batch and type(batch[0]) is not Tensor
    if may_be_numbers and all(isinstance(item, Number) for item in batch):
        return tensors_in(np.array(batch), path)
    if len(path) == _DEEPEST:
        return []
    return [found for key, item in _items(batch) for found in tensors_in(item, (*path, key))]


def _items(batch: Any) -> Any:
    if isinstance(batch, list | tuple):
        return () if batch and all(type(item) is str for item in batch) else enumerate(batch)
    if isinstance(batch, Mapping):
        return batch.items()
    if hasattr(type(batch), "to_numpy"):  # a data frame or a column, which holds no tensor and is slow to take apart
        return ()
    with suppress(Exception):  # a batch may be anything, and its `to_dict` something other than PyG's
        return batch.to_dict().items()
    with suppress(TypeError):
        return vars(batch).items()
    return ()


def address(tensor: Tensor) -> tuple[int, int]:
    """Return what a tensor shares with its reshaped views, and with no other live tensor."""
    return tensor.data_ptr() if type(tensor) is Tensor else 0, tensor.numel()


class GivenLabels(NamedTuple):
    """The labels of one update, beside the tensors of a batch of some samples."""

    target: Tensor
    ignore_index: int | None
    tensors: list[Tensor]
    samples: int

    def sources(self, parts: int = 1) -> Iterator[Tensor]:
        """Yield the batch-first tensors, and their shifts by one token, that are as large as one of equal parts."""
        for tensor in self.tensors:
            if self.samples and len(tensor) % self.samples == 0:
                views = (tensor, tensor[:, 1:], tensor[:, :-1]) if tensor.ndim > 1 else (tensor,)
                yield from (view for view in views if view.numel() * parts == self.target.numel())

    def are_the_batchs_own(self) -> bool:
        """Whether they are a tensor of the batch itself, as loaded. That takes no work on the device."""
        target, own = self.target, address(self.target)
        return any(
            address(source) == own and len(source) in (self.samples, len(target))
            and ((source.is_contiguous() and target.is_contiguous()) or source.stride(0) == target.stride(0))
            for source in self.sources()
        )  # fmt: skip

    def in_order(self) -> Tensor:
        """Whether they equal a tensor of the batch, but for those that are ignored."""
        return self._any(self._equal(self.target.reshape(-1), source.reshape(-1)).all() for source in self.sources())

    def reordered(self) -> Tensor:
        """Whether they are a tensor of the batch with its samples in another order, or with time first."""

        def is_reordering(source: Tensor) -> Tensor:
            given, loaded = (self._by_sample(_beside(self.target, tensor)) for tensor in (self.target, source))
            found = (given.sort().values == loaded.sort().values).all() & (given != loaded).any()
            if source.ndim > 1:
                found = found | self._equal(self.target.reshape(-1), source.transpose(0, 1).reshape(-1)).all()
            return found

        return self._any(map(is_reordering, self.sources()))

    def hold_the_batch_at(self, part: int, parts: int) -> Tensor:
        """Whether one of their equal parts is a tensor of the batch, as after gathering from all ranks."""
        return self._any(
            self._equal(self.target.reshape(parts, -1)[part], source.reshape(-1)).all()
            for source in self.sources(parts)
        )

    def repeat_the_batch(self, parts: int) -> Tensor:
        """Whether each of their equal parts is a tensor of the batch, as after stacking several views."""
        return self._any(
            self._equal(self.target.reshape(parts, -1), source.reshape(-1)).all() for source in self.sources(parts)
        )

    def end_with_the_batch(self) -> Tensor:
        """Whether their last entries are a tensor of the batch."""
        flat = self.target.reshape(-1)
        tails = (tensor for tensor in self.tensors if len(tensor) == self.samples and 0 < tensor.numel() <= len(flat))
        return self._any(self._equal(flat[-tail.numel() :], tail.reshape(-1)).all() for tail in tails)

    def changes(self) -> Tensor:
        """Count the samples whose labels differ from the next one's. A reordering shows only in those."""
        by_sample = self.target.reshape(self.samples, -1)
        return (by_sample[1:] != by_sample[:-1]).any(1).sum()

    def set_apart_the_last(self, samples: int) -> Tensor:
        """Whether no other sample has the labels of the last few, which therefore cannot have changed places."""
        checksums = self._by_sample(self.target)
        return (checksums[:-samples, None] != checksums[-samples:]).all()

    def _by_sample(self, tensor: Tensor) -> Tensor:
        """Return a checksum of each sample's labels that ignores their order, so that a flipped image keeps its own."""
        values = tensor.reshape(self.samples, -1).double()
        return (values * (values + 0.5)).sum(1)

    def _equal(self, given: Tensor, loaded: Tensor) -> Tensor:
        loaded = _beside(given, loaded)
        if loaded.dtype != given.dtype:
            given, loaded = given.double(), loaded.double()
        equal = given == loaded
        return equal if self.ignore_index is None else equal | (given == self.ignore_index)

    def _any(self, answers: Iterator[Tensor]) -> Tensor:
        return torch.stack([self.target.new_zeros((), dtype=torch.bool), *answers]).any()


def _beside(other: Tensor, tensor: Tensor) -> Tensor:
    """Move a tensor to another's device. The host would read a copy that it had not waited for before it was there."""
    return tensor.to(other.device, non_blocking=not other.is_cpu)
