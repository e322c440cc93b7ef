"""The record of the current batch's repeats, and leaving them out."""

import itertools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch_pccc._inputs import Batch
from torch_pccc._loaders import UNKNOWN, Layout, deals_out_a_stream, layout_of

T = TypeVar("T")

serial = itertools.count().__next__
"""Numbers metrics and the ends of loops, in the order that they happen."""


@dataclass(eq=False)
class _Loop:
    """A pass over a loader."""

    layout: Layout | None
    index: int = 0  # of the batch in hand
    ended: int | None = None
    readers: set[int] = field(default_factory=set)  # the metrics that were updated in it


# The last is the loop whose batch is in hand, or one that has ended and whose rows may yet come.
_loops: ContextVar[tuple[_Loop, ...]] = ContextVar("torch_pccc_padding", default=())


def enter(layout: Layout | None, index: int = 0) -> None:
    """Record that a Trainer has batch `index` of a loader with this layout in hand."""
    _loops.set(() if layout is None else (_Loop(layout, index),))


def forget_ended_loop() -> None:
    """Stop expecting the rows of a finished loop."""
    if loops := _loops.get():
        _loops.set(tuple(loop for loop in loops if loop.ended is None))


def _repeats(rows: int, metric: int) -> int | None:
    """Return how many of the last rows given to a metric are repeats, or None if there is no telling."""
    loops = _loops.get()
    if not loops or (layout := loops[-1].layout) is None:
        return 0
    loop = loops[-1]
    if loop.ended is not None:
        return None if rows and _comes_late(loop, layout, rows, metric) else 0
    loop.readers.add(metric)
    size, repeats = (layout.last_size, layout.repeats) if loop.index == layout.batches - 1 else (layout.batch_size, 0)
    # Rows flattened batch-first come in equal shares. Any other count means that some were filtered.
    if rows and (not size or rows % size):
        return None
    return rows and rows // size * repeats


def _comes_late(loop: _Loop, layout: Layout, rows: int, metric: int) -> bool:
    """Whether these look like the rows of a padded loop that has ended."""
    if metric in loop.readers:
        return False
    if loop.ended is not None and metric > loop.ended:  # made since, perhaps for something else
        return rows == layout.rows
    return not loop.readers or (layout is not UNKNOWN and rows % layout.rows == 0)


def counts_whole(preds: Any, metric: int) -> bool:
    """Whether it is plain from the length of `preds` that no row is a repeat."""
    return not _loops.get() or (getattr(preds, "ndim", 0) > 0 and _repeats(preds.shape[0], metric) == 0)


def drop_repeats(batch: Batch, metric: int) -> tuple[Batch, bool]:
    """Return the batch without the sampler's repeats, and whether they could be located."""
    rows = batch.preds.shape[0]
    repeats = _repeats(rows, metric)
    return batch.narrow(0, 0, rows - repeats) if repeats else batch, repeats is not None


class _Unpadded(Generic[T]):
    def __init__(self, loader: Iterable[T]) -> None:
        self.loader: Any = loader

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # not yet set while unpickling
            raise AttributeError(name)
        return getattr(self.loader, name)  # so that `sampler.set_epoch`, and a Trainer, still find the sampler

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[T]:
        loop = _Loop(layout_of(self.loader))
        try:
            for index, batch in enumerate(self.loader):
                forget_ended_loop()
                loop.index, loops = index, _loops.get()
                for other in loops[loops.index(loop) + 1 :] if loop in loops else ():
                    if other.layout != loop.layout:  # zipped: a metric's rows could be from either
                        other.layout = loop.layout = UNKNOWN
                _loops.set((*(other for other in loops if other is not loop), loop))
                yield batch
            loop.ended = serial()
        finally:
            others = tuple(other for other in _loops.get() if other is not loop)
            _loops.set(others or ((loop,) if loop.ended is not None and loop.layout else ()))


def without_padding(loader: Iterable[T]) -> Iterable[T]:
    """Iterate this in place of an evaluation loader under torchrun, Fabric or Accelerate.

    Distributed loaders repeat rows so that all ranks get equally many. The batches come through
    unchanged, so the ranks stay in step, but metrics updated inside the loop leave the repeats out.
    A Lightning `Trainer` needs none of this.

    Args:
        loader: The loader itself. Put progress bars and `enumerate` around the result.

    Raises:
        TypeError: If `loader` is an iterator or a progress bar, which hides the sampler.
        ValueError: If Accelerate pads the loader in a way that cannot be followed.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader, DistributedSampler
        >>> from torch_pccc import BrierScore
        >>> rows = [(0.9, 1), (0.2, 0), (0.7, 0)]
        >>> sampler = DistributedSampler(rows, num_replicas=2, rank=1, shuffle=False)
        >>> list(sampler)
        [1, 0]
        >>> metric = BrierScore("binary")
        >>> for preds, target in without_padding(DataLoader(rows, 2, sampler=sampler)):
        ...     metric.update(preds, target)
        >>> metric.summary().count
        1
    """
    if isinstance(loader, Iterator) or hasattr(type(loader), "format_meter"):
        raise TypeError(
            f"`without_padding` needs the loader itself to find its sampler, got {type(loader).__name__}. "
            "Wrap the other way round, as in `tqdm(without_padding(loader))`."
        )
    if deals_out_a_stream(loader):
        raise ValueError(
            "Accelerate pads dispatched and iterable loaders as it goes, so their repeats cannot be located. "
            "Prepare a map-style data set with `dispatch_batches=False`."
        )
    return _Unpadded(loader)
