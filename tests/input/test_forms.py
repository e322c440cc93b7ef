"""Class axes, label values, two columns and hard predictions, in every metric and one-call form."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

import oracle
from samples import A, B, both, close, draw, make, stream, weights, with_ignored
from torch_pccc import PCCC, CalibrationError, Concordance, functional
from torch_pccc.functional import agreement, calibration, compare, compare_auc, pccc, ranking, report
from torchscript import with_torchscript

FORMS = [(PCCC, agreement), (Concordance, ranking), (CalibrationError, calibration)]
every_statistic = pytest.mark.parametrize(("cls", "one_call"), FORMS, ids=["agreement", "ranking", "calibration"])


def expected(cls, preds, target, task, **options):
    definition = {
        PCCC: lambda *a, **k: oracle.agreement(*a, **k)[0],
        Concordance: oracle.concordance,
        CalibrationError: oracle.ece,
    }
    return definition[cls](preds, target, task, **options)


def all_ways(cls, one_call, preds, target, task, classes=4, sample_weight=None, **options):
    """Return the value from one call, from `forward`, and from `compute` after two more updates and a reset."""
    metric = make(task, classes, cls, **options)
    step = metric(preds, target, sample_weight)
    metric.reset()
    metric.update(preds, target, sample_weight)
    record = one_call(preds, target, task, sample_weight=sample_weight, **options)
    return [getattr(record, metric._field), step, metric.compute()]


@pytest.mark.usefixtures("backend")
@every_statistic
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_classes_on_the_last_axis(cls, one_call, task):
    p, y = draw(task, 9, 4, (5, 3), logits=True)
    y, w, options = with_ignored(y), weights((9, 5, 3)), {"from_logits": True, "ignore_index": -100}
    right = expected(cls, p, y, task, sample_weight=w, **options)
    last = p.movedim(1, -1).contiguous(), y if task == "multiclass" else y.movedim(1, -1)
    close(all_ways(cls, one_call, *last, task, sample_weight=w, class_dim=-1, **options), [right] * 3)
    close(stream(make(task, 4, cls, **options), *last, w, size=2).compute(), right)
    if task == "multiclass":  # one call with labels shaped like `preds` has nothing to go by
        close(all_ways(cls, one_call, *last, task, sample_weight=w, **options), [right] * 3)
    middle = p.movedim(1, 2), y if task == "multiclass" else y.movedim(1, 2)
    close(all_ways(cls, one_call, *middle, task, sample_weight=w, class_dim=2, **options), [right] * 3)


@every_statistic
def test_a_shape_that_fits_both_axes_is_refused_unless_it_is_a_transposed_view(cls, one_call):
    p, y = draw("multiclass", 12, 4, (4,))
    last, right = p.mT.contiguous(), expected(cls, p, y, "multiclass")
    for preds, target in ((last, y), (p, y), (list(last), list(y))):
        with pytest.raises(ValueError, match="`class_dim=1` or `class_dim=-1`"):
            one_call(preds, target, "multiclass")
        metric = make("multiclass", 4, cls)
        assert metric(preds, target).isnan()
        with pytest.raises(ValueError, match="class_dim"):
            metric.compute()
    close(all_ways(cls, one_call, last.mT, y, "multiclass"), [right] * 3)
    close(all_ways(cls, one_call, last, y, "multiclass", class_dim=-1), [right] * 3)
    close(all_ways(cls, one_call, p, y, "multiclass", class_dim=1), [right] * 3)


@pytest.mark.parametrize("lengths", [(4, 6), (6, 4), (4, 4, 3, 4)])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("cls", [PCCC, Concordance, CalibrationError])
def test_in_a_stream_the_other_batches_say_how_to_read_one_that_fits_both(cls, axis, lengths):
    metric, batches = (
        make("multiclass", 4, cls),
        [draw("multiclass", 6, 4, (n,), seed=i) for i, n in enumerate(lengths)],
    )
    for p, y in batches:
        metric.update(p.movedim(1, axis).contiguous(), y)
    close(
        metric.compute(),
        expected(cls, *(torch.cat(tensors, -1) for tensors in zip(*batches, strict=True)), "multiclass"),
    )


HOLDERS = [list, np.array, lambda v: np.array(v, object), pd.Series, pd.Categorical, pl.Series, pa.array]


@every_statistic
@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("names", [("no", "yes"), ("yes", "no"), (-1, 1), (1, 2), (1, 0), (False, True), (0.5, 2.5)])
def test_binary_label_values(cls, one_call, hold, names):
    target = hold([names[label] for label in A[1]])
    close(all_ways(cls, one_call, A[0], target, "binary", labels=names), [expected(cls, *A, "binary")] * 3)


@every_statistic
@pytest.mark.parametrize("classes", [3, 12])
@pytest.mark.parametrize("naming", [lambda k: f"class {-k}", lambda k: 10 - 3 * k], ids=["text", "numbers"])
def test_multiclass_label_values_with_ignored_ones(cls, one_call, classes, naming):
    p, y = draw("multiclass", 90, classes)
    names, right = [naming(k) for k in range(classes)], expected(cls, p[5:], y[5:], "multiclass")
    target = np.array([0] * 5 + [names[label] for label in y[5:]])
    close(
        all_ways(cls, one_call, p, target, "multiclass", classes, labels=np.array(names), ignore_index=0), [right] * 3
    )


@pytest.mark.parametrize("target", [[-1, 1] * 3, [1, 2] * 3, ["no", "yes"] * 3])
def test_other_codes_are_refused_with_the_option_that_reads_them(target):
    for function in (agreement, ranking, calibration):
        with pytest.raises((ValueError, TypeError), match="`labels="):
            function(A[0], target, "binary")
    with pytest.raises(ValueError, match=r"3 invalid entries. Labels must be among `labels` \(0, "):
        agreement(A[0], target, "binary", labels=(0, target[1]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("ab", "in class order"),
        ({"a", "b"}, "in class order"),
        (["aab"], "2 values"),
        ([1, 1], "distinct"),
        ([0, -100], "ignore_index"),
    ],
)
def test_wrong_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        PCCC("binary", labels=labels, ignore_index=-100)


@every_statistic
@pytest.mark.parametrize("positions", [(), (5,)])
def test_two_columns_for_a_binary_task(cls, one_call, positions):
    x, y = draw("multiclass", 30, 2, positions, logits=True)
    p = x.softmax(1)
    right = expected(cls, p[:, 1], y, "binary")
    for axis in (1, -1):
        close(all_ways(cls, one_call, p.movedim(1, axis), y, "binary"), [right] * 3)
        close(all_ways(cls, one_call, x.movedim(1, axis), y, "binary", from_logits=True), [right] * 3)
    with pytest.raises(ValueError, match="two columns must sum to 1"):
        one_call(x, y, "binary")


@every_statistic
def test_two_columns_against_one_hot_labels_are_refused(cls, one_call):
    preds, target = np.tile([0.8, 0.2], (10, 1)), np.eye(2)[np.arange(10) // 8]
    with pytest.raises(ValueError, match=r"target\[:, 1\]"):
        one_call(preds, target, "binary")
    with pytest.raises(ValueError, match=r"target\[:, 1\]"):
        stream(cls("binary"), preds, target, size=2).compute()
    pixels = draw("binary", 10, positions=(2,))
    close(all_ways(cls, one_call, *pixels, "binary"), [expected(cls, *pixels, "binary")] * 3)


@every_statistic
def test_probabilities_passed_as_logits_are_refused_but_not_for_one_batch_that_looks_like_them(cls, one_call):
    x, y = draw("multiclass", 40, logits=True)
    for dtype in (torch.float64, torch.bfloat16):
        with pytest.raises(ValueError, match="drop `from_logits`"):
            one_call(x.softmax(1).to(dtype), y, "multiclass", from_logits=True)
        with pytest.raises(ValueError, match="drop `from_logits`"):
            stream(make("multiclass", 4, cls, from_logits=True), x.softmax(1).to(dtype), y).compute()
    x[:30] = x[:30].softmax(1)
    right = expected(cls, x, y, "multiclass", from_logits=True)
    close(stream(make("multiclass", 4, cls, from_logits=True), x, y).compute(), right)
    close(all_ways(cls, one_call, x, y, "multiclass", from_logits=True), [right] * 3)


@pytest.mark.parametrize("shape", [(60,), (60, 1), (12, 5)])
def test_class_indices_as_predictions_give_kappa(shape):
    p, y = draw("multiclass", 60)
    hard, kappa = p.argmax(1).view(shape), metrics.cohen_kappa_score(p.argmax(1), y)
    close(pccc(hard, y.view(shape), "multiclass", num_classes=4, estimator="v"), kappa)
    close(stream(PCCC("multiclass", 4, estimator="v"), hard, y.view(shape)).compute(), kappa)
    names = np.array(list("dcba"))
    close(pccc(names[hard], names[y.view(shape)], "multiclass", labels=names, estimator="v"), kappa)
    close(calibration(hard, y.view(shape), "multiclass", num_classes=4).ece, (hard.flatten() != y).double().mean())


def test_class_indices_need_a_number_of_classes_and_must_lie_within_it():
    with pytest.raises(ValueError, match="num_classes="):
        pccc([0, 1, 2], [0, 1, 1], "multiclass")
    with pytest.raises(ValueError, match="`preds` has 1 invalid"):
        pccc([0, 1, 3], [0, 1, 1], "multiclass", num_classes=3)


@pytest.mark.parametrize("function", [agreement, calibration])
def test_arguments_in_scikit_learns_order_are_refused(function):
    with pytest.raises(ValueError, match="Predictions come first"):
        function([1, 0, 0, 1], [0.8, 0.3, 0.6, 0.4], "binary")
    with pytest.raises(ValueError, match="Predictions come first"):
        function(B[1], B[0], "multiclass")
    assert function([1, 0, 0, 1], [1.0, 0.0, 1.0, 1.0], "binary").count == 4


def test_pandas_inputs_that_disagree_between_position_and_index_are_refused():
    frame = pd.DataFrame({"p": A[0], "y": A[1], "g": list("aabbab")})
    shuffled = frame.sample(frac=1, random_state=0)
    for call in (
        lambda: agreement(frame.p, shuffled.y, "binary"),
        lambda: ranking(frame.p, frame.y, sample_weight=shuffled.p),
        lambda: calibration(frame.p, frame.y, "binary", cluster=shuffled.g),
        lambda: compare(frame.p, shuffled.p, A[1], "binary"),
        lambda: report({"a": frame.p}, frame.y, "binary", by=shuffled.g),
        lambda: PCCC("binary").update(frame.p, shuffled.y),
    ):
        with pytest.raises(ValueError, match="position and index disagree"):
            call()
    close(both(agreement(frame.p, frame.y.set_axis(range(10, 16)), "binary")), oracle.agreement(*A, "binary"))


@pytest.mark.parametrize("hold", [pl.Series, pa.array, lambda v: pa.chunked_array([v[:2], v[2:]]), list, pd.Series])
def test_nulls_and_decimals(hold):
    preds, target = [Decimal(str(p)) for p in (*A[0], 0.5)], [*map(bool, A[1]), None]
    close(pccc(hold(preds), hold(target), "binary", sample_weight=hold([True] * 6 + [False])), 0.502325581, 1e-9)
    with pytest.raises(ValueError, match="missing label"):
        pccc(hold(preds), hold(target), "binary")


@pytest.mark.parametrize(
    "hold", [lambda v: pl.DataFrame(v, orient="row"), pl.Series, pa.array, lambda v: pd.Series(list(np.array(v)))]
)
def test_frames_and_columns_of_vectors(hold):
    close(pccc(hold(B[0]), B[1], "multiclass"), 0.547785548, 1e-9)


class Tagged(torch.Tensor):
    """A subclass that refuses to be worked on, as one that tracks its own metadata may."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ not in ("__get__", "as_subclass"):
            raise RuntimeError(function)
        return super().__torch_function__(function, types, args, kwargs)


def collated_by_monai(tensor):
    with with_torchscript():
        monai = pytest.importorskip("monai.data")
    return monai.list_data_collate([monai.MetaTensor(row) for row in tensor])


@pytest.mark.parametrize(
    "hold", [lambda t: t.as_subclass(Tagged), pytest.param(collated_by_monai, marks=pytest.mark.heavy)]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tensor_subclasses(hold):
    (a, y), b = draw("multiclass", 8, positions=(3, 5)), draw("multiclass", 8, positions=(3, 5), seed=1)[0]
    record = agreement(hold(a), hold(y), "multiclass", confidence=0.95)
    assert type(record.pccc) is torch.Tensor
    close([record.pccc_se, record.brier_se], oracle.jackknife_of_weights(a, y, "multiclass"), 1e-8)
    assert compare(hold(a), hold(b), hold(y), "multiclass").to_dict() == compare(a, b, y, "multiclass").to_dict()
    close(make("multiclass")(hold(a), hold(y)), oracle.agreement(a, y, "multiclass")[0])


def test_scorecard_points_are_compared_by_their_auc():
    (a, y), b = draw("binary", 80), draw("binary", 80, seed=1)[0]
    points = (600 + 50 * a.logit()).round().long()
    aucs, covariance = oracle.delong(y, points, b)
    found = compare_auc(points, b, y)
    close([found.difference, found.se], [aucs[0] - aucs[1], ([1, -1] @ covariance @ [1, -1]) ** 0.5])
    with pytest.raises(ValueError, match="`preds_a` has 80 invalid"):
        functional.compare(points, b, y, "binary")


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_that_name_the_classes_in_another_order_are_refused(table):
    ordered = {"low": [0.75, 0.25], "high": [0.25, 0.75]}
    swapped, names = dict(reversed(ordered.items())), list(ordered)
    close(functional.brier_score(table(ordered), names, "multiclass", labels=names), 2 * 0.25**2)
    with pytest.raises(ValueError, match="position and name disagree"):
        pccc(table(swapped), names, "multiclass", labels=names)
    with pytest.raises(ValueError, match="position and name disagree"):
        PCCC("multilabel", num_labels=2).update(table(swapped), table({"low": [1, 0], "high": [0, 1]}))
