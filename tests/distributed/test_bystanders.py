"""A Trainer's run is the same with the callback as without it, whatever its samplers, loaders and batches."""

import itertools
import pickle
import random

import numpy as np
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

from ranks import error_of, on_ranks
from samples import draw
from torch_pccc import PCCC
from torch_pccc.callbacks import DropPadding
from trainers import Trainable, trainer

ROWS = TensorDataset(*draw("binary", 13))


class Shuffling(DistributedSampler):
    def __init__(self):
        super().__init__(ROWS)
        self.generator, self.passes = torch.Generator().manual_seed(0), []

    def __iter__(self):
        self.passes.append(random.random())
        order = torch.randperm(len(ROWS), generator=self.generator).tolist()
        return iter((order + order)[self.rank : self.total_size : self.num_replicas])


class Endless(Shuffling):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


class Settings(dict):
    __getattr__ = dict.__getitem__


class Unsized(Shuffling):
    def __init__(self):
        super().__init__()
        self.settings = Settings()

    def __len__(self):
        raise NotImplementedError


def noisy_collate(samples):
    return [*default_collate(samples), random.random() + np.random.rand()]  # noqa: NPY002


class Recording(Trainable):
    def __init__(self, **modules):
        super().__init__(**modules)
        self.seen = []

    def training_step(self, batch):
        self.seen.append((batch[0].tolist(), batch[2], torch.rand(()).item()))
        return super().training_step(batch)

    def on_validation_epoch_start(self):
        torch.manual_seed(self.current_epoch)

    def validation_step(self, batch):
        self.training_step(batch)
        for metric in self.children():
            metric.update(*batch[:2])

    def on_validation_epoch_end(self):
        self.counts = [metric.summary().count for metric in self.children()]


def run(kind, with_callback, **modules):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    own, module, sampler = Callback(), Recording(**modules), Shuffling()
    runner = trainer(callbacks=[own], limit_train_batches=2)
    runner.callbacks = [one for one in runner.callbacks if with_callback or not isinstance(one, DropPadding)]
    runner.fit(module, *(DataLoader(ROWS, 4, sampler=one, collate_fn=noisy_collate) for one in (kind(), sampler)))
    assert runner.callbacks[0] is own
    assert type(runner.val_dataloaders) is DataLoader
    return module.seen, len(sampler.passes), module.counts


def compared(rank):
    for kind in (Shuffling, Endless, Unsized):
        plain = run(kind, with_callback=False)
        assert run(kind, with_callback=True) == plain
    seen, _, counts = run(Unsized, with_callback=True, metric=PCCC("binary"))
    assert (seen, counts) == (plain[0], [13])


def test_batches_and_random_numbers_are_those_of_a_run_without_the_callback():
    on_ranks(2, compared)


class Awkward:
    def to_dict(self, needed):
        return {}


class Mirroring(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        return (twice for batch in super().__iter__() for twice in (batch, batch))


class Filtering(Trainable):
    def validation_step(self, batch):
        self.metric.update(*(tensor[batch[0] > 0.2] for tensor in batch[:2]))
        self.pickled = pickle.loads(pickle.dumps(self.trainer.val_dataloaders))

    def on_validation_epoch_end(self):
        self.outcome = error_of(self.metric.compute) or self.metric.summary().count


def awkward_collate(samples):
    return [*default_collate(samples), Awkward(), np.ma.masked_less(np.arange(3), 1), [["a", "b"]]]


def awkward(rank):
    outcomes = []
    for kind in (DataLoader, Mirroring):
        module = Filtering(metric=PCCC("binary"))
        batches = kind(ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False), collate_fn=awkward_collate)
        trainer().validate(module, batches, verbose=False)
        assert type(module.pickled) is kind
        outcomes.append(module.outcome)
    return outcomes


def test_a_batch_may_hold_anything_and_a_loader_with_batches_of_its_own_is_refused():
    for count, refusal in on_ranks(2, awkward):
        assert count == (ROWS.tensors[0] > 0.2).sum()
        assert "could not be located" in refusal


def sorted_in_one_batch(rank):
    module = Filtering(metric=PCCC("binary"))
    module.validation_step = lambda batch: module.metric.update(*batch)
    batches = DataLoader(ROWS, 8, sampler=Shuffling(), collate_fn=lambda rows: default_collate(sorted(rows)[::-1]))
    trainer().validate(module, batches, verbose=False)
    return module.outcome


def test_a_sorting_collate_is_noticed_by_the_first_update_under_a_custom_sampler():
    assert all("could not be located" in outcome for outcome in on_ranks(2, sorted_in_one_batch))
