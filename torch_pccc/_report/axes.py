"""What all charts share."""

import importlib
from typing import Any

type Chart = tuple[Any, Any]
type Style = dict[str, Any]

REFERENCE = "#777777"
# Where each set of bars would stand if it were alone: the left edges and the widths.
_SLOTS = "_torch_pccc_slots"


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


def bars(ax: Any, left: Any, widths: Any, heights: Any, **style: Any) -> None:
    """Draw bars that share their slots with those of earlier models, since overlaid colours cannot be told apart."""
    setattr(ax.bar(left, heights, widths, align="edge", **style), _SLOTS, (left, widths))
    models = [container for container in ax.containers if hasattr(container, _SLOTS)]
    for place, container in enumerate(models):
        for bar, start, width in zip(container, *getattr(container, _SLOTS), strict=True):
            bar.set(x=start + width * (0.05 + 0.9 * place / len(models)), width=0.9 * width / len(models))


def named(name: str | None, text: str) -> str:
    """Put a model's name before an entry of the legend."""
    return f"{name}: {text}" if name else text


def finished(ax: Any, legend: str, percent: str) -> Chart:
    """Add the grid and the legend, and show the axes named in `percent` as percentages."""
    for name in percent:
        getattr(ax, f"{name}axis").set_major_formatter("{x:.0%}")
    ax.grid(alpha=0.25)
    handles, labels = ax.get_legend_handles_labels()
    # The reference lines go last, so that they do not stand between two models.
    is_reference = [hasattr(handle, "get_color") and str(handle.get_color()) == REFERENCE for handle in handles]
    order = sorted(range(len(handles)), key=is_reference.__getitem__)
    ax.legend([handles[i] for i in order], [labels[i] for i in order], loc=legend, fontsize="small")
    return ax.figure, ax
