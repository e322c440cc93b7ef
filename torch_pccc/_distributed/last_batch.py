"""Fetching a loader's last batch again, without its repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from torch_pccc._distributed.labels_in_batch import Path, tensors_in
from torch_pccc._distributed.randomness import restoring_random_states, twin_of


class Collation(NamedTuple):
    """Whether a `collate_fn` puts a batch's last samples somewhere else than at its end."""

    moves_samples: bool = False
    has_uneven_shares: bool = False  # it flattens them, and the repeats do not get their even share of the rows


@runtime_checkable
class _Movable(Protocol):
    def to(self, *args: Any, **kwargs: Any) -> Any: ...


class _Recorder:
    """Stands in for a sampler and remembers its last item. Drawing again could give another order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.last_indices = sampler, None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_sampler"], name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for self.last_indices in self._sampler:  # noqa: B020
            yield self.last_indices


class LastBatch:
    """The last batch of one pass over a loader."""

    def __init__(self, loader: Any) -> None:
        # Fabric and Accelerate wrap a `DataLoader`, and only add a move to the device.
        self._loader = getattr(loader, "base_dataloader", getattr(loader, "_dataloader", loader))
        self.can_be_fetched = isinstance(self._loader, DataLoader)
        self._source = "sampler" if getattr(self._loader, "batch_sampler", None) is None else "batch_sampler"
        self._recorder = _Recorder(getattr(self._loader, self._source, None))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Make an iterator that starts inside this block note its indices. The loader is then left as it was."""
        if not self.can_be_fetched:
            yield
            return
        original = getattr(self._loader, self._source)
        self._draw_from(self._recorder)
        try:
            yield
        finally:
            self._draw_from(original)

    def without(self, repeats: int, full_batch: Any) -> Any:
        """Return the last batch without its last samples, on the device of the full one."""
        batch = next(iter(self._loader_of(self._indices[:-repeats])))
        devices = {tensor.device for _, tensor in tensors_in(full_batch) if not tensor.is_cpu}
        for device in devices:
            batch = apply_to_collection(batch, _Movable, lambda part, device=device: part.to(device))
        return batch

    def collation(self, repeats: int, row_paths: set[Path]) -> Collation:
        """Collate the last batch with and without its repeats, and compare the two.

        `row_paths` lead to the tensors that have had an entry for each row of an update.
        """
        if not self.can_be_fetched or self._source == "sampler" or self._loader.collate_fn is default_collate:
            return Collation()
        probe = _Probe(self._loader.collate_fn, repeats, row_paths)
        loader = self._loader_of(self._indices, collate_fn=probe, pin_memory=False)
        with restoring_random_states():
            return Collation(*next(DataLoader.__iter__(loader)))

    @property
    def _indices(self) -> list[Any]:
        return list(self._recorder.last_indices or ())

    def _draw_from(self, sampler: Any) -> None:
        vars(self._loader)[self._source] = sampler  # a DataLoader refuses to have it set
        if self._loader._iterator is not None:  # persistent workers keep theirs
            self._loader._iterator._index_sampler = sampler

    def _loader_of(self, indices: list[Any], **changes: Any) -> Any:
        """Return a loader of one batch. It uses a worker if the original does, since the data set may need one."""
        loader = twin_of(self._loader)
        workers = {"num_workers": min(1, loader.num_workers), "persistent_workers": False, "_iterator": None}
        vars(loader).update({self._source: [indices], "generator": torch.Generator(), **workers, **changes})
        return loader


class _Probe(NamedTuple):
    """A `collate_fn` that returns the `Collation` of another."""

    collate: Callable[[Any], Any]
    repeats: int
    row_paths: set[Path]

    def __call__(self, samples: Any) -> Collation:
        try:
            full, again, short = (
                dict(tensors_in(self.collate(apply_to_collection(list(part), Tensor, Tensor.clone))))
                for part in (samples, samples, samples[: -self.repeats])
            )
        except Exception:  # a `collate_fn` that needs full batches must still work for a step that keeps them
            return Collation()
        size, moves, uneven = len(samples), False, False
        for path in full.keys() & again.keys() & short.keys():
            whole, start = full[path], short[path]
            is_random = whole.shape != again[path].shape or not _same(whole, again[path])
            in_proportion = len(start) * size == len(whole) * (size - self.repeats)
            describes_the_batch = whole.shape == start.shape and len(full) == len(short) and len(whole) % size
            if not (is_random or describes_the_batch or (whole.shape == start.shape and _same(whole, start))):
                moves |= not _starts(start, whole) or (len(whole) == size and not in_proportion)
                uneven |= (len(whole) % size == 0 or path in self.row_paths) and not in_proportion
        return Collation(moves, uneven)


def _starts(start: Tensor, whole: Tensor) -> bool:
    """Whether one tensor is the start of another, which may be padded further on either side."""
    if start.ndim != whole.ndim or any(a > b for a, b in zip(start.shape, whole.shape, strict=True)):
        return False
    rows = whole[: len(start)]
    left = rows[(slice(None), *(slice(length) for length in start.shape[1:]))]
    right = rows[
        (
            slice(None),
            *(slice(full - length, None) for length, full in zip(start.shape[1:], whole.shape[1:], strict=True)),
        )
    ]
    return _same(start, left) or _same(start, right)


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
