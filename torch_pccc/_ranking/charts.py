"""The five charts, drawn from plain arrays."""

import importlib
from typing import Any

import numpy as np

from torch_pccc._arrays import Array

Chart = tuple[Any, Any]

REFERENCE = "#777777"
POINTS = 2000
TARGETED = "Share of population, highest scores first"


def _axes(ax: Any, title: str, x: str, y: str) -> Any:
    if ax is None:
        try:
            pyplot = importlib.import_module("matplotlib.pyplot")
        except ImportError as error:
            raise ImportError("Charts need matplotlib. Install torch_pccc with its `plot` extra.") from error
        ax = pyplot.subplots(figsize=(5, 4.2), layout="constrained")[1]
    ax.set(title=title, xlabel=x, ylabel=y)
    return ax


def _reference(ax: Any, x: list[float], y: list[float], style: str = "--", label: str = "Chance") -> None:
    """Draw a reference line, unless another model on these axes has."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot(x, y, style, color=REFERENCE, label=label)


def _named(name: str | None, text: str) -> str:
    return f"{name}: {text}" if name else text


def _finish(ax: Any, legend: str, percent: str) -> Chart:
    for name in percent:
        getattr(ax, f"{name}axis").set_major_formatter("{x:.0%}")
    ax.set_xlim(-0.01, 1.01)
    ax.grid(alpha=0.25)
    ax.legend(loc=legend, fontsize="small")
    return ax.figure, ax


def _thinned(above: Array) -> Array:
    """Return each class's running share at few enough points to draw, never 1/1000 off the full curve."""
    if above.shape[1] <= 4 * POINTS:
        return above
    after = np.concatenate([np.searchsorted(row, np.linspace(0, row[-1], POINTS)) for row in above])
    return above[:, np.unique(np.concatenate([after - 1, after, [above.shape[1] - 1]]).clip(0, above.shape[1] - 1))]


def _shares(above: Array) -> tuple[Array, Array, Array]:
    """Return the running shares of non-events, events and all rows."""
    above = _thinned(above)
    non_events, events = above / above[:, -1:]
    return non_events, events, above.sum(0) / above[:, -1].sum()


def roc(above: Array, figure: str, name: str | None, ax: Any) -> Chart:
    """Draw the true against the false positive rate."""
    false, true, _ = _shares(above)
    ax = _axes(ax, "ROC curve", "False positive rate", "True positive rate")
    ax.plot(false, true, label=_named(name, figure))
    _reference(ax, [0, 1], [0, 1])
    return _finish(ax, "lower right", "xy")


def gains(above: Array, top_share: float, top_gain: float, name: str | None, ax: Any) -> Chart:
    """Draw the share of events that the highest scores capture."""
    _, events, population = _shares(above)
    ax = _axes(ax, "Cumulative gains", TARGETED, "Share of events captured")
    (line,) = ax.plot(population, events, label=_named(name, f"Top {top_share:.0%} holds {top_gain:.0%} of events"))
    ax.plot(top_share, top_gain, "o", color=line.get_color())
    _reference(ax, [0, above[1, -1] / above[:, -1].sum(), 1], [0, 1, 1], ":", "Perfect ranking")
    _reference(ax, [0, 1], [0, 1])
    return _finish(ax, "lower right", "xy")


def lift(population: Array, each: Array, cumulative: Array, name: str | None, ax: Any) -> Chart:
    """Draw the event rate of each group over that of all rows."""
    ax = _axes(ax, "Lift", TARGETED, "Event rate / overall event rate")
    width = population[0]
    label = _named(name, f"Cumulative, {cumulative[0]:.2f} in top {width:.0%}")
    (line,) = ax.plot(population, cumulative, "o-", ms=4, label=label)
    ax.bar(
        population - width / 2, each, 0.9 * width, color=line.get_color(), alpha=0.3, label=_named(name, "Each group")
    )
    _reference(ax, [0, 1], [1, 1])
    return _finish(ax, "upper right", "x")


def ks(above: Array, column: int, figure: str, name: str | None, ax: Any) -> Chart:
    """Draw the running share of each class, and their widest gap, which is after `column` scores."""
    non_events, events, population = _shares(above)
    ax = _axes(ax, "Kolmogorov–Smirnov", TARGETED, "Share of class reached")
    ax.plot(population, events, label=_named(name, "Events"))
    ax.plot(population, non_events, label=_named(name, "Non-events"))
    where = above[:, column].sum() / above[:, -1].sum()
    ax.plot([where, where], above[:, column] / above[:, -1], "o-", color="black", ms=4, label=_named(name, figure))
    _reference(ax, [0, 1], [0, 1])
    return _finish(ax, "lower right", "xy")


def confusion(counts: Array, threshold: float, ax: Any) -> Chart:
    """Draw the 2×2 table, shaded by the share of each observed class."""
    recall, precision = counts[1, 1] / counts[1].sum(), counts[1, 1] / counts[:, 1].sum()
    title = f"Confusion at score ≥ {threshold:.6g}\nrecall {recall:.1%}, precision {precision:.1%}"
    ax = _axes(ax, title, "Predicted", "Observed")
    shares = counts / counts.sum(1, keepdims=True)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        count = f"{counts[row, column]:,{'.2f' if counts.dtype.kind == 'f' else 'd'}}"
        color = "white" if share > 0.55 else "black"
        ax.text(column, row, f"{count}\n{share:.1%} of row", ha="center", va="center", color=color)
    ax.set_xticks([0, 1], ["Non-event", "Event"])
    ax.set_yticks([0, 1], ["Non-event", "Event"], rotation=90, va="center")
    return ax.figure, ax
