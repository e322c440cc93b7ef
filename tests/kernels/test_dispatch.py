"""The fast path cannot hurt: transforms, tracers, a broken Numba, and small jobs."""

import os
import re
import shutil
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import oracle
from programs import ROOT, run
from samples import TASKS, close, draw, make, stream
from torch_pccc import PCCC, CalibrationError, Concordance, functional
from torch_pccc._kernels import dispatch
from torch_pccc.functional import brier_score, calibration, pccc, ranking
from torchscript import with_torchscript

every_task = pytest.mark.parametrize("task", TASKS)
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, preds, target):
        return self.function(preds, target)


def test_one_call_forms_share_a_plan_exactly_if_their_options_are_the_same(monkeypatch):
    pytest.importorskip("numba", exc_type=ImportError)
    from torch_pccc._kernels.cpu import agreement

    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0)
    p, y = draw("multiclass")
    options = [{}, {"ignore_index": 0}, {"ignore_index": 1}, {"average": None}, {"weights": "linear"}]
    options += [{"weights": "quadratic"}, {"average": "macro"}, {"estimator": "v"}]
    for one in options * 2:
        close(pccc(p, y, "multiclass", **one), oracle.agreement(p, y, "multiclass", **one)[0])
    assert agreement._plan.cache_info().misses == len(options)


@pytest.mark.usefixtures("backend")
@every_task
def test_functionalize_vmap_and_tracers_give_the_definitions_value(task):
    (p, y), (other, labels) = draw(task), draw(task, seed=1)
    expected = [oracle.agreement(*batch, task)[0] for batch in ((p, y), (other, labels))]

    def score(preds, target):
        return pccc(preds * 1, target, task)

    close(torch.func.functionalize(score)(p, y), expected[0])
    close(torch.vmap(score)(torch.stack([p, other]), torch.stack([y, labels])), expected)
    close(torch.export.export(Calling(score), (p, y)).module()(other, labels), expected[1])
    with with_torchscript():
        close(torch.jit.trace(score, (p, y))(other, labels), expected[1])
    close(make_fx(score)(p, y)(other, labels), expected[1])
    with FakeTensorMode() as mode:
        assert score(mode.from_tensor(p), mode.from_tensor(y)).shape == ()


@pytest.mark.usefixtures("backend")
@every_task
def test_forward_mode_gradients(task):
    (x, y), direction = draw(task, logits=True), draw(task, logits=True, seed=1)[0]
    ends = [oracle.agreement(x + step * direction, y, task, from_logits=True)[0] for step in (1e-6, -1e-6)]
    metric = make(task, from_logits=True)
    for score in (lambda logits: pccc(logits, y, task, from_logits=True), lambda logits: metric(logits, y)):
        with forward_ad.dual_level():
            tangents = [forward_ad.unpack_dual(score(forward_ad.make_dual(x, direction))).tangent]
        tangents.append(torch.func.jvp(score, (x,), (direction,))[1])
        close(tangents, [(ends[0] - ends[1]) / 2e-6] * 2, 1e-8)
    assert metric.summary().count == 46


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("cls", [PCCC, Concordance, CalibrationError])
def test_an_update_inside_a_transform_adds_the_plain_values_and_fake_ones_add_nothing(cls):
    (p, y), metric = draw("binary"), cls("binary")

    def loss(preds):
        metric.update(preds * 1, y)
        return preds.sum()

    close(torch.func.grad(loss)(p), torch.ones(23))
    torch.func.functionalize(loss)(p)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        loss(mode.from_tensor(p))
    with pytest.raises(ValueError, match="inside `vmap`"):
        torch.vmap(loss)(p[None])
    close(metric.compute(), stream(cls("binary"), p.repeat(2), y.repeat(2)).compute())


def test_a_transform_reads_an_ambiguous_batch_as_the_stream_does():
    (x, y), metric = draw("multiclass", 8, 3, (3,), logits=True), make("multiclass", 3, from_logits=True)

    def value(logits):
        return torch.func.grad_and_value(lambda given: metric(given, y))(logits)[1]

    assert value(x.mT.contiguous()).isnan()
    metric.update(torch.randn(4, 5, 3), torch.zeros(4, 5, dtype=torch.int64))
    close(value(x.mT.contiguous()), oracle.agreement(x, y, "multiclass", from_logits=True)[0])


@pytest.mark.usefixtures("backend")
def test_statistics_that_sort_work_on_the_plain_values_or_say_why_not():
    p, y = draw("binary")
    close(torch.func.functionalize(lambda s: ranking(s * 1, y).concordance)(p), oracle.concordance(p, y, "binary"))
    close(torch.func.functionalize(lambda s: calibration(s * 1, y, "binary").ece)(p), oracle.ece(p, y, "binary"))
    with FakeTensorMode() as mode, pytest.raises(ValueError, match="needs their values"):
        ranking(mode.from_tensor(p), mode.from_tensor(y))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("rows", [8, 200_000])
def test_tensors_whose_memory_is_not_their_values(rows):
    y = torch.arange(rows) % 2
    for p, value in ((torch._efficientzerotensor(rows), 0), (torch._neg_view(torch.full((rows,), -0.25)), 0.25)):
        close(brier_score(p, y, "binary"), (value**2 + (1 - value) ** 2) / 2)
        close(stream(CalibrationError("binary"), p, y, size=rows).compute(), 0.5 - value)
        close([ranking(p, y).auc, stream(Concordance(), p, y, size=rows).summary().auc], [0.5, 0.5])


def test_kernels_take_over_only_after_enough_work(monkeypatch):
    pytest.importorskip("numba", exc_type=ImportError)
    from torch_pccc._kernels.cpu import agreement as fused

    calls, family = [], dispatch.FAMILIES["cpu.agreement"]
    monkeypatch.setattr(fused, "add_totals", lambda *arguments: calls.append(family.work))
    monkeypatch.setattr(family, "work", 0)
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 10**6)
    p, y = draw("binary", 300_000)
    values = [brier_score(p, y, "binary") for _ in range(5)]
    assert len(calls) == 2
    assert calls[0] >= 10**6
    close(values, [((p - y) ** 2).mean()] * 5)


@pytest.mark.parametrize(
    ("family", "passes", "score"),
    [
        ("agreement", ["add_totals"], lambda p, y: pccc(p, y, "binary")),
        ("calibration", ["add_batch"], lambda p, y: calibration(p, y, "binary")),
        ("ranking", ["table_in_one_go", "count_pairs"], ranking),
        ("ranking", ["mark", "tabulate"], lambda p, y: stream(Concordance(), p, y).compute()),
        (
            "ranking",
            ["mark_whole_input", "pairs_between_events"],
            lambda *_: ranking(*draw("multiclass", 900, 40), "multiclass"),
        ),
        ("agreement", ["totals_adder"], lambda p, y: stream(PCCC("binary"), p, y)),
        ("calibration", ["forecasts_adder"], lambda p, y: stream(CalibrationError("binary"), p, y)),
        ("ranking", ["table_in_one_go", "count_pairs"], lambda p, y: ranking(p, y, sample_weight=p)),
        (
            "ranking",
            ["merged"],
            lambda p, y: [
                m.merge_state(m.clone()) or m.compute()
                for m in [stream(Concordance(), p.round().repeat(9999), y.repeat(9999), size=10**6)]
            ],
        ),
        (
            "clusters",
            ["of_separated", "of_scattered_words", "sums_by_outcome"],
            lambda p, y: functional.agreement(
                p.repeat(200), y.repeat(200), "binary", confidence=0.95, cluster=[f"p{row % 99}" for row in range(4600)]
            ),
        ),
    ],
)
def test_each_kernel_really_takes_its_hot_case(family, passes, score, monkeypatch):
    pytest.importorskip("numba", exc_type=ImportError)
    served, kernels = set(), dispatch.FAMILIES[f"cpu.{family}"]
    original = kernels.run

    def noting(kernel, *arguments):
        result = original(kernel, *arguments)
        served.update([kernel] * (result is not None))
        return result

    monkeypatch.setattr(kernels, "run", noting)
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0)
    score(*draw("binary"))
    assert served >= set(passes)


def test_compute_on_cpu_is_refused():
    with pytest.raises(ValueError, match="compute_on_cpu"):
        PCCC("binary", compute_on_cpu=True)


SCORING = """
import sys, torch, torch_pccc
from torchscript import with_torchscript
from torch_pccc import functional, functional
from torch_pccc._kernels import dispatch
{setup}
dispatch.WORK_BEFORE_COMPILING = {work}
p, y = torch.tensor([0.75, 0.25] * 500), torch.tensor([1, 0] * 500)
metric = torch_pccc.BrierScore("binary")
for _ in range(300):
    metric.update(p, y)
print(metric.compute().item(), functional.ranking(p, y).auc.item(), end=" ")
print(dispatch.FAMILIES["cpu.agreement"].broken, "numba" in sys.modules)
"""
FULL_DISK = """
import numba.core.caching
def full(*arguments):
    raise OSError(28, "No space left on device")
numba.core.caching.IndexDataCacheFile.save = full
"""


@pytest.mark.program
@pytest.mark.parametrize(
    ("setup", "environment"),
    [
        ("", {"NUMBA_DISABLE_JIT": "1"}),
        pytest.param(FULL_DISK, {"NUMBA_CACHE_DIR": "empty"}, marks=pytest.mark.heavy),
        ("import numba.extending; del numba.extending.intrinsic", {}),
    ],
    ids=["no JIT", "full disk", "a name moved"],
)
def test_a_broken_numba_leaves_the_work_to_the_definition(setup, environment):
    pytest.importorskip("numba", exc_type=ImportError)
    assert run("-c", SCORING.format(setup=setup, work=0), env=os.environ | environment) == "0.0625 1.0 True True\n"


EVERY_FAMILY = """
import torch, torch_pccc
from torch_pccc._kernels import dispatch
dispatch.WORK_BEFORE_COMPILING = 0
p, y = torch.tensor([0.75, 0.25] * 500), torch.tensor([1, 0] * 500)
for metric in (torch_pccc.BrierScore("binary"), torch_pccc.CalibrationError("binary"), torch_pccc.Concordance()):
    for _ in range(3):
        metric.update(p, y)
    print(metric.compute().item(), metric.summary().count, end=" ")
classes = torch_pccc.functional.ranking(torch.eye(40).repeat(9, 1), torch.arange(360) % 40, "multiclass")
print(round(classes.auc.item(), 9))
print(any(family.broken for family in dispatch.FAMILIES.values()))
"""


@pytest.mark.program
def test_no_kernel_reads_memory_that_it_has_freed():
    pytest.importorskip("numba", exc_type=ImportError)
    overwriting = os.environ | {"PYTHONMALLOC": "debug"}
    assert run("-c", EVERY_FAMILY, env=overwriting) == "0.0625 3000 0.25 3000 1.0 3000 1.0\nFalse\n"


@pytest.mark.program
@pytest.mark.heavy
def test_the_passes_hold_with_the_vectors_of_a_processor_without_avx512():
    pytest.importorskip("numba", exc_type=ImportError)
    narrow = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    passes = ROOT / "tests/kernels/test_any_layout.py"
    assert " passed" in run("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "passes", passes, env=narrow)


@pytest.mark.program
def test_a_small_job_does_not_even_import_the_compiler():
    assert run("-c", SCORING.format(setup="", work="dispatch.WORK_BEFORE_COMPILING")) == "0.0625 1.0 False False\n"


@pytest.mark.program
@pytest.mark.heavy
def test_editing_any_source_of_a_kernel_outdates_its_cache(tmp_path):
    pytest.importorskip("numba", exc_type=ImportError)
    shutil.copytree(ROOT / "torch_pccc", tmp_path / "torch_pccc", ignore=shutil.ignore_patterns("__pycache__"))
    program = SCORING.format(setup=f"assert torch_pccc.__file__.startswith({str(tmp_path)!r})", work=0)
    source = tmp_path / "torch_pccc/_kernels/cpu/tiles.py"
    for edit in ("AHEAD = 1024", "AHEAD = 4096"):
        source.write_text(re.sub(r"AHEAD = \d+", edit, source.read_text()))
        assert run("-c", program, python=sys.executable) == "0.0625 1.0 False True\n"
    assert len(list(source.parent.glob("__pycache__/team.run*.nbi"))) == 2
