"""Every quick way to the sums, on drawn shapes, layouts, dtypes and faults, against the plain definition."""

import functools
import itertools
import math

import pytest
import torch

from batches import check, defined, drawn, statistic_of
from samples import both, close, draw
from torch_pccc import functional
from torch_pccc._inference.statistic_state import StatisticAccumulator, headline_of
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._kernels import dispatch
from torch_pccc._statistics.agreement.options import checked_options
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.agreement.tricks import (
    binary_logits,
    binary_rows,
    few_classes,
    many_classes,
    narrow_images,
    narrow_logits,
    sound_rows,
)
from torch_pccc._statistics.calibration import options as calibration
from torch_pccc._statistics.calibration.histogram_state import CalibrationAccumulator, add_batch


@pytest.fixture(params=["general", pytest.param("specialised", marks=pytest.mark.heavy)])
def seeds(request, monkeypatch, two_threads):
    """A specialised pass takes a compilation for each seed."""
    pytest.importorskip("numba", exc_type=ImportError)
    from torch_pccc._kernels.cpu import plan

    monkeypatch.setattr(plan, "THREAD_WORK", 500)
    monkeypatch.setattr(plan, "LEAST_SPECIALISED", math.inf if request.param == "general" else 0)
    return range(400 if request.param == "general" else 25)


def test_the_passes_of_agreement(seeds):
    from torch_pccc._kernels.cpu import agreement

    for seed in seeds:
        batch, rules = drawn(seed)
        may_be_ordered = rules.task == "multiclass" and rules.classes <= 40
        average, costs = [("micro", None), (None, None), ("micro", "linear" if may_be_ordered else None)][seed % 3]
        statistic = statistic_of(rules, average, costs)
        expected = defined(statistic, batch)
        check(agreement.add_totals(statistic, torch.zeros_like(expected), batch), expected, batch, rules)


@pytest.mark.parametrize("estimator", ["u", "v"])
@pytest.mark.parametrize("average", ["micro", "macro", None])
def test_the_replayed_formula(average, estimator):
    pytest.importorskip("numba", exc_type=ImportError)
    from torch_pccc._kernels.cpu import replay

    for seed in range(60):
        batch, rules = drawn(seed)
        # These give the undefined and the exact cases: one row, a constant forecast, and labels of one class.
        batch = [batch, batch.narrow(0, 0, 1), batch._replace(preds=batch.preds[:1].expand_as(batch.preds))][seed % 3]
        batch = batch if seed % 5 else batch._replace(target=torch.ones_like(batch.target))
        statistic = AgreementStatistic(rules, checked_options(rules, average, estimator, None))
        totals = defined(statistic, batch)
        found, expected = replay.headline_of(statistic, totals), headline_of.definition(statistic, totals)
        if totals[:4].any():
            assert found is None
            continue
        torch.testing.assert_close(found, expected, rtol=1e-13, atol=1e-15, equal_nan=True)
        assert torch.equal(found["pccc"] == 0, expected["pccc"] == 0)


@pytest.mark.parametrize("few", [0, 2**13])
def test_the_passes_of_calibration(seeds, few, monkeypatch):
    from torch_pccc._kernels.cpu import calibration as fused

    monkeypatch.setattr(fused, "_FEW_FORECASTS", few)
    for seed in seeds:
        batch, rules = drawn(seed)
        has_limits = seed % 2 and batch.target[0].numel() == 1
        state = CalibrationAccumulator(calibration.checked_options(rules, 15, "top", 0.95 if has_limits else None))
        expected = add_batch.definition(state, state.empty("cpu"), batch)
        found = fused.add_batch(state, state.empty("cpu"), batch)
        if expected[:4].any():
            assert found is None
            continue
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-11)


def test_the_passes_of_multiclass_ranking(seeds, monkeypatch):
    for seed in seeds[:150]:
        (_, p, y, w, _), rules = drawn(seed, ["multiclass"], faults=False)
        options = {"from_logits": rules.from_logits, "ignore_index": rules.ignore_index, "class_dim": 1}
        options |= {"average": None, "sample_weight": None if w is None else w[:, 0]}
        records = []
        for work in (math.inf, 0):
            monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", work)
            records.append(functional.ranking(p, y[:, 0], "multiclass", **options))
        for name in ("auc", "tie_rate", "ks", "average_precision", *["ks_threshold"] * (w is None)):
            torch.testing.assert_close(*(getattr(r, name) for r in records), rtol=1e-12, atol=1e-12, equal_nan=True)
    assert not dispatch.FAMILIES["cpu.ranking"].broken


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("narrow_from", [0, 2**16])
def test_sound_rows(narrow_from, monkeypatch):
    monkeypatch.setattr(many_classes, "LEAST_IN_FLOAT32", narrow_from)
    monkeypatch.setattr(binary_logits, "LEAST_IN_FLOAT32", narrow_from)
    monkeypatch.setattr(binary_logits, "BLOCK", 600)
    monkeypatch.setattr(binary_rows, "BLOCK", 400)
    monkeypatch.setattr(many_classes, "_HARMLESS_SCALE", 1e-7)
    for way in (few_classes, many_classes):
        monkeypatch.setattr(way, "THREAD_WORK", 100)
        monkeypatch.setattr(way, "BLOCK", 600 if way is few_classes else 5000)
    cases = [case for seed in range(900) if sound_rows.fits(*(case := drawn(seed, ["binary", "multiclass"])))]
    assert len(cases) > 100
    for batch, rules in cases:
        statistic = statistic_of(rules)
        check(sound_rows.totals(batch, rules, statistic.fields), defined(statistic, batch), batch, rules)


@pytest.mark.parametrize("elements", [300, 2**26])
@pytest.mark.parametrize("way", [narrow_logits, narrow_images])
def test_the_ways_that_only_accelerators_choose(way, elements, monkeypatch):
    monkeypatch.setattr(narrow_logits, "CHUNK", elements)
    cases = [drawn(seed, ["multiclass"]) for seed in range(600)]
    cases = [(b, r) for b, r in cases if narrow_logits.may_sum_in_float32(b, r) and not b.target.is_floating_point()]
    cases = [(b, r) for b, r in cases if way is narrow_logits or b.preds.ndim > 2]
    assert len(cases) > 40
    for batch, rules in cases:
        statistic = statistic_of(rules)
        found = statistic.fields.pack(way.block_sums(batch, rules))
        check(found, defined(statistic, batch), batch, rules, may_hand_back=False)


@pytest.mark.parametrize("way", [narrow_logits, narrow_images])
@pytest.mark.parametrize("void", [-100, 2, 255])
def test_void_pixels_may_hold_anything_on_an_accelerator(way, void):
    x, y = draw("multiclass", 3, 5, (4, 40), logits=True, dtype=torch.bfloat16)
    y[:, 0] = void
    x[0, :, 0], x[1, :, 0], x[2, 1, 0], x[2, 4, 0] = math.nan, -math.inf, math.inf, -math.inf
    x[:, 0, 1] = -math.inf
    batch, rules = read_input(checked_rules("multiclass", 5, True, void), x, y)
    statistic = statistic_of(rules)
    expected = defined(statistic, batch)
    assert not expected[:4].any()
    check(statistic.fields.pack(way.block_sums(batch, rules)), expected, batch, rules)

    y[0, 1, :3], y[1, 2, 0], x[1, :, 2, 0] = 9, 1, -math.inf
    assert way.block_sums(batch, rules)["faults"][:4].tolist() == [0, 3, 0, 1]


def sums_of_sound_rows(batch, rules):
    return sound_rows.totals(batch.flattened().map(torch.Tensor.contiguous), rules, statistic_of(rules).fields)


NARROW_WAYS = {
    "sound rows": (sums_of_sound_rows, [9, 15, 48, 300, 2047]),
    "in place": (lambda batch, rules: statistic_of(rules).totals(batch), [11, 32, 300]),
    "narrow logits": (lambda b, rules: statistic_of(rules).fields.pack(narrow_logits.block_sums(b, rules)), [32, 300]),
    "narrow images": (lambda b, rules: statistic_of(rules).fields.pack(narrow_images.block_sums(b, rules)), [32]),
}


@pytest.mark.parametrize(("way", "classes"), [(way, k) for way, (_, sizes) in NARROW_WAYS.items() for k in sizes])
@pytest.mark.parametrize("wrong", [1e-3, 0.5, 1])
def test_a_confident_model_keeps_six_digits_in_float32(way, classes, wrong):
    """With a lead of 16.7, each other class is just too unlikely to change a float32 total."""
    generator = torch.Generator().manual_seed(0)
    shape = 1, 2**13 // classes, 128
    y = (torch.rand(shape, generator=generator) < wrong).long()
    for lead, noise in [(2, 0), (7, 0.5), (16.7, 0), (16.7, 0.5)]:
        x = noise * torch.randn(1, classes, *shape[1:], generator=generator)
        x[:, 0] += lead
        x[0, 0, :, 0] += 1  # a constant forecast would be given float64
        batch, rules = read_input(checked_rules("multiclass", classes, True, class_dim=1), x, y)
        statistic = statistic_of(rules)
        found = statistic.headline(statistic.fields.view(NARROW_WAYS[way][0](batch, rules)))
        exact = functional.agreement(x.double().softmax(1), y, "multiclass", class_dim=1)
        close(found["pccc"], exact.pccc, 1e-6)
        close(found["brier"], exact.brier, 1e-6 * max(1, exact.brier.item()))


@pytest.mark.parametrize("way", NARROW_WAYS)
@pytest.mark.parametrize("classes", [16, 32])
def test_a_model_that_swaps_two_classes_keeps_six_digits(way, classes):
    """A P-CCC near −1 magnifies the rounding of its sums fourfold."""
    y = (torch.arange(2**13) < 2**12).long().view(1, -1, 128)
    for lead in torch.linspace(2, 17, 24).tolist():
        x = torch.zeros(1, classes, *y.shape[1:]).scatter_(1, 1 - y[:, None], lead)
        batch, rules = read_input(checked_rules("multiclass", classes, True, class_dim=1), x, y)
        statistic = statistic_of(rules)
        found = statistic.headline(statistic.fields.view(NARROW_WAYS[way][0](batch, rules)))
        close(found["pccc"], functional.pccc(x.double().softmax(1), y, "multiclass", class_dim=1), 1e-6)


@pytest.mark.parametrize("label_type", [torch.int64, torch.float32])
@pytest.mark.parametrize("classes", [16, 48, 1000, 50_000])
@pytest.mark.parametrize("work", [0, math.inf], ids=["kernel", "torch"])
def test_equal_rows_of_logits_keep_six_digits(work, classes, label_type, monkeypatch):
    """An untrained model can give these, and their roundings do not cancel."""
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", work)
    y = (torch.arange(max(4, 2**16 // classes + 1)) % 7).to(label_type)
    for lead in torch.linspace(0, 12, 20):
        x = torch.zeros(len(y), classes).index_fill_(1, torch.tensor(0), lead)
        x[0, 0] += 1  # a constant forecast would be given float64
        exact = (x.double().softmax(1) - (y[:, None] == torch.arange(classes)).double()).square().sum(1).mean().item()
        close(functional.brier_score(x, y, "multiclass", from_logits=True), exact, 1e-6 * max(1, exact))


@pytest.mark.parametrize("way", [*NARROW_WAYS, "kernel"])
@pytest.mark.parametrize("classes", [2, 5, 8, 20])
def test_a_model_that_finds_a_very_rare_class_keeps_six_digits(way, classes, monkeypatch):
    """Its errors are about as small as those of chance, so both need their own digits."""
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0 if way == "kernel" else math.inf)
    y = (torch.arange(2**16) < 3).long().view(1, -1, 128)
    for lead in (5.0, 6.0, 7.0):
        x = torch.zeros(1, classes, *y.shape[1:]).scatter_(1, y[:, None], lead)
        batch, rules = read_input(checked_rules("multiclass", classes, True), x, y)
        statistic = statistic_of(rules)
        sums = StatisticAccumulator(statistic).of(batch) if way == "kernel" else NARROW_WAYS[way][0](batch, rules)
        exact = functional.pccc(x.double().softmax(1), y, "multiclass")
        close(statistic.headline(statistic.fields.view(sums))["pccc"], exact, 1e-6)


@pytest.mark.parametrize("label_type", [torch.int64, torch.float32])
@pytest.mark.parametrize("task", ["binary", "multilabel"])
@pytest.mark.parametrize("work", [0, math.inf], ids=["kernel", "torch"])
def test_a_model_that_finds_very_rare_non_events_keeps_six_digits(work, task, label_type, monkeypatch):
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", work)
    y = (torch.arange(2**18) >= 2).to(label_type)
    y = y if task == "binary" else torch.stack([y, y], 1)
    for lead in (5.0, 6.0, 7.0, math.inf):
        x = (2.0 * y - 1) * lead
        close(functional.pccc(x, y, task, from_logits=True), functional.pccc(x.double().sigmoid(), y, task), 1e-6)


@pytest.mark.parametrize("rare", [0, 1])
@pytest.mark.parametrize("rare_rows", [3, 2**17])
def test_many_equal_binary_logits_keep_six_digits_whether_right_or_wrong(rare, rare_rows):
    y = torch.where(torch.arange(2**18 + 77) < rare_rows, rare, 1 - rare)
    for lead, shift in itertools.product([-6, -0.3, 1e-3, 0.7, 3, 5, 6, 7, 12, math.inf], [0, -5, 5]):
        x = (2.0 * y - 1) * lead + shift
        found, exact = (
            functional.agreement(x, y, "binary", from_logits=True),
            functional.agreement(x.double().sigmoid(), y, "binary"),
        )
        close(both(found), both(exact), 1e-6)


@pytest.mark.usefixtures("backend")
def test_many_binary_logits_score_exactly_0_if_they_or_their_labels_are_constant():
    x, y = draw("binary", 2**17, logits=True, dtype=torch.float32)
    score = functools.partial(functional.pccc, task="binary", from_logits=True, ignore_index=-100)
    assert score(x - 60, torch.zeros_like(y)) == 0
    assert score(x.fill_(-1.7), y) == 0
    x[-1], y[-1] = math.nan, -100
    assert score(x, y) == 0


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("average", ["micro", None])
@pytest.mark.parametrize("as_image", [False, True])
def test_constant_multiclass_logits_score_exactly_0(as_image, average):
    for classes, rows in itertools.product((3, 15, 16, 100), (7, 5001)):
        x = draw("multiclass", 1, classes, logits=True, dtype=torch.float32)[0].repeat(rows, 1)
        y = torch.arange(rows) ** 2 % classes
        x, y = (x.T[None].contiguous(), y[None]) if as_image else (x, y)
        assert not functional.pccc(x, y, "multiclass", from_logits=True, average=average, class_dim=1).any()


@pytest.mark.parametrize("classes", [1, 3, 20])
def test_a_large_block_of_equal_rows_keeps_twelve_digits(classes, monkeypatch):
    """Equal terms round the same way each time, so the errors of one long sum would not cancel."""
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", math.inf)
    rows, task = 2**20 // classes, "binary" if classes == 1 else "multiclass"
    for seed in range(8):
        p = draw(task, 1, classes, seed=seed, dtype=torch.float32)[0]
        expected = (p.double() - (torch.arange(classes) == 1).double()).square().sum()
        labels = torch.full((rows,), min(classes - 1, 1))
        close(functional.brier_score(p.expand(rows, *p.shape[1:]).contiguous(), labels, task), expected, 1e-13)
