"""Standard errors, limits and paired comparisons."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

import oracle
from samples import AVERAGES, TASKS, A, chance, close, draw, make, stream, weights, with_ignored
from torch_pccc import PCCC, BrierScore
from torch_pccc.functional import agreement, compare, ranking

FIELDS = ["pccc_se", "pccc_low", "pccc_high", "brier_se", "brier_low", "brier_high"]


def interval(record):
    return [getattr(record, field) for field in FIELDS]


def case(task, kind, rows):
    """Return predictions, labels and options."""
    p, y = draw(task, rows, 3, (2,) if kind == "images" else (), soft=kind == "soft")
    options = {"sample_weight": weights(rows) + 0.2} if kind in ("weights", "images") else {}
    if kind == "images":
        y, options["ignore_index"] = with_ignored(y), -100
    return p, y, options


@pytest.mark.parametrize("kind", ["plain", "weights", "soft", "images"])
@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
def test_the_standard_error_is_the_infinitesimal_jackknife(task, average, kind):
    """Nudge each row's weight in the O(n²) definition. That is the delta method, with no algebra shared."""
    p, y, options = case(task, kind, 25)
    columns, labels, w, rows = oracle.columns(p, y, task, **options)

    def nudged(row, step):
        return np.array(oracle.score(columns, labels, w * (1 + step * (rows == row))[:, None], task, average, "v"))

    moves = np.array([(nudged(row, 1e-5) - nudged(row, -1e-5)) / 2e-5 for row in range(25)])
    counted = np.array([(w[rows == row] > 0).any(0) for row in range(25)])
    units = counted.sum(0) if average is None and task != "binary" else counted.any(1).sum()
    record = agreement(p, y, task, average=average, confidence=0.95, **options)
    close([record.pccc_se, record.brier_se], np.sqrt((moves**2).sum(0) * units / (units - 1)), 1e-8)


@pytest.mark.parametrize("kind", ["plain", "weights", "images"])
@pytest.mark.parametrize("task", TASKS)
def test_the_standard_error_agrees_with_leaving_each_row_out(task, kind):
    p, y, options = case(task, kind, 120)
    record = agreement(p, y, task, confidence=0.95, **options)
    expected = oracle.jackknife_se(oracle.leave_one_out(p, y, task, **options))
    np.testing.assert_allclose([record.pccc_se, record.brier_se], expected, rtol=0.025)  # they differ by O(1/n)


@pytest.mark.parametrize("kind", ["plain", "weights", "soft", "images"])
@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
def test_the_streamed_interval_is_the_one_call_interval(task, average, kind):
    p, y, options = case(task, kind, 41)
    expected = agreement(p, y, task, average=average, confidence=0.9, **options)
    inputs = [p, y, options.pop("sample_weight")] if options else [p, y]
    for size in (1, 7, 41):
        metric = stream(make(task, 3, average=average, confidence=0.9, **options), *inputs, size=size)
        close(interval(metric.summary()), interval(expected), 1e-10)


@pytest.mark.parametrize(
    ("task", "classes", "average", "soft"),
    [
        ("multiclass", 1024, "micro", False),
        ("multiclass", 100, "micro", False),
        ("multiclass", 300, "micro", True),
        ("multiclass", 1024, "macro", False),
        ("multilabel", 200, "micro", False),
        ("multiclass", 3000, None, False),
    ],
)
def test_the_streamed_interval_is_exact_with_many_classes(task, classes, average, soft):
    x, y = draw(task, 150, classes, logits=True, soft=soft)
    y, w = y if soft else with_ignored(y), weights(150)
    options = {"average": average, "confidence": 0.95, "from_logits": True, "ignore_index": -100}
    metric = stream(make(task, classes, **options), 2 * x, y, w, size=64)
    close(interval(metric.summary()), interval(agreement(2 * x, y, task, sample_weight=w, **options)), 1e-10)


@pytest.mark.parametrize("size", [1, 256, 700])
def test_beyond_1024_classes_groups_estimate_the_standard_error(size):
    x, y = draw("multiclass", 700, 1100, logits=True)
    x, y = 3 * x[y.argsort()], y.sort().values
    options = {"confidence": 0.95, "from_logits": True}
    record = stream(make("multiclass", 1100, **options), x, y, size=size).summary()
    exact = agreement(x, y, "multiclass", **options)
    close(record.pccc, exact.pccc)
    # 256 groups give a relative spread of 1 / sqrt(2 · 255) = 4.4%.
    np.testing.assert_allclose([record.pccc_se, record.brier_se], [exact.pccc_se, exact.brier_se], rtol=0.15)


@pytest.mark.parametrize("average", AVERAGES)
def test_the_state_is_bounded_at_50000_classes(average):
    (state,) = PCCC("multiclass", 50_000, confidence=0.95, average=average).metric_state.values()
    assert state.nbytes < 256 * 2**20


def test_a_metric_without_confidence_keeps_only_the_sums():
    metric = stream(PCCC("multiclass", 1000), *draw("multiclass", classes=1000))
    assert sum(state.numel() for state in metric.metric_state.values()) < 2 * 1000 + 20
    assert interval(metric.summary()) == [None] * 6
    assert list(metric.scalars()) == ["pccc", "brier"]


def test_copies_of_a_pixel_add_no_information():
    p, y = draw("binary", 50)
    images = agreement(p[:, None].expand(50, 64), y[:, None].expand(50, 64), "binary", confidence=0.95)
    close(images.pccc_se, agreement(p, y, "binary", confidence=0.95).pccc_se)


def test_briers_standard_error_is_that_of_a_mean():
    p, y = draw("binary", 40)
    close(agreement(p, y, "binary", confidence=0.8).brier_se, scipy.stats.sem((p - y) ** 2))


def test_one_unit_gives_nan_limits():
    p, y = draw("binary", 1, positions=(30,))
    for record in (agreement(p, y, "binary", confidence=0.95), stream(PCCC("binary", confidence=0.95), p, y).summary()):
        assert record.pccc.isfinite()
        assert torch.stack(interval(record)).isnan().all()


def test_a_constant_forecast_has_no_spread_in_either_form():
    p, y = torch.full((200,), 0.3, dtype=torch.float64), draw("binary", 200)[1]
    close(stream(PCCC("binary", confidence=0.95), p, y).summary().pccc_se, 0, 1e-12)
    close(agreement(p, y, "binary", confidence=0.95).pccc_se, 0, 1e-12)


@pytest.mark.parametrize("margin", [5, 8, 25, 50])
def test_a_label_that_is_always_on_scores_zero_and_adds_no_spread(margin):
    (x, y), w = draw("multilabel", 200, 3, logits=True), weights(200)
    options = {"from_logits": True, "average": "macro", "confidence": 0.95}
    others = agreement(x[:, :2], y[:, :2], "multilabel", sample_weight=w, **options)
    x[:, 2], y[:, 2] = x[:, 2] + margin, 1
    streamed = stream(make("multilabel", 3, **options), x, y, w, size=64).summary()
    for record in (streamed, agreement(x, y, "multilabel", sample_weight=w, **options)):
        close([record.pccc, record.pccc_se], [others.pccc * 2 / 3, others.pccc_se * 2 / 3], 1e-10)


def test_intervals_cover():
    rng = np.random.default_rng(0)
    # p ~ U(0, 1) and calibrated: Brier is 1/6 and the chance error 1/3.
    covered = np.zeros(2)
    for _ in range(600):
        p = rng.random(300)
        r = agreement(p, rng.random(300) < p, "binary", confidence=0.95)
        covered += [bool(r.pccc_low < 1 / 2 < r.pccc_high), bool(r.brier_low < 1 / 6 < r.brier_high)]
    close(covered / 600, [0.95, 0.95], 0.025)


def test_the_limits_are_logged_and_plotted():
    metric = BrierScore("binary", confidence=0.95)
    metric(*A)
    record, scalars = metric.summary(), metric.scalars("val/")
    names = ["pccc", "brier", "pccc_low", "pccc_high", "brier_low", "brier_high"]
    assert list(scalars) == [f"val/{name}" for name in names]
    close([scalar.compute() for scalar in scalars.values()], [getattr(record, name) for name in names])
    (bar,) = metric.plot()[1].collections[-1].get_segments()
    close(bar[:, 1], [record.brier_low, record.brier_high])


@pytest.mark.parametrize("kind", ["plain", "weights", "images"])
@pytest.mark.parametrize(("task", "average"), [*((task, "micro") for task in TASKS), ("multiclass", None)])
def test_compare_agrees_with_the_paired_jackknife(task, average, kind):
    a, y, options = case(task, kind, 100)
    b = 0.7 * a + 0.3 * case(task, kind, 100)[0].roll(1, 0)
    result = compare(a, b, y, task, average=average, confidence=0.9, **options)
    values = [np.array(oracle.agreement(p, y, task, average, **options)) for p in (a, b)]
    close([result.pccc.difference, result.brier.difference], values[0] - values[1])
    left_out = [oracle.leave_one_out(p, y, task, average, **options) for p in (a, b)]
    np.testing.assert_allclose(
        [result.pccc.se, result.brier.se], oracle.jackknife_se(left_out[0] - left_out[1]), rtol=0.06
    )
    d, se = result.pccc.difference.numpy(), result.pccc.se.numpy()
    normal, widest = (scipy.stats.t.ppf(0.95, freedom) for freedom in (np.inf, 2))
    close(result.pccc.low + result.pccc.high, 2 * d)
    assert np.all((normal * se < result.pccc.high.numpy() - d) & (result.pccc.high.numpy() - d < widest * se))
    close(result.pccc.p_value, 2 * scipy.stats.norm.sf(abs(d) / se))
    assert (result.auc is None) == (task != "binary")
    assert "p_value" in repr(result)


@pytest.mark.parametrize("outliers", [0, 6])
def test_paired_limits_are_students_on_satterthwaites_degrees_of_freedom(outliers):
    (a, y), noise = draw("binary", 400), chance(400, 1)
    b = torch.where(torch.arange(400) < outliers, 1 - y, 0.98 * a + 0.02 * noise)
    gaps = ((a - y) ** 2 - (b - y) ** 2).numpy()
    freedom = min(399, 2 * 400 / (scipy.stats.kurtosis(gaps, fisher=False) - 1))
    assert (freedom < 15) == bool(outliers)
    found, half = compare(a, b, y, "binary").brier, scipy.stats.t.ppf(0.975, freedom) * scipy.stats.sem(gaps)
    np.testing.assert_allclose((found.high - found.low) / 2, half, rtol=3 / freedom**2)  # the quantile is first-order


def test_hard_predictions_that_miss_every_rare_event_leave_room_for_some_hits():
    flagged, events = np.arange(1000) < 10, np.arange(1000) >= 990
    record = ranking(flagged * 1.0, events, confidence=0.95)
    # A sensitivity of a quarter gives no hit among ten events in 6% of samples, and an AUC of 0.62.
    assert record.auc < 0.5 < 0.62 < record.auc_high


def test_the_brier_comparison_is_a_paired_t_statistic():
    (a, y), b = draw("binary", 80), chance(80, 1)
    result = compare(a, b, y, "binary").brier
    close(result.difference / result.se, scipy.stats.ttest_rel((a - y) ** 2, (b - y) ** 2).statistic, 1e-10)


@pytest.mark.parametrize("task", TASKS)
def test_identical_models_do_not_differ(task):
    p, y = draw(task)
    for field in filter(None, vars(compare(p, p.clone(), y, task)).values()):
        assert [field.difference, field.low, field.high, field.p_value] == [0, 0, 0, 1]


def test_compare_names_the_input_at_fault():
    with pytest.raises(ValueError, match=r"same rows and classes, got shapes \(6,\) and \(5,\)"):
        compare(A[0], A[0][:5], A[1], "binary")
    with pytest.raises(ValueError, match="`preds_b` has 6 invalid"):
        compare(A[0], [5.0] * 6, A[1], "binary")
    with pytest.warns(UserWarning, match="`preds_a` has 1 NaN"):
        result = compare([np.nan, *A[0][1:]], *A, "binary")
    assert torch.stack([result.pccc.p_value, result.brier.p_value, result.auc.p_value]).isnan().all()
