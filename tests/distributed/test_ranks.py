"""Plain loops on real ranks: syncing, faults, saving, Fabric, Accelerate and FSDP2."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import Running

import oracle
from ranks import error_of, on_ranks
from samples import TASKS, A, close, draw, make, weights
from torch_pccc import PCCC, Concordance, without_padding
from torch_pccc._distributed.collectives import Channel
from torch_pccc.functional import agreement
from variants import VARIANTS


def each(rank, scenario):
    return [scenario(variant, rank) for variant in VARIANTS.values()]


def by_variant(world, scenario):
    """Yield each variant with the outcomes of its ranks."""
    return zip(VARIANTS.values(), zip(*on_ranks(world, each, scenario), strict=True), strict=True)


def sharded(v, rank):
    metric, data = v.new(), TensorDataset(*v.data(13))
    for batch in without_padding(DataLoader(data, 2, sampler=DistributedSampler(data))):
        metric.update(*batch)
    return metric.compute(), metric.summary().count


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_a_padded_loop_gives_the_one_process_value(world):
    for v, outcomes in by_variant(world, sharded):
        for value, count in outcomes:
            close(value, v.expected(v.data(13)))
            assert torch.equal(value, outcomes[0][0])
            assert np.all(np.array(count) == 13)


INTERVALS = [(task, 4, average) for task in TASKS for average in ("micro", "macro", None)] + [
    ("multiclass", 1024, "micro")
]


def interval_data(task, classes):
    return (*draw(task, 61, classes, (3,) if classes == 4 else ()), weights(61))


def intervals(rank):
    records = []
    for task, classes, average in INTERVALS:
        metric, data = (
            make(task, classes, average=average, confidence=0.95),
            TensorDataset(*interval_data(task, classes)),
        )
        for batch in without_padding(DataLoader(data, 9, sampler=DistributedSampler(data))):
            metric.update(*batch)
        records.append(metric.summary())
    return records


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_the_interval_on_ranks_is_the_one_call_interval(world):
    for (task, classes, average), record in zip(INTERVALS, on_ranks(world, intervals)[-1], strict=True):
        p, y, w = interval_data(task, classes)
        expected = agreement(p, y, task, sample_weight=w, average=average, confidence=0.95)
        for field in ("pccc_se", "pccc_low", "pccc_high", "brier_se", "brier_low", "brier_high"):
            close(getattr(record, field), getattr(expected, field), 1e-10)


def idle(v, rank):
    metric, values = v.new(), []
    for seed in (0, 1):  # the second time, the idle rank has a result that it must not reuse
        if rank == 0:
            metric.update(*v.data(seed=seed))
        values += [[scalar.compute() for scalar in metric.scalars().values()], metric.compute()]
    return values[1::2]


def test_an_idle_rank_takes_part_like_any_other():
    for v, outcomes in by_variant(2, idle):
        close(outcomes, [[v.expected(v.data()), v.expected(v.data(), v.data(seed=1))]] * 2)


def collectives(v, rank):
    metric = v.new()
    with torch.profiler.profile() as quiet:
        metric.update(*v.data(5 + rank))
        metric(*v.data())
    with torch.profiler.profile() as sync:
        for scalar in metric.scalars().values():
            scalar.compute()
    return [sum(event.name.startswith("c10d::") for event in run.events()) for run in (quiet, sync)]


def test_scalars_share_one_collective_for_sums_and_two_for_exact_ranking():
    for v, outcomes in by_variant(2, collectives):
        assert outcomes == ([0, 2 if v.kind == "concordance" and "bin_width" not in v.options else 1],) * 2


def faults(v, rank):
    metric, (p, y) = v.new(), v.data(seed=rank)
    metric.update(p, y + 7 * (rank == 1))
    message = error_of(metric.compute)
    metric.reset()

    metric.update(p * (torch.nan if rank == 1 else 1), y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        diverged = metric.compute()
    metric.reset()

    metric(p[:9], y[:9])
    if rank == 1:
        assert "shape" in error_of(lambda: metric(p, y[:-1]))
    metric(p[9:], y[9:])
    return message, [str(warning.message) for warning in caught], diverged, metric.compute()


def test_faults_on_one_rank_reach_all_and_lose_nothing():
    for v, outcomes in by_variant(3, faults):
        for message, warned, diverged, value in outcomes:
            assert (message, warned) == outcomes[0][:2]
            assert "`target` has" in message
            assert len(warned) == 1
            assert diverged.isnan().all()
            close(value, v.expected(*(v.data(seed=rank) for rank in range(3))))


def options(v, rank):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1])][rank % 2]
    batch = v.data(20 + rank, seed=rank)
    metrics = {
        "group": v.new(process_group=group).clone(),
        "local": v.new(sync_on_compute=False),
        "custom": v.new(dist_sync_fn=gather_all_tensors),
        "step": v.new(dist_sync_on_step=True),
        "running": Running(v.new(), window=1),
    }
    steps = {name: metric(*batch) for name, metric in metrics.items()}
    return steps, {name: metric.compute() for name, metric in metrics.items()}


def test_torchmetrics_options_are_honoured():
    for v, outcomes in by_variant(3, options):
        batches = [v.data(20 + rank, seed=rank) for rank in range(3)]
        everyone = v.expected(*batches)
        for rank, (steps, totals) in enumerate(outcomes):
            own = v.expected(batches[rank])
            close(list(steps.values()), [own, own, own, everyone, own])
            close(list(totals.values()), [v.expected(*batches[rank % 2 :: 2]), own, everyone, everyone, everyone])


MIXED = [np.float32([0.1, 3, -0.0]), np.int64([3, 0, 2**40 + 1, 2**40]), np.float64([0.1, 2**40 + 0.5]), np.float16([])]


def mixed_types(rank):
    metric = Concordance()
    metric.update(MIXED[rank], np.arange(len(MIXED[rank])) % 2, [2, 2] if rank == 2 else None)
    return metric.summary()


def test_ranks_may_hold_scores_of_different_types():
    scores = [score for one in MIXED for score in one.tolist()]
    expected = oracle.pairs(scores, [0, 1, 0, 0, 1, 0, 1, 0, 1], [1] * 7 + [2, 2])
    assert [(r.concordant, r.discordant, r.tied) for r in on_ranks(4, mixed_types)] == [expected] * 4


def saving(v, rank):
    metric = v.new()
    metric.persistent(True)
    metric.update(*v.data(seed=rank))
    own = metric.state_dict()
    with metric.sync_context():
        whole = metric.state_dict()
    values = []
    for saved in (own, whole):
        pair = MetricCollection({"a": v.new(), "b": v.new()})
        pair.load_state_dict({f"{name}.{key}": value for name in "ab" for key, value in saved.items()})
        values.append(pair.compute()["b"])
        with pair.a.sync_context():
            close(pair.a.compute(), values[-1])
        pair.update(*v.data(seed=8 + rank))
        values.append(pair.compute()["b"])
    return values, own, whole


def test_saved_state_is_counted_once():
    for v, outcomes in by_variant(2, saving):
        saved = v.data(seed=0), v.data(seed=1)
        for values, _, _ in outcomes:
            close(values, [v.expected(*saved), v.expected(*saved, v.data(seed=8), v.data(seed=9))] * 2)
        _, own, whole = outcomes[1]
        metric = v.new()
        metric.load_state_dict(whole)
        close(metric.compute(), v.expected(*saved))
        with pytest.warns(UserWarning, match="only the rows of rank 1 of 2"):
            metric.load_state_dict(own)
        close(metric.compute(), v.expected(saved[1]))


def resumed(rank, metric):
    metric.update([0.5], [rank % 2])
    return metric.summary().count


@pytest.mark.parametrize(("syncs", "count"), [(True, 9), (False, 7)])
def test_state_loaded_before_the_ranks_start_is_counted_once(syncs, count):
    source, metric = PCCC("binary"), PCCC("binary", sync_on_compute=syncs)
    source.persistent(True)
    source.update(*A)
    metric.load_state_dict(source.state_dict())
    assert on_ranks(3, resumed, metric) == [count] * 3


@pytest.mark.parametrize(
    ("config", "bound", "carriers"),
    [
        ("cuda:nccl", None, ["cuda", "cuda:1"]),
        ("cuda:nccl", "cuda:3", ["cuda:3", "cuda:3"]),
        ("cpu:gloo,cuda:nccl", None, ["cuda", "cuda:1"]),
        ("cpu:gloo,cuda:gloo", None, ["cpu", "cpu"]),
    ],
)
def test_all_ranks_send_from_one_kind_of_device_that_the_backend_takes(config, bound, carriers, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    channel = Channel(SimpleNamespace(bound_device_id=bound and torch.device(bound)))
    assert [str(channel.carrier(torch.device(home))) for home in ("cpu", "cuda:1")] == carriers


def evaluate(loader, model=lambda x: x):
    metric = make("multiclass", from_logits=True)
    with torch.no_grad():
        for x, y in without_padding(loader):
            metric.update(model(x), y)
    return metric.compute(), metric.summary().count


def logits():
    return TensorDataset(*draw("multiclass", 13, logits=True))


def with_fabric(rank):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp")
    fabric.launch()
    return evaluate(fabric.setup_dataloaders(DataLoader(logits(), 2)))


def with_accelerate(rank):
    from accelerate import Accelerator, DataLoaderConfiguration

    dispatching = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    assert "dispatch_batches" in error_of(lambda: without_padding(dispatching.prepare(DataLoader(logits(), 2))))
    return evaluate(Accelerator(cpu=True).prepare(DataLoader(logits(), 3, shuffle=True)))


def with_fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 4, bias=False, dtype=torch.float64)
            self.metric = make("multiclass", from_logits=True)

    with torch.device("meta"):
        model = fully_shard(Model(), mesh=init_device_mesh("cpu", (3,)))
    model.to_empty(device="cpu")
    with torch.no_grad():
        share = model.weight.to_local()
        share.copy_(torch.eye(4)[2 * rank : 2 * rank + len(share)])
        for x, y in without_padding(DataLoader(logits(), 2, sampler=DistributedSampler(logits()))):
            model.metric.update(model(x), y)
    return model.metric.compute(), model.metric.summary().count


@pytest.mark.parametrize("loop", [with_fabric, with_accelerate, with_fsdp2])
def test_other_launchers(loop):
    for value, count in on_ranks(3, loop):
        close(value, oracle.agreement(*logits().tensors, "multiclass", from_logits=True)[0])
        assert count == 13
