"""The chart of a confusion matrix, drawn from a plain array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_pccc._report.axes import Chart, Style, titled

# With more classes than these, a cell has no room for its share, for its count, and then an axis none for their names.
_MOST_WITH_SHARES, _MOST_WITH_COUNTS, _MOST_NAMED = 6, 12, 40


@np.errstate(invalid="ignore", divide="ignore")  # a missing class gives NaN
def confusion(
    counts: NDArray[Any], threshold: float | None, names: Sequence[str] | None, ax: Any, style: Style
) -> Chart:
    """Draw the table, shaded by the share of each observed class. Without a threshold it is of the likeliest class."""
    classes = len(counts)
    if threshold is None:
        title = f"Confusion of the likeliest class\naccuracy {counts.trace() / counts.sum():.1%}"
    else:
        recall, precision = counts[1, 1] / counts[1].sum(), counts[1, 1] / counts[:, 1].sum()
        title = f"Confusion at score ≥ {threshold:.6g}\nrecall {recall:.1%}, precision {precision:.1%}"
        names = names or ("Non-event", "Event")
    ax = titled(ax, title, "Predicted", "Observed")
    shares = counts / counts.sum(1, keepdims=True)
    image = ax.imshow(shares, **{"cmap": "Blues", "vmin": 0, "vmax": 1} | style)
    if classes <= _MOST_WITH_COUNTS:
        for (row, column), share in np.ndenumerate(shares):
            color = "white" if share == share and np.mean(image.to_rgba(share)[:3]) < 0.55 else "black"
            text, size = _caption(counts[row, column], share, classes), "medium" if classes == 2 else "small"
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=size)
    else:
        ax.figure.colorbar(image, ax=ax, label="Share of the observed class")
    if classes <= _MOST_NAMED:
        ticks, plain = names or [str(index) for index in range(classes)], {"parse_math": False, "usetex": False}
        slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if names and classes > 2 else {}
        ax.set_xticks(range(classes), ticks, **plain, **slant)
        ax.set_yticks(range(classes), ticks, rotation=90 if classes == 2 else 0, va="center", **plain)
    return ax.figure, ax


def _caption(count: Any, share: float, classes: int) -> str:
    text = f"{count:,.2f}" if isinstance(count, np.floating) and classes == 2 else f"{count:,.0f}"
    if classes > _MOST_WITH_SHARES or share != share:
        return text
    return f"{text}\n{share:.1%} of row" if classes == 2 else f"{text}\n{share:.0%}"
