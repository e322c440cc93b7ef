"""Input as users hold it, and input that is wrong."""

import numpy as np
import pandas as pd
import pytest
import torch

import oracle
from samples import TASKS, A, B, both, close, draw, make, stream, weights
from torch_pccc import PCCC, BrierScore, Concordance
from torch_pccc.functional import agreement, pccc, ranking

pytestmark = pytest.mark.usefixtures("backend")
NAN, INF = float("nan"), float("inf")


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def field_of_records(values):
    array = np.array(values)
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def frame(values):
    return (pd.DataFrame if np.ndim(values) == 2 else pd.Series)(values, index=np.arange(len(values))[::-1])


HOLDERS = {
    "list": list,
    "tuple": tuple,
    "numpy": np.array,
    "read-only": read_only,
    "reversed strides": lambda v: np.array(v[::-1])[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda v: np.array(v).astype(np.array(v).dtype.newbyteorder(">")),
    "long double": lambda v: np.array(v, np.longdouble),
    "record field": field_of_records,
    "object": lambda v: np.array(v, object),
    "pandas": frame,
    "nullable pandas": lambda v: frame(v).convert_dtypes(),
    "categorical": lambda v: frame(v).astype("category"),
    "trailing axis": lambda v: np.array(v)[..., None],
    "every other": lambda v: torch.from_numpy(np.repeat(v, 2, axis=0))[::2],
    "parameter": lambda v: torch.nn.Parameter(torch.tensor(v, dtype=torch.float64)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_any_container_gives_the_same_result(hold):
    for (p, y), task in ((A, "binary"), (B, "multiclass")):
        w = [2.0, 1.0, 0.5, 0.0, 1.0, 3.0][: len(y)]
        expected = oracle.agreement(p, y, task, sample_weight=w)
        for inputs in ((hold(p), y, w), (p, hold(y), w), (p, y, hold(w)), (hold(p), hold(y), hold(w))):
            close(both(agreement(*inputs[:2], task, sample_weight=inputs[2])), expected)
            close(make(task, 3)(*inputs), expected[0])
        close(both(agreement(hold(p), hold(y), task)), oracle.agreement(p, y, task))
    assert ranking(hold(A[0]), hold(A[1])).concordant == Concordance()(hold(A[0]), hold(A[1])) * 9 == 7


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_labels_of_any_type(dtype):
    y = np.array(A[1], dtype)
    two_columns = np.stack([1 - np.array(A[0]), A[0]], 1)
    for ignore_index in (None, -100):
        close(pccc(A[0], y, "binary", ignore_index=ignore_index), 0.502325581, 1e-9)
        close(pccc(two_columns, y, "multiclass", ignore_index=ignore_index), 0.502325581, 1e-9)
        assert ranking(A[0], y, ignore_index=ignore_index).concordant == 7
    assert pccc(y, y, "binary", sample_weight=np.ones(6, dtype)) == ranking(y, y).auc == 1


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "Float64", "object"])
def test_missing_labels_are_named_or_weighted_away(dtype):
    y = pd.Series([*A[1], None], dtype=dtype)
    close(pccc([*A[0], 0.5], y, "binary", sample_weight=y.notna()), 0.502325581, 1e-9)
    with pytest.raises(ValueError, match=r"`target` has 1 invalid entry.*missing label"):
        pccc([*A[0], 0.5], y, "binary")


def test_uint8_labels_do_not_wrap_onto_ignore_index():
    labels = torch.tensor([156, 1], dtype=torch.uint8)
    assert agreement(torch.full((2, 200), 0.005), labels, "multiclass", ignore_index=-100).count == 2


LAYOUTS = {
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "cropped": lambda t: torch.nn.functional.pad(t, (1, 2, 3, 4))[..., 3:-4, 1:-2],
    "rows last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("classes", [3, 50])
def test_any_strides(task, classes, arrange):
    p, y = draw(task, 3, classes, (4, 6))
    w = weights((3, 4, 6))
    expected = oracle.agreement(p, y, task, sample_weight=w)
    for inputs in ((arrange(p), y, w), (arrange(p), arrange(y), arrange(w))):
        close(both(agreement(*inputs[:2], task, sample_weight=inputs[2])), expected)


def test_size_one_axes_and_single_rows():
    p, y = draw("binary", 4, positions=(3, 5))
    expected = oracle.agreement(p, y, "binary")[0]
    close([pccc(p[:, None], y, "binary"), pccc(p, y[:, None], "binary")], [expected] * 2)
    metric, squeezed = PCCC("binary"), PCCC("binary", confidence=0.95)
    for value, label in zip(*A, strict=True):
        metric.update(torch.tensor(value, dtype=torch.float64), [label] if label else label)
    close(metric.compute(), 0.502325581, 1e-9)
    for image, mask in zip(p, y, strict=True):  # what `squeeze()` makes of a batch of one
        squeezed.update(image, mask[None])
    close(squeezed.summary().pccc_se, agreement(p, y, "binary", confidence=0.95).pccc_se)


def test_input_is_left_as_it_was():
    for task in TASKS:
        p, y = draw(task)
        before = p.clone(), y.clone()
        agreement(p, y, task, confidence=0.9)
        x = p.log()
        agreement(x, y, task, from_logits=True)
        assert torch.equal(x, p.log())
        ranking(p.flatten()[:23], y.flatten()[:23] % 2, bin_width=0.1)
        assert all(map(torch.equal, (p, y), before, strict=False))


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("classes", [4, 60])
@pytest.mark.parametrize("task", TASKS)
def test_what_stands_at_ignored_or_weightless_positions_has_no_effect(task, classes, logits):
    p, y = draw(task, classes=classes, logits=logits)
    w = weights(23) + 0.1
    expected = oracle.agreement(p[4:], y[4:], task, sample_weight=w[4:], from_logits=logits)
    p[0], p[1], p[2], p[3] = NAN, INF, NAN, -7
    y[:2], y[2], w[0], w[1], w[2:4] = -100, 999, NAN, -1, 0
    record = agreement(p, y, task, sample_weight=w, ignore_index=-100, from_logits=logits)
    close(both(record), expected)
    assert record.count == 19


def test_nan_at_an_ignored_position_does_not_leak():
    close(
        pccc([0.9, 0.2, NAN], [1, 0, -100], "binary", ignore_index=-100),
        oracle.agreement([0.9, 0.2], [1, 0], "binary")[0],
    )


def test_soft_multiclass_labels_can_be_ignored():
    p, y = draw("multiclass", soft=True)
    y[:3] = -100
    close(pccc(p, y, "multiclass", ignore_index=-100), oracle.agreement(p[3:], y[3:], "multiclass")[0])


@pytest.mark.parametrize("confidence", [None, 0.95])
@pytest.mark.parametrize("task", TASKS)
def test_empty_and_wholly_ignored_batches_leave_the_state_unchanged(task, confidence):
    p, y = draw(task)
    metric = stream(make(task, ignore_index=-100, confidence=confidence), p, y)
    (before,) = (state.clone() for state in metric.metric_state.values())
    for batch in ((p[:0], y[:0]), ([], []), (p, y * 0 - 100), (p, y, torch.zeros(23))):
        metric.update(*batch)
        assert metric(*batch).isnan()
    assert torch.equal(*metric.metric_state.values(), before)


@pytest.mark.parametrize("classes", [4, 60])
def test_minus_infinity_masks_a_class(classes):
    x, y = draw("multiclass", classes=classes, logits=True)
    x[::2, 1] = -INF
    expected = oracle.agreement(x, y, "multiclass", from_logits=True)[0]
    close(pccc(x, y, "multiclass", from_logits=True), expected)
    close(pccc(x.float(), y, "multiclass", from_logits=True), expected, 1e-6)
    assert pccc([INF, -INF, 1e4, -1e4], [1, 0, 1, 0], "binary", from_logits=True) == 1


def test_slightly_off_probabilities_are_used_as_given():
    p, y = [[1.0009, -0.0009], [0.52, 0.52], [0.3, 0.66]], [0, 1, 1]
    close(both(agreement(p, y, "multiclass")), oracle.agreement(p, y, "multiclass"))


def spoiled(task, classes, where, value):
    p, y = draw(task, classes=classes)
    inputs = {"preds": p, "target": y.double(), "sample_weight": torch.ones(23)}
    for row in (5, 17):
        inputs[where][(row, *[1] * (inputs[where].ndim - 1))] = value
    return inputs


@pytest.mark.parametrize(
    ("where", "value", "hint"),
    [
        *(("preds", value, "from_logits") for value in (1.002, -0.002, INF, -INF)),
        *(("target", value, "ignore_index") for value in (-1, 60, 1.5, NAN, INF)),
        *(("sample_weight", value, "finite") for value in (-1e-9, NAN, INF)),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_wrong_values_raise_from_compute_until_reset(task, where, value, hint):
    for classes, confidence in ((4, None), (60, None), (4, 0.95)):
        inputs, message = spoiled(task, classes, where, value), f"^`{where}` has 2 invalid entries.*{hint}"
        with pytest.raises(ValueError, match=message):
            agreement(task=task, confidence=confidence, **inputs)
        metric = make(task, classes, confidence=confidence)
        assert metric(**inputs).isnan()
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                metric.compute()
        metric.reset()
        p, y = draw(task, classes=classes)
        close(stream(metric, p, y).compute(), oracle.agreement(p, y, task)[0])


@pytest.mark.parametrize("classes", [4, 60])
def test_rows_must_sum_to_one(classes):
    p, y = draw("multiclass", classes=classes)
    with pytest.raises(ValueError, match=r"`target` has 23 invalid entries.*sum to 1"):
        pccc(p, torch.ones_like(p), "multiclass")
    p[3] *= 0.94
    p[4] = 0
    for ignore_index in (None, -100):
        with pytest.raises(ValueError, match=r"`preds` has 2 invalid entries.*sum to 1"):
            pccc(p, y, "multiclass", ignore_index=ignore_index)
        with pytest.raises(ValueError, match=r"`preds` has 1 invalid entry"):
            pccc(p[4:], y[4:], "multiclass", ignore_index=ignore_index)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_weights_that_cannot_be_squared_are_refused(scale):
    for function in (lambda **k: pccc(*A, "binary", **k), lambda **k: ranking(*A, **k)):
        with pytest.raises(ValueError, match="too large or small"):
            function(sample_weight=[scale] * 6)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("rows", [8, 20_000])
@pytest.mark.parametrize("task", TASKS)
def test_a_step_is_nan_for_weights_that_cannot_be_squared(task, rows):
    p, y = draw(task, rows)
    ones = torch.ones(rows, dtype=torch.float64)
    for kind in (PCCC, BrierScore):
        metric = make(task, cls=kind)
        for scale in (1e-320, 1e-200, 1e200, 5e307, 1e308):
            assert metric(p, y, ones * scale).isnan()
        close([metric(p, y, ones * scale) for scale in (1e-100, 1e100)], [metric(p, y)] * 2)


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("average", ["micro", "macro", None])
@pytest.mark.parametrize("task", TASKS)
def test_nan_predictions_give_nan_and_one_warning(task, average, logits):
    for classes, confidence in ((4, None), (60, None), (4, 0.95)):
        metric = make(task, classes, from_logits=logits, average=average, confidence=confidence)
        metric.update(**spoiled(task, classes, "preds", NAN))
        with pytest.warns(UserWarning, match="2 NaN") as caught:
            values = [scalar.compute() for scalar in metric.scalars().values()]
        assert len(caught) == 1
        assert torch.stack(values).isnan().all()


@pytest.mark.parametrize("classes", [4, 60])
@pytest.mark.parametrize("value", [INF, -INF])
def test_logits_without_a_softmax_count_as_nan(classes, value):
    x, y = draw("multiclass", classes=classes, logits=True)
    x[3] = value
    with pytest.warns(UserWarning, match="1 NaN"):
        assert pccc(x, y, "multiclass", from_logits=True).isnan()


Z = torch.zeros


@pytest.mark.parametrize(
    ("task", "inputs", "error", "message"),
    [
        ("binary", (Z(6), Z(5)), ValueError, r"same shape, got \(6,\) and \(5,\)"),
        ("binary", (Z(6), Z(1)), ValueError, "same shape"),
        ("binary", (Z(6, 3), Z(6)), ValueError, "two columns"),
        ("binary", (Z(6), Z(6), Z(1)), ValueError, r"`sample_weight` must have one value per row.*got \(1,\)"),
        ("binary", (Z(6, 3), Z(6, 3), Z(3)), ValueError, "`sample_weight`"),
        ("multiclass", (Z(6), Z(6)), ValueError, r"`preds` must have shape \(N, 4, ...\).*got \(6,\)"),
        ("multiclass", (Z(6, 5), Z(6)), ValueError, r"\(N, 4, ...\).*got \(6, 5\)"),
        ("multiclass", (Z(6, 7, 4, 5), Z(6, 7, 5)), ValueError, "class_dim"),
        ("multiclass", (Z(6, 4, 3), Z(6)), ValueError, r"`target` must have shape \(6, 3\).*got \(6,\)"),
        ("multiclass", (Z(6, 4), Z(6), Z(6, 4)), ValueError, "`sample_weight`"),
        ("multilabel", (Z(4, 4), Z(4, 4), Z(1, 4)), ValueError, "`sample_weight`"),
        ("multilabel", (Z(6, 4), Z(6)), ValueError, r"`target` must have shape \(6, 4\)"),
        ("binary", (Z(2, dtype=torch.complex64), Z(2)), TypeError, "`preds` must be a dense tensor of real"),
        ("binary", (Z(2).to_sparse(), Z(2)), TypeError, "dense"),
        ("binary", (Z(2), pd.Series(["yes", "no"])), TypeError, "`target` must hold real numbers"),
        ("binary", (Z(2), ["0", "1"]), TypeError, "`target` must hold real numbers"),
        ("binary", (Z(2), None), TypeError, "`target` must hold real numbers"),
        ("binary", ([[0.1], [0.2, 0.3]], Z(2)), TypeError, "`preds` must be a rectangular array"),
        ("binary", (np.ma.array([0.1, 0.2], mask=[1, 0]), Z(2)), TypeError, "`preds` has masked entries"),
    ],
)
def test_wrong_shapes_and_types_raise_at_once_and_lose_nothing(task, inputs, error, message):
    p, y = draw(task)
    metric = stream(make(task), p, y)
    for call in (metric.update, metric):
        with pytest.raises(error, match=message):
            call(*inputs)
    close(metric.compute(), oracle.agreement(p, y, task)[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PCCC("regression"), "`task` must be one of"),
        (lambda: PCCC("multiclass"), "`num_classes` must be an integer, got None"),
        (lambda: PCCC("multiclass", 1), "`num_classes` must be at least 2"),
        (lambda: PCCC("multilabel", num_classes=3), "`num_labels` must be an integer"),
        (lambda: PCCC("binary", average="weighted"), "`average` must be one of"),
        (lambda: PCCC("binary", estimator="w"), "`estimator` must be one of"),
        (lambda: PCCC("binary", from_logits="auto"), "`from_logits` must be one of"),
        (lambda: PCCC("binary", ignore_index=0.5), "`ignore_index` must be an integer"),
        (lambda: PCCC("binary", confidence=95), "`confidence` must lie between 0 and 1"),
        (lambda: BrierScore("binary", threshold=0.5), "Unexpected keyword"),
        (lambda: PCCC("multiclass", 10**9), "`num_classes=1000000000` needs .* the limit is 256 MiB"),
        (lambda: PCCC("multilabel", num_labels=10**6, confidence=0.9), "with `confidence` .* limit is 256 MiB"),
        (lambda: Concordance(bin_width=1e-9), "`bin_width=1e-09` needs .* the limit is 256 MiB"),
        (lambda: Concordance(bin_width=0), "`bin_width` must be above 0"),
    ],
)
def test_wrong_options(build, message):
    with pytest.raises(ValueError, match=message):
        build()
