"""The record of `functional.report`."""

import html
import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_pccc._report import report_figure, tables
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.ranking.record import Ranking

ALL = "all"
# Each statistic, and the record that it is a field of.
STATISTICS = {
    "pccc": "agreement",
    "brier": "agreement",
    "log_loss": "calibration",
    "auc": "ranking",
    "average_precision": "ranking",
    "ece": "calibration",
    "slope": "calibration",
}
_WIDEST_TABLE = 120
_LEFT, _CENTRE = "text-align:left", "text-align:center"
# A value stands nearer to its own limits than to those of the model before it.
_VALUE, _LIMITS = "text-align:right;padding-left:1.5em;padding-right:0", "text-align:left;padding-left:0.4em"
_Columns = dict[str, list[tuple[str, str]]]  # each model's value and limits for each statistic


class Finding(NamedTuple):
    """One statistic of one model on one group. Limits that do not exist are NaN."""

    model: str
    group: str
    statistic: str
    value: float
    low: float
    high: float


class Records(NamedTuple):
    """All that is known of one model on one group. There is no ranking of soft labels."""

    agreement: Agreement
    ranking: Ranking | None
    calibration: Calibration


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Several statistics of some models, for all rows and for each group. It prints as a table, also in a notebook.

    A model's paired differences from the first model stand under a name such as "new − old".

    Attributes:
        findings: The rows of `to_frame()`, as named tuples.
        records: For each `(model, group)`, the full `agreement`, `ranking` and `calibration` records.
        confidence: The level of the limits.
    """

    findings: tuple[Finding, ...]
    records: dict[tuple[str, str], Records]
    confidence: float | None
    _sizes: dict[str, tuple[str, ...]] | None = None  # of each group, in words
    _remarks: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of `to_frame()` as lists."""
        return dict(zip(Finding._fields, map(list, zip(*self.findings, strict=True)), strict=True))

    def to_frame(self) -> Any:
        """Return a pandas frame with the columns `model`, `group`, `statistic`, `value`, `low` and `high`."""
        return importlib.import_module("pandas").DataFrame(self.to_dict())

    def plot(self, **style: Any) -> tuple[Any, Any]:
        """Draw the curves of all rows, and each statistic with its limits. Return the figure and its axes by name.

        Keywords such as `linewidth=` go to matplotlib.
        """
        overall = {model: records for (model, group), records in self.records.items() if group == ALL}
        findings = [finding for finding in self.findings if finding.model in overall]
        return report_figure.figure(overall, findings, self.confidence, style)

    def __repr__(self) -> str:
        blocks = []
        for title, statistics, parts in self._tables():
            columns = {model: _aligned(cells) for part in parts for model, cells in part.items()}
            # As many models as fit stand side by side. If some do not, the differences start a block of their own.
            room = _WIDEST_TABLE - max(map(len, statistics))
            step = max(1, room // max(2 + max(len(model), len(texts[0])) for model, texts in columns.items()))
            heading = f"{title}\n"
            for names in map(list, [columns] if len(columns) <= step else parts):
                for start in range(0, len(names), step):
                    shown = names[start : start + step]
                    rows = zip(statistics, *map(columns.get, shown), strict=True)
                    blocks.append(heading + tables.table(["", *shown], rows))
                    heading = ""
        return "\n\n".join([*blocks, *filter(None, [self._note])])

    def _repr_html_(self) -> str:
        def cell(tag: str, text: str, style: str, span: int = 1) -> str:
            # A notebook typesets what stands between dollar signs, unless they are in different elements.
            plain = html.escape(text).replace("$", "<span>$</span>")
            return f'<{tag} colspan="{span}" style="{style};white-space:nowrap">{plain}</{tag}>'

        rows = []
        for title, statistics, (models, differences) in self._tables():
            columns = models | differences
            rows.append([cell("th", title, _LEFT), *(cell("th", model, _CENTRE, 2) for model in columns)])
            for statistic, *cells in zip(statistics, *columns.values(), strict=True):
                numbers = (cell("td", value, _VALUE) + cell("td", limits, _LIMITS) for value, limits in cells)
                rows.append([cell("td", statistic, _LEFT), *numbers])
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table><p>{self._note}</p>'

    @property
    def _note(self) -> str:
        limits = () if self.confidence is None else (f"In brackets: {100 * self.confidence:g}% confidence limits.",)
        return "\n".join((*limits, *self._remarks))

    def _tables(self) -> Iterator[tuple[str, list[str], tuple[_Columns, _Columns]]]:
        """Yield each group's title, its statistics, and the columns of its models and of their differences."""
        statistics = list(dict.fromkeys(finding.statistic for finding in self.findings))
        groups: dict[str, tuple[_Columns, _Columns]] = {}
        for finding in self.findings:
            is_difference = (finding.model, finding.group) not in self.records
            groups.setdefault(finding.group, ({}, {}))[is_difference].setdefault(finding.model, []).append(
                _shown(finding)
            )
        for group, parts in groups.items():
            count = self.records[next(iter(parts[0])), group].agreement.count
            sizes = "; ".join((f"n = {count:,}", *(self._sizes or {}).get(group, ())))
            yield f"{group} ({sizes})", statistics, parts


def _aligned(cells: list[tuple[str, str]]) -> list[str]:
    """Pad a column so that its decimal points stand under each other, whether or not limits follow."""
    points = [value.index(".") if "." in value else 1 for value, _ in cells]  # "nan" and "inf" have none
    values = [" " * (max(points) - point) + value for point, (value, _) in zip(points, cells, strict=True)]
    width = max(map(len, values))
    texts = [f"{value:{width}} {limits}".rstrip() for value, (_, limits) in zip(values, cells, strict=True)]
    return [text.ljust(max(map(len, texts))) for text in texts]


def _shown(finding: Finding) -> tuple[str, str]:
    """Return the value and its limits, with three decimals or as many more as a small value needs for two digits."""
    numbers = [number for number in (finding.value, finding.low, finding.high) if math.isfinite(number)]
    largest = max(map(abs, numbers), default=0)
    decimals = 3 if largest >= 0.01 or largest < 1e-9 else min(6, 1 - math.floor(math.log10(largest)))
    value, low, high = (f"{round(number, decimals) + 0:.{decimals}f}" for number in finding[3:])
    return value, "" if math.isnan(finding.low) else f"({low}, {high})"
