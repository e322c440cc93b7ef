"""Printing records as tables."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_ROWS = 40


def cell(value: Any) -> str:
    """Format a label, a count or a statistic."""
    value = value.item() if hasattr(value, "item") else value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int):
        return f"{value:,}"
    if abs(value) >= 1e7:  # such as a sum of weights, whose decimals say nothing
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:,.4f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Align the first column left and the others right, leaving out columns that are empty."""
    cells = [[cell(value) for value in row] for row in rows]
    columns = [(name, *rest) for name, *rest in zip(header, *cells, strict=True) if any(rest)]
    first, *others = [(column, max(map(len, column))) for column in columns]
    padded = [[text.ljust(first[1]) for text in first[0]], *([t.rjust(n) for t in column] for column, n in others)]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def with_limits(record: Any, names: Iterable[str]) -> str:
    """Tabulate scalar fields, each beside its standard error and limits if the record has them."""
    suffixes = ("", "_se", "_low", "_high")
    rows = ([name, *(getattr(record, name + suffix, None) for suffix in suffixes)] for name in names)
    return table([type(record).__name__, "value", "se", "low", "high"], rows)


def by_class(columns: Mapping[Any, Any], names: Sequence[str] | None = None) -> str:
    """Tabulate vectors with one entry per class. A plain number stands for all classes.

    Columns that share a heading have a tuple as their key, which starts with it.
    """
    classes = len(next(iter(columns.values())))
    shown = min(classes, MOST_ROWS)
    rows = (
        [names[k] if names else k, *(c if isinstance(c, int) else c[k] for c in columns.values())] for k in range(shown)
    )
    header = ["class", *(key if isinstance(key, str) else key[0] for key in columns)]
    return table(header, rows) + (f"\n... {classes - shown:,} more" if shown < classes else "")


class Columns(dict[str, NDArray[Any]]):
    """Named columns as NumPy arrays. They print as a table, and `pandas.DataFrame` accepts them as they are."""

    def __repr__(self) -> str:
        def shown(name: str, column: NDArray[Any]) -> NDArray[Any]:
            is_count = name in ("count", "events", "non_events")
            if is_count and np.allclose(column, column.round(), rtol=1e-12, atol=0):
                return column.round().astype(np.int64)
            return column

        return table(list(self), zip(*(shown(*item) for item in self.items()), strict=True))

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns as lists of Python numbers."""
        return {name: column.tolist() for name, column in self.items()}

    def to_frame(self) -> Any:
        """Return the columns as a pandas frame."""
        return importlib.import_module("pandas").DataFrame(dict(self))


def place_of_class(index: int | str, names: tuple[str, ...] | None) -> int | str:
    """Return the place of a text label among the names of the classes. Anything else passes through."""
    if not isinstance(index, str) or names is None:
        return index
    if index not in names:
        raise ValueError(f"{index!r} is not among the labels {names[:MOST_ROWS]}.")
    return names.index(index)
