"""The figure of a report: curves above, and the statistics with their limits below."""

from typing import Any

import numpy as np

from torch_pccc._report.axes import REFERENCE, Chart, Style, draw, pyplot, with_full_names

_TITLES = {"pccc": "P-CCC", "brier": "Brier", "log_loss": "Log loss", "auc": "AUC", "ece": "ECE", "slope": "Slope"}
_MARKERS = "os^Dv<>p"
_MOST_GROUPS = 40


def figure(overall: dict[str, Any], findings: list[Any], level: float | None, style: Style) -> Chart:
    """Draw each model's records of all rows, and the findings of every group."""
    groups = list(dict.fromkeys(finding.group for finding in findings))
    if len(groups) > _MOST_GROUPS + 1:
        raise ValueError(f"The figure shows at most {_MOST_GROUPS} groups. Use `to_frame()` for more.")
    statistics = [name for name in _TITLES if any(finding.statistic == name for finding in findings)]
    ranking = next(iter(overall.values())).ranking
    has_curves = ranking is not None and ranking._thresholds is not None
    curves = ["reliability", "roc", "precision_recall"] if has_curves else ["reliability"]
    forest_height = 0.9 + len(groups) * (0.12 + 0.13 * len(overall))
    if has_curves:
        fig = pyplot().figure(figsize=(11, 3.9 + forest_height), layout="constrained")
        above, below = fig.subfigures(2, height_ratios=[3.6, forest_height])
        forests = below.subplots(1, len(statistics), sharey=True)
    else:
        fig = pyplot().figure(figsize=(11, max(4.3, 2 * forest_height)), layout="constrained")
        above, below = fig.subfigures(1, 2, width_ratios=[2, 3])
        grid = below.subplots(2, 3, sharey=True).ravel()
        forests = grid[: len(statistics)]
        for unused in grid[len(statistics) :]:
            unused.remove()
    axes = dict(zip(curves, above.subplots(1, len(curves), squeeze=False)[0], strict=True))
    axes |= dict(zip(statistics, forests, strict=True))

    # If one model's curve needs deciles, all get them, since they share their axes.
    is_rare = any(records.calibration._of(None).is_crowded for records in overall.values())
    handles = []
    for index, (model, records) in enumerate(overall.items()):
        look = {"color": f"C{index % 10}"} | with_full_names(style)
        marked = {"marker": _MARKERS[index % len(_MARKERS)]} | look
        records.calibration.plot_reliability(axes["reliability"], groups=10 if is_rare else None, **marked)
        if has_curves:
            records.ranking.plot_roc(axes["roc"], **look)
            records.ranking.plot_precision_recall(axes["precision_recall"], **look)
        offset = (index - (len(overall) - 1) / 2) * 0.7 / len(overall)
        for name in statistics:
            rows = [finding for finding in findings if finding.model == model and finding.statistic == name]
            _draw_limits(axes[name], np.arange(len(groups)) + offset, rows, marked)
        handles.append(draw(axes["reliability"], [], [], marked, markersize=5))

    for name in curves:
        axes[name].get_legend().remove()
    for name in statistics:
        _label_forest(axes[name], name, groups)
    if "auc" in statistics and not has_curves:
        axes["auc"].set_title("Macro AUC")
    if level is not None:
        below.supxlabel(f"Estimates with {100 * level:g}% confidence limits", fontsize="medium")
    legend = fig.legend(
        handles, [""] * len(handles), loc="outside upper center", ncols=min(len(handles), 4), frameon=False
    )
    # Set afterwards, since a legend drops names that start with an underscore, and typesets those with dollar signs.
    for text, model in zip(legend.get_texts(), overall, strict=True):
        text.set(text=model, parse_math=False, usetex=False)
    return fig, axes


def _draw_limits(ax: Any, places: Any, findings: list[Any], style: Style) -> None:
    values, lows, highs = np.array([(finding.value, finding.low, finding.high) for finding in findings]).T
    points = draw(ax, values, places, style, markersize=4)
    points.set_linestyle("none")
    has_limits = np.isfinite(lows) & np.isfinite(highs)
    ax.hlines(places[has_limits], lows[has_limits], highs[has_limits], color=points.get_color(), linewidth=1.2)


def _label_forest(ax: Any, statistic: str, groups: list[str]) -> None:
    ax.set(title=_TITLES[statistic], ylim=(len(groups) - 0.5, -0.5))
    ax.set_yticks(range(len(groups)), groups, parse_math=False, usetex=False)
    low, high = ax.get_xlim()
    ax.locator_params(axis="x", nbins=3 if high - low > 0.05 else 2)  # a narrow range has long numbers
    ax.tick_params(axis="x", labelsize="small")
    ax.grid(axis="x", alpha=0.25)
    if statistic == "slope":
        ax.axvline(1, color=REFERENCE, linestyle="--", linewidth=1)
    if statistic == "ece":
        ax.set_xlim(0, 1.15 * ax.get_xlim()[1])
