"""TorchMetrics' wrappers, where the conformance suite does not reach."""

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import BootStrapper, ClasswiseWrapper

import oracle
from samples import close, draw, make, stream
from torch_pccc import PCCC, BrierScore, Concordance
from torch_pccc.functional import agreement, ranking


def test_a_collection_shares_one_update_between_pccc_and_brier():
    p, y = draw("multiclass")
    members = {"u": make("multiclass"), "v": make("multiclass", estimator="v"), "b": make("multiclass", cls=BrierScore)}
    collection = stream(MetricCollection(members), p, y)
    assert len(collection.compute_groups) == 1
    values = collection.compute()
    close([values["u"], values["b"]], oracle.agreement(p, y, "multiclass"))
    close(values["v"], oracle.agreement(p, y, "multiclass", estimator="v")[0])


def test_a_collection_does_not_merge_options_that_one_batch_cannot_tell_apart():
    collection = MetricCollection({"all": BrierScore("binary"), "some": BrierScore("binary", ignore_index=0)})
    collection.update([0.5], [1])
    collection.update([1.0], [0])
    assert collection.compute() == {"all": 0.625, "some": 0.25}


def test_classwise_wrapper_survives_a_cast():
    p, y = draw("multiclass")
    wrapper = ClasswiseWrapper(make("multiclass", average=None), labels=list("abcd"))
    wrapper.update(p[:9], y[:9])
    wrapper.to(torch.bfloat16).update(p[9:], y[9:])
    values = wrapper.compute()
    assert list(values) == ["pccc_a", "pccc_b", "pccc_c", "pccc_d"]
    close(list(values.values()), oracle.agreement(p, y, "multiclass", average=None)[0])


def test_too_many_classes_to_log_are_refused():
    with pytest.raises(ValueError, match="too many classes"):
        PCCC("multiclass", 1000, average=None).scalars()


def test_the_bootstrap_agrees_with_the_analytic_standard_errors():
    torch.manual_seed(0)
    p, y = draw("binary", 600)
    errors = [stream(BootStrapper(m, 150), p, y, size=300).compute()["std"] for m in (PCCC("binary"), Concordance())]
    analytic = agreement(p, y, "binary", confidence=0.95).pccc_se, ranking(p, y, confidence=0.95).auc_se
    np.testing.assert_allclose(errors, analytic, rtol=0.2)


def test_metric_arithmetic():
    p, y = draw("binary")
    close(stream(1 - PCCC("binary"), p, y).compute(), 1 - oracle.agreement(p, y, "binary")[0])
