"""The accelerator path. The meta device has no values, so any read-back there is an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from samples import TASKS, both, close, draw, make, weights, with_ignored
from torch_pccc import functional, without_padding
from torch_pccc._input import misreading, values
from variants import VARIANTS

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


@every_variant
@pytest.mark.parametrize("call", ["update", "forward"])
def test_an_update_is_refused_while_a_cuda_graph_is_captured(v, call, monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    metric, (p, y) = v.new(), v.data()
    metric.update(p, y)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="Update it after each replay"):
        getattr(metric, call)(p.as_subclass(OnCuda), y)
    close(metric.compute(), v.expected((p, y)))


def test_the_capture_of_an_update_inside_a_transform_is_refused(monkeypatch):
    metric, (p, y) = make("binary"), draw("binary")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="Update it after each replay"):
        torch.func.grad(lambda preds: metric(preds, y))(p)


@every_variant
def test_a_weighted_step_stays_on_its_device_whatever_the_default_one_is(v):
    metric, batch = v.new().to("meta"), [tensor.to("meta") for tensor in (*v.data(), weights(24))]
    with torch.device("cpu"):
        assert metric(*batch).is_meta


def test_grouped_intervals_read_nothing_back():
    metric = make("multiclass", 5000, confidence=0.95, from_logits=True)
    assert metric(meta(8, 5000, 3), meta(8, 3, dtype=torch.int64)).is_meta


def launches_of(metric, batch, updates):
    with Launches() as launches:
        for _ in range(updates):
            metric.update(*batch)
        assert metric.metric_state
    return len(launches.names)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_small_batch_costs_little_more_than_its_two_copies(task):
    batch = meta(*(64, 100)[: 1 + (task != "binary")]), meta(64, dtype=torch.int64)
    assert launches_of(make(task, 100, from_logits=True).to("meta"), batch, 200) <= 2.75 * 200


@pytest.mark.parametrize(
    ("task", "options", "weighted"),
    [
        *((task, {}, False) for task in TASKS),
        ("multiclass", {"average": None}, False),
        ("multiclass", {"ignore_index": -100}, False),
        ("multiclass", {}, True),
    ],
)
def test_a_small_step_takes_at_most_thirty_launches(task, options, weighted):
    batch = [tensor.to("meta") for tensor in (*draw(task, 64, dtype=torch.float32), *[weights(64).float()] * weighted)]
    metric = make(task, from_logits=True, **options).to("meta")
    for _ in range(5):
        metric(*batch)
    with Launches() as launches:
        metric(*batch)
    assert sum(name != "new_empty" for name in launches.names) <= 30


def test_large_images_share_the_launches_that_follow_the_work_on_their_pixels():
    batch = meta(4, 19, 512, 512), meta(4, 512, 512, dtype=torch.int64)
    metric = make("multiclass", 19, from_logits=True, ignore_index=255).to("meta")
    assert launches_of(metric, batch, 50) <= 20 * 50


@pytest.mark.parametrize("options", [{"from_logits": True}, {"from_logits": True, "ignore_index": -100}, {}])
def test_a_batch_of_one_block_launches_as_many_kernels_whatever_its_size(options):
    batches = [(meta(rows, 1000), meta(rows, dtype=torch.int64)) for rows in (4096, 16_384)]
    counts = [launches_of(make("multiclass", 1000, **options).to("meta"), batch, 1) for batch in batches]
    assert counts[0] == counts[1]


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


@pytest.mark.parametrize("mistake", ["applied twice", "two columns"])
def test_glances_refuse_input_that_means_something_else_until_a_batch_clears_it(mistake, monkeypatch):
    """An accelerator keeps copies of a few vectors, where the CPU looks at each batch."""
    monkeypatch.setattr(misreading, "has_values", lambda _: False)
    p, y = draw("multiclass", classes=2, positions=(3,), dtype=torch.float32)
    metric, sound = make("multiclass", 2, from_logits=True), p.log()
    if mistake == "two columns":
        metric, p, y, sound = make("binary"), p[..., 0], torch.nn.functional.one_hot(y[:, 0]), p[..., 0] / 2
    for _ in range(3):
        metric.update(p, y)
    p.copy_(sound)
    with pytest.raises(ValueError, match=mistake):
        metric.compute()
    metric.update(p, y)
    assert metric.compute().isfinite()


def test_text_labels_stay_off_the_default_device():
    with torch.device("meta"):
        value = functional.brier_score([0.75, 0.25], ["fraud", "fine"], "binary", labels=("fine", "fraud"))
    assert value == 0.25**2


def test_labels_that_are_compared_on_the_host_are_waited_for(monkeypatch):
    copy_to, waits = torch.Tensor.to, []

    def noting_waits(tensor, *args, **kwargs):
        waits.append(not kwargs.get("non_blocking"))
        return copy_to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", noting_waits)
    dataset, metric = torch.utils.data.TensorDataset(*draw("binary", 23, positions=(3,))), make("binary")
    loader = torch.utils.data.DataLoader(dataset, 4, sampler=torch.utils.data.DistributedSampler(dataset, 2, 1))
    for p, y in without_padding(loader):
        metric.update(p.flatten().clone(), y.flatten().clone())
    assert waits
    assert all(waits)
