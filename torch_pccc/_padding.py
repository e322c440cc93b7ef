"""The record of the current batch's repeats, and leaving them out."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from torch_pccc._inputs import Batch
from torch_pccc._loaders import UNKNOWN, Layout, deals_out_a_stream, layout_of

T = TypeVar("T")


class Step(NamedTuple):
    """The batch in hand: its size as loaded (0 if unknown) and how many of its last rows are repeats."""

    size: int
    repeats: int


class Ended(NamedTuple):
    """A padded loop of `rows` rows has ended, and no metric was updated in it."""

    rows: int


class _Record:
    __slots__ = ("now", "read")

    def __init__(self, now: Step | Ended) -> None:
        self.now, self.read = now, False


_current: ContextVar[_Record | None] = ContextVar("torch_pccc_padding", default=None)


def enter(layout: Layout | None, index: int = 0) -> None:
    """Record that batch `index` of a loader with this layout is in hand."""
    if layout is None:
        _current.set(None)
    elif index == layout.batches - 1:
        _current.set(_Record(Step(layout.last_size, layout.repeats)))
    else:
        _current.set(_Record(Step(layout.batch_size, 0)))


def forget_ended_loop() -> None:
    """Stop expecting the rows of a finished loop."""
    record = _current.get()
    if record is not None and isinstance(record.now, Ended):
        _current.set(None)


def counts_whole(preds: Any) -> bool:
    """Whether it is plain from the length of `preds` that no row is a repeat."""
    record = _current.get()
    if record is None:
        return True
    record.read, now = True, record.now
    rows = next(iter(getattr(preds, "shape", ())), 0)
    return isinstance(now, Step) and not now.repeats and now.size > 0 and rows > 0 and rows % now.size == 0


def drop_repeats(batch: Batch) -> tuple[Batch, bool]:
    """Return the batch without the sampler's repeats, and whether they could be located."""
    record = _current.get()
    if record is None:
        return batch, True
    record.read = True
    now, rows = record.now, len(batch.preds)
    if not rows:
        return batch, True
    if isinstance(now, Ended):
        return batch, rows % now.rows != 0
    # Rows flattened batch-first come in equal shares. Any other count means that some were filtered.
    if not now.size or rows % now.size:
        return batch, False
    return batch.narrow(0, 0, rows - rows // now.size * now.repeats) if now.repeats else batch, True


class _Unpadded(Generic[T]):
    def __init__(self, loader: Iterable[T]) -> None:
        self.loader: Any = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[T]:
        forget_ended_loop()
        layout, after, read = layout_of(self.loader), _current.get(), False
        try:
            for index, batch in enumerate(self.loader):
                enter(layout, index)
                record = _current.get()
                yield batch
                read |= record is None or record.read
            if layout is not None and not read:
                after = after or _Record(Ended(1 if layout is UNKNOWN else layout.rows))
        finally:
            _current.set(after)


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
