"""The record of `Concordance`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.arrays import Data, as_tensor
from torch_pccc._input.rules import checked_integer
from torch_pccc._report import confusion_chart, tables
from torch_pccc._report import ranking_charts as charts
from torch_pccc._report.axes import Chart
from torch_pccc._report.convertible import Convertible
from torch_pccc._statistics.ranking.gains import MOST_GROUPS, gains_table
from torch_pccc._statistics.ranking.thresholds import Thresholds, exported

_quietly = np.errstate(invalid="ignore", divide="ignore")  # a missing class gives NaN


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Convertible):
    """How well scores rank events above non-events.

    A pair is one event and one non-event. Pair counts are integers of any size, or with weights the float sums of
    w_i·w_j. Statistics are float64 tensors, and NaN if a class is missing. With several classes, `average=None` gives
    an entry for each; an average adds up their pair counts and has no `ks_threshold`. The curves, tables and charts
    are then those of `for_class`.

    Each chart returns its figure and axes, and passes further keywords such as `color=` to matplotlib.

    Attributes:
        concordant: Pairs in which the event has the higher score.
        discordant: Pairs in which it has the lower score.
        tied: Pairs with equal scores.
        pairs: All pairs.
        count: The rows that were counted.
        concordance: `concordant` / `pairs`.
        discordance: `discordant` / `pairs`.
        tie_rate: `tied` / `pairs`.
        auc: The area under the ROC curve, or c-statistic: `concordance` + `tie_rate` / 2.
        gini: Somers' D: `concordance` − `discordance`, or 2·`auc` − 1.
        gamma: Goodman and Kruskal's: (`concordant` − `discordant`) / untied pairs.
        tau_a: Kendall's: (`concordant` − `discordant`) / all pairs of rows.
        ks: The largest gap between the two classes' score distributions.
        ks_threshold: The highest score at which `score >= threshold` opens that gap.
        average_precision: The mean over the events of the precision at their score, as in scikit-learn.
        auc_se: The standard error of `auc`. It and the fields below are None without `confidence`.
        auc_low: The lower confidence limit of `auc`.
        auc_high: The upper confidence limit of `auc`.
        gini_se: The standard error of `gini`.
        gini_low: The lower confidence limit of `gini`.
        gini_high: The upper confidence limit of `gini`.
    """

    concordant: int | float | Tensor
    discordant: int | float | Tensor
    tied: int | float | Tensor
    pairs: int | float | Tensor
    count: int
    concordance: Tensor
    discordance: Tensor
    tie_rate: Tensor
    auc: Tensor
    gini: Tensor
    gamma: Tensor
    tau_a: Tensor
    ks: Tensor
    ks_threshold: Tensor
    average_precision: Tensor
    auc_se: Tensor | None = None
    auc_low: Tensor | None = None
    auc_high: Tensor | None = None
    gini_se: Tensor | None = None
    gini_low: Tensor | None = None
    gini_high: Tensor | None = None
    _thresholds: Thresholds | None = None
    _for_class: Callable[[int], "Ranking"] | None = None
    _names: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        if self.auc.ndim:
            names = ("auc", "auc_low", "auc_high", "gini", "ks", "average_precision")
            columns = {name: value for name in names if (value := getattr(self, name)) is not None}
            return tables.by_class(columns, self._names)
        counts = ("count", "pairs", "concordant", "discordant", "tied")
        shares = ("concordance", "discordance", "tie_rate", "auc", "gini", "gamma", "tau_a", "ks")
        threshold = () if self._thresholds is None else ("ks_threshold",)
        note = "" if self._for_class is None else "\nPairs are added over the classes, and their statistics averaged."
        return tables.with_limits(self, (*counts, *shares, *threshold, "average_precision")) + note

    def for_class(self, index: int | str) -> "Ranking":
        """Return the record of one class against the rest, by its place among the classes or by its text label."""
        if self._for_class is None:
            raise ValueError("This is already the record of one binary problem.")
        return self._for_class(checked_integer("index", tables.place_of_class(index, self._names)))

    @property
    def _one_problem(self) -> Thresholds:
        if self._thresholds is None:
            raise ValueError(
                "Each class has its own curves and tables. Choose one, as in `record.for_class(0).roc()`. "
                "For the confusion matrix of all classes, use `functional.confusion`."
            )
        return self._thresholds

    @_quietly
    def roc(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return false positive rates, true positive rates and thresholds, from (0, 0) to (1, 1).

        There is a point for each distinct score, after a first whose threshold is above them all.
        """
        false, true, thresholds = map(torch.from_numpy, self._one_problem.roc())
        return false, true, thresholds

    @_quietly
    def precision_recall(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return precisions, recalls and ascending thresholds, as scikit-learn's `precision_recall_curve` does.

        There is a point for each distinct score, and then one at (1, 0) that has no threshold.
        """
        precision, recall, thresholds = map(torch.from_numpy, self._one_problem.precision_recall())
        return precision, recall, thresholds

    def confusion(self, threshold: float | Tensor) -> Tensor:
        """Return `[[tn, fp], [fn, tp]]` with `score >= threshold` as the event: counts, or sums of weights.

        With `from_logits=True` and no `bin_width`, the scores and so the threshold are log-odds.
        `functional.confusion` adds sensitivity, specificity and other rates, with their limits.
        """
        problem = self._one_problem
        if threshold != threshold and not self.ks.isnan():
            raise ValueError("`threshold` must be a number, got NaN.")
        counts = torch.from_numpy(problem.confusion(threshold))
        return counts if self.pairs == self.pairs else counts * math.nan

    @_quietly
    def net_benefit(self, thresholds: Data) -> Tensor:
        """Return the net benefit of treating the rows whose risk is at least each threshold t.

        That is (true positives − false positives · t / (1 − t)) / rows.
        """
        return torch.as_tensor(self._one_problem.net_benefit(_as_risks(thresholds))[0], device="cpu")

    @_quietly
    def gains(self, groups: int = 10) -> tables.Columns:
        """Return the gains table for up to 100,000 groups of equal size, with the highest scores first.

        The columns are `group`, `min_score`, `max_score`, `count`, `events`, `non_events`, `event_rate`,
        `population`, `gain`, `lift`, `cumulative_lift` and `ks`. A score that straddles a boundary is
        shared pro rata, so counts may be fractional.
        """
        problem, groups = self._one_problem, checked_integer("groups", groups, least=1, most=MOST_GROUPS)
        scores = exported(problem.scores[::-1]) if len(problem.scores) else np.array([np.nan])
        return gains_table(scores, problem.above(), groups)

    @_quietly
    def plot_roc(self, ax: Any = None, *, label: str | None = None, **style: Any) -> Chart:
        """Draw the ROC curve with its AUC."""
        above = self._one_problem.above()
        limits = "" if self.auc_low is None else f" ({self.auc_low:.3f} to {self.auc_high:.3f})"
        return charts.roc(above, f"AUC {self.auc:.3f}{limits}, Gini {self.gini:.3f}", label, ax, style)

    @_quietly
    def plot_precision_recall(self, ax: Any = None, *, label: str | None = None, **style: Any) -> Chart:
        """Draw the precision–recall curve with its average precision."""
        above = self._one_problem.above()
        return charts.precision_recall(above, f"Average precision {self.average_precision:.3f}", label, ax, style)

    @_quietly
    def plot_net_benefit(
        self, thresholds: Data | None = None, ax: Any = None, *, label: str | None = None, **style: Any
    ) -> Chart:
        """Draw the decision curve, beside treating all and treating none. By default it runs from 0.01 to 0.99."""
        problem = self._one_problem
        if thresholds is None:
            step = 0.01 if problem.bin_width is None else problem.bin_width * math.ceil(0.01 / problem.bin_width)
            thresholds = np.arange(1, math.ceil(1 / step - 1e-9)) * step
        risks = _as_risks(thresholds)
        return charts.net_benefit(risks, *problem.net_benefit(risks), label, ax, style)

    @_quietly
    def plot_gains(self, groups: int = 10, ax: Any = None, *, label: str | None = None, **style: Any) -> Chart:
        """Draw the cumulative gains, with the first group marked."""
        table = self.gains(groups)
        return charts.gains(self._one_problem.above(), table["population"][0], table["gain"][0], label, ax, style)

    def plot_lift(self, groups: int = 10, ax: Any = None, *, label: str | None = None, **style: Any) -> Chart:
        """Draw the lift of each group and the cumulative lift."""
        table = self.gains(groups)
        return charts.lift(table["population"], table["lift"], table["cumulative_lift"], label, ax, style)

    @_quietly
    def plot_ks(self, ax: Any = None, *, label: str | None = None, **style: Any) -> Chart:
        """Draw both classes' distributions and their widest gap."""
        problem = self._one_problem
        column = len(problem.scores) - problem.columns_below(self.ks_threshold)
        caption = f"KS {self.ks:.3f} at score {self.ks_threshold:.4g}"
        return charts.ks(problem.above(), column, caption, label, ax, style)

    @_quietly
    def plot_confusion(self, threshold: float | Tensor | None = None, ax: Any = None, **style: Any) -> Chart:
        """Draw the confusion matrix at a threshold. By default that is 0.5, or 0 for scores that are logits."""
        if threshold is None:
            threshold = 0 if self._one_problem.are_logits else 0.5
        return confusion_chart.confusion(self.confusion(threshold).numpy(), float(threshold), None, ax, style)


def _as_risks(thresholds: Data) -> Any:
    return as_tensor("thresholds", thresholds).detach().cpu().double().numpy()
