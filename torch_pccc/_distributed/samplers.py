"""How a loader deals out its rows, read from its samplers."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_pccc._distributed.collectives import place
from torch_pccc._distributed.randomness import restoring_random_states, twin_of

_NEVER_PADDING = (
    "SequentialSampler",
    "RandomSampler",
    "UnrepeatedDistributedSampler",
    "UnrepeatedDistributedSamplerWrapper",
)


class Layout(NamedTuple):
    """One rank's batches from a loader. Any repeats are the last samples of the last batch."""

    collates: bool = False  # whether the loader makes batches out of samples
    batch_size: int | None = None
    batches: int | None = None
    last_size: int | None = None
    repeats: int = 0
    located: bool = True  # false if there are repeats, and no telling where
    rank: int = 0
    ranks: int = 1
    real_in_last_round: int = 0  # the samples in all ranks' last batches that are no repeats
    originals: int = 0  # how many of the first samples are repeated, on any rank
    surplus: int = 0  # samples beyond an even share, from a sampler that cannot be followed
    is_provisional: bool = False  # a custom sampler may have repeats, but has not been run to find them

    @property
    def has_repeats(self) -> bool:
        """Whether this rank gets a repeat."""
        return self.repeats > 0 or not self.located

    @property
    def may_have_repeats(self) -> bool:
        """Whether this rank gets a repeat, or only running its sampler would tell."""
        return self.has_repeats or self.is_provisional

    def unlocated(self) -> "Layout":
        """Return the layout for a loop in which any repeats cannot be followed."""
        return self._replace(repeats=0, originals=0, located=not self.has_repeats)

    def as_trained(self) -> "Layout":
        """Return the layout for a loop whose repeats count."""
        return self._replace(repeats=0, originals=0, located=True, surplus=0, is_provisional=False)


def layout_of(loader: Any, may_run_sampler: bool = True) -> Layout:
    """Return this rank's layout. Loaders are told by their attributes, since Fabric's and Accelerate's are wrappers."""
    batcher = getattr(loader, "batch_sampler", None)
    collates = batcher is not None
    if batcher is None:  # without automatic batching, each of the sampler's items is a batch
        batcher = getattr(loader, "sampler", None)
    batcher = _attribute(batcher, "_batch_sampler", batcher)  # Lightning wraps it to predict
    shard = next((sampler for sampler in _nested(batcher) if _is_accelerates(sampler, "BatchSamplerShard")), None)
    if shard is not None:
        layout = _dealt_by_accelerate(shard, len(loader))
    else:
        layout = _dealt_by_sampler(batcher, collates, getattr(loader, "dataset", None), may_run_sampler)
    keeps_the_batches = layout.batches is None or _length(loader) in (None, layout.batches)
    return layout if keeps_the_batches and getattr(loader, "in_order", True) else layout.unlocated()


def deals_out_a_stream(loader: Any) -> bool:
    """Whether Accelerate pads this loader as it goes, from data of no known length."""
    return _is_accelerates(loader, "DataLoaderDispatcher") or shards_a_stream(loader)


def shards_a_stream(loader: Any) -> bool:
    """Whether each rank reads the whole of this loader's iterable data set, and Accelerate picks out its share."""
    return _is_accelerates(getattr(loader, "dataset", None), "IterableDatasetShard")


def _dealt_by_sampler(batcher: Any, collates: bool, dataset: Any, may_run_sampler: bool) -> Layout:
    stock = _iterates_as(batcher, "BatchSampler")
    # The sampler whose indices are batched in the order that they come.
    source = batcher.sampler if stock else None if collates else batcher
    sampler = next((sampler for sampler in _nested(batcher) if _deals_to_ranks(sampler)), source)
    layout = Layout(collates or stock, batcher.batch_size if stock else None)
    layout = _with_repeats(layout, sampler, dataset, may_run_sampler)
    size, rows = layout.batch_size or 1, _length(source)
    if sampler is not source or rows is None:
        return layout.unlocated()
    if stock and batcher.drop_last and rows % size:  # any repeat goes with the short batch
        layout = layout._replace(repeats=max(0, layout.repeats - rows % size), originals=0, surplus=0)
        rows -= rows % size
    batches = -(-rows // size)
    last_size = rows - (batches - 1) * size
    real = layout.real_in_last_round - (batches - 1) * size * layout.ranks
    layout = layout._replace(batch_size=size, batches=batches, last_size=last_size, real_in_last_round=real)
    return layout if layout.repeats <= last_size else layout.unlocated()


def _with_repeats(layout: Layout, sampler: Any, dataset: Any, may_run_sampler: bool) -> Layout:
    """Add what the sampler alone shows. `real_in_last_round` is that of all rounds, until the batches are known."""
    rank, ranks = _attribute(sampler, "rank", place()[0]), _attribute(sampler, "num_replicas", place()[1])
    share, size = _length(sampler), _length(_attribute(sampler, "dataset", dataset))
    if share is None or size is None or not (isinstance(rank, int) and isinstance(ranks, int) and ranks > 1):
        return layout._replace(rank=place()[0], ranks=place()[1])
    beyond_share = share - len(range(rank, size, ranks))
    layout = layout._replace(rank=rank, ranks=ranks, real_in_last_round=size)
    if _iterates_as(sampler, "DistributedSampler", "DistributedSamplerWrapper"):
        return layout._replace(repeats=max(0, beyond_share), originals=int(rank < share * ranks - size))
    deals_a_share = abs(beyond_share) <= max(ranks, layout.batch_size or 1) and share != size
    if not deals_a_share or share * ranks == size or _iterates_as(sampler, *_NEVER_PADDING):
        return layout
    if not may_run_sampler:
        return layout._replace(is_provisional=True)
    dealt = _dealt_to_each_rank(sampler, ranks, size)
    if dealt is None or len(set(itertools.chain(*dealt))) != size:  # the sampler knows its rank in some other way
        return layout._replace(surplus=beyond_share)
    is_repeat, counts = _which_came_before(dealt, rank), Counter(itertools.chain(*dealt))
    repeats = sum(is_repeat)
    if not all(is_repeat[len(is_repeat) - repeats :]):
        return layout._replace(located=False)
    real = dealt[rank][: len(is_repeat) - repeats]
    originals = sum(1 for _ in itertools.takewhile(lambda index: counts[index] == 2, real[: layout.batch_size]))
    return layout._replace(repeats=repeats, originals=originals)


def _dealt_to_each_rank(sampler: Any, ranks: int, size: int) -> list[list[int]] | None:
    """Run a custom sampler as each rank would, if it has a `rank` to set, yields indices and comes to an end."""
    if "rank" not in getattr(sampler, "__dict__", {}):
        return None
    dealt = []
    for rank in range(ranks):
        try:
            twin = twin_of(sampler)
            twin.rank = rank
            with restoring_random_states():
                indices = list(itertools.islice(twin, 2 * size + 1))
        except Exception:  # it keeps more of its rank, such as its length, and has noticed that they disagree
            return None
        if len(indices) > 2 * size or not all(hasattr(index, "__index__") for index in indices):
            return None
        dealt.append(list(map(int, indices)))
    return dealt


def _which_came_before(dealt: list[list[int]], rank: int) -> list[bool]:
    """Return, for each of one rank's indices, whether it was dealt out earlier, as the ranks take turns."""
    seen: set[int | None] = set()
    is_repeat = []
    for round_ in itertools.zip_longest(*dealt):
        if round_[rank] is not None:
            is_repeat.append(round_[rank] in seen or round_[rank] in round_[:rank])
        seen.update(round_)
    return is_repeat


def _dealt_by_accelerate(shard: Any, batches: int) -> Layout:
    """Accelerate fills the last round of batches with the first rows of the epoch."""
    inner, ranks, rank = shard.batch_sampler, shard.num_processes, shard.process_index
    pads = shard.even_batches and not shard.drop_last
    if not _iterates_as(inner, "BatchSampler"):
        return Layout(True, located=not pads, rank=rank, ranks=ranks)
    size = inner.batch_size // ranks if shard.split_batches else inner.batch_size
    if not pads:
        return Layout(True, size, rank=rank, ranks=ranks)
    real = len(inner.sampler) % (size * ranks) or size * ranks
    repeats = size - min(size, max(0, real - rank * size))
    # With less than one round of data the first rows come round several times, and are not followed.
    originals = min(size, max(0, size * ranks - real - rank * size)) if batches > 1 else 0
    return Layout(True, size, batches, size, repeats, True, rank, ranks, real, originals)


def _deals_to_ranks(sampler: object) -> bool:
    return all(_attribute(sampler, name, None) is not None for name in ("num_replicas", "rank"))


def _attribute(thing: object, name: str, default: Any) -> Any:
    try:
        return getattr(thing, name)
    except Exception:  # a sampler may hold anything, such as a configuration that raises `KeyError`
        return default


def _length(thing: Any) -> int | None:
    try:
        return len(thing)
    except TypeError, NotImplementedError:
        return None


def _is_accelerates(thing: object, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("accelerate.") for base in type(thing).__mro__)


def _nested(sampler: Any, depth: int = 3) -> Iterator[Any]:
    """Yield a sampler and whatever it may draw from."""
    yield sampler
    if depth:
        for inner in _attribute(sampler, "__dict__", {}).values():
            if hasattr(type(inner), "__iter__"):
                yield from _nested(inner, depth - 1)


def _iterates_as(sampler: object, *names: str) -> bool:
    """Whether `__iter__` is that of one of PyTorch's or Lightning's classes."""
    method = getattr(type(sampler), "__iter__", None)
    stock = (getattr(method, "__module__", None) or "").startswith(("torch.", "lightning", "pytorch_lightning"))
    return stock and getattr(method, "__qualname__", "").removesuffix(".__iter__") in names
