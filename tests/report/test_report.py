"""The report, as numbers, text, HTML and a figure."""

import io
import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from sklearn import metrics

import oracle
from samples import TASKS, A, close, draw, weights
from torch_pccc.functional import agreement, calibration, compare, compare_auc, ranking, report

SITES, PATIENTS = np.array(["north", "east", "south"])[np.arange(150) % 3], np.arange(150) // 2
STATISTICS = ["pccc", "brier", "log_loss", "auc", "average_precision", "ece", "slope"]


def two_models(task):
    (a, y), noise = draw(task, 150), draw(task, 150, seed=1)[0]
    return {"old": (a + noise) / 2, "new": a}, y


@pytest.mark.parametrize("task", TASKS)
def test_each_cell_is_that_of_the_one_call_forms(task):
    (models, y), w = two_models(task), weights(150) + 0.1
    frame = report(models, y, task, by=SITES, cluster=PATIENTS, sample_weight=w, confidence=0.9).to_frame()
    assert list(frame) == ["model", "group", "statistic", "value", "low", "high"]
    assert list(frame.group.unique()) == ["all", "east", "north", "south"]
    cells = frame.set_index(["model", "group", "statistic"]).sort_index()
    for group, rows in (("all", SITES != ""), ("north", SITES == "north")):
        options = {"cluster": PATIENTS[rows], "sample_weight": w[rows], "confidence": 0.9}
        old, new = (p[rows] for p in models.values())
        fields = calibration(new, y[rows], task, **options).to_dict()
        fields |= ranking(new, y[rows], task, **options).to_dict() | agreement(new, y[rows], task, **options).to_dict()
        for name in STATISTICS:
            expected = [fields.get(name + suffix, np.nan) for suffix in ("", "_low", "_high")]
            np.testing.assert_allclose(cells.loc["new", group, name], expected, atol=1e-12)
            close(
                cells.value["new − old", group, name], cells.value["new", group, name] - cells.value["old", group, name]
            )
        paired = vars(compare(new, old, y[rows], task, **options)) | {
            "auc": compare_auc(new, old, y[rows], task, **options)
        }
        for name, difference in paired.items():
            close(cells.loc["new − old", group, name], [difference.difference, difference.low, difference.high])


def test_one_model_against_scikit_learn():
    p, y = draw("binary", 150)
    values = report(p, np.where(y, "yes", "no"), "binary", labels=("no", "yes")).to_frame().set_index("statistic").value
    theirs = (metrics.brier_score_loss, metrics.log_loss, metrics.roc_auc_score, metrics.average_precision_score)
    close(
        values[STATISTICS[:6]],
        [oracle.agreement(p, y, "binary")[0], *(f(y, p) for f in theirs), oracle.ece(p, y, "binary")],
    )


def test_the_paired_log_loss_is_a_paired_t_statistic():
    models, y = two_models("binary")
    row = report(models, y, "binary").to_frame().query("model == 'new − old' and statistic == 'log_loss'").iloc[0]
    old, new = (-np.log(np.where(y, p, 1 - p)) for p in models.values())
    freedom = min(149, 2 * 150 / (scipy.stats.kurtosis(new - old, fisher=False) - 1))
    half = scipy.stats.t.ppf(0.975, freedom) * scipy.stats.sem(new - old)
    np.testing.assert_allclose((row.high - row.low) / 2, half, rtol=3 / freedom**2)  # the quantile is first-order


def test_soft_labels_no_limits_and_tiny_groups():
    p, y = draw("binary", 30, soft=True)
    found = report({"a": p, "b": 1 - p}, y, "binary", by=[0] + [1] * 29, confidence=None)
    assert "auc" not in set(found.to_frame().statistic)
    assert found.to_frame().low.isna().all()
    found.plot()[0].canvas.draw()
    assert json.loads(json.dumps(found.to_dict()))["group"][0] == "all"
    assert "0 (n = 1; 1 event)" in repr(report(*A, "binary", by=[0, 1, 1, 1, 1, 1]))


@pytest.mark.parametrize(("models", "blocks"), [(1, 1), (2, 1), (3, 2)])
def test_the_text_fits_a_terminal_with_its_decimal_points_aligned(models, blocks):
    p, y = draw("binary", 150)
    *tables, _ = repr(report({f"model {k}": p**k for k in range(1, models + 1)}, y, "binary")).split("\n\n")
    assert len(tables) == blocks
    for table in tables:
        rows = table.splitlines()[-len(STATISTICS) :]
        assert max(map(len, table.splitlines())) <= 120
        assert [row.split()[0] for row in rows] == STATISTICS
        assert len({row.index(".") for row in rows}) == 1


def test_groups_keep_the_order_of_their_categories_or_numbers():
    ages = pd.Series(pd.Categorical(["young", "old"] * 3, ["young", "old"]))
    assert list(report(*A, "binary", by=ages).to_frame().group.unique()) == ["all", "young", "old"]
    assert list(report(*A, "binary", by=[10, 9] * 3).to_frame().group.unique()) == ["all", "9", "10"]


def test_dates_name_their_groups_without_a_time():
    days = pd.Series(pd.to_datetime(["2026-02-01", "2026-01-01"] * 3))
    assert list(report(*A, "binary", by=days).to_frame().group.unique()) == ["all", "2026-01-01", "2026-02-01"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["all", "some"] * 3}, "from 'all'"),
        ({"by": [1, 2]}, "one value for each of the 6 rows"),
        ({"by": [1, None] * 3}, "`by` has missing values"),
        ({"preds": {}}, "at least one model"),
        ({"preds": dict.fromkeys(["a", "b", "b − a"], A[0])}, "name of a difference"),
        ({"preds": {"a": A[0], "b": [2.0] * 6}}, r"`preds\['b'\]` has 6 invalid"),
        ({"preds": np.full(2000, 0.5), "target": np.arange(2000) % 2, "by": np.arange(2000)}, "at most 1,000 groups"),
    ],
)
def test_wrong_input(options, message):
    with pytest.raises(ValueError, match=message):
        report(**{"preds": A[0], "target": A[1], "task": "binary"} | options)


NAMES = ["<script>alert(1)</script>", r"_cost in $\frac or $"]


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_names_stay_plain_text(task):
    models, y = two_models(task)
    found = report(dict(zip(NAMES, models.values(), strict=True)), y, task, by=np.array(NAMES)[np.arange(150) % 2])
    page = Parsed(found._repr_html_())
    assert page.tags == {"table", "tr", "th", "td", "span", "p"}
    assert all(name in page.text and name in repr(found) for name in NAMES)
    figure, axes = found.plot(lw=3)
    figure.savefig(io.BytesIO())  # typesetting these names would fail
    assert [text.get_text() for text in figure.legends[0].get_texts()] == NAMES
    assert axes["reliability"].lines[0].get_linewidth() == 3
    close(
        axes["pccc"].lines[1].get_xdata(),
        found.to_frame().query("statistic == 'pccc'").set_index("model").value[NAMES[1]],
    )


def test_the_table_says_what_it_rests_on_and_what_could_be_misread():
    p, y = draw("binary", 60)
    text = repr(report(p, y, "binary", cluster=np.arange(60) // 3, sample_weight=p))
    assert f"all (n = 60; {y.sum()} events; 20 clusters)" in text
    assert "Rows are weighted." in text

    p, y = draw("multiclass", 60)
    ordered = report(p.argmax(1), y, "multiclass", num_classes=4, weights="quadratic", estimator="v")
    assert "quadratic costs" in repr(ordered)
    assert "macro averages" in ordered._repr_html_()
    close(ordered.findings[0].value, metrics.cohen_kappa_score(y, p.argmax(1), weights="quadratic"))


def test_a_frame_of_models_is_told_how_to_pass_them():
    models, y = two_models("binary")
    with pytest.raises(ValueError, match=r"dict\(frame\)"):
        report(np.stack(list(models.values()), 1), y, "binary")


def test_tables_name_the_classes_by_their_labels():
    from torch_pccc import functional

    (p, y), names = draw("multiclass", 60, 3), np.array(["none", "mild", "severe"])
    for form in (functional.agreement, functional.calibration, functional.ranking):
        record = form(p, names[y], "multiclass", labels=names, average=None)
        assert "\nsevere " in repr(record)
    close(record.for_class("severe").auc, metrics.roc_auc_score(y == 2, p[:, 2]))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64, bool])
def test_the_heading_counts_only_events_and_clusters_that_have_weight(dtype):
    (p, y), w = draw("binary", 40), (np.arange(40) < 20).astype(dtype)
    heading = str(report(p, y, "binary", sample_weight=w, cluster=np.arange(40) // 2))
    assert f"n = 20; {y[:20].sum()} events; 10 clusters" in heading


def test_groups_from_polars_categories_are_sorted_and_those_of_an_enum_are_not():
    p, y = draw("binary", 30)
    for dtype, expected in ((pl.Categorical, "abc"), (pl.Enum(list("bca")), "bca")):
        frame = report(p, y, "binary", by=pl.Series(list("cab") * 10, dtype=dtype)).to_frame()
        assert list(frame["group"].unique()) == ["all", *expected]
