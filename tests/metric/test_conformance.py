"""What every metric must survive, in one process."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import MetricTracker, Running

from samples import close
from torchscript import with_torchscript
from variants import VARIANTS


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS)
def v(request):
    return request.param


@pytest.fixture
def a(v):
    return v.data(seed=1)


@pytest.fixture
def b(v):
    return v.data(17, seed=2)


@pytest.fixture
def metric(v, a):
    """A metric that holds batch `a`, and has a cached result."""
    metric = v.new()
    metric.update(*a)
    metric.compute()
    return metric


class Model(torch.nn.Module):
    def __init__(self, metric):
        super().__init__()
        self.layer, self.metric = torch.nn.Linear(2, 2), metric

    def forward(self, x):
        return self.layer(x)


def test_forward_returns_the_batch_and_keeps_the_total(v, metric, a, b):
    value = metric(*b)
    assert value.dtype == metric.compute().dtype == torch.float64
    close(value, v.expected(b))
    close(metric.compute(), v.expected(a, b))
    assert metric.update_count == 2


def test_compute_is_repeatable_and_its_result_is_the_callers(v, metric, a):
    metric.compute().zero_()
    close(metric.compute(), v.expected(a))


def test_a_record_does_not_change_with_the_metric(metric, b):
    record = metric.summary()
    before = repr(record)
    metric.update(*b)
    assert repr(record) == repr(pickle.loads(pickle.dumps(record))) == before


def test_reset(v, metric, b):
    metric.reset()
    with pytest.warns(UserWarning, match="before `update`"):
        assert metric.compute().isnan().all()
    metric.update(*b)
    close(metric.compute(), v.expected(b))


def through_torch_save(metric):
    torch.save(metric, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [lambda m: m.clone(), copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_whole_and_independent(v, metric, a, b, duplicate):
    twin = duplicate(metric)
    twin.update(*b)
    close([twin.compute(), metric.compute()], [v.expected(a, b), v.expected(a)])
    next(iter(twin.scalars().values())).reset()
    assert (twin.update_count, metric.update_count) == (0, 1)


def test_state_is_saved_only_when_persistent(v, metric, a, b):
    model = Model(metric)
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    assert not list(model.buffers())
    metric.persistent(True)
    saved = model.state_dict()
    metric.update(*b)
    saved = {key: value.bfloat16() if value.is_floating_point() else value for key, value in saved.items()}
    for target in (Model(v.new()), model):
        target.load_state_dict(saved)
        close(target.metric.compute(), v.expected(a))
        target.metric.update(*b)
        close(target.metric.compute(), v.expected(a, b))


def test_a_state_of_other_options_or_a_later_format_is_refused(v, metric, a):
    other = v.new(ignore_index=7)
    other.persistent(True)
    with pytest.raises(ValueError, match="saved with other options"):
        metric.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="format 99"):
        metric.load_state_dict({"torch_pccc_format": torch.tensor([99, 0, 1])})
    with pytest.raises(RuntimeError, match="Unexpected key"):
        metric.load_state_dict({"junk": torch.zeros(1)})
    for incoming in (other, other.metric_state, 3):
        with pytest.raises(ValueError, match="same options"):
            metric.merge_state(incoming)
    close(metric.compute(), v.expected(a))


def test_merge_state(v, metric, a, b):
    total, other = v.new(), v.new()
    total.merge_state(v.new())
    total.merge_state(metric)
    close(total.compute(), v.expected(a))
    other.update(*b)
    total.merge_state(other.metric_state)
    close(total.compute(), v.expected(a, b))
    total.update(*a)
    close([total.compute(), metric.compute(), other.compute()], [v.expected(a, b, a), v.expected(a), v.expected(b)])


@pytest.mark.parametrize(
    "cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.float32), lambda m: m.cpu()]
)
def test_casting_the_model_leaves_the_state_alone(v, metric, a, b, cast):
    cast(Model(metric))
    metric.set_dtype(torch.float16)
    close(metric.compute(), v.expected(a))
    metric.update(*b)
    close(metric.compute(), v.expected(a, b))
    metric.reset()
    close(metric(*b), v.expected(b))


def test_autocast_and_a_narrow_default_dtype(v, a):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            metric = v.new()
            values = [metric(*a), metric.compute()]
    finally:
        torch.set_default_dtype(torch.float32)
    close(values, [v.expected(a)] * 2)


@pytest.mark.parametrize(("given", "cast_to"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_input_of_one_half_type_under_autocast_to_the_other(v, a, given, cast_to):
    metric, preds = v.new(), ((a[0] * 32).floor() / 32).to(given)
    if v.task == "multiclass" and not v.options.get("from_logits"):
        preds[:, 0] += 1 - preds.sum(1)  # the costs of ordered classes are defined for rows that sum to exactly 1
    with torch.autocast("cpu", cast_to):
        metric.update(preds, a[1])
        metric.update(list(preds), a[1])
        value = metric.compute()
    close(value, v.expected((preds, a[1]), (preds, a[1])), 1e-6)


def test_a_loss_may_be_added_to_a_value_in_place(v, a):
    metric, loss = v.new(), torch.ones((), requires_grad=True)
    for value in (metric(*a), metric.compute()):
        value += loss
        close(value, v.expected(a) + 1)
    close(metric.compute(), v.expected(a))


def test_inference_mode_on_and_off(v, a, b):
    with torch.inference_mode():
        metric = v.new()
        metric(*a)
        close(metric.compute(), v.expected(a))
    metric.update(*b)
    with torch.inference_mode():
        target = a[1].clone()
    metric(a[0].clone().requires_grad_(), target)
    close(metric.compute(), v.expected(a, b, a))


@pytest.mark.parametrize("place", [lambda m: m.to_empty(device="cpu"), lambda m: m.metric.to("cpu"), lambda m: m])
def test_construction_on_the_meta_device(v, a, place):
    with torch.device("meta"):
        model = Model(v.new())
    place(model)
    model.metric.update(*a)
    close(model.metric.compute(), v.expected(a))


def test_moving_off_the_meta_device_rebuilds_zeros(v, metric, b):
    metric.to("meta").to_empty(device="cpu", recurse=False)
    metric.update(*b)
    close(metric.compute(), v.expected(b))


@pytest.mark.usefixtures("backend")
def test_deterministic_mode(v, a, deterministic):
    metric = v.new()
    close([metric(*a), metric.compute()], [v.expected(a)] * 2)


@pytest.mark.parametrize("call", ["update", "forward"])
def test_the_state_keeps_no_graph_alive(v, a, call):
    metric, preds = v.new(), a[0].clone().requires_grad_()
    value = getattr(metric, call)(preds * 1, a[1])
    assert call == "update" or value.requires_grad == metric.is_differentiable
    leaf = weakref.ref(preds)
    del preds, value
    if leaf() is not None:
        gc.collect()
    assert leaf() is None
    close(metric.compute(), v.expected(a))


@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_compiled_step_does_not_recompile(v, a, call):
    torch.compiler.reset()
    metric = pickle.loads(pickle.dumps(v.new()))

    @torch.compile(backend="eager")
    def step(preds, target):
        (metric.update if call == "update" else metric)(preds + 0, target)
        return preds.sum()

    step(*a)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            step(*a)
    close(metric.compute(), v.expected(a, a, a, a))


@pytest.mark.filterwarnings("ignore:This property will be removed")  # for any Metric
def test_a_model_that_holds_the_metric_can_be_scripted_and_exported(v, metric, a, b):
    metric(*b)
    model, x = Model(metric), torch.ones(3, 2)
    with with_torchscript():
        assert torch.equal(torch.jit.script(model)(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    close(metric.compute(), v.expected(a, b))


def test_an_error_in_forward_or_compute_loses_nothing(v, a):
    syncs = []

    def two_ranks(tensor, group):
        syncs.append(group)
        if len(syncs) == 1:
            raise ConnectionError
        return [tensor, tensor]

    metric = v.new(dist_sync_fn=two_ranks, distributed_available_fn=lambda: True, process_group="mine")
    metric(*a)
    with pytest.raises(ValueError, match="shape"):
        metric(a[0], a[1][:-1])
    with pytest.raises(ConnectionError):
        metric.compute()
    close(metric.compute(), v.expected(a, a))
    with pytest.raises(KeyError), metric.sync_context():
        raise KeyError
    metric.sync()  # by hand, and still through the metric's own function
    close(metric.compute(), v.expected(a, a))
    with pytest.raises(TorchMetricsUserError, match="unsync"):
        metric.update(*a)
    metric.unsync()
    metric.update(*a)
    close(metric.compute(), v.expected(a, a, a, a))
    assert syncs == ["mine"] * 5


def test_scalars_are_submodules_that_read_the_parent(v, metric, a):
    scalars = metric.scalars("x/")
    assert {id(scalar) for scalar in scalars.values()} <= {id(module) for module in metric.modules()}
    values = [scalar.compute() for name, scalar in scalars.items() if name.rstrip("_0123456789") == f"x/{v.kind}"]
    close(torch.stack(values).squeeze(), v.expected(a))
    with pytest.raises(TorchMetricsUserError, match="has no state"):
        next(iter(scalars.values())).update(*a)


def test_metric_collection_shares_equal_options_only(v, a, b):
    collection = MetricCollection({"one": v.new(), "same": v.new(), "other": v.new(ignore_index=-1)})
    collection.update(*a)
    assert sorted(collection.compute_groups.values()) == [["one", "same"], ["other"]]
    close(collection(*b)["same"], v.expected(b))
    collection.update(*a)
    close(list(collection.compute().values()), [v.expected(a, b, a)] * 3)
    collection.reset()
    collection(*b)
    close(list(collection.compute().values()), [v.expected(b)] * 3)


def test_running(v, a, b):
    running = Running(v.new(), window=2).to(torch.bfloat16)
    running.update(*b)
    close(running.compute(), v.expected(b))
    close(running(*a), v.expected(a))
    running.update(*a)
    close(running.compute(), v.expected(a, a))
    with pytest.raises(ValueError, match="cast to"):  # the wrapper has rounded its own copies
        running.to(torch.bfloat16).compute()


def test_metric_tracker(v, a, b):
    tracker = MetricTracker(v.new(), maximize=None)
    for batch in (a, b):
        tracker.increment()
        tracker.update(*batch)
    close(tracker.compute_all(), [v.expected(a), v.expected(b)])
    assert tracker.maximize == (v.kind in ("pccc", "concordance"))
