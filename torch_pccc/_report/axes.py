"""What all charts share."""

import importlib
from typing import Any

Chart = tuple[Any, Any]
Style = dict[str, Any]

REFERENCE = "#777777"


def pyplot() -> Any:
    """Return matplotlib's `pyplot`, which is optional."""
    try:
        return importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError("Charts need matplotlib. Install torch_pccc with its `plot` extra.") from error


def titled(ax: Any, title: str, x: str, y: str) -> Any:
    """Label some axes, or those of a new figure."""
    if ax is None:
        ax = pyplot().subplots(figsize=(5, 4.2), layout="constrained")[1]
    ax.set(title=title, xlabel=x, ylabel=y)
    return ax


def with_full_names(style: Style) -> Style:
    """Spell out matplotlib's short names, such as `lw`, so that a user's style can override a default."""
    matplotlib = pyplot().matplotlib
    return dict(matplotlib.cbook.normalize_kwargs(style, matplotlib.lines.Line2D))


def draw(ax: Any, x: Any, y: Any, style: Style, **defaults: Any) -> Any:
    """Draw a line in the user's style, and return it."""
    return ax.plot(x, y, **defaults | with_full_names(style))[0]


def reference(ax: Any, x: Any, y: Any, linestyle: str = "--", label: str = "Chance") -> None:
    """Draw a reference line, unless another model on these axes has."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot(x, y, linestyle=linestyle, color=REFERENCE, linewidth=1, label=label, zorder=1.5)


def named(name: str | None, text: str) -> str:
    """Put a model's name before an entry of the legend."""
    return f"{name}: {text}" if name else text


def finished(ax: Any, legend: str, percent: str) -> Chart:
    """Add the grid and the legend, and show the axes named in `percent` as percentages."""
    for name in percent:
        getattr(ax, f"{name}axis").set_major_formatter("{x:.0%}")
    ax.grid(alpha=0.25)
    ax.legend(loc=legend, fontsize="small")
    return ax.figure, ax
