"""Charts and printed records."""

import dataclasses
import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from samples import A, B, close, draw, make, stream
from torch_pccc import Concordance
from torch_pccc.functional import agreement, calibration, compare, ranking

CHARTS = {
    "precision_recall": "Average precision 0.806",
    "roc": "AUC 0.778",
    "gains": "Top 10% holds 20%",
    "lift": "2.00 in top 10%",
    "ks": "KS 0.667 at score 0.4",
}


@pytest.mark.parametrize(("name", "figure"), CHARTS.items())
def test_a_chart_has_labels_the_chance_line_and_its_key_figure(name, figure):
    _, given = plt.subplots()
    fig, ax = getattr(ranking(*A), f"plot_{name}")(ax=given)
    assert (fig, ax) == (given.figure, given)
    assert all([ax.get_xlabel(), ax.get_ylabel(), ax.get_title()])
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert "Chance" in legend
    assert any(figure in text for text in legend)


@pytest.mark.parametrize("name", CHARTS)
def test_two_models_share_a_chart(name):
    _, ax = getattr(ranking(*A), f"plot_{name}")(label="old")
    first = len(ax.lines)
    getattr(ranking(A[1], A[1]), f"plot_{name}")(ax=ax, label="new")
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(legend) == len(set(legend))
    assert ax.lines[0].get_color() != ax.lines[first].get_color()
    assert legend[-1] == "Chance"


@pytest.mark.parametrize("name", ["lift", "reliability"])
def test_the_bars_of_two_models_stand_side_by_side(name):
    record = calibration(*A, "binary") if name == "reliability" else ranking(*A)
    _, ax = getattr(record, f"plot_{name}")()
    getattr(record, f"plot_{name}")(ax=ax)
    edges = np.array(sorted((bar.get_x(), bar.get_x() + bar.get_width()) for bar in ax.patches))
    assert len(ax.containers) == 2
    assert (np.diff(edges.ravel()) > -1e-12).all()


@pytest.mark.parametrize("name", ["gains", "lift"])
def test_a_small_top_group_is_not_rounded_to_nothing(name):
    assert "op 0.5%" in getattr(ranking(*A), f"plot_{name}")(groups=200)[1].lines[0].get_label()


def test_records_convert_to_plain_values():
    assert json.loads(json.dumps(ranking(*A).to_dict()))["auc"] == 7 / 9
    close(agreement(*B, "multiclass").to_dict()["label_mean"], [0.4, 0.4, 0.2])
    differences = pd.DataFrame(json.loads(json.dumps(compare(A[0], A[0][::-1], A[1], "binary").to_dict())))
    close(differences.auc["difference"], 5 / 9)
    assert json.loads(json.dumps(calibration(*A, "binary").to_dict()))["count"] == 6


@pytest.mark.parametrize("name", [*CHARTS, "net_benefit", "reliability"])
def test_charts_take_matplotlibs_style_arguments(name):
    record = calibration(*A, "binary") if name == "reliability" else ranking(*A)
    line = getattr(record, f"plot_{name}")(c="red", lw=4, ls=":", marker="x", label="mine")[1].lines[0]
    assert (line.get_color(), line.get_linewidth(), line.get_linestyle(), line.get_marker()) == ("red", 4, ":", "x")
    assert line.get_label().startswith("mine")


def test_the_reliability_chart_shows_the_curve_its_band_and_the_histogram():
    record = calibration(*draw("multiclass", 300), "multiclass", average=None, n_bins=5)
    curve, (_, ax) = record.curve(2), record.plot_reliability(class_index=2)
    close(ax.lines[0].get_data(), [curve["prediction"], curve["observed"]])
    assert (len(ax.collections), len(ax.patches)) == (1, 5)
    with pytest.raises(ValueError, match="class_index="):
        record.plot_reliability()


def test_the_confusion_chart_shows_the_counts():
    _, ax = ranking(*A).plot_confusion(0.3)
    assert [text.get_text().split()[0] for text in ax.texts] == ["2", "1", "0", "3"]


def test_a_long_curve_is_thinned_without_changing_its_shape():
    s, y = draw("binary", 200_000)
    s[:50_000] = 0.5  # a long straight stretch, whose corners must stay
    x, height = ranking(s, y).plot_roc()[1].lines[0].get_data()
    assert len(x) < 10_000
    false, true, _ = metrics.roc_curve(y, s)
    close(np.interp(false + true, x + height, height), true, 1e-3)


@pytest.mark.parametrize("name", [*CHARTS, "confusion", "net_benefit"])
@pytest.mark.parametrize("inputs", [([], []), ([0.2, 0.7], [1, 1]), ([-np.inf, np.inf], [0, 1])])
def test_degenerate_records_still_draw(name, inputs):
    # Net benefit needs risks, which infinite scores are only as logits.
    fig, ax = getattr(ranking(*inputs, from_logits=name == "net_benefit"), f"plot_{name}")()
    fig.canvas.draw()
    assert ax.get_title()


def test_metric_plots():
    close(stream(Concordance(), *A).plot()[1].lines[0].get_ydata(), [7 / 9])
    metric = stream(make("multiclass", 3, average=None, confidence=0.95), *B)
    bars = np.array(metric.plot()[1].collections[-1].get_segments())
    close(bars[:, 0, 1], metric.summary().pccc_low)
    assert len(metric.plot([metric.compute()] * 4)[1].lines[0].get_ydata()) == 4


def test_records_are_frozen_and_print_as_tables():
    for record, line in [
        (ranking(*A), ["concordant", "7"]),
        (agreement(*B, "multiclass"), ["brier", "0.3880"]),
        (agreement(*B, "multiclass", average=None), ["class", "pccc", "brier", "label_mean", "count"]),
    ]:
        assert line in [text.split() for text in str(record).splitlines()]
        with pytest.raises(dataclasses.FrozenInstanceError):
            record.count = 0


def test_groups_without_events_are_marked_and_not_bridged():
    p, y = np.repeat([0.001, 0.002, 0.003], 100), np.isin(np.arange(300), [0, 299])
    _, ax = calibration(p, y, "binary").plot_reliability(groups=3)
    curve, marks = ax.lines[:2]
    np.testing.assert_allclose(curve.get_ydata(), [0.01, np.nan, 0.01])
    assert marks.get_label() == "No events"
    close(marks.get_xdata(), [0.002])


def test_the_confusion_chart_of_logits_cuts_at_even_odds_by_default():
    x, y = draw("binary", 200, logits=True)
    charts = ranking(x, y, from_logits=True).plot_confusion(), ranking(x.sigmoid(), y).plot_confusion(0.5)
    of_logits, of_probabilities = ([text.get_text() for text in ax.texts] for _, ax in charts)
    assert of_logits == of_probabilities != []
