"""The accelerator path. The meta device has no values, so any read-back there is an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from ranks import on_ranks
from samples import TASKS, both, close, draw, make, weights, with_ignored
from torch_pccc import Concordance
from torch_pccc._input import values
from variants import VARIANTS

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_variant = pytest.mark.parametrize("v", VARIANTS.values(), ids=VARIANTS)


class Launches(TorchDispatchMode):
    """Record the operations that would launch a kernel, and the largest tensor that they make."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outcome = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.names.append(operation.overloadpacket.__name__)
            self.largest = max(self.largest, outcome.nbytes if isinstance(outcome, torch.Tensor) else 0)
        return outcome


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@every_variant
@pytest.mark.parametrize("weighted", [False, True])
def test_update_and_forward_read_nothing_back(v, weighted):
    batch = [tensor.to("meta") for tensor in (*v.data(), *[weights(24)] * weighted)]
    metric = v.new(ignore_index=-100).to("meta")
    with Launches() as launches:
        for _ in range(3):
            metric.update(*batch)
    assert not {"cumsum", "bincount", "sort"} & set(launches.names)
    assert metric(*batch).is_meta


def test_grouped_intervals_read_nothing_back():
    metric = make("multiclass", 5000, confidence=0.95, from_logits=True)
    assert metric(meta(8, 5000, 3), meta(8, 3, dtype=torch.int64)).is_meta


@pytest.mark.parametrize(
    ("task", "options", "most"),
    [
        ("multiclass", {"from_logits": True}, 32),
        ("multiclass", {"from_logits": True, "ignore_index": -100}, 42),
        ("multiclass", {}, 40),
        ("binary", {"from_logits": True}, 26),
    ],
)
def test_an_update_launches_few_kernels_whatever_its_size(task, options, most):
    counts = []
    for rows in (8, 8192):
        batch = meta(*(rows, 1000)[: 1 + (task != "binary")]), meta(rows, dtype=torch.int64)
        metric = make(task, 1000, **options).to("meta")
        with Launches() as launches:
            metric.update(*batch)
        counts.append(len(launches.names))
    assert counts[0] == counts[1] <= most


@pytest.mark.parametrize("shape", [(16, 50_257, 1024), (1, 19, 4096, 4096), (100_000, 1000)])
def test_temporaries_do_not_grow_with_the_batch(shape):
    batch = meta(*shape), meta(shape[0], *shape[2:], dtype=torch.int64), meta(shape[0])
    with Launches() as launches:
        make("multiclass", shape[1], from_logits=True, ignore_index=-100).update(*batch)
    assert launches.largest <= 2**28


@pytest.mark.parametrize("task", TASKS)
def test_counting_faults_finds_none_in_valid_input(task, monkeypatch):
    """An accelerator always counts, where the CPU first looks at the extremes."""
    monkeypatch.setattr(values, "known_within", lambda *_: False)
    for soft in (False, True):
        p, y = draw(task, soft=soft)
        y = y if soft else with_ignored(y)
        metric = make(task, ignore_index=-100, confidence=0.95)
        metric.update(p, y, weights(23))
        close(both(metric.summary()), oracle.agreement(p, y, task, sample_weight=weights(23), ignore_index=-100))


@cuda
@every_variant
def test_cuda_never_synchronises(v):
    metric, batch = v.new().cuda(), [tensor.cuda() for tensor in v.data()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*batch)
        value = metric(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close([value, metric.compute()], [v.expected(v.data()), v.expected(v.data(), v.data())])


@cuda
@every_variant
def test_cuda_in_deterministic_mode(v, monkeypatch, deterministic):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    metric = v.new()  # left on the CPU: it follows its input
    outcomes = [metric(*(tensor.cuda() for tensor in v.data())), metric.compute()]
    assert outcomes[1].is_cuda
    close(outcomes, [v.expected(v.data())] * 2)


@cuda
def test_cuda_on_large_bf16_logits_and_many_scores():
    x, y = draw("multiclass", 40, 50_257, logits=True, dtype=torch.bfloat16)
    value = make("multiclass", 50_257, from_logits=True)(x.repeat(20, 1).cuda(), y.repeat(20).cuda())
    v = oracle.agreement(x, y, "multiclass", from_logits=True, estimator="v")[0]
    close(value, 800 * v / (799 + v), 1e-6)
    s, y = draw("binary", 100, dtype=torch.bfloat16)
    metric = Concordance()
    for _ in range(30):
        metric.update(s.repeat(1000).cuda(), y.repeat(1000).cuda())
    assert metric.summary().concordant == oracle.pairs(s.tolist(), y.tolist())[0] * 30_000**2


def over_nccl(rank):
    torch.cuda.set_device(rank)
    outcomes = []
    for v in VARIANTS.values():
        for device in ("cuda", "cpu"):
            metric = v.new()
            if rank == 0:
                metric.update(*(tensor.to(device) for tensor in v.data()))
            outcomes.append(metric.compute().cpu())
    return outcomes


@cuda
def test_nccl_with_an_idle_rank_and_with_state_on_the_cpu():
    for outcomes in on_ranks(min(2, torch.cuda.device_count()), over_nccl, backend="nccl"):
        for index, v in enumerate(VARIANTS.values()):
            close(outcomes[2 * index : 2 * index + 2], [v.expected(v.data())] * 2)
