"""TorchMetrics' wrappers and collections on two ranks."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.wrappers import ClasswiseWrapper, Running

import oracle
from ranks import on_ranks
from samples import close, draw, make, stream
from torch_pccc import PCCC, BrierScore, Concordance, without_padding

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


def merged_after_a_load_and_while_synced(rank):
    outcomes = []
    for cls, options in [(PCCC, {"confidence": 0.95, "keep_units": True}), (Concordance, {})]:
        saved, resumed, after_load, while_synced, reloaded = (make("multiclass", cls=cls, **options) for _ in range(5))
        saved.persistent(True)
        resumed.load_state_dict(stream(saved, P[rank:20:2], Y[rank:20:2]).whole_state_dict())
        after_load.merge_state(stream(resumed, P[20 + rank :: 2], Y[20 + rank :: 2]))
        with resumed.sync_context():
            while_synced.merge_state(resumed)
            while_synced.merge_state(resumed.metric_state)
        while_synced.persistent(True)
        reloaded.load_state_dict(while_synced.state_dict())
        outcomes.append([total.summary().count for total in (after_load, while_synced.clone(), reloaded)])
        outcomes.append(after_load.compute())
    return outcomes


def test_a_merge_counts_loaded_or_synced_rows_once_and_not_once_for_each_rank():
    for counts, value, counts_of_ranking, _ in on_ranks(2, merged_after_a_load_and_while_synced):
        assert counts == counts_of_ranking == [41, 82, 82]
        close(value, VALUE)


def merged_after_a_doubtful_drop(rank):
    rows = TensorDataset(draw("binary", 23)[0], (torch.arange(23) == 22).long())
    metric, total, running = PCCC("binary"), PCCC("binary"), Running(PCCC("binary"), 10)
    for p, y in without_padding(DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False))):
        for one in (metric, running):
            one.update(p.flip(0), y.flip(0))
    total.merge_state(metric)
    for one in (metric, total, running):
        with pytest.raises(ValueError, match="could not be located"):
            one.compute()


def test_a_refusal_that_needs_all_ranks_survives_a_merge():
    on_ranks(2, merged_after_a_doubtful_drop)


def exchanged(rank):
    counts = []
    for cls in (PCCC, Concordance):
        own, fresh = stream(make("multiclass", cls=cls), P[rank::2], Y[rank::2]), make("multiclass", cls=cls)
        torch.distributed.all_gather_object(everyones := [None, None], own)
        lopsided = own.clone()
        for metric in (own, lopsided)[: 2 - rank]:  # so that rank 0 alone adds to the second
            metric.merge_state(everyones[1 - rank])
        for metric in everyones:
            fresh.merge_state(metric)
        counts += [metric.summary().count for metric in (own, lopsided, fresh)]
    return counts


def test_ranks_that_merge_each_others_metrics_count_each_row_once():
    assert on_ranks(2, exchanged) == [[41] * 6] * 2
