"""P-CCC and Brier against the O(n²) definition, worked values and other libraries."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import oracle
from samples import AVERAGES, TASKS, A, B, both, close, draw, make, stream, weights, with_ignored
from torch_pccc import PCCC, BrierScore
from torch_pccc.functional import agreement, brier_score, pccc

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("positions", [(), (3,), (4, 5)])
@pytest.mark.parametrize("task", TASKS)
def test_every_option_matches_the_definition(task, positions, average):
    for logits, labels, weighting, estimator in itertools.product(
        [False, True], ["hard", "soft", "ignored"], [None, "row", "position"], "uv"
    ):
        p, y = draw(task, 13 if positions else 40, positions=positions, logits=logits, soft=labels == "soft")
        y = with_ignored(y) if labels == "ignored" else y
        w = weighting and weights((len(p), *(positions if weighting == "position" else ())))
        options = {"from_logits": logits, "average": average, "estimator": estimator}
        options["ignore_index"] = -100 if labels == "ignored" else None
        expected = oracle.agreement(p, y, task, sample_weight=w, **options)
        close(both(agreement(p, y, task, sample_weight=w, **options)), expected)
        close(both(stream(make(task, **options), p, y, *([] if w is None else [w])).summary()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("logits", "tolerance"), [(False, 1e-12), (True, 1e-6)])
def test_narrow_input_is_scored_as_given(task, dtype, logits, tolerance):
    p, y = draw(task, 60, classes=70, logits=logits, dtype=dtype)
    expected = oracle.agreement(p, y, task, from_logits=logits)
    close(both(agreement(p, y, task, from_logits=logits)), expected, tolerance)


def test_a_long_tail_of_tiny_probabilities_is_not_lost():
    logits = torch.full((6, 50_000), -17.0)
    logits[range(6), range(6)] = 0
    y = [0, 1, 2, 0, 7, 5]
    close(
        both(agreement(logits, y, "multiclass", from_logits=True)),
        oracle.agreement(logits, y, "multiclass", from_logits=True),
        1e-6,
    )


def test_multilabel_takes_a_weight_per_entry_and_counts_each_label():
    p, y = draw("multilabel", 30)
    y, w = with_ignored(y), weights(p.shape)
    y[0] = -100
    options = {"sample_weight": w, "ignore_index": -100, "average": None}
    record = agreement(p, y, "multilabel", **options)
    close(both(record), oracle.agreement(p, y, "multilabel", **options))
    counted = (y != -100) & (w > 0)
    assert record.count.tolist() == counted.sum(0).tolist()
    assert agreement(p, y, "multilabel", **options | {"average": "micro"}).count == counted.any(1).sum()


def load(reference, name):
    if name in ("imdb", "20news"):
        return np.load(reference / f"{name}_probs.npy"), np.load(reference / f"{name}_labels.npy"), "multiclass"
    frame = pd.read_csv(reference / f"{name}.csv")
    return (frame.p, frame.y, "binary") if "p" in frame else (frame[["VF", "F", "M", "L"]], frame.y, "multiclass")


@pytest.mark.parametrize(
    ("name", "u", "v", "brier", "se"),
    [
        ("A", 0.502325581, 0.456852792, 0.178333333, 0.288811078),
        ("B", 0.547785548, 0.492146597, 0.388000000, 0.199606935),
        ("hsb2", 0.500449763, 0.499196628, 0.130411340, 0.050575460),
        ("yardstick_hpc_cv", 0.535859657, 0.535787909, 0.421678928, 0.009463747),
        ("20news", 0.871496096, 0.871481226, 0.192912069, 0.002246832),
        ("imdb", 0.824729839, 0.824724057, 0.158958678, 0.003096573),
    ],
)
def test_worked_values(request, name, u, v, brier, se):
    inline = {"A": (*A, "binary"), "B": (*B, "multiclass")}
    p, y, task = inline.get(name) or load(request.getfixturevalue("reference"), name)
    close([pccc(p, y, task), pccc(p, y, task, estimator="v"), brier_score(p, y, task)], [u, v, brier], 1e-9)
    p, y = np.array(p), np.array(y)
    records = [agreement(p, y, task, confidence=0.95)]
    records += [stream(make(task, p.shape[-1], confidence=0.95), p, y, size=size).summary() for size in (97, 4096)]
    for record in records:
        close([record.pccc, record.pccc_se], [u, se], 1e-9)
    close(stream(make(task, p.shape[-1]), p, y, size=7).compute(), u, 1e-9)


def test_worked_values_with_weights():
    w = [2, 1, 1, 0, 1, 3]
    close(both(agreement(*A, "binary", sample_weight=w)), [0.790960452, 0.0925], 1e-9)
    close(pccc(*A, "binary", sample_weight=w, estimator="v"), 0.739436620, 1e-9)


def test_published_brier_scores(reference):
    close(brier_score(*load(reference, "yardstick_two_class")), 0.10561859, 1e-8)
    close(brier_score(*load(reference, "yardstick_hpc_cv")) / 2, 0.21083946, 1e-8)
    close(agreement(*load(reference, "hsb2")).brier_skill, 0.330, 5e-4)


def test_sas_kappa_and_its_standard_error(reference):
    frame = pd.read_csv(reference / "sas_kappa.csv")
    record = agreement(np.eye(3)[frame.pred], frame.y, "multiclass", estimator="v", confidence=0.95)
    close([record.pccc, record.pccc_se * (18 / 19) ** 0.5], [0.4842, 0.1380], 5e-5)


def test_v_on_hard_predictions_is_cohens_kappa():
    p, y = draw("multiclass", 200)
    w, hard = weights(200), p.argmax(1)
    value = pccc(torch.nn.functional.one_hot(hard), y, "multiclass", estimator="v", sample_weight=w)
    close(value, metrics.cohen_kappa_score(hard, y, sample_weight=w.numpy()))


def test_binary_v_is_lins_ccc():
    p, y = (t.numpy() for t in draw("binary", 200, soft=True))
    lin = 2 * np.cov(p, y, bias=True)[0, 1] / (p.var() + y.var() + (p.mean() - y.mean()) ** 2)
    close(pccc(p, y, "binary", estimator="v"), lin)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_brier_skill_and_means_match_scikit_learn(task):
    p, y, w = (t.numpy() for t in (*draw(task, 200), weights(200)))
    record = agreement(p, y, task, sample_weight=w)
    close(record.brier, metrics.brier_score_loss(y, p, sample_weight=w))
    close(
        record.brier_skill,
        1 - record.brier / metrics.brier_score_loss(y, p * 0 + record.label_mean.numpy(), sample_weight=w),
    )
    close(record.brier_skill, metrics.d2_brier_score(y, p, sample_weight=w))
    close(record.prediction_mean, np.average(p, axis=0, weights=w))
    close(record.label_mean, np.average(y if task == "binary" else np.eye(4)[y], axis=0, weights=w))
    assert record.count == (w > 0).sum()
    assert isinstance(record.count, int)


def test_a_calibrated_forecaster_tends_to_a_function_of_its_skill():
    rng = np.random.default_rng(0)
    p = rng.beta(0.5, 2, 400_000)
    record = agreement(p, rng.random(len(p)) < p, "binary")
    close(record.pccc, 2 * record.brier_skill / (1 + record.brier_skill), 3e-3)


@pytest.mark.parametrize("prior", [0.03, 0.5, 0.9])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_constant_forecast_is_exactly_zero(prior, weighted):
    y = np.random.default_rng(0).random(1000) < prior
    w = weights(1000) if weighted else None
    assert pccc(np.full(1000, 0.3), y, "binary", sample_weight=w) == 0
    assert pccc(np.tile([0.1, 0.3, 0.6], (1000, 1)), y, "multiclass", sample_weight=w) == 0


@pytest.mark.parametrize("w", [None, [0.1, 0.7, 1.3, 0.2]])
def test_one_class_is_exactly_zero_however_confident(w):
    p = 1 - np.array([1, 2, 3, 4]) * 1e-9
    assert pccc(p, np.ones(4), "binary", sample_weight=w) == 0
    assert pccc(np.stack([1 - p, p], 1), np.ones(4), "multiclass", sample_weight=w) == 0


@pytest.mark.parametrize("estimator", ["u", "v"])
def test_undefined_cases_are_nan(estimator):
    for value in np.linspace(0.01, 0.99, 30):
        record = agreement([value], [1], "binary", estimator=estimator, sample_weight=[value])
        assert record.pccc.isnan()
        close(record.brier, (1 - value) ** 2)
    assert pccc([1.0, 1.0], [1, 1], "binary", estimator=estimator).isnan()
    empty = agreement([], [], "binary", estimator=estimator)
    assert empty.count == 0
    assert torch.stack([empty.pccc, empty.brier, empty.brier_skill, empty.label_mean]).isnan().all()


def test_the_range_is_minus_one_to_one():
    assert pccc([1.0, 0.0, 1.0], [1, 0, 1], "binary") == 1
    assert pccc([0.0, 1.0], [1, 0], "binary") == -1  # the chance error is 0
    assert pccc([0.1, 0.9], [1, 0], "binary") == -1  # 1 − 0.81 / 0.01
    assert pccc([0.0, 1.0], [1, 0], "binary", sample_weight=[1, 2]) == -1


def test_macro_leaves_out_classes_that_do_not_occur():
    p, y = draw("multiclass", 50, classes=5)
    y = y.clamp(max=2)
    each = agreement(p, y, "multiclass", average=None)
    assert each.pccc[3:].tolist() == [0, 0]
    close(both(agreement(p, y, "multiclass", average="macro")), [each.pccc[:3].mean(), each.brier[:3].mean()])


def test_weights_are_sampling_weights():
    p, y = draw("multiclass", 30)
    w = (3 * weights(30)).round().long()
    close(pccc(p, y, "multiclass", sample_weight=w * 1e-30), pccc(p, y, "multiclass", sample_weight=w), 1e-7)
    close(pccc(p, y, "multiclass", sample_weight=w.double() * 1e30), pccc(p, y, "multiclass", sample_weight=w))
    repeated = oracle.agreement(p.repeat_interleave(w, 0), y.repeat_interleave(w), "multiclass", estimator="v")
    close(both(agreement(p, y, "multiclass", sample_weight=w, estimator="v")), repeated)


@given(st.sampled_from(TASKS), st.sampled_from(AVERAGES), st.integers(0, 999), st.data())
def test_order_batching_and_merging_change_nothing(task, average, seed, data):
    p, y = draw(task, 24, seed=seed)
    w = weights(24)
    order = torch.tensor(data.draw(st.permutations(range(24))))
    cuts = sorted(data.draw(st.lists(st.integers(0, 24), max_size=6)))
    shards = [make(task, average=average) for _ in range(3)]
    for rows in order.tensor_split(cuts):
        shard = shards[data.draw(st.integers(0, 2))]
        data.draw(st.sampled_from([shard.update, shard]))(p[rows], y[rows], w[rows])
    shards[1].merge_state(shards[2])
    shards[0].merge_state(shards[1])
    close(both(shards[0].summary()), oracle.agreement(p, y, task, average=average, sample_weight=w))


def test_logits_are_never_guessed_per_batch():
    close(
        stream(PCCC("binary", from_logits=True), [0.1, 0.2, -0.5, -1], [1, 1, 0, 0], size=2).compute(), 0.470331, 1e-6
    )


def test_half_precision_does_not_overflow():
    assert brier_score(torch.full((300_000,), 0.5, dtype=torch.float16), torch.arange(300_000) % 2, "binary") == 0.25


def test_25_million_rows_in_batches_of_64_stay_exact():
    """The last batches land on a state that already holds 25 million rows, where float32 would drop them."""
    p, y = draw("binary", 64, dtype=torch.float32)
    metric = BrierScore("binary")
    for _ in range(25):
        metric.update(p.repeat(15_600), y.repeat(15_600))
    for _ in range(625):
        metric.update(p, 1 - y)
    right, wrong = (oracle.agreement(p, labels, "binary")[1] for labels in (y, 1 - y))
    close(metric.compute(), (390_000 * right + 625 * wrong) / 390_625)
    assert metric.summary().count == 25_000_000


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
def test_gradients_match_finite_differences(task, average):
    x, y = draw(task, 9, classes=3, logits=True)
    options = {"from_logits": True, "average": average, "ignore_index": -100}
    y, w = with_ignored(y), weights(9) + 0.1
    inputs = (x.requires_grad_(), w.requires_grad_())
    for function in (
        lambda x, w: pccc(x, y, task, sample_weight=w, **options),
        lambda x, w: brier_score(x, y, task, sample_weight=w, **options),
        lambda x, w: make(task, 3, **options)(x, y, w),
    ):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_gradients_survive_a_constant_start_and_ignored_nan():
    x = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pccc(x, A[1], "binary", from_logits=True), x)
    x = torch.tensor([0.3, -0.2, torch.nan, 1.0], requires_grad=True)
    pccc(x, [1, 0, -100, 1], "binary", from_logits=True, ignore_index=-100).backward()
    assert x.grad.isfinite().all()
    assert x.grad[2] == 0


@pytest.mark.filterwarnings("ignore:.*NaN prediction")
def test_a_nan_prediction_spoils_only_its_own_gradient():
    logits = torch.tensor([0, 1, torch.nan, 2], requires_grad=True)
    pccc(logits, [0, 1, 0, 1], "binary", from_logits=True).backward()
    assert logits.grad.isnan().tolist() == [False, False, True, False]
