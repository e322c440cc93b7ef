"""The value of one small batch, straight from its rows, against the value that its sums give."""

import itertools
import math

import pytest
import torch

import oracle
from batches import defined, drawn, statistic_of
from samples import close, draw, make, weights
from torch_pccc import PCCC
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._kernels import dispatch
from torch_pccc._statistics.agreement.options import checked_options
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.agreement.tricks import one_step, step_rows


@pytest.fixture(params=["NumPy", "PyTorch"])
def step_library(request, monkeypatch):
    """A step is worked out in NumPy on the CPU, and by the same code in PyTorch on an accelerator."""
    if request.param == "PyTorch":
        monkeypatch.setattr(step_rows, "for_formulas", lambda tensor: tensor)


def check_one_step(batch, rules, estimator, average, costs=None):
    statistic = AgreementStatistic(rules, checked_options(rules, average, estimator, costs))
    sums, found = statistic.fields.view(defined(statistic, batch)), statistic.headline_of_batch(batch)
    for name, value in statistic.headline(sums).items():
        expected = value * math.nan if sums.faults.any() else value
        tolerance = 1e-6 if rules.from_logits and batch.preds.itemsize <= 4 else 1e-12
        torch.testing.assert_close(found[name], expected, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.usefixtures("step_library")
def test_the_value_of_one_step():
    cases = [
        (batch, rules) for batch, rules in map(drawn, range(900)) if one_step.fits(batch, statistic_of(rules).options)
    ]
    assert len(cases) > 500
    for index, (batch, rules) in enumerate(cases):
        check_one_step(batch, rules, "uv"[index % 2], ["micro", "macro", None][index % 3])
        if rules.task == "multiclass" and rules.classes <= 40:
            check_one_step(batch, rules, "uv"[index % 2], "micro", ["linear", "quadratic"][index // 2 % 2])


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_one_step_on_soft_labels(task, logits):
    averages, wrong_labels = ["micro", "macro", None], [None, math.nan, 1.1, -0.1, 0.999, -100]
    for average, wrong, ignored, w in itertools.product(averages, wrong_labels, [None, -100], [None, weights(9)]):
        p, y = draw(task, 9, logits=logits)[0], draw(task, 9, seed=5)[0]
        if ignored:
            p[2], y[2] = math.nan, ignored
        if wrong is not None:
            y.view(-1)[-1] = wrong
        rules = checked_rules(task, None, logits, ignored)
        check_one_step(*read_input(rules, p, y, w), "u", average)
        if task == "multiclass":
            check_one_step(*read_input(rules, p, y, w), "u", "micro", "linear")


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("estimator", ["u", "v"])
@pytest.mark.parametrize("average", ["micro", "macro", None])
def test_one_step_in_which_some_labels_have_one_row_or_none(average, estimator):
    last_weights = [None, 0, 2, -1, math.nan, math.inf]
    for counted, last_weight in itertools.product(itertools.product([0, 1, 4], repeat=3), last_weights):
        p, y = draw("multilabel", 6, 3, seed=sum(counted))
        for label, rows in enumerate(counted):
            p[: 6 - rows, label], y[: 6 - rows, label] = math.nan, -100
        w = None if last_weight is None else torch.tensor([-1, math.nan, 0, 1, 3, last_weight])
        check_one_step(*read_input(checked_rules("multilabel", ignore_index=-100), p, y, w), estimator, average)


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("logits", [False, True])
def test_one_step_on_two_columns(logits):
    last_rows = [(0.4, 0.6), (0.4, 0.7), (-0.01, 1), (math.nan, 1), (0, math.inf), (math.inf, math.inf)]
    for last_row, last_label, w in itertools.product(last_rows, [1, -100], [None, weights(9)]):
        p, y = draw("multiclass", 9, 2, logits=logits)
        p[-1], y[-1] = torch.tensor(last_row), last_label
        check_one_step(*read_input(checked_rules("binary", None, logits, -100), p, y, w), "u", "micro")


def test_a_step_on_classes_that_cost_nothing_to_confuse_is_as_its_epoch():
    metric = PCCC("multiclass", 3, weights=[[0, 0, 1], [0, 0, 1], [1, 1, 0]])
    p, y = draw("multiclass", 9, 3)
    assert metric(p, y % 2) == metric.compute() == 0


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("estimator", ["u", "v"])
@pytest.mark.parametrize("average", ["micro", "macro", None])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_one_step_in_which_few_rows_count_or_a_weight_is_wrong(task, average, estimator):
    for counted, last_weight in itertools.product(range(4), [None, 0, 1e-30, 2, -1, math.nan, math.inf]):
        p, y = draw(task, 6)
        p[: 6 - counted], y[: 6 - counted] = math.nan, -100
        w = None if last_weight is None else torch.tensor([-1, math.nan, 0, 1, 3, last_weight])
        check_one_step(*read_input(checked_rules(task, ignore_index=-100), p, y, w), estimator, average)


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("average", ["micro", "macro", None])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_one_step_of_hard_predictions_with_classes_that_are_absent_or_always_on(task, average):
    for codes in itertools.product(range(3), repeat=5):
        guesses, y = torch.tensor([0, *codes[:2]]), torch.tensor(codes[2:])
        p, y = torch.eye(4)[guesses], y if task == "multiclass" else (y[:, None] > torch.arange(4) - 1).long()
        w = torch.tensor([1, 2, 1]) if sum(codes) % 2 else None
        check_one_step(*read_input(checked_rules(task), p, y, w), "uv"[codes[0] % 2], average)


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_one_wrong_entry_makes_a_step_nan_for_every_class(task, logits, weighted):
    metric, w = make(task, from_logits=logits, average=None), weights(9) + 1 if weighted else None
    for place, value in [(0, math.nan), (1, -1), (1, 1000), *[(0, 1.5), (0, -math.inf)] * (not logits)]:
        batch = draw(task, 9, logits=logits)
        batch[place].view(-1)[4] = value
        assert metric(*batch, w).isnan().all()


@pytest.mark.usefixtures("step_library")
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_one_weighted_step_of_a_constant_forecast_or_label_is_exactly_0(task):
    for rows in range(8, 40):
        (p, y), w, metric = draw(task, rows), weights(rows), make(task, ignore_index=-100)
        same_p, same_y = p[-1:].expand_as(p).clone(), torch.ones_like(y)
        same_p[0], y[0], same_y[0] = p[0], -100, -100
        assert metric(same_p, y, w) == metric(p, same_y, w) == metric(same_p, y) == metric(p, same_y) == 0


@pytest.mark.usefixtures("step_library")
def test_a_light_outlier_in_the_first_row_costs_a_step_no_digits():
    p, y, w = (
        torch.tensor(row, dtype=torch.float64) for row in ([0.9, 1e-9, 2e-9, 1e-9], [1, 0, 0, 0], [1e-14, 1, 1, 1])
    )
    close(PCCC("binary")(p, y.long(), w), oracle.agreement(p, y, "binary", sample_weight=w)[0])


def test_a_step_on_labels_of_one_class_is_exactly_0_however_a_device_rounds_their_mean(monkeypatch):
    """CUDA multiplies a sum by 1 / n, and 49 times that is not 1."""
    monkeypatch.setattr(step_rows, "for_formulas", lambda tensor: tensor)
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", math.inf)
    monkeypatch.setattr(torch.Tensor, "mean", lambda tensor, axis: tensor.sum(axis) * (1 / tensor.shape[axis]))
    x, y = draw("binary", 49, logits=True)
    assert PCCC("binary", from_logits=True)(x + 25, torch.ones_like(y)) == 0


def test_a_step_leaves_out_rows_while_denormal_numbers_are_flushed(monkeypatch):
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", math.inf)
    (p, y), metric = draw("binary"), make("binary", ignore_index=-100)
    y[3] = -100
    torch.set_flush_denormal(True)
    try:
        value = metric(p, y)
    finally:
        torch.set_flush_denormal(False)
    close(value, oracle.agreement(p, y, "binary", ignore_index=-100)[0])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("light", [1e-8, 1e-11, 1e-14])
def test_one_overwhelming_weight_gives_six_digits_or_nan(light):
    p, y, w = torch.tensor([[0.9, 0.1, 0.2, 0.8], [1, 0, 0, 1], [1, light, light, light]], dtype=torch.float64)
    # As the light weights go to 0, Brier goes to 0.1², and twice the corrected covariance to (0.8 + 0.7) / 3.
    expected = torch.tensor(0.5 / 0.51 if light > 1e-9 else math.nan, dtype=torch.float64)
    metric = PCCC("binary")
    for value in (metric(p, y.long(), w), metric.compute()):
        torch.testing.assert_close(value, expected, rtol=0, atol=1e-6, equal_nan=True)


def test_a_step_is_nan_even_if_two_faults_of_one_row_would_cancel():
    preds = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0, 0, 0]])
    assert PCCC("multiclass", 3)(preds, torch.tensor([0, 1, -100])).isnan()


def test_one_step_of_a_constant_or_perfect_forecast():
    assert PCCC("binary")(torch.full((7,), 0.3), torch.arange(7) % 2) == 0
    assert PCCC("binary")(torch.rand(7), torch.ones(7, dtype=torch.int64)) == 0
    assert PCCC("binary")(torch.tensor([1.0, 0, 0]), torch.tensor([1, 0, 0])) == 1
    assert PCCC("binary")(torch.ones(3), torch.ones(3, dtype=torch.int64)).isnan()
