"""Small batches, and what is left to do of large ones, which wait so that fixed costs are paid once for many."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.familiar import Familiar

# In elements: the largest batch that waits, and how much may wait in all. Copying a larger batch would cost more than
# it saves. An accelerator copies quickly and launches slowly.
CPU_BATCH, CPU_TOTAL = 2**18, 2**20
DEVICE_BATCH, DEVICE_TOTAL = 2**21, 2**24
MOST_BATCHES = 256

type Tensors = tuple[Tensor, Tensor, Tensor | None]


def is_small(batch: Batch) -> bool:
    """Whether a batch should wait. A label counts as two predictions, since it usually takes twice the bytes."""
    return batch.size + 2 * batch.target.numel() <= (CPU_BATCH if batch.preds.is_cpu else DEVICE_BATCH)


def _joined(tensors: tuple[Any, ...]) -> Any:
    if tensors[0] is None or len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors, out=tensors[0].new_empty(0))  # without `out`, autocast refuses the other half type


class PartialSums(NamedTuple):
    """A large batch, summed as far as a few small tensors of its own. The rest takes many launches and little work."""

    kind: Hashable  # those of one kind can be joined along axis 0
    tensors: tuple[Tensor, ...]
    finish: Callable[..., Any]  # returns the state of such tensors


class Shelf:
    """Room for a full backlog of CPU inputs of one form, in which they lie joined already.

    It is used again and again, since freed copies would go back to the system and have to be paged in anew.
    """

    def __init__(self, familiar: Familiar, tensors: Tensors) -> None:
        self._familiar, capacity = familiar, min(MOST_BATCHES, -(-CPU_TOTAL // familiar.size))
        with torch.inference_mode(False):  # or they would be read-only outside it
            self._stacks = [
                None if one is None else torch.empty(capacity, *one.shape, dtype=one.dtype, device="cpu")
                for one in tensors
            ]
        self._views: list[Any] = []  # of the stacks, for each index that has been used

    def put(self, index: int, preds: Tensor, target: Tensor, weight: Tensor | None) -> None:
        """Copy an input to an index. They must be filled in order."""
        if index == len(self._views):
            self._views.append([None if stack is None else stack[index] for stack in self._stacks])
        for_preds, for_target, for_weight = self._views[index]
        for_preds.copy_(preds)
        for_target.copy_(target)
        if weight is not None:
            for_weight.copy_(weight)

    def joined(self, filled: int) -> Batch:
        """Return the first few inputs as one batch."""
        tensors: Any = (None if stack is None else stack[:filled].flatten(0, 1) for stack in self._stacks)
        return self._familiar.batch(*tensors)


class Backlog:
    """Private copies of batches, since the caller may reuse its buffers. Those that can be joined are kept together."""

    def __init__(self) -> None:
        # For each kind: how to make a batch or a state from its tensors, and the tensors of each that waits.
        self._waiting: dict[Hashable, tuple[Callable[..., Any], list[tuple[Any, ...]]]] = {}
        self._shelved: dict[Shelf, int] = {}  # how many inputs each holds
        self.size = self.batches = 0
        self.full = False

    def __bool__(self) -> bool:
        return self.batches > 0

    def put(self, batch: Batch) -> Batch:
        """Keep a copy of a batch, and return that copy."""
        copy = batch.map(Tensor.clone)
        coding, preds, target, weight, cluster = copy
        weights = None if weight is None else (weight.dtype, weight.shape[1])
        kind = coding, preds.shape[1:], preds.dtype, target.dtype, weights, cluster is None
        self._keep(kind, functools.partial(Batch, coding), copy[1:], copy.size, preds.is_cpu)
        return copy

    def put_familiar(self, familiar: Familiar, tensors: Tensors, shelf: Shelf | None) -> None:
        """Keep copies of an input as it was given, to be viewed as a batch only once it is joined."""
        preds, target, weight = tensors
        if familiar.has_graph:
            preds, target, weight = preds.detach(), target.detach(), None if weight is None else weight.detach()
        if shelf is None:
            copies = preds.clone(), target.clone(), None if weight is None else weight.clone()
            self._keep(familiar, familiar.batch, copies, familiar.size, familiar.is_cpu)
        else:
            filled = self._shelved.get(shelf, 0)
            shelf.put(filled, preds, target, weight)
            self._shelved[shelf] = filled + 1
            self._count(familiar.size, is_cpu=True)

    def put_partial(self, sums: PartialSums) -> None:
        """Keep some partial sums."""
        size = sum(tensor.numel() for tensor in sums.tensors)
        self._keep(sums.kind, sums.finish, sums.tensors, size, sums.tensors[0].is_cpu)

    def drain(self) -> Iterator[Any]:
        """Yield what waits, joined: batches, and the states of partial sums.

        Each is forgotten only once the caller has come back, so an error loses none.
        """
        for kind, (make, entries) in list(self._waiting.items()):
            yield make(*map(_joined, zip(*entries, strict=True)))
            del self._waiting[kind]
        for shelf, filled in list(self._shelved.items()):
            yield shelf.joined(filled)
            del self._shelved[shelf]
        self.size = self.batches = 0
        self.full = False

    def _keep(
        self, kind: Hashable, make: Callable[..., Any], tensors: tuple[Any, ...], size: int, is_cpu: bool
    ) -> None:
        if kind not in self._waiting:
            self._waiting[kind] = make, []
        self._waiting[kind][1].append(tensors)
        self._count(size, is_cpu)

    def _count(self, size: int, is_cpu: bool) -> None:
        self.size += size
        self.batches += 1
        self.full = self.batches >= MOST_BATCHES or self.size >= (CPU_TOTAL if is_cpu else DEVICE_TOTAL)
