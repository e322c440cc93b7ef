"""The reliability chart, drawn from plain arrays."""

from typing import Any

from torch_pccc._report.axes import Chart, Style, bars, draw, finished, named, reference, titled
from torch_pccc._report.tables import Columns

# The histogram stands in a strip of this height below the curve.
_STRIP, _GAP = 0.16, 0.04


def reliability(
    bins: Columns, level: float, likeliest_class: bool, caption: str, name: str | None, ax: Any, style: Style
) -> Chart:
    """Draw the observed frequency against the forecast, with a band, above the histogram of the forecasts."""
    x = "Confidence in the likeliest class" if likeliest_class else "Predicted probability"
    y = "Accuracy" if likeliest_class else "Observed frequency"
    ax = titled(ax, "Reliability", x, f"{y}, with {level:.0%} band")
    line = draw(ax, bins["prediction"], bins["observed"], style, marker="o", markersize=4, label=named(name, caption))
    color = line.get_color()
    ax.fill_between(bins["prediction"], bins["low"], bins["high"], color=color, alpha=0.15, linewidth=0)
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
