"""Locating the repeats. Each rank's loader is built in one process, so that many layouts can be tried."""

import itertools

import pytest
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchmetrics import MetricCollection
from tqdm import tqdm

from torch_pccc import BrierScore, Concordance, without_padding


def counted(loaders, change=lambda rows: rows, **options):
    """Return the ids of the rows that a metric counts over all ranks, with any duplicates."""
    total = Concordance(**options)
    for loader in loaders:
        for rows in without_padding(loader):
            rows = change(torch.as_tensor(rows))
            total.update(rows, torch.ones_like(rows))
    record = total.summary()
    _, share, ids = record.roc()
    return sorted(ids[1:].repeat_interleave((share.diff() * record.count).round().long()).long().tolist())


def loaders_of(size, ranks, batch_size=2, sampler=DistributedSampler, shuffle=False, **options):
    samplers = (sampler(range(size), ranks, rank, shuffle=shuffle) for rank in range(ranks))
    return [DataLoader(range(size), batch_size, sampler=one, **options) for one in samplers]


@pytest.mark.parametrize("sampler", [DistributedSampler, DistributedSamplerWrapper])
@pytest.mark.parametrize("batch_size", [None, 1, 2, 3, 50])
def test_every_row_counts_once(sampler, batch_size):
    for size, ranks, shuffle in itertools.product(range(1, 14), range(1, 6), [False, True]):
        assert counted(loaders_of(size, ranks, batch_size, sampler, shuffle)) == list(range(size))


def test_a_batch_sampler_given_as_the_sampler():
    batchers = [BatchSampler(DistributedSampler(range(7), 3, rank), 2, False) for rank in range(3)]
    assert counted(DataLoader(torch.arange(7), None, sampler=batcher) for batcher in batchers) == list(range(7))


def test_dropping_the_last_batch_or_rows():
    assert counted(loaders_of(7, 2, batch_size=2, drop_last=True)) == list(range(7))
    assert counted(loaders_of(7, 2, batch_size=3, drop_last=True)) == list(range(6))
    samplers = [DistributedSampler(range(7), 2, rank, shuffle=False, drop_last=True) for rank in range(2)]
    assert counted(DataLoader(range(7), 2, sampler=sampler) for sampler in samplers) == list(range(6))


def test_flattened_rows_lose_the_last_rows_share():
    lengths = itertools.cycle([3, 5, 2])
    ids = counted(loaders_of(7, 3), lambda rows: (100 * rows[:, None] + torch.arange(next(lengths))).flatten())
    assert len(ids) == len(set(ids)) == 2 * 3 + 5 + 2 * 2 + 2 * 5
    assert counted(loaders_of(7, 3), lambda rows: rows.repeat_interleave(2)) == sorted([*range(7)] * 2)


def test_drop_padding_false_counts_every_row():
    assert counted(loaders_of(4, 3), drop_padding=False) == [0, 0, 1, 1, 2, 3]


class Buckets:
    def __init__(self, sampler):
        self.source = sampler

    def __iter__(self):
        yield sorted(self.source)


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Rotated(DistributedSampler):
    """Its repeats come in the middle, so no last batch holds them."""

    def __iter__(self):
        *others, last = super().__iter__()
        return iter([others[0], last, *others[1:]])


class Lookalike:
    """Pads as DistributedSampler does, without being one."""

    def __init__(self, dataset, num_replicas, rank, shuffle):
        self.dataset, self.num_replicas, self.rank, self.total_size = dataset, num_replicas, rank, 8

    def __iter__(self):
        return (index % 7 for index in range(self.rank, 8, 2))

    def __len__(self):
        return 4


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self):
        return len(list(iter(self)))


def test_repeats_that_cannot_be_located_are_refused():
    bucketed = [DataLoader(range(7), batch_sampler=Buckets(DistributedSampler(range(7), 2, rank))) for rank in range(2)]
    for attempt in (
        lambda: counted(loaders_of(7, 2, batch_size=4), lambda rows: rows[rows != 3]),
        lambda: counted(bucketed),
        lambda: counted(loaders_of(10, 3, sampler=Rotated)),
        lambda: counted(loaders_of(7, 2, in_order=False)),
    ):
        with pytest.raises(ValueError, match=r"could not be located.*drop_padding=False"):
            attempt()


def test_a_sampler_that_only_looks_alike_is_followed_too():
    assert counted(loaders_of(7, 2, sampler=Lookalike)) == list(range(7))
    assert counted(loaders_of(7, 2, sampler=Reversed)) == list(range(7))


@pytest.mark.parametrize("persistent_workers", [False, True])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_short_batch_has_the_indices_that_were_drawn_even_if_they_cannot_be_drawn_again(persistent_workers):
    wrapped = DistributedSamplerWrapper(RandomSampler(range(23)), 2, 1, shuffle=False)
    options = {"num_workers": 1, "persistent_workers": True} if persistent_workers else {}
    loader = DataLoader(range(23), 4, sampler=wrapped, **options)
    for _ in range(3):
        rows = torch.cat(list(without_padding(loader)))  # no metric is updated, so the last batch is short
        assert len(rows) == len(rows.unique()) == 11
    assert type(loader.batch_sampler) is BatchSampler


def test_a_random_collate_or_data_set_is_no_sign_of_reordering():
    def noisy(rows):
        return torch.rand(len(rows)), torch.tensor(rows) % 2

    metric, sizes = BrierScore("binary"), []
    for batch in without_padding(loaders_of(23, 2, batch_size=4, collate_fn=noisy)[1]):
        metric.update(batch[0], 1 - batch[1])
        sizes.append(len(batch[0]))
    assert (sizes, metric.summary().count) == ([4, 4, 4], 11)


@pytest.mark.parametrize("last_sizes", [(6, 4, 3), (6, 4, 2), (2, 4, 3), (1, 1, 2), (1, 1, 1)])
def test_graphs_whose_earlier_batches_happened_to_divide_evenly(last_sizes):
    """Rank 1 gets the odd samples and then sample 0 again. Its first batch has 12 nodes, as if 4 of each graph."""
    nodes = dict(zip([1, 3, 5, 7, 9, 0], [3, 5, 4, *last_sizes], strict=True))

    def joined(samples):
        return torch.cat([torch.full((nodes[sample],), sample % 2) for sample in samples])

    metric = BrierScore("binary")
    for labels in without_padding(loaders_of(11, 2, batch_size=3, collate_fn=joined)[1]):
        metric.update(labels / 2, labels)
    record = metric.summary()
    assert (record.count, record.brier) == (12 + sum(last_sizes[:2]), 0.25)


def test_a_flattening_step_keeps_its_batches_beside_tensors_of_other_lengths():
    def with_offsets(samples):
        labels = (torch.tensor(samples) % 2)[:, None].repeat(1, 6)
        return {"labels": labels, "offsets": 6 * torch.arange(len(samples) + 1), "words": torch.ones(sum(samples) + 1)}

    metric, sizes = BrierScore("binary"), []
    for batch in without_padding(loaders_of(11, 2, batch_size=3, collate_fn=with_offsets)[1]):
        metric.update(batch["labels"].flatten() / 2, batch["labels"].flatten())
        sizes.append(len(batch["labels"]))
    assert (sizes, metric.summary().count, metric.summary().brier) == ([3, 3], 30, 0.25)


def test_nothing_is_refused_where_there_are_no_repeats():
    assert counted(loaders_of(8, 2), lambda rows: rows[rows != 2]) == [0, 1, 3, 4, 5, 6, 7]
    assert counted(loaders_of(8, 2, sampler=Reversed)) == list(range(8))
    assert counted(loaders_of(7, 2, sampler=Unpadded)) == list(range(7))
    assert counted([DataLoader(range(5), 2), [[5, 6], [7]]]) == list(range(8))


@pytest.mark.parametrize("how", ["joined", "replayed", "new metric", "beside another"])
def test_updates_after_the_loop_are_exact_unless_another_metric_kept_the_batches_whole(how):
    metric, other, batches = BrierScore("binary"), Concordance(), []
    for rows in without_padding(loaders_of(7, 2)[1]):
        batches.append(rows)
        if how == "beside another":
            other.update(rows, rows % 2)
    metric = BrierScore("binary") if how == "new metric" else metric
    for rows in batches if how == "replayed" else [torch.cat(batches)]:
        metric.update(rows / 7, rows % 2)
    if how == "beside another":
        with pytest.raises(ValueError, match="could not be located"):
            metric.compute()
    else:
        assert metric.summary().count == 3


def test_zipped_loaders():
    def zipped(other_size):
        metric = BrierScore("binary")
        for rows, _ in zip(*(without_padding(loaders_of(size, 2)[1]) for size in (7, other_size)), strict=False):
            metric.update(rows / 7, rows % 2)
        metric.update([0.5] * 32, [1] * 32)
        return metric.summary().count

    assert zipped(7) == 3 + 32
    with pytest.raises(ValueError, match="could not be located"):
        zipped(8)


def test_a_collection_keeps_padded_and_unpadded_counts_apart():
    pair = MetricCollection({"a": BrierScore("binary"), "b": BrierScore("binary", drop_padding=False)})
    for rows in without_padding(loaders_of(7, 2)[1]):
        pair.update(rows / 7, rows % 2)
    assert (pair["a"].summary().count, pair["b"].summary().count) == (3, 4)


def test_the_record_ends_with_the_loop():
    metric, loader = BrierScore("binary"), without_padding(loaders_of(3, 2)[1])
    assert len(loader) == 1
    for _ in loader:
        break
    metric.update([0.5, 0.5], [0, 1])
    with pytest.raises(KeyError):  # noqa: PT012
        for _ in loader:
            raise KeyError
    metric.update([0.5, 0.5], [0, 1])
    for rows in loader:
        assert counted(loaders_of(4, 2)) == [0, 1, 2, 3]
        metric.update([0.5, 0.5], rows % 2)
    assert metric.summary().count == 5


def test_a_wrapper_that_hides_the_loader_is_refused():
    loader = loaders_of(3, 2)[1]
    for hidden in (enumerate(loader), tqdm(loader, disable=True)):
        with pytest.raises(TypeError, match="the loader itself"):
            without_padding(hidden)


def prepared(loader, ranks, **options):
    return [prepare_data_loader(loader, None, ranks, rank, rng_types=[], **options) for rank in range(ranks)]


@pytest.mark.parametrize("options", [{}, {"split_batches": True}, {"even_batches": False}])
def test_accelerates_rule(options):
    for size, ranks in itertools.product(range(1, 40), [1, 2, 3]):
        assert counted(prepared(DataLoader(range(size), 6), ranks, **options)) == list(range(size))


def test_accelerate_after_skipping_batches():
    assert counted(skip_first_batches(one, 1) for one in prepared(DataLoader(range(9), 2), 2)) == [4, 5, 6, 7, 8]


def test_accelerates_streams_are_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with pytest.raises(ValueError, match="dispatch_batches=False"):
        without_padding(prepared(DataLoader(Stream(), 2), 2, dispatch_batches=False)[0])


@pytest.mark.parametrize("is_reordered", [False, True])
@pytest.mark.parametrize("derive", ["recoded", "thresholded", "from one-hot"])
def test_labels_that_the_step_computes_are_exact_and_keep_their_batches_while_they_keep_their_order(
    derive, is_reordered
):
    generator = torch.Generator().manual_seed(0)
    preds, amounts = torch.rand(2, 47, dtype=torch.float64, generator=generator)
    stored, to_labels = {
        "recoded": ((amounts * 5).long(), lambda grades: (grades == 1).long() + (grades == 3)),
        "thresholded": (amounts, lambda values: (values > 0.4).long()),
        "from one-hot": (torch.eye(2)[(amounts > 0.4).long()], lambda rows: rows.argmax(1)),
    }[derive]
    rows, metric, sizes = list(zip(preds, stored, strict=True)), BrierScore("binary"), set()
    for rank in range(2):
        for p, y in without_padding(DataLoader(rows, 4, sampler=DistributedSampler(rows, 2, rank))):
            metric.update(*(tensor.flip(0) if is_reordered else tensor for tensor in (p, to_labels(y))))
            sizes.add(len(p))
    assert metric.compute().item() == pytest.approx((preds - to_labels(stored)).square().mean().item(), abs=1e-12)
    assert sizes == ({3, 4} if is_reordered else {4})
