"""The rates of a confusion matrix. Each is a share: some weight that was decided rightly, over a wider weight."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pccc._inference.limits import quantile, wilson_limit
from torch_pccc._inference.statistic import Statistic, Uncertainty
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import Values, one_hot
from torch_pccc._state.arithmetic import at_least, at_most, ratio, where
from torch_pccc._state.fields import Sums

# Each rate's numerator and denominator.
RATES = {
    "sensitivity": ("hits", "events"),
    "specificity": ("rejections", "non_events"),
    "precision": ("hits", "flagged"),
    "npv": ("rejections", "unflagged"),
    "flagged_share": ("flagged", "w"),
    "accuracy": ("right", "w"),
}


class Rates(Statistic):
    """Some rates of each class against the rest. A multiclass accuracy belongs to no class, and so stands alone."""

    def __init__(self, rules: Rules, threshold: float | None, estimates: tuple[str, ...]) -> None:
        super().__init__(rules)
        self.threshold, self.estimates, self.name = threshold, estimates, f"rates_{rules.task}_{rules.classes}"
        is_single = rules.task == "binary" or estimates == ("accuracy",)
        self.results = 1 if is_single else rules.classes or 1
        names = ("count", "ww", *(name for rate in estimates for name in RATES[rate]))
        self.shapes = dict.fromkeys(names, () if is_single else (self.results,))
        self.crossed = tuple({(RATES[rate][1], RATES[rate][1]): None for rate in estimates})

    def decisions(self, p: Tensor) -> Tensor:
        """Return 1 where the event is flagged, or for the first likeliest class, and 0 elsewhere."""
        if self.threshold is None:
            return one_hot(p.argmax(1, keepdim=True), p.shape[1]).double()
        return (p >= self.threshold).double()

    def terms(self, values: Values) -> dict[str, Tensor]:
        p, y, w, counted, _ = values
        d = self.decisions(p)
        hits, rejections = w * d * y, w * (1 - d) * (1 - y)
        terms = {"count": counted, "w": w, "ww": w * w, "hits": hits, "rejections": rejections}
        terms |= {"events": w * y, "non_events": w * (1 - y), "flagged": w * d, "unflagged": w * (1 - d)}
        terms["right"] = hits if self.threshold is None else hits + rejections
        return {name: terms[name] for name in self.shapes}

    def formula(self, sums: Sums) -> dict[str, Any]:
        parts = {rate: [getattr(sums, name) for name in RATES[rate]] for rate in self.estimates}
        return {rate: ratio(top, bottom, bottom > 0) for rate, (top, bottom) in parts.items()}

    def limits(
        self, sums: Sums, values: dict[str, Any], spread: Uncertainty, level: float
    ) -> dict[str, tuple[Any, Any]]:
        """These are Wilson's, for the number of independent trials that would have the same variance."""
        units, found = spread.units, {}
        q = where(units < sums.count, quantile(level, units), quantile(level))
        for rate in self.estimates:
            share, wider = values[rate], RATES[rate][1]
            variance = spread.se[rate] ** 2 * (units - 1) / units
            # A rate of 0 or 1 has no variance. Then only its units can be counted on.
            as_units = getattr(sums, wider) ** 2 / spread.products[wider, wider]
            varies = (variance > 1e-24) & (share > 0) & (share < 1)
            trials = where(variance == variance, ratio(share * (1 - share), variance, varies, as_units), math.nan)
            found[rate] = (
                at_most(wilson_limit(share, trials, -q), share),
                at_least(wilson_limit(share, trials, q), share),
            )
        return found

    def record(self, sums: Sums, values: dict[str, Any], kept_units: Any) -> dict[str, Any]:
        return values


def matrix_of(rates: Rates, values: Values) -> Tensor:
    """Return the weight of each observed class, down, and decision, across. Each binary problem has its own 2 × 2."""
    p, y, w, _, _ = values
    if rates.threshold is None:
        by_position = (w * y).movedim(1, -1).reshape(-1, p.shape[1])
        return p.new_zeros(p.shape[1], p.shape[1]).index_add_(0, p.argmax(1).reshape(-1), by_position).T
    d, axes = rates.decisions(p), [0, *range(2, p.ndim)]
    cells = [(w * observed * decided).sum(axes) for observed in (1 - y, y) for decided in (1 - d, d)]
    return torch.stack(cells, 1).view(-1, 2, 2)
