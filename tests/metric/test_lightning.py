"""Real Trainers on real ranks. The batches are the predictions, so the right value is known."""

import os
import warnings
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pandas as pd
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DistributedSampler, TensorDataset
from torchmetrics import MetricCollection

import oracle
from ranks import error_of, on_ranks
from samples import A, close, draw, make, with_ignored
from torch_pccc import PCCC, BrierScore, Concordance, without_padding
from torch_pccc.callbacks import DropPadding
from trainers import loader, logged, trainer


class Steps:
    """Scores each loader with its own metric."""

    def __init__(self, *metrics):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.metrics = torch.nn.ModuleList(metrics)
        self.counts = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return self.weight**2

    def feed(self, metric, preds, target):
        metric.update(preds, target)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.feed(self.metrics[dataloader_idx], *batch)
        self.log_dict(self.metrics[dataloader_idx].scalars(f"{dataloader_idx}/"), add_dataloader_idx=False)

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.counts.append([metric.summary().count for metric in self.metrics])

    on_test_epoch_end = on_validation_epoch_end


class Module(Steps, pl.LightningModule):
    pass


class OldModule(Steps, pytorch_lightning.LightningModule):
    pass


def three_loaders():
    tokens = draw("multiclass", 7, positions=(5,), logits=True)
    return draw("multiclass", 13), draw("binary", 11), (tokens[0], with_ignored(tokens[1]))


class Flattening(Module):
    def feed(self, metric, preds, target):
        metric.update(*((preds.mT.reshape(-1, 4), target.view(-1)) if preds.ndim == 3 else (preds, target)))


NAMES = ["0/pccc", "0/brier", "1/concordance", "2/pccc"]


def three_metrics():
    return Flattening(make("multiclass"), Concordance(), make("multiclass", from_logits=True, ignore_index=-100))


def three_values():
    classes, binary, tokens = three_loaders()
    pairs = oracle.pairs(*(tensor.tolist() for tensor in binary))
    token_pccc = oracle.agreement(*tokens, "multiclass", from_logits=True, ignore_index=-100)[0]
    return [*oracle.agreement(*classes, "multiclass"), pairs[0] / sum(pairs), token_pccc]


def fit_validate_test(rank):
    data = three_loaders()
    shuffled = DistributedSampler(TensorDataset(*data[1]), shuffle=True)
    loaders = [loader(*data[0]), loader(*data[1], size=3, sampler=shuffled), loader(*data[2])]
    module, runner, values = three_metrics(), trainer(), []
    for run in (lambda *given: runner.fit(given[0], loader(*A), given[1]), runner.validate, runner.test):
        run(module, loaders)
        values.append(logged(runner, *NAMES))
    return values, module.counts[1:]  # the first is the sanity check's


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_fit_validate_and_test_match_the_definition(world):
    for values, counts in on_ranks(world, fit_validate_test):
        close(values, [three_values()] * 3)
        assert counts == [[13, 11, (three_loaders()[2][1] != -100).sum()]] * 4


@mock.patch.dict(os.environ)  # Lightning leaves its addresses there
@pytest.mark.heavy
def test_ddp_spawn():
    runner = trainer(devices=3, strategy="ddp_spawn", num_sanity_val_steps=0, max_epochs=1)
    runner.fit(three_metrics(), loader(*A), [loader(*data) for data in three_loaders()])
    close(logged(runner, *NAMES), three_values())


def first_rows(rank, rows, package, callbacks):
    module = (Module if package == "lightning" else OldModule)(PCCC("binary"))
    runner = trainer(pl if package == "lightning" else pytorch_lightning, callbacks=[DropPadding()] * callbacks)
    runner.fit(module, loader(*A), loader(torch.tensor(A[0][:rows], dtype=torch.float64), A[1][:rows]))
    return logged(runner, "0/pccc")[0], module.counts[-1]


@pytest.mark.parametrize(("package", "callbacks"), [("lightning", 0), ("lightning", 1), ("pytorch_lightning", 1)])
def test_five_rows_on_two_ranks(package, callbacks):
    close([value for value, _ in on_ranks(2, first_rows, 5, package, callbacks)], [0.341615] * 2, 1e-6)


def wrapped_needlessly(rank):
    module, data = Module(PCCC("binary")), draw("binary", 7)
    wrapped = without_padding(loader(*data, sampler=DistributedSampler(range(7), shuffle=False)))
    trainer().validate(module, wrapped, verbose=False)
    return module.counts


def test_without_padding_does_no_harm_under_a_trainer():
    assert on_ranks(2, wrapped_needlessly) == [[[7]]] * 2


def test_fewer_rows_than_ranks():
    for value, counts in on_ranks(4, first_rows, 2, "pytorch_lightning", 0):
        close(value, oracle.agreement(A[0][:2], A[1][:2], "binary")[0])
        assert counts == [2]


class Idle(Module):
    def feed(self, metric, preds, target):
        if self.global_rank == 0:
            metric.update(preds, target)


def with_an_idle_rank(rank):
    data = torch.tensor(A[0], dtype=torch.float64), A[1]
    runner = trainer(use_distributed_sampler=False)
    runner.fit(Idle(PCCC("binary"), Concordance()), loader(*A), [loader(*data), loader(*data)])
    return logged(runner, "0/pccc", "1/auc")


def test_an_idle_rank():
    close(on_ranks(2, with_an_idle_rank), [[0.502325581, 7 / 9]] * 2, 1e-9)


def in_bf16(rank):
    runner = trainer(precision="bf16-true")
    runner.validate(Module(PCCC("binary")), loader([0.875, 0.25, 0.75, 0.375, 0.625, 0.125] * 200, A[1] * 200, size=6))
    return logged(runner, "0/pccc")


@pytest.mark.parametrize("world", [1, 2])
def test_bf16_true(world):
    close(on_ranks(world, in_bf16), [[0.387295]] * world, 1e-6)


class Filtering(Module):
    def feed(self, metric, preds, target):
        metric.update(preds[1:], target[1:])


class Combining(Module):
    def feed(self, metric, first, second):
        metric.update(*first)


class Fetching(Module):
    def validation_step(self, dataloader_iter):
        self.metrics[0].update(*next(dataloader_iter)[0])


def unlocatable(rank):
    data, outcomes = draw("binary", 15), []
    for kind in (Combining, Fetching):
        loaders = CombinedLoader([loader(*data), loader(*data)], "min_size") if kind is Combining else loader(*data)
        runner = trainer()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`dataloader_iter`")
            message = error_of(lambda: runner.fit(kind(PCCC("binary")), loader(*A), loaders))  # noqa: B023
        outcomes.append((message, runner.global_step))
    counts = []
    for metric, options in ((PCCC("binary", drop_padding=False), {}), (PCCC("binary"), {"limit_val_batches": 2})):
        module = Filtering(metric)
        trainer(**options).fit(module, loader(*A), loader(*data))
        counts += module.counts[-1]
    return outcomes, counts


def test_a_repeat_that_cannot_be_located_raises_on_all_ranks_at_the_sanity_check():
    first, second = on_ranks(2, unlocatable)
    assert first == second
    for message, step in first[0]:
        assert "drop_padding=False" in message
        assert step == 0
    assert first[1] == [8, 4]


class Watcher(pl.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.watched.update(*batch)

    def on_validation_epoch_end(self, trainer, module):
        module.counts.append([module.watched.summary().count])


class Trained(Module):
    def __init__(self):
        super().__init__(PCCC("binary"))
        self.train_metric, self.watched = PCCC("binary", confidence=0.95), Concordance()

    def training_step(self, batch):
        self.train_metric(batch[0] + 0 * self.weight, batch[1])
        self.log_dict(self.train_metric.scalars("train/"), on_step=True, on_epoch=True)
        return self.weight**2

    def on_train_epoch_end(self):
        self.counts.append([self.train_metric.summary().count])


def training(rank):
    module = Trained()
    runner = trainer(callbacks=[Watcher()], max_epochs=1, num_sanity_val_steps=0, val_check_interval=0.5)
    runner.fit(module, loader(*draw("binary", 15), size=4), loader(*draw("binary", 7)))
    return module.counts


def test_training_rows_count_as_trained_and_callbacks_may_update():
    assert on_ranks(2, training) == [[[7], [7], [7], [7], [16]]] * 2


def test_step_and_epoch_values_reach_the_csv_and_tensorboard_loggers():
    p, y = draw("binary", 24)
    loggers = [CSVLogger("."), TensorBoardLogger("board")]
    trainer(logger=loggers, log_every_n_steps=1).fit(Trained(), loader(p, y, size=8), loader(p[:9], y[:9]))
    steps = [oracle.agreement(*batch, "binary") for batch in zip(p.split(8), y.split(8), strict=True)] * 2
    frame = pd.read_csv(Path(loggers[0].log_dir, "metrics.csv"))
    close(frame[["train/pccc_step", "train/brier_step"]].dropna(), steps)
    close(frame[["train/pccc_epoch", "train/brier_epoch"]].dropna(), [oracle.agreement(p, y, "binary")] * 2)
    assert (frame["train/pccc_low_step"] < frame["train/pccc_step"]).sum() == 6
    events = EventAccumulator(loggers[1].log_dir).Reload().Scalars("0/brier")
    close([event.value for event in events], [oracle.agreement(p[:9], y[:9], "binary")[1]] * 2, 1e-7)


def test_a_metric_is_usable_after_validate():
    module = Module(PCCC("binary", confidence=0.95))
    trainer().validate(module, loader(*draw("binary")), verbose=False)
    module.metrics[0].update(*A)
    close(module.metrics[0].compute(), 0.502325581, 1e-9)


class Collected(Module):
    def validation_step(self, batch):
        self.metrics[0].update(*batch)
        self.log_dict(self.metrics[0])

    def on_validation_epoch_end(self):
        pass


def collected(rank):
    runner = trainer()
    runner.fit(Collected(MetricCollection([PCCC("binary"), BrierScore("binary")])), loader(*A), loader(*draw("binary")))
    return logged(runner, "PCCC", "BrierScore")


def test_logging_a_collection():
    close(on_ranks(2, collected), [oracle.agreement(*draw("binary"), "binary")] * 2)


class Diverging(Module):
    def feed(self, metric, preds, target):
        metric.update(preds * (torch.nan if self.current_epoch == 2 and self.global_rank == 1 else 1), target)


def diverging(rank):
    callbacks = [EarlyStopping("0/pccc", mode="max", patience=9), ModelCheckpoint("best", monitor="0/pccc", mode="max")]
    runner = trainer(callbacks=callbacks, max_epochs=9)
    with pytest.warns(UserWarning, match="NaN"):
        runner.fit(Diverging(PCCC("binary")), loader(*A), loader(*A))
    return runner.current_epoch, Path(callbacks[1].best_model_path).name, callbacks[1].best_model_score


def test_a_diverged_model_stops_the_run_and_wins_no_checkpoint():
    for epochs, best, score in on_ranks(2, diverging):
        assert (epochs, best[:7]) == (3, "epoch=0")
        close(score, 0.502325581, 1e-7)  # the loader holds float32


class Cumulative(Module):
    def training_step(self, batch):
        self.metrics[0].update(*batch)
        return self.weight**2


def resuming(rank, kind):
    def new():
        metric = Concordance() if kind == "ranking" else PCCC("binary")
        metric.persistent(True)
        return Cumulative(metric)

    data, saver = loader(*draw("binary", 12)), ModelCheckpoint("saved")
    trainer(callbacks=[saver], max_epochs=1, limit_val_batches=0).fit(new(), data)
    module = new()
    runner = trainer(callbacks=[ModelCheckpoint("saved")], limit_val_batches=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Checkpoint directory")
        runner.fit(module, data, ckpt_path=saver.best_model_path)
    return module.metrics[0].summary().count, module.metrics[0].compute()


@pytest.mark.parametrize("kind", ["sums", "ranking"])
def test_a_persistent_metric_resumes_with_the_rows_of_all_ranks_once(kind):
    p, y = (torch.cat([tensor] * 2) for tensor in draw("binary", 12))
    pairs = oracle.pairs(p.tolist(), y.tolist())
    for count, value in on_ranks(3, resuming, kind):
        assert count == 24
        close(value, pairs[0] / sum(pairs) if kind == "ranking" else oracle.agreement(p, y, "binary")[0])
