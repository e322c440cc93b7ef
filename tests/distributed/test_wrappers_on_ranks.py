"""TorchMetrics' wrappers and collections on two ranks."""

import pytest
from torchmetrics import MetricCollection
from torchmetrics.wrappers import ClasswiseWrapper, Running

import oracle
from ranks import on_ranks
from samples import close, draw, make, stream
from torch_pccc import PCCC, BrierScore, Concordance

P, Y = draw("multiclass", 41)
VALUE, BRIER = oracle.agreement(P, Y, "multiclass")


def pair():
    return MetricCollection({"brier": make("multiclass", cls=BrierScore), "pccc": make("multiclass")})


def the_same_rows(rank):
    running = stream(Running(make("multiclass"), 2), P, Y, size=30)
    classwise = stream(ClasswiseWrapper(make("multiclass", average=None)), P, Y).to("cpu")
    members = [classwise.metric, *stream(pair(), P, Y).clone().values()]
    for cls in (PCCC, Concordance):
        members.append(cls("multiclass", P.shape[1]))
        members[-1].merge_state(stream(cls("multiclass", P.shape[1]), P, Y))
    return running.compute(), [member.summary().count for member in members]


def test_rows_that_both_ranks_hold_count_once_in_wrappers_copies_and_merges():
    for value, counts in on_ranks(2, the_same_rows):
        close(value, VALUE)
        assert counts == [41] * 5


def idle_after_a_reset(rank):
    collection = stream(pair(), *draw("multiclass", seed=1 + rank))
    collection["pccc"].reset()
    if rank == 0:
        collection.update(P, Y)
    return list(collection.compute().values())


def synced_follower(rank):
    collection = stream(pair(), P[rank::2], Y[rank::2])
    with collection.pccc.sync_context():
        return list(collection.compute().values())


@pytest.mark.parametrize("program", [idle_after_a_reset, synced_follower])
def test_members_that_share_their_sums_report_the_current_rows_of_all_ranks(program):
    close(on_ranks(2, program), [[BRIER, VALUE]] * 2)
