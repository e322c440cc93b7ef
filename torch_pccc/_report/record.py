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
        for title, columns, rows in self._tables():
            # As many models as fit stand side by side.
            widths = [2 + max(len(text) for text in column) for column in zip(*([["", *columns], *rows]), strict=True)]
            step = max(1, (_WIDEST_TABLE - max(widths[0], len(title))) // max(widths[1:]))
            for start in range(0, len(columns), step):
                shown = ([row[0], *row[1 + start : 1 + start + step]] for row in rows)
                blocks.append(tables.table([title, *columns[start : start + step]], shown))
        return "\n\n".join([*blocks, *filter(None, [self._note])])

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: list[str]) -> str:
            sides = ["left", *["right"] * (len(texts) - 1)]
            styled = (f'<{tag} style="text-align:{side};white-space:nowrap">' for side in sides)
            # A notebook typesets what stands between dollar signs, unless they are in different elements.
            plain = (html.escape(text).replace("$", "<span>$</span>") for text in texts)
            return f"<tr>{''.join(f'{start}{text}</{tag}>' for start, text in zip(styled, plain, strict=True))}</tr>"

        body = "".join(
            cells("th", [title, *columns]) + "".join(cells("td", row) for row in rows)
            for title, columns, rows in self._tables()
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table><p>{self._note}</p>'

    @property
    def _note(self) -> str:
        return "" if self.confidence is None else f"In brackets: {100 * self.confidence:g}% confidence limits."

    def _tables(self) -> Iterator[tuple[str, list[str], list[list[str]]]]:
        """Yield each group's title, its models, and a row for each statistic."""
        groups: dict[str, dict[str, dict[str, str]]] = {}
        for finding in self.findings:
            groups.setdefault(finding.group, {}).setdefault(finding.statistic, {})[finding.model] = _shown(finding)
        for group, statistics in groups.items():
            models = list(next(iter(statistics.values())))
            title = f"{group} (n = {self.records[models[0], group].agreement.count:,})"
            yield title, models, [[name, *by_model.values()] for name, by_model in statistics.items()]


def _shown(finding: Finding) -> str:
    """Give three decimals, or as many more as a small value needs to show two digits."""
    numbers = [number for number in (finding.value, finding.low, finding.high) if math.isfinite(number)]
    largest = max(map(abs, numbers), default=0)
    decimals = 3 if largest >= 0.01 or largest < 1e-9 else min(6, 1 - math.floor(math.log10(largest)))
    value, low, high = (f"{round(number, decimals) + 0:.{decimals}f}" for number in finding[3:])
    return value if math.isnan(finding.low) else f"{value} ({low}, {high})"
