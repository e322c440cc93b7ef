"""Rows that are not the loop's, samplers of other kinds, and rows that several ranks hold."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import oracle
from ranks import error_of, on_ranks
from samples import A, close, draw, stream
from torch_pccc import PCCC, BrierScore, Concordance, functional, without_padding
from torch_pccc._distributed import merge
from trainers import Trainable, loader, logged, trainer
from variants import VARIANTS

ROWS = draw("binary", 23)
VALUE = oracle.agreement(*ROWS, "binary")[0]


def unrelated(rank):
    return draw("binary", 200, seed=1 + rank)


def unrelated_inside_the_loop(rank):
    dataset, counts = TensorDataset(*ROWS), []
    for steps in ({0, 1, 2}, {2}):
        metric, other = PCCC("binary"), PCCC("binary", sync_on_compute=False)
        for index, batch in enumerate(without_padding(DataLoader(dataset, 4, sampler=DistributedSampler(dataset)))):
            metric.update(*batch)
            if index in steps:
                other.update(*unrelated(rank))
        counts += [metric.summary().count, other.summary().count]
    return counts


def test_another_metric_given_unrelated_rows_counts_them_all():
    assert on_ranks(2, unrelated_inside_the_loop) == [[23, 600, 23, 200]] * 2


class Logging(Trainable):
    def validation_step(self, batch):
        if hasattr(self, "metric"):
            self.metric.update(*batch)
            self.log_dict(self.metric.scalars())

    def on_validation_epoch_end(self):
        if hasattr(self, "metric"):
            self.record = self.metric.summary()


class Probing(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        metric = PCCC("binary")
        metric.update(*unrelated(trainer.global_rank))
        self.count = metric.summary().count


def probed(rank):
    counts = []
    for modules in ({"metric": PCCC("binary")}, {}):
        probe = Probing()
        trainer(callbacks=[probe]).validate(Logging(**modules), loader(*ROWS, size=4), verbose=False)
        counts.append(probe.count)
    return counts


def test_a_callback_may_score_unrelated_data_at_the_epochs_end():
    assert on_ranks(2, probed) == [[400, 400]] * 2


class Wrapping(torch.utils.data.Sampler):
    """Pads as DistributedSampler does, with none of its attributes but `rank`."""

    def __init__(self, size, rank, world):
        self.size, self.rank, self.world = size, rank, world

    def __len__(self):
        return -(-self.size // self.world)

    def __iter__(self):
        return (index % self.size for index in range(self.rank, len(self) * self.world, self.world))


def custom_samplers(rank):
    outcomes, world = [], dist.get_world_size()
    for sampler in (Wrapping(23, rank, world), list(Wrapping(23, rank, world)), range(23)[8 * rank : 8 * rank + 8]):
        metric = PCCC("binary")
        for batch in without_padding(DataLoader(TensorDataset(*ROWS), 3, sampler=sampler)):
            metric.update(*batch)
        outcomes.append(error_of(metric.compute) or metric.compute())
    return outcomes


def test_a_custom_sampler_is_followed_or_else_refused_only_if_it_pads():
    for followed, opaque, uneven in on_ranks(3, custom_samplers):
        close([followed, uneven], [VALUE] * 2)
        assert "could not be located" in opaque


class Everything(IterableDataset):
    def __init__(self, rows=23):
        self.rows = rows

    def __iter__(self):
        return zip(*(tensor[: self.rows] for tensor in ROWS), strict=True)


def all_rows_on_every_rank(rank):
    records = []
    for batches in (loader(*ROWS, size=4), loader(*ROWS, size=5, shuffle=True), DataLoader(Everything(), 4)):
        torch.manual_seed(rank)
        module = Logging(metric=PCCC("binary", confidence=0.95))
        trainer(use_distributed_sampler=False).validate(module, batches, verbose=False)
        records.append(module.record)
    return records


def test_rows_that_every_rank_sees_count_once():
    se = oracle.jackknife_of_weights(*ROWS, "binary")[0]
    for records in on_ranks(3, all_rows_on_every_rank):
        close([[r.pccc, r.pccc_se, r.count] for r in records], [[VALUE, se, 23]] * 3, 1e-8)


def in_pairs(rank, most_gathered):
    merge._MOST_GATHERED = most_gathered
    metrics = [stream(v.new(), *v.data(seed=rank // 2)) for v in VARIANTS.values()]
    return [(metric.compute(), metric.summary().count) for metric in metrics]


@pytest.mark.parametrize("most_gathered", [2**24, 0], ids=["gathered", "reduced"])
def test_under_tensor_parallelism_each_groups_rows_count_once(most_gathered):
    for outcomes in on_ranks(4, in_pairs, most_gathered):
        for v, (value, count) in zip(VARIANTS.values(), outcomes, strict=True):
            close(value, v.expected(v.data(seed=0), v.data(seed=1)))
            assert count == 48


def coincidences(rank):
    labels, counts = torch.arange(12) % 2, []
    levels = torch.tensor([0.2, 0.5, 0.8]).repeat(4)
    for preds in (
        torch.full((12,), 0.3),
        labels.float(),
        0.2 + 0.6 * labels,
        levels.roll(6 * rank).flip(0) if rank else levels,
    ):
        for metric in (BrierScore("binary"), Concordance()):
            metric.update(preds, labels.flip(0) if rank and preds.unique().numel() == 3 else labels)
            counts.append(metric.summary().count)
    return counts


def test_states_that_may_match_by_chance_are_added():
    assert on_ranks(2, coincidences) == [[24] * 8] * 2


def counting_every_row(rank):
    return stream(PCCC("binary", drop_padding=False), *ROWS).summary().count


def test_drop_padding_false_counts_the_rows_of_every_rank():
    assert on_ranks(2, counting_every_row) == [46, 46]


def gathered_for_metrics(rank):
    from accelerate import Accelerator

    accelerator, outcomes = Accelerator(cpu=True), []
    for size in (3, 4, 7):
        for wrap in (without_padding, lambda batches: batches):
            metric = PCCC("binary", confidence=0.95)
            for batch in wrap(accelerator.prepare(loader(*ROWS, size=size))):
                metric.update(*accelerator.gather_for_metrics(batch))
            outcomes.append([metric.compute(), metric.summary().count])
    return outcomes


def test_rows_from_gather_for_metrics_count_once():
    close(on_ranks(3, gathered_for_metrics), [[[VALUE, 23]] * 6] * 3)


class LoggingAtTheEnd(Logging):
    def validation_step(self, batch):
        self.metric.update(*batch)

    def on_validation_epoch_end(self):
        self.log_dict(self.metric.scalars())


def a_rank_without_batches(rank, kind):
    def validate(cls):
        module, rows = cls(metric=PCCC("binary")), 0 if rank == 1 else 23
        module.allow_zero_length_dataloader_with_multiple_devices = kind == "sized"
        batches = loader(*(tensor[:rows] for tensor in ROWS)) if kind == "sized" else DataLoader(Everything(rows), 2)
        runner = trainer(use_distributed_sampler=False)
        return error_of(lambda: runner.validate(module, batches, verbose=False)) or logged(runner, "pccc")[0]

    return validate(LoggingAtTheEnd), validate(Logging)


@pytest.mark.filterwarnings("ignore:Total length of `DataLoader`", "ignore:.*length.*zero")
@pytest.mark.parametrize("kind", ["sized", "iterable"])
def test_a_rank_without_batches_hangs_nothing(kind):
    for at_the_end, in_the_step in on_ranks(2, a_rank_without_batches, kind):
        close(at_the_end, VALUE)
        assert "on_validation_epoch_end" in in_the_step


def read_in_part(rank):
    metric = stream(PCCC("binary"), *(tensor[rank::2] for tensor in ROWS))
    entries = metric.scalars()
    first = entries["pccc"].compute()
    if rank == 0:
        metric.update(*A)
    return first, entries["brier"].compute()


def test_scalars_may_be_read_in_part_with_an_update_on_one_rank_between():
    both = [torch.cat([rows, torch.tensor(more, dtype=rows.dtype)]) for rows, more in zip(ROWS, A, strict=True)]
    close(on_ranks(2, read_in_part), [[VALUE, oracle.agreement(*both, "binary")[1]]] * 2)


def by_patient(rank):
    p, y = draw("multiclass", 61)
    dataset, records = TensorDataset(p, y, torch.arange(61) * 7 % 13 * 1000), {}
    for named in (True, False):
        for factor in (1, 2):
            metric = PCCC("multiclass", 4, confidence=0.95, keep_units=True)
            for preds, target, patient in without_padding(DataLoader(dataset, 4, sampler=DistributedSampler(dataset))):
                metric.update((factor * preds.log()).softmax(1), target, cluster=patient if named else None)
            records[named, factor] = metric.summary()
    return records


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_kept_units_equal_the_one_call_values_with_patients_spread_over_ranks(world):
    records, (p, y) = on_ranks(world, by_patient)[-1], draw("multiclass", 61)
    for named, cluster in ((True, torch.arange(61) * 7 % 13), (False, None)):
        alone = functional.agreement(p, y, "multiclass", confidence=0.95, cluster=cluster).to_dict()
        for name, value in records[named, 1].to_dict().items():
            close(value, alone[name], 1e-10)
        paired = functional.compare((2 * p.log()).softmax(1), p, y, "multiclass", cluster=cluster).to_dict()
        for name, difference in records[named, 2].compare(records[named, 1]).to_dict().items():
            close(list(difference.values()), list(paired[name].values()), 1e-10)


def in_an_order_of_its_own(rank):
    counts = []
    for classes, size in ((3, 4), (100, 32)):
        x, y = draw("multiclass", 1000, classes, logits=True, dtype=torch.float32)
        order = torch.randperm(1000, generator=torch.Generator().manual_seed(rank))
        metric = PCCC("multiclass", classes, from_logits=True, confidence=0.95)
        counts.append(stream(metric, x[order], y[order], size=size).summary().count)
    return counts


def test_float32_rows_that_the_ranks_batch_differently_count_once():
    assert on_ranks(2, in_an_order_of_its_own) == [[1000, 1000]] * 2


class Unpadded(DistributedSampler):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.num_samples = len(range(self.rank, len(dataset), self.num_replicas))

    def __iter__(self):
        indices = range(self.rank, len(self.dataset), self.num_replicas)
        assert len(indices) == self.num_samples
        return iter(indices)


class Predicting(Trainable):
    def predict_step(self, batch):
        self.metric.update(*batch)

    validation_step = predict_step


def on_uneven_shares(rank):
    (p, y), modules = draw("binary", 29), [Predicting(metric=PCCC("binary")) for _ in range(2)]
    trainer().predict(modules[0], loader(p, y, size=4))
    rows = TensorDataset(p, y)
    trainer().validate(modules[1], DataLoader(rows, 4, sampler=Unpadded(rows)), verbose=False)
    return [module.metric.compute() for module in modules]


@pytest.mark.filterwarnings("ignore:.*never (read|reported)", "ignore:predict returned None")
def test_samplers_that_deal_uneven_shares_and_check_their_length_are_left_alone():
    close(on_ranks(2, on_uneven_shares), [[oracle.agreement(*draw("binary", 29), "binary")[0]] * 2] * 2)


def saturated(rank):
    noise, y = (
        torch.randn(200, generator=torch.Generator().manual_seed(rank), dtype=torch.float64),
        torch.arange(200) % 2,
    )
    collapsed, ranked = PCCC("binary", from_logits=True), Concordance("binary")
    collapsed.update(noise - 18, y)
    ranked.update((noise + 18 * (2 * y - 1)).sigmoid(), y)
    return collapsed.summary().count, ranked.summary().count


def test_different_rows_of_a_saturated_model_are_not_taken_for_copies():
    assert on_ranks(2, saturated) == [(400, 400)] * 2
