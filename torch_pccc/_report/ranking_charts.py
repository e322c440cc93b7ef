"""The charts of the ranking statistics, drawn from plain arrays.

`above` is the running weight of (non-events, events) from the highest score down, starting at 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_pccc._report.axes import Chart, Style, bars, draw, finished, named, reference, titled

type Vector = NDArray[Any]

POINTS = 2000
TARGETED = "Share of population, highest scores first"


def _finished(ax: Any, legend: str, percent: str) -> Chart:
    ax.set_xlim(-0.01, 1.01)
    return finished(ax, legend, percent)


def _percent(share: float) -> str:
    """Keep two digits of a small share, such as the top 0.5% that a fraud team reviews."""
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _thinned(above: Vector) -> Vector:
    """Return few enough points to draw, with each class's share never 1/1000 off the full curve."""
    if above.shape[1] <= 4 * POINTS:
        return above
    after = np.concatenate([np.searchsorted(row, np.linspace(0, row[-1], POINTS)) for row in above])
    return above[:, np.unique(np.concatenate([after - 1, after, [above.shape[1] - 1]]).clip(0, above.shape[1] - 1))]


def _shares(above: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the running shares of non-events, events and all rows."""
    above = _thinned(above)
    non_events, events = above / above[:, -1:]
    return non_events, events, above.sum(0) / above[:, -1].sum()


def _event_rate(above: Vector) -> Any:
    return above[1, -1] / above[:, -1].sum()


def roc(above: Vector, caption: str, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw the true against the false positive rate."""
    false, true, _ = _shares(above)
    ax = titled(ax, "ROC curve", "False positive rate", "True positive rate")
    draw(ax, false, true, style, label=named(name, caption))
    reference(ax, [0, 1], [0, 1])
    return _finished(ax, "lower right", "xy")


def precision_recall(above: Vector, caption: str, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw precision against recall, in the steps whose area is the average precision."""
    false, true = _thinned(above)
    precision = true / (true + false)
    precision[:1] = precision[1:2] if len(precision) > 1 else np.nan
    ax = titled(ax, "Precision–recall curve", "Recall", "Precision")
    draw(ax, true / true[-1], precision, style, drawstyle="steps-pre", label=named(name, caption))
    reference(ax, [0, 1], [_event_rate(above)] * 2)
    ax.set_ylim(0, 1.03)
    return _finished(ax, "best", "xy")


def net_benefit(risks: Vector, model: Vector, everyone: Vector, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw the decision curve."""
    ax = titled(ax, "Decision curve", "Risk threshold", "Net benefit")
    draw(ax, risks, model, style, label=name or "Model")
    reference(ax, risks, everyone, label="Treat all")
    reference(ax, risks, np.zeros_like(risks), ":", "Treat none")
    # Treating all falls without bound, and only its part near the model's is of interest.
    best = max(np.nanmax(line.get_ydata(), initial=1e-3) for line in ax.lines)
    ax.set_ylim(-0.2 * best, 1.1 * best)
    return finished(ax, "upper right", "x")


def gains(above: Vector, top_share: float, top_gain: float, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw the share of events that the highest scores capture."""
    _, events, population = _shares(above)
    ax = titled(ax, "Cumulative gains", TARGETED, "Share of events captured")
    label = named(name, f"Top {_percent(top_share)} holds {_percent(top_gain)} of events")
    line = draw(ax, population, events, style, label=label)
    ax.plot(top_share, top_gain, "o", color=line.get_color())
    reference(ax, [0, _event_rate(above), 1], [0, 1, 1], ":", "Perfect ranking")
    reference(ax, [0, 1], [0, 1])
    return _finished(ax, "lower right", "xy")


def lift(population: Vector, each: Vector, cumulative: Vector, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw the event rate of each group over that of all rows."""
    ax = titled(ax, "Lift", TARGETED, "Event rate / overall event rate")
    width = population[0]
    label = named(name, f"Cumulative, {cumulative[0]:.2f} in top {_percent(width)}")
    color = draw(ax, population, cumulative, style, marker="o", markersize=4, label=label).get_color()
    bars(
        ax, population - width, np.full(len(each), width), each, color=color, alpha=0.3, label=named(name, "Each group")
    )
    reference(ax, [0, 1], [1, 1])
    return _finished(ax, "upper right", "x")


def ks(above: Vector, column: int, caption: str, name: str | None, ax: Any, style: Style) -> Chart:
    """Draw the running share of each class, and their widest gap, which is after `column` scores."""
    non_events, events, population = _shares(above)
    ax = titled(ax, "Kolmogorov–Smirnov", TARGETED, "Share of class reached")
    color = draw(ax, population, events, style, label=named(name, "Events")).get_color()
    draw(ax, population, non_events, style, color=color, label=named(name, "Non-events")).set_linestyle("-.")
    place = above[:, column].sum() / above[:, -1].sum()
    ax.plot([place, place], above[:, column] / above[:, -1], "o:", color=color, ms=4, label=named(name, caption))
    reference(ax, [0, 1], [0, 1])
    return _finished(ax, "lower right", "xy")
