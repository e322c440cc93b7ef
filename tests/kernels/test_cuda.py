"""Everything that needs a GPU. `make gpu-check` runs it."""

import itertools
import math
from unittest import mock

import pytest
import torch

import oracle
from ranks import on_ranks
from samples import TASKS, both, close, draw, make, weights, with_ignored
from torch_pccc import Concordance, functional, without_padding
from torch_pccc._inference.statistic import Statistic
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._kernels import dispatch
from torch_pccc._statistics.agreement.options import checked_options
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from variants import VARIANTS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_variant = pytest.mark.parametrize("v", VARIANTS.values(), ids=VARIANTS)
NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["kernels", "torch"])
def cuda_backend(request, monkeypatch, caplog):
    caplog.set_level("INFO", "torch_pccc")
    if request.param == "kernels":
        pytest.importorskip("triton")
        monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0)
    yield
    assert not [name for name, family in dispatch.FAMILIES.items() if family.broken and "cuda" in name]


def fused_and_defined(task, p, y, w=None, average="micro", **options):
    from torch_pccc._kernels.cuda import agreement as fused

    rules = checked_rules(task, class_dim=None if task == "binary" else 1, **options)
    batch, rules = read_input(rules, p, y, w)
    statistic = AgreementStatistic(rules, checked_options(rules, average, "u", None))
    expected = statistic.fields.pack(Statistic.block_sums(statistic, batch, by_row=False))
    on_gpu = batch.map(lambda tensor: tensor.cuda())
    return fused.add_totals(statistic, torch.zeros_like(expected).cuda(), on_gpu), statistic.totals(on_gpu), expected


@pytest.mark.parametrize(
    ("rows", "classes", "positions", "classes_last"),
    [(1, 2, (), False), (2500, 3, (), False), (70, 131, (), False), (3, 5, (31, 19), False), (2, 1067, (45,), True)],
)
@pytest.mark.parametrize("task", TASKS)
def test_the_kernels_agree_with_the_definition(task, rows, classes, positions, classes_last):
    for logits, masked, average, dtype in [
        (True, False, "micro", torch.bfloat16),
        (True, True, None, torch.float32),
        (False, True, "micro", torch.float16),
        (True, False, None, torch.float64),
    ]:
        p, y = draw(task, rows, classes, positions, logits=logits, dtype=dtype)
        if classes_last and task != "binary":
            p = p.movedim(1, -1).contiguous().movedim(-1, 1)
        inputs = (with_ignored(y), weights(rows).float()) if masked else (y, None)
        *found, expected = fused_and_defined(
            task, p, *inputs, average, from_logits=logits, ignore_index=-100 if masked else None
        )
        tolerance = (
            (3e-7 if logits and dtype != torch.float64 else 1e-14)
            * 9
            * p.numel()
            / (1 if task == "binary" else classes)
        )
        close(found, [expected] * 2, tolerance)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_the_kernels_count_faults_as_the_definition_does(task, logits):
    p, y = draw(task, 40, 5, logits=logits)
    y, w = y.double(), torch.ones(40)
    p[0], p[1], p[2], p[3], p[4], p[5] = NAN, NAN, 1.002, -0.002, INF, -INF
    y[0], y[6], y[7], y[8], y[9] = -100, -1, 5.5, NAN, 60
    w[10], w[11], w[12] = -1, NAN, INF
    *found, expected = fused_and_defined(task, p, y, w, from_logits=logits, ignore_index=-100)
    close([counts[:4] for counts in found], [expected[:4]] * 2)


@pytest.mark.usefixtures("cuda_backend")
@every_variant
def test_cuda_never_synchronises(v):
    metric, batch = v.new().cuda(), [tensor.cuda() for tensor in v.data()]
    metric(*batch)  # loading a kernel may wait
    metric.reset()
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*batch)
        value = metric(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close([value, metric.compute()], [v.expected(v.data()), v.expected(v.data(), v.data())])


@pytest.mark.usefixtures("cuda_backend")
def test_steps_keep_their_own_values_under_inference_mode_autocast_and_on_other_streams():
    metric, values = make("multiclass", from_logits=True).cuda(), []
    batches = [draw("multiclass", seed=seed, logits=True, dtype=torch.float32) for seed in range(4)]
    contexts = [torch.inference_mode(), torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()), torch.no_grad()]
    for batch, context in zip(batches, contexts, strict=True):
        with context:
            values.append(metric(*(tensor.cuda() for tensor in batch)))
        torch.cuda.synchronize()
    close(values, [oracle.agreement(*batch, "multiclass", from_logits=True)[0] for batch in batches], 1e-6)


@pytest.mark.usefixtures("cuda_backend")
@every_variant
def test_cuda_in_deterministic_mode(v, monkeypatch, deterministic):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    metric = v.new()  # left on the CPU: it follows its input
    outcomes = [metric(*(tensor.cuda() for tensor in v.data())), metric.compute()]
    assert outcomes[1].is_cuda
    close(outcomes, [v.expected(v.data())] * 2)


@pytest.mark.usefixtures("cuda_backend")
def test_a_large_vocabulary_and_a_confident_model():
    x, y = draw("multiclass", 40, 50_257, logits=True, dtype=torch.bfloat16)
    for margin in (0, 17):  # the second leaves a long tail of tiny probabilities
        x[range(30), y[:30]] += margin
        x[30:, 5] = -INF
        metric = make("multiclass", 50_257, from_logits=True, estimator="v")
        with torch.autocast("cuda"):
            metric.update(x.repeat(60, 1).cuda(), y.repeat(60).cuda())
        close(both(metric.summary()), oracle.agreement(x, y, "multiclass", from_logits=True, estimator="v"), 1e-6)


@pytest.mark.usefixtures("cuda_backend")
@pytest.mark.parametrize("average", ["micro", None])
def test_millions_of_pixels_in_few_classes(average):
    x, y = draw("multiclass", 7, 3, (16,), logits=True, dtype=torch.bfloat16)
    y = with_ignored(y)
    options = {"from_logits": True, "ignore_index": -100, "estimator": "v", "average": average}
    record = functional.agreement(x.cuda().repeat(1, 1, 2**16), y.cuda().repeat(1, 2**16), "multiclass", **options)
    close(both(record), oracle.agreement(x, y, "multiclass", **options), 1e-6)
    assert record.count == (y != -100).sum() * 2**16


@pytest.mark.usefixtures("cuda_backend")
@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_a_model_that_finds_very_rare_non_events_keeps_six_digits(task):
    y = (torch.arange(2**18) >= 2).long()
    y = y if task == "binary" else torch.stack([y, y], 1)
    for lead in (5.0, 6.0, 7.0, INF):
        x = (2.0 * y - 1) * lead
        found = functional.pccc(x.cuda(), y.cuda(), task, from_logits=True)
        close(found, functional.pccc(x.double().sigmoid(), y, task), 1e-6)


def hard_for_float32(kind, classes):
    """Return logits and labels on which sums in float32 could lose the sixth digit."""
    rows = 2**25 // classes
    x, y = 2 * torch.randn(rows, classes, device="cuda"), torch.randint(classes, (rows,), device="cuda")
    if kind == "constant":
        return x[:1].repeat(rows, 1), y
    if kind == "confident":
        return x.scatter(1, y[:, None], 21.0), y
    if kind == "confidently wrong":  # each other class has just under half of the last bit of the first
        return torch.zeros_like(x).index_fill(1, y.new_zeros(1), 16.7), y.clamp(min=1)
    y[3:] = 0
    x = torch.zeros_like(x) if kind == "rare and even" else x / 4
    return x.scatter(1, y[:, None], math.log(classes * rows**0.5)), y  # the misses weigh as much as the rare labels


@pytest.mark.usefixtures("cuda_backend")
@pytest.mark.parametrize("average", ["micro", None])
@pytest.mark.parametrize("kind", ["constant", "confident", "confidently wrong", "rare", "rare and even"])
@pytest.mark.parametrize(("classes", "as_images"), [(2, False), (19, True), (1000, False), (50_257, False)])
def test_large_batches_of_narrow_logits_keep_six_digits(classes, as_images, kind, average):
    torch.manual_seed(classes)
    x, y = hard_for_float32(kind, classes)
    x, y = (x.T.contiguous()[None], y[None]) if as_images else (x, y)
    found = functional.agreement(x, y, "multiclass", from_logits=True, average=average)
    with mock.patch.object(dispatch, "WORK_BEFORE_COMPILING", INF):
        expected = functional.agreement(x.double().softmax(1), y, "multiclass", average=average)
    torch.testing.assert_close(found.pccc, expected.pccc, rtol=0, atol=1e-6, equal_nan=True)
    close(found.brier, expected.brier, 1e-6 * max(1, expected.brier.max().item()))


def test_many_scores():
    s, y = draw("binary", 100, dtype=torch.bfloat16)
    metric = Concordance()
    for _ in range(60):
        metric.update(s.repeat(1000).cuda(), y.repeat(1000).cuda())
    assert metric.summary().concordant == oracle.pairs(s.tolist(), y.tolist())[0] * 60_000**2


@pytest.mark.parametrize("task", TASKS)
def test_the_report_is_the_same_on_either_device(task):
    (a, y), b = draw(task, 90, positions=(3,)), draw(task, 90, positions=(3,), seed=1)[0]
    options = {"by": torch.arange(90) % 2, "cluster": torch.arange(90) // 4, "sample_weight": weights(90)}
    on_cpu = functional.report({"a": a, "b": b}, y, task, **options).to_frame()
    on_gpu = functional.report({"a": a.cuda(), "b": b.cuda()}, y.cuda(), task, **options).to_frame()
    close(*(frame[["value", "low", "high"]].fillna(0) for frame in (on_gpu, on_cpu)), 1e-9)


@pytest.mark.parametrize("step", ["plain", "flattened", "sorted"])
def test_a_padded_loop_reads_back_at_most_its_one_verdict(step):
    p, y = draw("multiclass", 23, positions=(3,))
    dataset, metric = torch.utils.data.TensorDataset(p, y), make("multiclass").cuda()
    for rank in range(2):
        sampler = torch.utils.data.DistributedSampler(dataset, 2, rank)
        for batch in without_padding(torch.utils.data.DataLoader(dataset, 4, sampler=sampler)):
            x, labels = (tensor.cuda() for tensor in batch)
            if step == "flattened":
                x, labels = x.mT.flatten(0, 1), labels.flatten()
            elif step == "sorted":
                x, labels = x.flip(0), labels.flip(0)
            torch.cuda.set_sync_debug_mode("error")
            try:
                metric.update(x, labels)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    close(metric.compute(), oracle.agreement(p, y, "multiclass")[0])


def over_nccl(rank):
    torch.cuda.set_device(rank)
    outcomes = []
    for v, device in itertools.product(VARIANTS.values(), ("cuda", "cpu")):
        metric, restored = v.new(), v.new().to(device)
        metric.persistent(True)
        if rank == 0:
            metric.update(*(tensor.to(device) for tensor in v.data()))
        restored.load_state_dict(metric.whole_state_dict())
        outcomes.append([metric.compute().cpu(), restored.compute().cpu()])
    return outcomes


@pytest.mark.parametrize("backend_name", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_with_an_idle_rank_and_with_state_on_the_cpu(backend_name):
    for outcomes in on_ranks(min(2, torch.cuda.device_count()), over_nccl, backend=backend_name):
        for index, v in enumerate(VARIANTS.values()):
            close(outcomes[2 * index : 2 * index + 2], [[v.expected(v.data())] * 2] * 2)


def sharing_one_gpu(rank):
    values = []
    for v in VARIANTS.values():
        metric, dataset = v.new().cuda(), torch.utils.data.TensorDataset(*v.data(23))
        loader = torch.utils.data.DataLoader(dataset, 4, sampler=torch.utils.data.DistributedSampler(dataset))
        for batch in without_padding(loader):
            metric.update(*(tensor.cuda() for tensor in batch))
        values.append(metric.compute().cpu())
    return values


def test_two_gloo_ranks_with_their_states_on_the_gpu():
    for values in on_ranks(2, sharing_one_gpu):
        for value, v in zip(values, VARIANTS.values(), strict=True):
            close(value, v.expected(v.data(23)))
