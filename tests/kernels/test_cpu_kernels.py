"""The fused kernels against the PyTorch definition, and blocks against the whole."""

import itertools
import math
import multiprocessing

import numpy as np
import pytest
import torch

import oracle
from samples import TASKS, both, close, draw, make, weights, with_ignored
from torch_pccc._inference.statistic import Statistic
from torch_pccc._input import blocks
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._kernels import dispatch
from torch_pccc._state import threads
from torch_pccc._statistics.agreement.options import checked_options
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.ranking import formulas
from torch_pccc.functional import agreement, pccc, ranking


@pytest.fixture
def numba():
    return pytest.importorskip("numba", exc_type=ImportError)


@pytest.mark.usefixtures("numba", "two_threads")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("task", TASKS)
def test_kernels_take_the_hot_cases_and_agree_with_the_definition(task, dtype, monkeypatch):
    from torch_pccc._kernels.cpu import agreement as fused
    from torch_pccc._kernels.cpu import plan

    monkeypatch.setattr(plan, "THREAD_WORK", 2000)
    monkeypatch.setattr(plan, "LEAST_SPECIALISED", math.inf)
    shapes = [(1, 2, ()), (2500, 3, ()), (70, 131, ()), (3, 5, (31, 19)), (2, 67, (45,)), (40, 49, (2,)), (301, 17, ())]
    for (rows, classes, positions), logits, masked, average, classes_last in itertools.product(
        shapes, [False, True], [False, True], ["micro", None], [False, True]
    ):
        p, y = draw(task, rows, classes, positions, logits=logits, dtype=dtype)
        if classes_last and task != "binary":
            p = p.movedim(1, -1).contiguous().movedim(-1, 1)
        rules = checked_rules(
            task, classes, logits, -100 if masked else None, class_dim=None if task == "binary" else 1
        )
        batch, rules = read_input(rules, p, *((with_ignored(y), weights(rows).float()) if masked else (y, None)))
        statistic = AgreementStatistic(rules, checked_options(rules, average, "u", None))
        expected = statistic.fields.pack(Statistic.block_sums(statistic, batch, by_row=False))
        tolerance = (3e-7 if logits and dtype != torch.float64 else 1e-14) * 9 * p.numel() / rules.classes
        close(fused.add_totals(statistic, torch.zeros_like(expected), batch), expected, tolerance)
        close(statistic.totals(batch), expected, tolerance)  # the lean form in PyTorch


def applied(numba, function, x):
    """Return a function of vectors at each entry of an array."""
    from torch_pccc._kernels.cpu.compiler import LANES
    from torch_pccc._kernels.cpu.memory import load_some, pointer_to, store_some

    @numba.njit
    def apply(values):
        out = np.empty_like(values)
        for i in range(0, len(values), LANES):
            store_some(pointer_to(out), i, function(load_some(pointer_to(values), i, 1, len(values) - i)), len(out) - i)
        return out

    return apply(x)


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -86), (np.float64, -707)])
def test_the_exponential_is_within_two_units_in_the_last_place(numba, dtype, lowest):
    from torch_pccc._kernels.cpu.vector_math import exp

    x = np.concatenate(
        [[-np.inf, -1e30, -800, -0.0, np.nan], np.linspace(lowest, 0, 20_001), -np.logspace(-30, 0, 200)]
    )
    found = applied(numba, exp, x.astype(dtype))
    np.testing.assert_array_equal(found[:5], [0, 0, 0, 1, np.nan])
    np.testing.assert_allclose(found[5:], np.exp(x[5:].astype(dtype).astype(np.longdouble)), 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "largest"), [(np.float32, 60), (np.float64, 40)])
def test_the_smaller_side_of_the_sigmoid_is_within_two_units_in_the_last_place(numba, dtype, largest):
    from torch_pccc._kernels.cpu.vector_math import packed_sigmoid, unpacked_sigmoid

    x = np.concatenate([np.linspace(-largest, largest, 40_001), np.logspace(-30, 0, 200)]).astype(dtype)
    smaller_side = 1 / (1 + np.exp(abs(x.astype(np.longdouble))))
    found = applied(numba, packed_sigmoid, x)
    np.testing.assert_allclose(found, np.where(x > 0, -smaller_side, smaller_side), 2 * np.finfo(dtype).eps)
    extremes = applied(numba, packed_sigmoid, np.array([-np.inf, -1e30, -0.0, 1e30, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(applied(numba, unpacked_sigmoid, extremes.astype(float)), [0, 0, 0.5, 1, 1, np.nan])


def test_the_logarithms_keep_their_relative_precision(numba):
    from torch_pccc._kernels.cpu.vector_math import log, log1p

    x = np.concatenate([np.logspace(-320, 30, 5001), np.linspace(0.5, 2, 5001)])
    np.testing.assert_allclose(applied(numba, log, x), np.log(x), 1e-15)
    np.testing.assert_allclose(applied(numba, log1p, x), np.log1p(x), 1e-15)
    assert applied(numba, log, np.zeros(1)) == -np.inf


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly(numba, dtype):
    from torch_pccc._kernels.cpu.compiler import LANES
    from torch_pccc._kernels.cpu.memory import KINDS, load_as_float64, pointer_to, store

    @numba.njit
    def read(kind, address, out):
        for i in range(0, len(out), LANES):
            store(pointer_to(out), i, load_as_float64(kind, address, i, 1, LANES))

    values, out = torch.arange(-(2**15), 2**15).short().view(dtype), np.empty(2**16)
    read(KINDS[dtype], values.data_ptr(), out)
    np.testing.assert_array_equal(out, values.double().numpy())


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("limit", [8, 17, 150])
@pytest.mark.parametrize("task", TASKS)
def test_the_block_size_changes_nothing(task, limit, monkeypatch):
    p, y = draw(task, 7, positions=(3, 5))
    p, y, w = p.mT, with_ignored(y).mT, weights((7, 5, 3))
    options = {"ignore_index": -100, "confidence": 0.95}
    whole = agreement(p, y, task, sample_weight=w, **options)
    monkeypatch.setattr(blocks, "CPU_BLOCK", limit)
    metric = make(task, **options)
    metric.update(p, y, w)
    for record in (metric.summary(), agreement(p, y, task, sample_weight=w, **options)):
        close(both(record), oracle.agreement(p, y, task, sample_weight=w, ignore_index=-100))
        close(record.pccc_se, whole.pccc_se)


def scores_with_threads():
    p, y = (np.linspace(0, 1, 2**21), np.arange(2**21) % 3 == 0)
    return agreement(p, y, "binary").brier.item(), ranking(p, y).concordant


@pytest.mark.usefixtures("numba", "two_threads")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_forked_after_threads_ran_does_not_wait_for_them(monkeypatch):
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0)
    results = [scores_with_threads()]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results.append(pool.apply_async(scores_with_threads).get(timeout=60))
    events = np.arange(0, 2**21, 3)
    for brier, concordant in results:
        close(brier, np.mean((np.linspace(0, 1, 2**21) - (np.arange(2**21) % 3 == 0)) ** 2))
        assert concordant == (events - events // 3).sum()


def test_torchs_thread_count_is_respected(two_threads):
    assert [threads.threads_for(work, 10) for work in (19, 20, 10**9)] == [1, 2, 2]
    torch.set_num_threads(1)
    assert threads.threads_for(10**9, 10) == 1


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("task", "classes"), [("binary", 1), ("multiclass", 3), ("multilabel", 3), ("multilabel", 70)])
def test_no_integer_passes_for_a_label(task, classes, weighted):
    """Some of these have the bits of 0.0, 1.0, infinity or NaN, on their own or once a kernel has shifted them."""
    p, y = draw(task, 100, classes)
    w = torch.full((100,), 1e-30).index_fill(0, torch.arange(50), 1) if weighted else None
    magic = 0x4338000000000000
    shifted = [(bits << 48) - magic for bits in (0, 0x7FF0, 0x7FF8, -0x10)]
    for wrong in (-1, 3, 2**32, 2**51, 2**52 + 1, -(2**52), 0x3FF << 52, -(2**63), *shifted):
        y.view(-1)[-9] = wrong
        with pytest.raises(ValueError, match="`target`"):
            pccc(p, y, task, sample_weight=w)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("task", TASKS)
def test_huge_integers_as_weights_and_as_the_ignored_label(task):
    p, y = draw(task, 40)
    w, y = torch.arange(1, 41), with_ignored(y)
    found = pccc(p, y.where(y >= 0, 2**62), task, sample_weight=w * 2**55, ignore_index=2**62)
    close(found, oracle.agreement(p, y, task, sample_weight=w, ignore_index=-100)[0])
    y = y.clamp(min=0)
    close(pccc(p, y, task, sample_weight=w * 2**55), oracle.agreement(p, y, task, sample_weight=w)[0])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("rows", [2**25 + 1, 2**26 + 1, 2**30 + 1])
def test_pairs_are_counted_exactly_on_either_side_of_the_digits_of_float64(rows):
    pairs = formulas.count_pairs(np.array([[rows, 2], [2, rows]]) * np.array([[1], [3]]))
    assert tuple(map(int, pairs[:3])) == (3 * rows * rows, 12, 12 * rows)
