"""The factors of P-CCC, and costs for ordered classes."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import oracle
from samples import A, B, both, close, draw, make, stream, weights, with_ignored
from torch_pccc import PCCC
from torch_pccc.functional import agreement, pccc


def hpc(reference):
    frame = pd.read_csv(reference / "yardstick_hpc_cv.csv")
    return frame[["VF", "F", "M", "L"]].to_numpy(), frame.y.to_numpy()


def factors(record):
    return [record.correlation, record.bias_correction, record.spread_ratio]


def test_worked_factors():
    close(factors(agreement(*A, "binary")), [0.536895, 0.850916, 0.558768], 1e-6)
    close(factors(agreement(*B, "multiclass")), [0.676137, 0.727881, 0.434454], 1e-6)
    close(factors(agreement([0.0, 1.0] * 50, [0, 1] * 50, "binary")), [1, 1, 1])


def test_worked_factors_of_real_predictions(reference):
    frame = pd.read_csv(reference / "hsb2.csv")
    close(factors(agreement(frame.p, frame.y, "binary")), [0.574876, 0.868355, 0.580473], 1e-6)
    close(factors(agreement(*hpc(reference), "multiclass")), [0.578970, 0.925416, 0.672224], 1e-6)


@pytest.mark.parametrize(
    ("task", "average"), [("binary", "micro"), ("multiclass", "micro"), ("multiclass", None), ("multilabel", "micro")]
)
def test_the_factors_multiply_to_the_v_form(task, average):
    p, y = draw(task, 50)
    record = agreement(p, y, task, average=average, sample_weight=weights(50))
    close(
        record.correlation * record.bias_correction,
        oracle.agreement(p, y, task, average, "v", sample_weight=weights(50))[0],
    )


def test_binary_factors_are_pearsons_r_and_the_ratio_of_spreads():
    p, y = (tensor.numpy() for tensor in draw("binary", 50))
    record = agreement(p, y, "binary")
    close([record.correlation, record.spread_ratio], [np.corrcoef(p, y)[0, 1], p.std() / y.std()])
    constant = agreement(p * 0 + 0.3, y, "binary")
    assert (constant.correlation.isnan(), constant.bias_correction, constant.spread_ratio) == (True, 0, 0)


def with_costs(p, y, name):
    return [
        agreement(p, y, "multiclass", weights=name).brier,
        *(pccc(p, y, "multiclass", weights=name, estimator=e) for e in "uv"),
    ]


def test_worked_values_with_costs():
    close(with_costs(*B, "linear"), [0.132, 0.505617978, 0.45], 1e-9)
    close(with_costs(*B, "quadratic"), [0.101, 0.456989247, 0.402366864], 1e-9)


def test_published_ranked_probability_scores_and_kappas(reference):
    p, y = hpc(reference)
    close(with_costs(p, y, "linear"), [0.085667793, 0.636736595, 0.636669867], 1e-9)
    close(with_costs(p, y, "quadratic"), [0.039445047, 0.734220340, 0.734164043], 1e-9)
    kappas = [
        pccc(p.argmax(1), y, "multiclass", num_classes=4, estimator="v", weights=w)
        for w in (None, "linear", "quadratic")
    ]
    close(kappas, [0.5082484284, 0.5933028718, 0.6918924409], 1e-10)


def test_sas_weighted_kappa_and_its_standard_error(reference):
    frame = pd.read_csv(reference / "sas_kappa.csv")
    record = agreement(
        frame.pred, frame.y, "multiclass", num_classes=3, estimator="v", weights="linear", confidence=0.95
    )
    close([record.pccc, record.pccc_se * (18 / 19) ** 0.5], [0.4701, 0.1457], 5e-5)


@pytest.mark.parametrize("name", ["linear", "quadratic"])
def test_hard_predictions_give_weighted_kappa(name):
    p, y = draw("multiclass", 200, 6)
    value = pccc(p.argmax(1), y, "multiclass", num_classes=6, estimator="v", weights=name, sample_weight=weights(200))
    close(value, metrics.cohen_kappa_score(p.argmax(1), y, weights=name, sample_weight=weights(200).numpy()))


@pytest.mark.parametrize("costs", ["linear", "quadratic", 3 * np.sqrt(oracle.cost_matrix("linear", 4)), 1 - np.eye(4)])
def test_any_costs_match_the_definition_with_intervals(costs):
    p, y = draw("multiclass", 25, positions=(3,), logits=True)
    y, w, options = with_ignored(y), weights(25) + 0.1, {"from_logits": True, "ignore_index": -100, "weights": costs}
    streamed = stream(make("multiclass", confidence=0.95, **options), p, y, w).summary()
    for record in (streamed, agreement(p, y, "multiclass", sample_weight=w, confidence=0.95, **options)):
        close(both(record), oracle.agreement(p, y, "multiclass", sample_weight=w, **options))
        close(
            [record.pccc_se, record.brier_se],
            oracle.jackknife_of_weights(p, y, "multiclass", sample_weight=w, **options),
            1e-8,
        )
        assert record.pccc_low < record.pccc < record.pccc_high
        close(record.label_mean.sum(), 1)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        (oracle.cost_matrix("linear", 4) ** 3, "could be negative"),
        (np.triu(1 - np.eye(4)), "symmetric"),
        (np.ones((4, 4)), "0 on the diagonal"),
        (np.ones(4), "`sample_weight`"),
        ("cubic", "'linear', 'quadratic'"),
    ],
)
def test_wrong_costs(costs, message):
    with pytest.raises(ValueError, match=message):
        PCCC("multiclass", 4, weights=costs)


def test_costs_need_pooled_classes():
    for task, average in (("binary", "micro"), ("multilabel", "micro"), ("multiclass", "macro")):
        with pytest.raises(ValueError, match="ordered classes"):
            make(task, average=average, weights="linear")
