"""Calibration against scikit-learn, published values and the definitions."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import torch
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import oracle
from samples import TASKS, close, draw, make, stream, weights, with_ignored
from torch_pccc import CalibrationError
from torch_pccc.functional import calibration

pytestmark = pytest.mark.usefixtures("backend")
FIELDS = [
    "brier",
    "miscalibration",
    "discrimination",
    "uncertainty",
    "recalibrated_pccc",
    "slope",
    "intercept",
    "observed_over_expected",
]


def by_scikit_learn(p, y, w, binned=False):
    """Return the FIELDS of one binary problem. A soft label is a row of each class, with shares of the weight.

    If `binned`, the fits see only the mean logit of each of 4,096 even bins over ±16, as those of a stream do.
    """
    x = logit(p.clip(1e-7, 1 - 1e-7))
    if binned:
        cell = np.unique(np.floor((x + 16) * 128).clip(0, 4095), return_inverse=True)[1]
        x = (np.bincount(cell, w * x) / np.bincount(cell, w))[cell]
    fit = IsotonicRegression().fit_transform(x if binned else p, y, sample_weight=w)
    brier, recalibrated, constant = (np.average((q - y) ** 2, weights=w) for q in (p, fit, np.average(y, weights=w)))
    regression = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-14)
    slope = regression.fit(np.tile(x, 2)[:, None], np.repeat([1, 0], len(x)), np.r_[w * y, w * (1 - y)]).coef_.item()
    intercept = scipy.optimize.brentq(lambda a: w @ (y - expit(a + x)), -30, 30, xtol=1e-13)
    pccc = oracle.agreement(fit, y, "binary", sample_weight=w)[0]
    return [brier, brier - recalibrated, constant - recalibrated, constant, pccc, slope, intercept, w @ y / (w @ p)]


def log_loss(preds, target, task, **options):
    p, y, w, _ = oracle.columns(preds, target, task, **options)
    if task == "multiclass":
        return np.average(-(y * np.log(p)).sum(1), weights=w[:, 0])
    return np.average(-(y * np.log(p) + (1 - y) * np.log1p(-p)), weights=w)


@pytest.mark.parametrize("kind", ["plain", "logits, ignored, weighted images", "soft"])
@pytest.mark.parametrize("average", ["top", "macro", None])
@pytest.mark.parametrize("task", TASKS)
def test_every_field_matches_scikit_learn(task, average, kind):
    images, average = "images" in kind, "top" if task == "binary" else average
    p, y = draw(task, 70 if images else 200, 3, (4,) if images else (), logits=images, soft=kind == "soft")
    inputs = (p, with_ignored(y), weights(len(p))) if images else (p, y)
    options = {"from_logits": True, "ignore_index": -100} if images else {}
    given = options | {"sample_weight": inputs[2] if images else None}
    problems = oracle.binary_problems(*inputs[:2], task, average, **given)
    exact = oracle.ece(*inputs[:2], task, average, 7, **given), log_loss(*inputs[:2], task, **given)

    one_call = calibration(*inputs[:2], task, average=average, n_bins=7, **given)
    streamed = stream(make(task, 3, CalibrationError, average=average, n_bins=7, **options), *inputs, size=17).summary()
    for record in (one_call, streamed):
        each = np.array([by_scikit_learn(*one, binned=record is streamed) for one in problems])
        close(record.ece, exact[0])
        close(record.log_loss, exact[1])
        close([getattr(record, name) for name in FIELDS], each.T if average is None else each.mean(0), 1e-8)
        close(record.brier, record.miscalibration - record.discrimination + record.uncertainty)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize(("task", "classes"), [("binary", 1), ("multiclass", 5), ("multiclass", 70), ("multilabel", 5)])
def test_narrow_input_in_any_batches_is_scored_as_given(task, classes, logits, dtype):
    p, y = draw(task, 300, classes, logits=logits, dtype=dtype)
    expected = [oracle.ece(p, y, task, from_logits=logits), log_loss(p, y, task, from_logits=logits)]
    for size in (7, 300):
        metric, values = make(task, classes, CalibrationError, from_logits=logits), []
        for batch in zip(p.split(size), y.split(size), strict=True):
            values.append(metric(*batch))
        close([metric.summary().ece, metric.summary().log_loss], expected)
        close(values[0], oracle.ece(p[:size], y[:size], task, from_logits=logits))


@pytest.mark.parametrize("label", [1, 0.3])
@pytest.mark.parametrize("rows", [7, 9000, 300_000])
def test_the_recalibrated_pccc_of_a_constant_label_is_undefined_under_any_weights(rows, label):
    for seed in range(6):
        p, w = np.random.default_rng(seed).random((2, rows))
        w = w if seed else np.full(rows, 0.1)
        assert calibration(p, np.full(rows, label), "binary", sample_weight=w).recalibrated_pccc.isnan()


def test_tiny_weights_at_a_threshold_do_not_hide_it():
    p, w = np.linspace(0.01, 0.99, 100), np.ones(100)
    w[49:51] = 1e-170
    record = calibration(p, p > 0.5, "binary", sample_weight=w)
    close([record.recalibrated_pccc, record.miscalibration], [1, np.average((p - (p > 0.5)) ** 2, weights=w)])


def test_a_million_forecasts_are_fitted_as_exactly_as_a_few():
    rng = np.random.default_rng(0)
    x = rng.normal(-1, 2, 200_000)
    p, y = expit(1.7 * x + 0.3), rng.random(len(x)) < expit(x)
    record = calibration(p, y, "binary")
    regression = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-14)
    close(record.slope, regression.fit(logit(p.clip(1e-7, 1 - 1e-7))[:, None], y).coef_.item(), 1e-8)
    close(record.brier - record.miscalibration, metrics.brier_score_loss(y, IsotonicRegression().fit(p, y).predict(p)))


SOLAR_FLARES = {
    "NOAA": [0.144, 0.006, 0.073, 0.449],
    "SIDC": [0.172, 0.014, 0.053, 0.515],
    "ASSA": [0.184, 0.007, 0.035, np.inf],
    "MCSTAT": [0.193, 0.034, 0.052, 0.587],
}


@pytest.mark.parametrize("forecaster", SOLAR_FLARES)
def test_solar_flares(reference, forecaster):
    frame = pd.read_csv(reference / "solar_flares_c1.csv")
    p, y = frame[forecaster].to_numpy(copy=True), frame.y.to_numpy(copy=True)
    for r in (calibration(p, y, "binary"), stream(CalibrationError("binary"), p, y, size=50).summary()):
        close(
            [r.brier, r.miscalibration, r.discrimination, r.log_loss, r.uncertainty],
            [*SOLAR_FLARES[forecaster], 0.211],
            5e-4,
        )


def test_published_log_losses(reference):
    two, four = (pd.read_csv(reference / f"yardstick_{name}.csv") for name in ("two_class", "hpc_cv"))
    close(calibration(two.p, two.y, "binary").log_loss, 0.3283096499, 1e-10)
    close(calibration(four[["VF", "F", "M", "L"]], four.y, "multiclass").log_loss, 0.8021881672, 1e-10)


@pytest.mark.parametrize("name", ["imdb", "20news"])
def test_the_histogram_is_close_on_real_predictions(reference, name):
    p, y = np.load(reference / f"{name}_probs.npy"), np.load(reference / f"{name}_labels.npy").astype(int)
    exact, streamed = (
        calibration(p, y, "multiclass"),
        stream(CalibrationError("multiclass", p.shape[1]), p, y, size=999).summary(),
    )
    close([streamed.ece, streamed.log_loss], [exact.ece, exact.log_loss])
    close(streamed.miscalibration, exact.miscalibration, 2e-4)
    close(streamed.slope, exact.slope, 1e-3)


def test_the_default_state_is_small_for_any_classes():
    for task in TASKS:
        (state,) = make(task, 50_000, CalibrationError).metric_state.values()
        assert state.nbytes < 2**20
    with pytest.raises(ValueError, match="the limit is 256 MiB"):
        CalibrationError("multiclass", 50_000, average="macro")


@pytest.mark.parametrize(
    ("dtype", "batches"), [(torch.float16, 1), pytest.param(torch.float32, 300, marks=pytest.mark.heavy)]
)
def test_many_rows_in_a_narrow_dtype(dtype, batches):
    p, y, metric = torch.full((100_000,), 0.67, dtype=dtype), torch.arange(100_000) % 2, CalibrationError("binary")
    for _ in range(batches):
        metric.update(p, y)
    close(metric.compute(), p[0].item() - 0.5, 1e-11)


def test_bins_are_closed_on_the_left_with_one_in_the_last():
    close(calibration([1.0, 0.95], [0, 1], "binary", n_bins=10).ece, 0.475)
    curve = calibration([0.0, 0.5, 0.49, 1.0], [0, 1, 0, 1], "binary", n_bins=2).curve()
    assert (curve["count"].tolist(), curve["observed"].tolist()) == ([2, 2], [0, 1])


@pytest.mark.parametrize("classes", [3, 40])
def test_the_first_of_equally_likely_classes_is_the_prediction(classes):
    p = np.full((3, classes), 1 / classes)
    close(calibration(p, [0, 0, 1], "multiclass").ece, 2 / 3 - 1 / classes)
    for first in range(classes - 1):
        p = np.zeros((3, classes))
        p[:, [first, -1]] = 0.5
        close(calibration(p, [first] * 3, "multiclass").ece, 0.5)
        close(calibration(p, [first, first, classes - 1], "multiclass").ece, 2 / 3 - 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_probabilities_are_judged_as_their_float64_values_are(dtype):
    p, y = draw("binary", 50_000, dtype=dtype)
    p[:3] = torch.tensor([-0.0, 0, 1])
    narrow, weighted = calibration(p, y, "binary"), calibration(p.double(), y, "binary", sample_weight=y * 0 + 2)
    for name in ("miscalibration", "discrimination", "slope", "intercept", "observed_over_expected"):
        close(getattr(narrow, name), getattr(weighted, name), 1e-9)


def test_the_log_loss_of_logits_never_overflows_and_that_of_a_zero_is_infinite():
    close(calibration([1e4, -1e4, np.inf], [0, 0, 1], "binary", from_logits=True).log_loss, 1e4 / 3)
    close(calibration([[1e4, 0, -np.inf], [1e4, 0, 0]], [1, 0], "multiclass", from_logits=True).log_loss, 1e4 / 2)
    assert calibration([0.0, 0.5], [1, 0], "binary", confidence=0.95).log_loss == np.inf
    assert calibration([0.0, 1.0, 0.0], [0, 1, 1], "binary", sample_weight=[1, 1, 0]).log_loss == 0
    close(calibration([5e-324], [1], "binary").log_loss, -np.log(5e-324))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0.01, 0.01000001), (0.3, 0.300001), (0.999, 0.9990001), (0.2, 0.7)])
def test_the_slope_between_two_forecasts_however_close(low, high, dtype):
    """The fit passes through both frequencies, and each one's logit has a variance of 1 / (n·p·(1 − p))."""
    p, y = np.array([low] * 4 + [high] * 4, dtype), [1, 0, 0, 0, 1, 1, 1, 0]
    gap = np.ptp(logit(p.astype(float)))
    found = calibration(p, y, "binary", confidence=0.95)
    close([found.slope * gap, found.slope_se * gap], [2 * np.log(3), np.sqrt(8 / 7 * 2 / 0.75)], 1e-7)


@pytest.mark.parametrize("rows", [50, 50_000])
@pytest.mark.parametrize(("low", "high"), [(0.0066, 0.00662), (0.99, 0.991), (0.2, 0.2000001)])
def test_the_slope_of_a_narrow_range_that_is_nearly_separated(low, high, rows):
    x, y = np.linspace(logit(low), logit(high), rows), np.arange(rows) >= rows // 2
    y[rows // 2 - 1 : rows // 2 + 1] = True, False
    steps = np.arange(rows) - (rows - 1) / 2  # about their middle the intercept is 0, by symmetry
    per_step = scipy.optimize.brentq(lambda slope: (y - expit(slope * steps)) @ steps, 0, 9)
    close(calibration(expit(x), y, "binary").slope * np.ptp(x) / (rows - 1), per_step, 1e-4)


def test_degenerate_fits():
    assert calibration([0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], "binary").slope == np.inf
    constant, one_class = calibration([0.2] * 4, [0, 0, 1, 1], "binary"), calibration([0.1, 0.2], [0, 0], "binary")
    assert constant.slope.isnan()
    close(constant.intercept, -logit(0.2), 1e-9)
    assert (one_class.slope.isnan(), one_class.intercept, one_class.observed_over_expected) == (True, -np.inf, 0)
    assert all(
        np.isnan(value)
        for name, value in calibration([], [], "binary", confidence=0.95).to_dict().items()
        if name != "count"
    )


@pytest.mark.parametrize("task", TASKS)
def test_nan_and_wrong_values(task):
    p, y = draw(task)
    with pytest.raises(ValueError, match="`target` has"):
        calibration(p, y + 9, task)
    with pytest.raises(ValueError, match="`preds` has"):
        stream(make(task, cls=CalibrationError), p + 1, y).compute()
    p[3] = np.nan
    for read in (
        lambda: calibration(p, y, task, confidence=0.9),
        stream(make(task, cls=CalibrationError), p, y).summary,
    ):
        with pytest.warns(UserWarning, match="NaN"):
            assert all(np.isnan(value) for name, value in read().to_dict().items() if name != "count")


WITH_LIMITS = ["log_loss", "slope", "intercept", "observed_over_expected"]


@pytest.mark.parametrize(
    ("task", "average"), [("binary", "top"), ("multiclass", "top"), ("multiclass", "macro"), ("multilabel", "top")]
)
def test_standard_errors_are_those_of_nudging_each_clusters_weight(task, average):
    p, y = draw(task, 60, 3, (2,))
    w, cluster = weights(60).numpy() + 0.2, np.arange(60) % 12

    def nudged(unit, step):
        record = calibration(p, y, task, average=average, sample_weight=w * (1 + step * (cluster == unit)))
        return np.array([getattr(record, name) for name in WITH_LIMITS])

    moves = np.array([(nudged(unit, 1e-4) - nudged(unit, -1e-4)) / 2e-4 for unit in range(12)])
    record = calibration(p, y, task, average=average, sample_weight=w, cluster=cluster, confidence=0.95)
    close([getattr(record, f"{name}_se") for name in WITH_LIMITS], np.sqrt((moves**2).sum(0) * 12 / 11), 1e-6)
    assert all(getattr(record, f"{n}_low") < getattr(record, n) < getattr(record, f"{n}_high") for n in WITH_LIMITS)


@pytest.mark.parametrize(("task", "average"), [("binary", "top"), ("multiclass", "top"), ("multilabel", None)])
def test_streamed_standard_errors_are_those_of_one_call(task, average):
    (p, y), w = draw(task, 300), weights(300)
    exact = calibration(p, y, task, average=average, sample_weight=w, confidence=0.95)
    streamed = stream(make(task, cls=CalibrationError, average=average, confidence=0.95), p, y, w, size=64).summary()
    for name in WITH_LIMITS:
        np.testing.assert_allclose(getattr(streamed, f"{name}_se"), getattr(exact, f"{name}_se"), rtol=1e-3)


@pytest.mark.parametrize("ignored", [False, True])
def test_a_row_with_several_labels_is_one_unit_of_the_streamed_log_loss(ignored):
    p, y = draw("multilabel", 100)
    y = with_ignored(y) if ignored else y
    options = {"average": None, "confidence": 0.95, "ignore_index": -100 if ignored else None}
    record = stream(make("multilabel", cls=CalibrationError, **options), p, y, size=17).summary()
    kept = (y != -100).numpy()
    losses, counts = (-np.log(np.where(y == 1, p, 1 - p)) * kept).sum(1), kept.sum(1)
    moves, rows = (losses - counts * losses.sum() / counts.sum()) / counts.sum(), (counts > 0).sum()
    close(record.log_loss_se, np.sqrt(moves @ moves * rows / (rows - 1)))


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("average", ["top", None])
@pytest.mark.parametrize("task", TASKS)
def test_empty_batches_change_nothing(task, average, logits):
    for positions in ((), (2,)):
        p, y = draw(task, 40, positions=positions, logits=logits)
        options = {"average": average, "from_logits": logits}
        metric = make(task, cls=CalibrationError, **options)
        assert metric(p[:0], y[:0]).isnan().all()
        metric.update(p, y)
        metric.update(p[:0], y[:0], weights(40)[:0])
        if positions:
            metric.update(p[..., :0], y[..., :0])
        close(metric.summary().log_loss, log_loss(p, y, task, from_logits=logits))
        assert calibration(p[:0], y[:0], task, confidence=0.95, **options).count == 0
        if positions:
            assert calibration(p[..., :0], y[..., :0], task, confidence=0.95, **options).count == 0


def test_a_stream_refuses_intervals_that_it_cannot_get_right():
    with pytest.raises(ValueError, match=r"functional\.calibration"):
        CalibrationError("binary", confidence=0.95).update(*draw("binary", positions=(3,)))
    for task, average in (("multiclass", "macro"), ("multilabel", "top")):
        with pytest.raises(ValueError, match=r"functional\.calibration"):
            make(task, cls=CalibrationError, average=average, confidence=0.95)


def test_the_band_is_wilsons_and_copies_of_a_pixel_do_not_narrow_it():
    p, y = draw("binary", 400)
    curve = pd.DataFrame(calibration(p, y, "binary", n_bins=5, confidence=0.9).curve())
    for row in curve.itertuples():
        limits = scipy.stats.binomtest(round(row.observed * row.count), row.count).proportion_ci(0.9, "wilson")
        close([row.low, row.high], list(limits))
    images = [tensor[:, None].expand(400, 9) for tensor in (p, y)]
    close(calibration(*images, "binary", n_bins=5, confidence=0.9).curve()["high"], curve.high, 2e-3)
    assert np.isnan(stream(CalibrationError("binary"), *images).summary().curve()["high"]).all()


def test_groups_of_equal_size_are_scikit_learns_quantile_bins():
    from sklearn.calibration import calibration_curve

    p, y = draw("binary", 500)
    record = calibration(p**4, y, "binary")
    curve, (observed, predicted) = record.curve(groups=10), calibration_curve(y, p**4, n_bins=10, strategy="quantile")
    close([curve["observed"], curve["prediction"], curve["count"]], [observed, predicted, np.full(10, 50)])
    limits = scipy.stats.binomtest(round(50 * observed[3]), 50).proportion_ci(0.95, "wilson")
    close([curve["low"][3], curve["high"][3]], list(limits))
    assert record.plot_reliability(groups=10)[1].get_xscale() == "log"
    assert [calibration(p * top, y, "binary").plot_reliability()[1].get_xscale() for top in (1, 0.01)] == [
        "linear",
        "log",
    ]
    assert calibration([0.3] * 4, [0, 1, 0, 0], "binary").curve(groups=3)["observed"].tolist() == [0.25]


def test_the_slope_of_a_few_events_is_not_taken_for_well_known():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        p = 1 / (1 + np.exp(6 - 1.5 * rng.standard_normal(500)))
        y = rng.random(500) < p
        record = calibration(p, y, "binary", confidence=0.95)
        assert y.sum() > 1 or record.slope_low.isnan()
        if record.slope_low.isfinite():
            covered.append(record.slope_low < 1 < record.slope_high)
    assert len(covered) > 200
    assert np.mean(covered) > 0.9


def test_the_limits_of_a_case_control_sample_rest_on_its_cases_however_little_they_weigh():
    rng = np.random.default_rng(0)
    y = np.arange(1000) % 2
    p, w = expit(rng.normal(y - 8.0)), np.where(y, 1.0, 2000.0)
    streamed = stream(CalibrationError("binary", confidence=0.95), p, y, w, size=300).summary()
    for record in (calibration(p, y, "binary", sample_weight=w, confidence=0.95), streamed):
        close((record.slope_high - record.slope) / record.slope_se, scipy.stats.t.ppf(0.975, 499), 1e-4)


@pytest.mark.parametrize("scale", [30, 1000])
def test_logits_whose_probabilities_round_to_0_or_1_keep_their_order(scale):
    (x, y), w = draw("binary", 300, logits=True), weights(300)
    fitted = IsotonicRegression().fit_transform(x, y, sample_weight=w + 0.1)
    expected = oracle.agreement(fitted, y, "binary", sample_weight=w + 0.1)[0]
    options = {"from_logits": True, "sample_weight": w + 0.1}
    two_columns = torch.stack([0 * x, scale * x], 1)
    close(calibration(scale * x, y, "binary", **options).recalibrated_pccc, expected)
    close(calibration(two_columns, y, "multiclass", average=None, **options).recalibrated_pccc, [expected] * 2)
    is_right = ((x > 0) == y).double()
    expected = oracle.agreement(IsotonicRegression().fit_transform(x.abs(), is_right), is_right, "binary")[0]
    close(calibration(two_columns, y, "multiclass", from_logits=True).recalibrated_pccc, expected)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("bins", [15, 49, 100, 1000])
def test_a_forecast_on_an_edge_is_in_the_bin_that_starts_there(bins):
    p = np.arange(bins) / bins
    close(calibration(p, np.arange(bins) % 2, "binary", n_bins=bins).curve()["bin_start"], p)


def test_a_curve_is_chosen_by_place_or_by_label():
    p, y = draw("multiclass", 40, 3)
    record = calibration(p, np.array(list("abc"))[y], "multiclass", labels=list("abc"), average=None)
    close(record.curve("b")["observed"], calibration(p[:, 1], y == 1, "binary").curve()["observed"])
    for wrong, message in ((3, "class_index"), ("d", "not among the labels")):
        with pytest.raises(ValueError, match=message):
            record.curve(wrong)
    with pytest.raises(ValueError, match="average=None"):
        calibration(p, y, "multiclass").curve(1)
