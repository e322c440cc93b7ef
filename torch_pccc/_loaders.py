"""Where a distributed loader's repeats are, read from its samplers without iterating them."""

from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler


class Layout(NamedTuple):
    """One rank's batches from a padded loader. Any repeats are the last rows of the last batch."""

    batches: int
    batch_size: int
    last_size: int
    repeats: int

    @property
    def rows(self) -> int:
        """The number of rows, with the repeats."""
        return (self.batches - 1) * self.batch_size + self.last_size


UNKNOWN = Layout(0, 0, 0, 0)
"""The loader is padded, but there is no telling where."""


def layout_of(loader: Any) -> Layout | None:
    """Return this rank's layout, or None if no rank gets a repeat.

    Loaders are told by their attributes, since Fabric's and Accelerate's are wrappers.
    """
    batcher = getattr(loader, "batch_sampler", None)
    if batcher is None:  # without automatic batching, each of the sampler's items is a batch
        batcher = getattr(loader, "sampler", None)
    layout = None
    for sampler in _nested(batcher):
        if _named(sampler, "BatchSamplerShard"):
            layout = _accelerate(sampler, len(loader))
        elif all(hasattr(sampler, name) for name in ("num_replicas", "rank", "total_size")):
            layout = _distributed(sampler, batcher)
        else:
            continue
        break
    return UNKNOWN if layout and not getattr(loader, "in_order", True) else layout


def deals_out_a_stream(loader: Any) -> bool:
    """Whether Accelerate pads this loader as it goes, from data of no known length."""
    return _named(loader, "DataLoaderDispatcher") or _named(getattr(loader, "dataset", None), "IterableDatasetShard")


def _named(thing: object, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("accelerate.") for base in type(thing).__mro__)


def _nested(sampler: Any, depth: int = 3) -> Iterator[Any]:
    """Yield a sampler and whatever it may draw from."""
    yield sampler
    if depth:
        for inner in getattr(sampler, "__dict__", {}).values():
            if hasattr(type(inner), "__iter__"):
                yield from _nested(inner, depth - 1)


def _iterates_as(sampler: object, *names: str) -> bool:
    """Whether `__iter__` is that of one of PyTorch's or Lightning's classes."""
    method = getattr(type(sampler), "__iter__", None)
    stock = getattr(method, "__module__", "").startswith(("torch.", "lightning"))
    return stock and getattr(method, "__qualname__", "").removesuffix(".__iter__") in names


def _distributed(sampler: Any, batcher: Any) -> Layout | None:
    if not _iterates_as(sampler, "DistributedSampler", "DistributedSamplerWrapper"):
        return _custom(sampler)
    rows, size = sampler.num_samples, len(sampler.dataset)
    if sampler.total_size <= size:
        return None
    if batcher is sampler:
        batch_size = 1
    elif _iterates_as(batcher, BatchSampler.__name__) and batcher.sampler is sampler:
        batch_size = batcher.batch_size
        if batcher.drop_last and rows % batch_size:  # the repeat goes with the short batch
            return None
    else:
        return UNKNOWN
    batches = -(-rows // batch_size)
    own = len(range(sampler.rank, size, sampler.num_replicas))
    return Layout(batches, batch_size, rows - (batches - 1) * batch_size, rows - own)


def _custom(sampler: Any) -> Layout | None:
    """A custom sampler may deal rows in any order. Only its length can show that it adds none."""
    dataset = getattr(sampler, "dataset", None)
    if not isinstance(dataset, Sized) or not hasattr(sampler, "__len__"):
        return None
    own = len(range(sampler.rank, len(dataset), sampler.num_replicas))
    return UNKNOWN if len(sampler) > own and sampler.total_size > len(dataset) else None


def _accelerate(shard: Any, batches: int) -> Layout | None:
    """Accelerate fills the last round of batches with the first rows of the epoch."""
    inner, ranks = shard.batch_sampler, shard.num_processes
    if shard.drop_last or not shard.even_batches:
        return None
    if not _iterates_as(inner, BatchSampler.__name__):
        return UNKNOWN
    size = inner.batch_size // ranks if shard.split_batches else inner.batch_size
    remainder = len(inner.sampler) % (size * ranks)
    real = min(size, max(0, remainder - shard.process_index * size))
    return Layout(batches, size, size, size - real) if remainder else None
