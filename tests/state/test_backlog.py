"""Small batches wait, and nothing that reads, merges, saves or shares the state can tell."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torchmetrics import MetricCollection

import oracle
from samples import both, close, draw, make, with_ignored
from torch_pccc._kernels import dispatch
from torch_pccc._state import backlog
from torch_pccc._statistics.agreement.tricks import narrow_logits
from variants import VARIANTS

every_variant = pytest.mark.parametrize("v", VARIANTS.values(), ids=VARIANTS)


def by_merging(v, metric, source):
    total = v.new()
    total.merge_state(source(metric))
    return total


def by_loading(v, metric):
    metric.persistent(True)
    restored = v.new()
    restored.load_state_dict(metric.state_dict())
    return restored


READERS = {
    "compute": lambda v, metric: metric,
    "merge": lambda v, metric: by_merging(v, metric, lambda one: one),
    "metric_state": lambda v, metric: by_merging(v, metric, lambda one: one.metric_state),
    "state_dict": by_loading,
    "pickle": lambda v, metric: pickle.loads(pickle.dumps(metric)),
    "copy": lambda v, metric: copy.deepcopy(metric),
    "collection": lambda v, metric: MetricCollection({"a": metric})["a"],
}


@every_variant
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_waiting_batches_are_seen_and_do_not_alias_the_callers_buffers(v, read):
    metric, batches = v.new(), [v.data(9, seed) for seed in range(4)]
    buffers = [torch.empty_like(tensor) for tensor in batches[0]]
    for batch in batches:
        metric.update(*(buffer.copy_(tensor) for buffer, tensor in zip(buffers, batch, strict=True)))
    assert metric._pipeline.stream._backlog
    buffers[0].fill_(torch.nan)
    close(read(v, metric).compute(), v.expected(*batches))


@pytest.mark.usefixtures("backend")
@every_variant
def test_one_form_over_many_batches_epochs_and_modes(v):
    metric, batches = v.new(), [v.data(3, seed) for seed in range(30)]
    buffers, kept = [torch.empty_like(tensor) for tensor in batches[0]], []
    for mode, epoch in (
        (torch.inference_mode, batches),
        (torch.enable_grad, batches[::-2]),
        (torch.no_grad, batches[5:]),
    ):
        metric.reset()
        with mode():
            for batch in epoch:
                metric.update(*(buffer.copy_(tensor) for buffer, tensor in zip(buffers, batch, strict=True)))
        kept.append((metric.clone(), v.expected(*epoch)))
    for twin, expected in kept:
        close(twin.compute(), expected)


@every_variant
def test_batches_of_changing_types_shapes_and_weights(v):
    metric, batches = v.new(), [v.data(5 + seed % 2, seed) for seed in range(12)]
    for index, (p, y) in enumerate(batches):
        w = [None, torch.ones(len(p)), torch.ones(len(p), 1, dtype=torch.bool)][index // 4]
        metric.update(p, y.int() if index % 3 else y, w)
    close(metric.compute(), v.expected(*batches))


@pytest.mark.parametrize("rows", [1, 3000])
def test_the_backlog_is_bounded(rows):
    metric, batch = make("multiclass"), draw("multiclass", rows)
    fields = metric._pipeline.accumulator.fields
    for count in range(1, 600):
        metric.update(*batch)
        summed = 0 if (state := metric._pipeline.stream._state) is None else int(fields.view(state).positions)
        waiting = count - summed // rows
        assert waiting < backlog.MOST_BATCHES
        assert waiting * batch[0].numel() < backlog.CPU_TOTAL
        assert metric.update_count == count


def test_a_step_with_narrow_bins_does_not_touch_them_all():
    metric = VARIANTS["concordance"].new(bin_width=1e-6)
    batch = draw("binary", 32)
    close(metric(*batch), VARIANTS["concordance"].expected(batch))
    assert metric._pipeline.stream._state is None


@pytest.fixture
def images(monkeypatch):
    """Return a maker of metrics, and batches of two sizes that take the way of large images on an accelerator."""
    monkeypatch.setattr(narrow_logits, "fits", lambda *_: True)
    monkeypatch.setattr(backlog, "CPU_BATCH", 0)
    shapes = [(2, (3, 32)), (2, (3, 32)), (1, (2, 40)), (3, (3, 32)), (1, (2, 40))]
    drawn = [draw("multiclass", n, 5, size, seed, True, dtype=torch.bfloat16) for seed, (n, size) in enumerate(shapes)]
    options = {"from_logits": True, "ignore_index": -100}
    batches = [(x, with_ignored(y)) for x, y in drawn]
    whole = torch.cat([x.movedim(1, -1).flatten(0, -2) for x, _ in batches]), torch.cat([y.ravel() for _, y in batches])
    expected = oracle.agreement(*whole, "multiclass", **options)
    return SimpleNamespace(new=lambda: make("multiclass", 5, **options), batches=batches, expected=expected)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("most_batches", [3, 256])
def test_the_partial_sums_of_large_images_are_seen_too(images, read, most_batches, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_BATCHES", most_batches)
    metric = images.new()
    for x, y in images.batches:
        metric.update(x, y)
        x.fill_(torch.nan), y.fill_(7)
    assert metric._pipeline.stream._backlog.batches == 5 % most_batches
    close(both(read(images, metric).summary()), images.expected, 1e-6)


def test_partial_sums_keep_their_faults(images):
    metric = images.new()
    for x, y in images.batches:
        y[0, 0, :2] = 5
        metric.update(x, y)
    with pytest.raises(ValueError, match="`target` has 10 invalid entries"):
        metric.compute()


def test_images_that_wait_still_count_towards_loading_a_kernel(images, monkeypatch):
    family = dispatch.FAMILIES["cpu.agreement"]
    monkeypatch.setattr(family, "work", 0)
    monkeypatch.setattr(dispatch, "_WORK_OF_A_CALL", 0)
    metric = images.new()
    for batch in images.batches:
        metric.update(*batch)
    assert family.work == sum(x.numel() for x, _ in images.batches)
