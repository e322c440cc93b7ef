"""The reliability chart, drawn from plain arrays."""

from typing import Any

import numpy as np

from torch_pccc._report.axes import Chart, Style, bars, draw, finished, named, reference, titled
from torch_pccc._report.tables import Columns

# The histogram stands in a strip of this height below the curve.
_STRIP, _GAP = 0.16, 0.04
_NO_EVENTS = "No events"


def reliability(
    bins: Columns, level: float, likeliest_class: bool, caption: str, name: str | None, ax: Any, style: Style
) -> Chart:
    """Draw the observed frequency against the forecast, with a band, above the histogram of the forecasts."""
    ax, color = _curve(bins, level, likeliest_class, named(name, caption), ax, style)
    reference(ax, [0, 1], [0, 1], label="Calibrated")

    # Heights are the square roots of the shares, so that rare forecasts show and models share one scale.
    heights, widths = _STRIP * bins["share"] ** 0.5, bins["bin_end"] - bins["bin_start"]
    bars(ax, bins["bin_start"], widths, heights, bottom=-_STRIP - _GAP, color=color, alpha=0.6)
    ax.axhline(-_GAP + 0.01, color="black", linewidth=0.6)
    ax.set(xlim=(-0.01, 1.01), ylim=(-_STRIP - _GAP, 1.02))
    ticks = [0, 0.2, 0.4, 0.6, 0.8, 1]
    ax.set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
    ax.set_yticks([-_GAP - _STRIP / 2], ["√share"], minor=True, fontsize="small")
    ax.tick_params(axis="y", which="minor", length=0)
    return finished(ax, "upper left", "x")


def reliability_of_groups(
    groups: Columns, level: float, likeliest_class: bool, caption: str, name: str | None, ax: Any, style: Style
) -> Chart:
    """Draw groups of equal weight on logarithmic axes. One with no events is marked on the lower edge."""
    earlier_low = 1 if ax is None or ax.get_xscale() != "log" else ax.get_xlim()[0]
    earlier_high = 0 if ax is None or ax.get_xscale() != "log" else ax.get_xlim()[1]
    is_empty = groups["observed"] <= 0
    shown = Columns(groups | {"observed": np.where(is_empty, np.nan, groups["observed"])})
    ax, color = _curve(shown, level, likeliest_class, named(name, caption), ax, style)
    if is_empty.any():
        is_explained = _NO_EVENTS in ax.get_legend_handles_labels()[1]
        places = groups["prediction"][is_empty]
        at_the_edge = {"transform": ax.get_xaxis_transform(), "label": None if is_explained else _NO_EVENTS}
        ax.plot(places, np.full(len(places), 0.015), "v", markersize=5, color=color, **at_the_edge)
    values = np.concatenate([groups["prediction"], groups["observed"]])
    values = values[values > 0] if (values > 0).any() else np.array([0.01, 1])
    limits = min(earlier_low, max(values.min(), values.max() * 1e-5) / 2), max(earlier_high, min(1.1, 2 * values.max()))
    reference(ax, [1e-300, 1], [1e-300, 1], label="Calibrated")
    ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        axis.set_minor_formatter("")
    return finished(ax, "upper left", "")


def _curve(bins: Columns, level: float, likeliest_class: bool, label: str, ax: Any, style: Style) -> tuple[Any, Any]:
    x = "Confidence in the likeliest class" if likeliest_class else "Predicted probability"
    y = "Accuracy" if likeliest_class else "Observed frequency"
    ax = titled(ax, "Reliability", x, f"{y}, with {level:.0%} band")
    color = draw(ax, bins["prediction"], bins["observed"], style, marker="o", markersize=4, label=label).get_color()
    ax.fill_between(bins["prediction"], bins["low"], bins["high"], color=color, alpha=0.15, linewidth=0)
    return ax, color
