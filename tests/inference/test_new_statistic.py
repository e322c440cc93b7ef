"""A statistic that the package does not have gets streaming, ranks, saving, intervals and a paired test."""

import pickle

import scipy.stats
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ranks import on_ranks
from samples import chance, close, draw, stream
from torch_pccc import without_padding
from torch_pccc._inference.statistic import Statistic
from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._input.one_call import read_models
from torch_pccc._input.rules import checked_rules
from torch_pccc._metric.generic import StatisticMetric


class MeanAbsoluteError(Statistic):
    name = "absolute_error"
    shapes = {"w": (), "error": ()}  # noqa: RUF012
    estimates = ("mae",)

    def terms(self, values):
        return {"w": values.w, "error": values.w * abs(values.p - values.y)}

    def formula(self, sums):
        return {"mae": sums.error / sums.w}


def new_metric(**options):
    return StatisticMetric(MeanAbsoluteError(checked_rules("binary")), confidence=0.95, **options)


(P, Y), OTHER = draw("binary", 23), chance(23, 1)
ERRORS, OTHER_ERRORS = (P - Y).abs(), (OTHER - Y).abs()


def on_one_rank(rank):
    metric, dataset = new_metric(), TensorDataset(P, Y)
    for batch in without_padding(DataLoader(dataset, 4, sampler=DistributedSampler(dataset))):
        close(metric(*batch).isfinite(), True)
    return metric.summary()


def test_it_streams_on_ranks_with_an_interval():
    for record in on_ranks(3, on_one_rank):
        close([record.mae, record.mae_se, record.count], [ERRORS.mean(), scipy.stats.sem(ERRORS), 23])
        close(
            [record.mae_low, record.mae_high], scipy.stats.norm.interval(0.95, ERRORS.mean(), scipy.stats.sem(ERRORS))
        )


def test_it_saves_and_logs():
    metric, restored = stream(new_metric(), P[:9], Y[:9]), new_metric()
    metric.persistent(True)
    restored.load_state_dict(metric.state_dict())
    for one in (restored, pickle.loads(pickle.dumps(metric))):
        close(stream(one, P[9:], Y[9:]).scalars()["mae"].compute(), ERRORS.mean())


def test_it_has_a_paired_test():
    first, second = (stream(new_metric(keep_units=True), p, Y).summary() for p in (P, OTHER))
    batches, rules = read_models(checked_rules("binary"), {"a": P, "b": OTHER}, Y, None, None)
    for found in (first.compare(second), StatisticAccumulator(MeanAbsoluteError(rules), 0.95).compare(*batches)):
        close(found["mae"].difference / found["mae"].se, scipy.stats.ttest_rel(ERRORS, OTHER_ERRORS).statistic)


def test_it_has_a_gradient():
    p = P.clone().requires_grad_()
    new_metric()(p, Y).backward()
    close(p.grad, torch.sign(P - Y) / 23)
