"""The saved formats. The stored files must never be made again."""

import io
import lzma
import pickle
import pickletools

import pytest
import torch

import inputs
import oracle
import torch_pccc
from programs import ROOT
from samples import A, B, close, draw, stream
from torch_pccc import PCCC, BrierScore, CalibrationError, Concordance
from torch_pccc._inference import buckets, products
from torch_pccc._state import backlog
from torch_pccc.functional import agreement
from variants import VARIANTS


def stored(name, **options):
    return torch.load(io.BytesIO(lzma.decompress((ROOT / "tests/saved" / name).read_bytes())), **options)


def metrics_of(cases):
    return torch.nn.ModuleDict({name: getattr(torch_pccc, cls)(**options) for name, (cls, options, _) in cases.items()})


def check_against_its_rows(metric, case):
    """The metric must go on as one that was given the same rows today."""
    cls, options, rows = case
    fresh = getattr(torch_pccc, cls)(**options)
    fresh.update(*rows)
    for _ in range(2):
        expected = fresh.summary().to_dict()
        for name, value in metric.summary().to_dict().items():
            if not (name.endswith(("_se", "_low", "_high")) and options.get("num_classes", 0) > 1024):  # random groups
                torch.testing.assert_close(
                    torch.tensor(value), torch.tensor(expected[name]), rtol=0, atol=1e-7, equal_nan=True
                )
        for one in (metric, fresh):
            one.update(*(tensor[:7] for tensor in rows))


def test_state_saved_in_format_1_opens_whole():
    """Each metric of the file was given A, or B. It must never be regenerated."""
    metrics = torch.nn.ModuleDict(
        {
            "binary": PCCC("binary"),
            "classes": PCCC("multiclass", 3, confidence=0.95),
            "macro": PCCC("multiclass", 3, average="macro", confidence=0.95, ignore_index=-100),
            "exact": Concordance(),
            "weighted": Concordance(confidence=0.95),
            "binned": Concordance(bin_width=0.25),
        }
    )
    metrics.load_state_dict(torch.load(ROOT / "tests/saved/format_1.pt", weights_only=True))
    records = {name: metric.summary() for name, metric in metrics.items()}
    close(
        [records["binary"].pccc, records["classes"].pccc, records["classes"].pccc_se],
        [0.502325581, 0.547785548, 0.199606935],
        1e-9,
    )
    close(records["macro"].pccc, oracle.agreement(*B, "multiclass", average="macro")[0])
    close(records["macro"].pccc_se, agreement(*B, "multiclass", average="macro", confidence=0.95).pccc_se)
    for name, scores, w in (
        ("exact", A[0], None),
        ("weighted", A[0], [2, 1, 1, 0, 1, 3]),
        ("binned", [p // 0.25 for p in A[0]], None),
    ):
        assert (records[name].concordant, records[name].discordant, records[name].tied) == oracle.pairs(scores, A[1], w)


@pytest.mark.parametrize("name", inputs.FORMAT_1)
def test_large_and_per_class_states_of_format_1_open_whole(name):
    file, metrics = stored("format_1_large.pt.xz", weights_only=True), metrics_of(inputs.FORMAT_1)
    metrics.load_state_dict(file["state_dict"])
    record = metrics[name].summary().to_dict()
    for field, value in file["records"][name].items():  # as that release reported them; only the limits have changed
        if not field.endswith(("_low", "_high")):
            close(record[field], value, 1e-10)
    check_against_its_rows(metrics[name], inputs.FORMAT_1[name])


def test_metrics_pickled_in_format_1_open_whole():
    for name, metric in stored("format_1_pickles.pt.xz", weights_only=False).items():
        check_against_its_rows(metric, inputs.FORMAT_1[name])


@pytest.mark.parametrize("name", inputs.FORMAT_2)
def test_states_and_pickles_of_format_2_open_whole(name):
    with torch.serialization.safe_globals([getattr(torch_pccc, cls) for cls, _, _ in inputs.FORMAT_2.values()]):
        file, metrics = stored("format_2.pt.xz", weights_only=True), metrics_of(inputs.FORMAT_2)
    metrics.load_state_dict(file["state_dict"])
    for metric in (metrics[name], file["pickles"][name]):
        check_against_its_rows(metric, inputs.FORMAT_2[name])


@pytest.mark.parametrize(
    ("module", "constant", "value"), [(products, "BAND", 48), (backlog, "CPU_TOTAL", 1), (buckets, "_MOST_GROUPS", 512)]
)
def test_no_tuning_constant_is_part_of_the_format(module, constant, value, monkeypatch):
    monkeypatch.setattr(module, constant, value)
    file, metrics = stored("format_1_large.pt.xz", weights_only=True), metrics_of(inputs.FORMAT_1)
    metrics.load_state_dict(file["state_dict"])
    for metric in metrics.values():
        metric.persistent(True)
    saved = {
        name: stream(metric, *(t[:0] for t in inputs.FORMAT_1[name][2])).state_dict()
        for name, metric in metrics.items()
    }
    again = PCCC("multiclass", 300, confidence=0.95)
    again.persistent(True)
    saved["again"] = stream(again, *inputs.rows(300)).state_dict()
    monkeypatch.undo()
    for key, name in (("classes_300", "classes_300"), ("again", "classes_300"), ("classes_1100", "classes_1100")):
        metric = metrics_of(inputs.FORMAT_1)[name]
        metric.load_state_dict(saved[key])
        close(metric.summary().pccc_se, file["records"][name]["pccc_se"], 1e-10)


@pytest.mark.parametrize("v", VARIANTS.values(), ids=VARIANTS)
def test_a_pickle_names_only_public_classes(v):
    metric = stream(v.new(), *v.data())
    metric.persistent(True)
    held = {"metric": metric, "entries": metric.scalars(), "state": metric.state_dict()}
    names = {argument for code, argument, _ in pickletools.genops(pickle.dumps(held, 2)) if code.name == "GLOBAL"}
    assert {name for name in names if "pccc" in name} == {f"torch_pccc.metrics {type(metric).__name__}"}


@pytest.mark.parametrize("cls", [PCCC, BrierScore, Concordance, CalibrationError])
@pytest.mark.parametrize("at_first", [False, True])
def test_a_copy_merges_with_a_metric_whose_drop_padding_was_set_later(cls, at_first):
    metric = stream(cls("binary", drop_padding=at_first), *draw("binary"))
    metric.drop_padding = not at_first
    for twin in (metric.clone(), pickle.loads(pickle.dumps(metric))):
        assert twin.drop_padding is not at_first
        metric.merge_state(twin)
    assert metric.summary().count == 3 * 23
