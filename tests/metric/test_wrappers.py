"""TorchMetrics' wrappers, where the conformance suite does not reach."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.wrappers import BootStrapper, ClasswiseWrapper, MetricTracker

import oracle
from samples import close, draw, make, stream
from torch_pccc import PCCC, BrierScore, CalibrationError, Concordance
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


def pair():
    return MetricCollection({"brier": BrierScore("binary"), "pccc": PCCC("binary")})


@pytest.fixture
def eager_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        yield pool
    sys.setswitchinterval(usual)


def test_collections_in_separate_threads_keep_their_own_rows(eager_threads):
    def counts_seen(rows):
        collection, batch, seen = pair(), draw("binary", rows), set()
        for _ in range(300):
            collection.reset()
            collection.update(*batch)
            seen.add(collection["pccc"].summary().count)
        return seen

    assert list(eager_threads.map(counts_seen, (7, 11, 13))) == [{7}, {11}, {13}]


def test_threads_may_update_one_collection(eager_threads):
    collection, batch = pair(), draw("binary", 10)
    collection.update(*batch)
    list(eager_threads.map(lambda _: collection.update(*batch), range(999)))
    assert [member.summary().count for member in collection.values()] == [10_000, 10_000]


def test_resetting_one_member_restarts_its_group_before_a_merge_and_in_a_copy():
    collection, other = stream(pair(), *draw("binary", 20)), stream(BrierScore("binary"), *draw("binary", 3))
    collection["pccc"].reset()
    twin = collection["brier"].clone()
    collection["brier"].merge_state(other)
    for metric in (collection, twin):
        metric.update(*draw("binary", 5))
    assert [metric.summary().count for metric in (*collection.values(), twin)] == [8, 8, 5]


@pytest.mark.parametrize("cls", [PCCC, Concordance])
def test_a_state_that_is_handed_to_another_metric_holds_the_rows_of_its_time(cls):
    first, second = stream(cls("binary"), *draw("binary", 10)), cls("binary")
    ((name, state),) = first.metric_state.items()
    first.update(*draw("binary", 5))
    setattr(second, name, state)
    assert [first.summary().count, second.summary().count] == [15, 10]


@pytest.mark.parametrize("cls", [PCCC, CalibrationError, Concordance])
def test_a_copy_of_a_classwise_wrapper_keeps_its_keys_and_rows(cls):
    p, y = draw("multiclass")
    wrapper = ClasswiseWrapper(cls("multiclass", 4, average=None), labels=list("abcd"), prefix="of_")
    tracker = MetricTracker(wrapper, maximize=True)
    tracker.increment()
    wrapper.update(p[:9], y[:9])
    twins = [copy.deepcopy(wrapper), MetricCollection({"all": wrapper}).clone()]
    expected = stream(cls("multiclass", 4, average=None), p, y).compute()
    for twin in (*twins, wrapper):
        twin.update(p[9:], y[9:])
    tracker.update(p, y)
    for twin in (*twins, wrapper, tracker):
        values = twin.compute()
        assert list(values) == ["of_a", "of_b", "of_c", "of_d"]
        close(list(values.values()), expected)


@pytest.mark.parametrize("cls", [PCCC, CalibrationError, Concordance])
def test_changing_a_record_in_place_leaves_the_metric_as_it_is(cls):
    metric = stream(cls("binary"), *draw("binary"))
    value, fields = metric.compute(), metric.summary().to_dict()
    for tensor in vars(metric.summary()).values():
        if isinstance(tensor, torch.Tensor):
            tensor.mul_(100)
    assert (metric.compute(), metric.summary().to_dict()) == (value, fields)


def test_entries_that_are_being_iterated_follow_an_update():
    (p, y), metric = draw("binary"), PCCC("binary")
    for rows, entry in zip((slice(9), slice(9, None)), metric.scalars().values(), strict=False):
        metric.update(p[rows], y[rows])
        value = entry.compute()
    close(value, oracle.agreement(p, y, "binary")[1])


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_a_classwise_wrapper_can_make_its_metric_persistent(copied):
    wrapper = copied(ClasswiseWrapper(make("multiclass", average=None)))
    wrapper.persistent(True)
    assert "metric.saved._extra_state" in wrapper.state_dict()


@pytest.mark.parametrize("route", ["copied before", "pickled before", "pickled after", "loaded after"])
def test_the_reset_of_one_member_is_not_lost_on_the_way(route):
    collection = stream(pair(), *draw("binary", 20))
    collection.persistent(True)
    collection = collection.clone() if route == "copied before" else collection
    collection = pickle.loads(pickle.dumps(collection)) if route == "pickled before" else collection
    collection["pccc"].reset()
    if route == "pickled after":
        collection = pickle.loads(pickle.dumps(collection))
    elif route == "loaded after":
        saved, collection = collection.state_dict(), pair()
        collection.load_state_dict(saved)
    collection.update(*draw("binary", 5))
    assert [member.summary().count for member in collection.values()] == [5, 5]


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
