"""A metric's life under a Trainer: epochs, loaders, collections, monitors and threads."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import MetricCollection

import oracle
from ranks import on_ranks
from samples import A, close, draw
from torch_pccc import PCCC, BrierScore, CalibrationError
from trainers import Trainable, loader, logged, trainer
from variants import VARIANTS

P, Y = draw("binary", 23)


def in_epoch(preds, epoch):
    """A model that improves from epoch to epoch."""
    return 0.5 + (preds - 0.5) * (1 + epoch) / 3


def values_in(epoch):
    return oracle.agreement(in_epoch(P, epoch), Y, "binary")


class Improving(Trainable):
    def __init__(self, metric, step=None, at_the_end=None, call="update"):
        super().__init__(metric=metric)
        self.step, self.at_the_end, self.call, self.seen = step, at_the_end, call, []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        value = getattr(self.metric, self.call)(in_epoch(batch[0], self.current_epoch), batch[1])
        if self.step:
            self.step(self, value)

    def on_validation_epoch_end(self):
        if self.at_the_end and not self.trainer.sanity_checking:
            self.at_the_end(self)


def fit(module, loaders=None, **options):
    runner = trainer(**{"max_epochs": 3} | options)
    runner.fit(module, loader(*A), loaders or loader(P, Y, size=4))
    return runner


@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("member", ["a", "b"])
def test_scalars_of_any_member_of_a_collection_start_each_epoch_afresh(member, call):
    collection = MetricCollection({"a": PCCC("binary"), "b": BrierScore("binary")})
    module = Improving(collection, lambda self, _: self.log_dict(self.metric[member].scalars()), call=call)
    close(logged(fit(module), "pccc", "brier"), values_in(2))


def test_resetting_one_member_leaves_the_others_readable_until_the_next_update():
    collection = MetricCollection({"a": PCCC("binary"), "b": BrierScore("binary")})
    collection.update(P, Y)
    collection["b"].reset()
    close(collection["a"].compute(), values_in(2)[0])
    collection.update(*A)
    close(collection["b"].compute(), oracle.agreement(*A, "binary")[1])


def log_the_computed_value(self):
    self.log("pccc", self.metric.compute(), sync_dist=True)
    self.seen.append(self.metric.compute())


def computed(rank):
    module = Improving(PCCC("binary"), at_the_end=log_the_computed_value)
    fit(module)
    return module.seen


@pytest.mark.filterwarnings("ignore:It is recommended to use `self.log")
@pytest.mark.parametrize("world", [1, 2])
def test_a_computed_value_is_that_of_its_own_epoch(world):
    close(on_ranks(world, computed), [[values_in(epoch)[0] for epoch in range(3)]] * world)


class TakingTurns(Improving):
    def validation_step(self, batch, batch_idx):
        if self.global_rank == self.current_epoch % 2:
            super().validation_step(batch, batch_idx)


def taking_turns(rank):
    module = TakingTurns(PCCC("binary"), at_the_end=log_the_computed_value)
    fit(module, use_distributed_sampler=False)
    return module.seen


def test_a_rank_that_is_idle_for_an_epoch_brings_no_rows_of_the_last():
    close(on_ranks(2, taking_turns), [[values_in(epoch)[0] for epoch in range(3)]] * 2)


def test_epochs_that_were_never_read_cannot_be_reported_as_one_but_pool_after_the_run():
    with pytest.raises(ValueError, match=r"more than one epoch.*reset\(\)"):
        fit(Improving(PCCC("binary"), at_the_end=lambda self: self.current_epoch and self.metric.compute()))
    module = Improving(PCCC("binary"))
    fit(module)
    assert module.metric.summary().count == 3 * 23  # and none from the sanity check


def test_one_metric_for_training_and_validation_is_refused():
    class Shared(Improving):
        def training_step(self, batch):
            self.metric.update(*batch)
            return self.weight**2

    with pytest.raises(ValueError, match="each stage its own metric"):
        fit(Shared(PCCC("binary"), lambda self, _: self.log_dict(self.metric.scalars())))


def two_loaders():
    return [loader(P, Y, size=4), loader(P[:15], 1 - Y[:15], size=4)]


def log_per_loader(self, _):
    self.log_dict(self.metric.scalars())


def per_loader(rank):
    runner = fit(Improving(PCCC("binary"), log_per_loader), two_loaders())
    return logged(runner, "pccc/dataloader_idx_0", "pccc/dataloader_idx_1")


@pytest.mark.parametrize("world", [1, 2])
def test_one_metric_logged_for_two_loaders_gives_each_its_own_value(world):
    each = [values_in(2)[0], oracle.agreement(P[:15], 1 - Y[:15], "binary")[0]]
    close(on_ranks(world, per_loader), [each] * world)


def test_loaders_pool_at_the_epochs_end_unless_they_were_reported_apart():
    def log_pooled(self):
        self.log_dict(self.metric.scalars("all/"))

    pooled = oracle.agreement(torch.cat([P, P[:15]]), torch.cat([Y, 1 - Y[:15]]), "binary")[0]
    close(logged(fit(Improving(PCCC("binary"), at_the_end=log_pooled), two_loaders()), "all/pccc"), [pooled])
    with pytest.raises(ValueError, match="another for the pooled value"):
        fit(Improving(PCCC("binary"), log_per_loader, log_pooled), two_loaders())


@pytest.mark.parametrize("callback", [EarlyStopping, ModelCheckpoint])
@pytest.mark.parametrize(
    ("metric", "key", "right", "wrong"),
    [(PCCC, "val/pccc", "max", "min"), (PCCC, "val/brier", "min", "max"), (CalibrationError, "val/ece", "min", "max")],
)
def test_a_monitor_in_the_wrong_direction_is_refused(callback, metric, key, right, wrong):
    def run(mode):
        module = Improving(metric("binary"), at_the_end=lambda self: self.log_dict(self.metric.scalars("val/")))
        return fit(module, callbacks=[callback(monitor=key, mode=mode)])

    with pytest.raises(ValueError, match=f"monitors '{key}' with mode='{wrong}'.*mode=\"{right}\""):
        run(wrong)
    assert run(right).current_epoch == 3


def test_logging_batch_values_alone_warns_once():
    module = Improving(PCCC("binary"), lambda self, value: self.log("pccc", value), call="forward")
    with pytest.warns(UserWarning, match="never read its epoch value") as caught:
        fit(module)
    assert sum("epoch value" in str(warning.message) for warning in caught) == 1
    fit(Improving(PCCC("binary"), lambda self, _: self.log("pccc", self.metric), call="forward"))  # warns of nothing


@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("v", VARIANTS.values(), ids=VARIANTS)
def test_four_threads_lose_nothing(v, call):
    metric, batches = v.new(), [v.data(6, seed) for seed in range(40)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda batch: getattr(metric, call)(*batch), batches))
    finally:
        sys.setswitchinterval(interval)
    assert metric.summary().count == 240
    close(metric.compute(), v.expected(*batches))


class KeepsItsBest(Trainable):
    def validation_step(self, batch, batch_idx):
        self.metric.update(*batch)
        self.log("pccc", self.metric, metric_attribute="metric")

    def on_validation_epoch_end(self):
        KeepsItsBest.best = copy.deepcopy(self)


def test_a_copy_of_a_module_does_not_take_its_old_rows_into_its_next_run():
    fit(KeepsItsBest(metric=PCCC("binary")), max_epochs=1)
    (values,) = trainer().validate(KeepsItsBest.best, loader(*A, size=4), verbose=False)
    close(values["pccc"], oracle.agreement(*A, "binary")[0], 1e-6)


@pytest.mark.parametrize("logs", [False, True])
def test_a_run_after_an_exception_starts_without_the_rows_of_the_broken_epoch(logs):
    def break_off(self, _):
        raise RuntimeError("broken off")

    module = Improving(PCCC("binary"), break_off, lambda self: self.seen.append(self.metric.compute()))
    with pytest.raises(RuntimeError, match="broken off"):
        trainer().validate(module, loader(P, Y, size=4), verbose=False)
    module.step = (lambda self, _: self.log("pccc", self.metric)) if logs else None
    trainer().validate(module, loader(P, Y, size=4), verbose=False)
    close(module.seen, [values_in(0)[0]])
