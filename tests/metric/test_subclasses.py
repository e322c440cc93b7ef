"""What a subclass adds to a metric is treated as TorchMetrics treats it."""

import pickle

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.utilities import dim_zero_cat
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import Running

import oracle
from ranks import on_ranks
from samples import close, draw, stream
from torch_pccc import PCCC
from trainers import Trainable, loader, logged, trainer

P, Y = draw("binary")
VALUE = oracle.agreement(P, Y, "binary")[0]


class OfChosenRows(PCCC):
    def __init__(self):
        super().__init__("binary")
        self.add_state("offered", torch.tensor(0), "sum")

    def update(self, batch, chosen):
        self.offered += len(batch[0])
        for rows in chosen:
            super().update(batch[0][rows], batch[1][rows])


def test_a_call_goes_through_the_update_of_a_subclass():
    (p, y), metric = draw("binary"), OfChosenRows()
    close(metric((p, y), chosen=[slice(9)]), oracle.agreement(p[:9], y[:9], "binary")[0])
    assert metric((p, y), []).isnan()
    with pytest.raises(TorchMetricsUserError, match="rows have been counted"):
        metric((p, y), [slice(9, 15), slice(15, None)])
    close(metric.compute(), oracle.agreement(p, y, "binary")[0])
    assert metric.clone().metric_state["offered"] == 3 * len(p)


class Named(PCCC):
    def __init__(self, name):
        super().__init__("binary")
        self.name = name
        self.register_buffer("threshold", torch.tensor(0.5))


def test_a_subclass_keeps_what_it_adds():
    metric = stream(Named("mine"), *draw("binary"))
    for twin in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        assert (type(twin), twin.name, twin.threshold) == (Named, "mine", 0.5)
        close(twin.compute(), oracle.agreement(*draw("binary"), "binary")[0])


class WithItsEntries(PCCC):
    def __init__(self):
        super().__init__("binary")
        self.logged = self.scalars("val/")


def test_a_subclass_may_keep_its_own_scalars():
    metric, (p, y) = stream(WithItsEntries(), *draw("binary")), draw("binary", seed=1)
    for twin in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        twin.reset()
        twin.update(p, y)
        close(twin.logged["val/pccc"].compute(), oracle.agreement(p, y, "binary")[0])


class Counting(PCCC):
    def __init__(self):
        super().__init__("binary")
        self.add_state("rows", torch.tensor(0), "sum")
        self.add_state("labels", [], "cat")

    def update(self, preds, target):
        self.rows += len(target)
        self.labels.append(target)
        super().update(preds, target)

    def compute(self):
        return super().compute(), self.summary().brier, self.rows, dim_zero_cat(self.labels).sum()


def expected(rows=slice(None)):
    return *oracle.agreement(P[rows], Y[rows], "binary"), len(Y[rows]), Y[rows].sum()


def test_a_call_gives_what_the_compute_of_a_subclass_makes_of_that_batch():
    metric = Counting()
    for rows in (slice(9), slice(9, None)):
        close(metric(P[rows], Y[rows]), expected(rows))
    close(metric.compute(), expected())
    assert metric(P, Y + 2).isnan()


def test_added_states_are_reset_merged_saved_and_moved():
    metric, restored = stream(Counting(), P, Y), Counting()
    metric.reset()
    stream(metric, P[:9], Y[:9]).merge_state(stream(Counting(), P[9:], Y[9:]))
    metric.persistent(True)
    restored.load_state_dict(metric.state_dict())
    running, collection = Running(Counting(), 5), MetricCollection({"a": Counting(), "b": Counting()})
    for one in (
        metric,
        restored,
        pickle.loads(pickle.dumps(metric)),
        stream(running, P, Y),
        stream(collection, P, Y).b,
    ):
        close(one.compute(), expected())
    with pytest.raises(ValueError, match="lacks the states"):
        metric.merge_state(stream(PCCC("binary"), P, Y))
    close(metric.compute(), expected())
    assert metric.to("meta").rows.is_meta


def counted_on_ranks(rank):
    metric = stream(Counting(), P[rank::2], Y[rank::2])
    with metric.sync_context():
        inside, twin = metric.compute(), metric.clone()
    return inside, metric.compute(), metric.compute(), twin.compute()


def test_added_states_are_synced():
    close(on_ranks(2, counted_on_ranks), [[expected()] * 4] * 2)


class Percent(PCCC):
    def compute(self):
        return 100 * super().compute()


class Validated(Trainable):
    def validation_step(self, batch):
        self.counting.update(*batch)
        self.percent(*batch)
        self.log("percent", self.percent, on_step=True, on_epoch=True)

    def on_validation_batch_end(self, *_):
        self.step_value = self.trainer._results.metrics(on_step=True)["log"]["percent_step"]

    def on_validation_epoch_end(self):
        self.found = self.counting.compute()


def test_a_trainer_logs_the_values_of_a_subclass_and_restarts_its_states():
    module, runner = Validated(counting=Counting(), percent=Percent("binary")), trainer()
    for _ in range(2):
        runner.validate(module, loader(P, Y, size=23), verbose=False)
        close(module.found, expected())
        close([module.step_value, *logged(runner, "percent_epoch")], [100 * VALUE] * 2, 1e-10)


def test_the_buffers_and_submodules_of_a_subclass_are_saved_and_cast():
    metric, restored = Named("mine"), Named("yours")
    metric.threshold.fill_(0.25)
    metric.scaling, restored.scaling = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    restored.load_state_dict(metric.state_dict())
    assert (restored.threshold, restored.scaling.weight) == (0.25, metric.scaling.weight)
    assert restored.to(torch.float64).scaling.weight.dtype == torch.float64
    assert not Named("stored without its buffer").load_state_dict({}).missing_keys


class Filtering(PCCC):
    def update(self, preds, target):
        super().update(preds[target >= 0], target[target >= 0])


class Collected(Trainable):
    def validation_step(self, batch):
        self.metrics(*batch)

    def on_validation_epoch_end(self):
        self.found = self.metrics.compute()


def test_a_subclass_that_follows_another_member_costs_a_later_epoch_no_batch():
    members = {"plain": PCCC("binary"), "sifted": Filtering("binary")}
    module = Collected(metrics=MetricCollection(members, compute_groups=[list(members)]))
    for _ in range(3):
        trainer().validate(module, loader(P, Y, size=6), verbose=False)
        close(list(module.found.values()), [VALUE] * 2)


def test_added_states_of_a_finished_epoch_are_dropped_with_its_rows():
    first, second = (Validated(counting=Counting(), percent=Percent("binary")) for _ in range(2))
    first.counting.persistent(True)
    trainer().validate(first, loader(P, Y, size=23), verbose=False)
    second.load_state_dict(first.state_dict())
    close(second.counting.compute(), expected())
    trainer().validate(second, loader(P, Y, size=23), verbose=False)
    close(second.found, expected())


@pytest.mark.parametrize(("reduction", "updates"), [("sum", 2), (None, 4)])
def test_a_call_updates_twice_only_for_states_that_cannot_be_merged(reduction, updates):
    class Sized(PCCC):
        calls = 0

        def update(self, preds, target):
            self.calls, self.rows = self.calls + 1, self.rows + len(target)
            super().update(preds, target)

        def compute(self):
            return self.rows, self.summary().count

    metric = Sized("binary")
    metric.add_state("rows", torch.tensor(0), reduction)
    assert [metric(P[:9], Y[:9]), metric(P[9:], Y[9:]), metric.compute()] == [(9, 9), (14, 14), (23, 23)]
    assert metric.calls == updates
