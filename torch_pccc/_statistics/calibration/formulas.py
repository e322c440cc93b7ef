"""From a table of forecasts to the calibration statistics. This file is the formula.

A one-call form passes its distinct forecasts, and a stream its histogram. The split of the Brier score is that of
Dimitriadis, Gneiting and Jordan (2021), with the isotonic fit as the recalibrated forecast:

    brier = miscalibration − discrimination + uncertainty
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torch_pccc._shortcut import Replaceable
from torch_pccc._state.arithmetic import RESIDUE, ratio
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.agreement import estimate
from torch_pccc._statistics.agreement.options import Options
from torch_pccc._statistics.calibration import logistic
from torch_pccc._statistics.calibration.logistic import Fit, Vector

FIELDS = (
    "brier",
    "miscalibration",
    "discrimination",
    "uncertainty",
    "recalibrated_pccc",
    "slope",
    "intercept",
    "observed_over_expected",
)
WITH_LIMITS = ("slope", "intercept", "observed_over_expected")


class Outcomes(NamedTuple):
    """One binary problem: ascending forecasts with what happened at each, and sums over all its rows."""

    p: Vector
    logit: Vector
    w: Vector  # above 0
    wy: Vector
    forecasts: float  # their number
    ww: float  # Σw²
    yy: float  # Σw·y²
    rr: float  # Σw·(p − y)²


class Judged(NamedTuple):
    """The statistics of one binary problem, and the fits behind them."""

    values: dict[str, float]
    fits: dict[str, Fit]
    expected: float  # Σw·p
    table: Outcomes

    def moves(self, name: str, p: Vector, logit: Vector) -> tuple[Any, Any]:
        """Return a and b such that a row with these forecasts moves an estimate by w·(a·y − b)."""
        if name == "observed_over_expected":
            return ratio(1, self.expected, self.expected > 0), self.values[name] * p / self.expected
        fit = self.fits[name]
        a = fit.leverage(logit)
        return a, a * fit.fitted(logit)


def expected_calibration_error(w: Any, wp: Any, wy: Any) -> Any:
    """Return the mean gap between forecast and frequency, from sums by bin on the last axis."""
    total = w.sum(-1)
    return ratio(abs(wp - wy).sum(-1), total, total > 0)


@Replaceable
def isotonic_blocks(w: Vector, wy: Vector) -> Any:
    """Return the first column of each run in which the isotonic fit is constant."""
    # SciPy's optimisers take half a second to import, which a program without calibration should not pay.
    from scipy.optimize import isotonic_regression

    return isotonic_regression(wy / w, weights=w).blocks[:-1]


def judged(table: Outcomes) -> Judged:
    """Return the statistics of one binary problem."""
    if not len(table.w):
        nothing = Fit(math.nan, math.nan)
        fits = {"slope": nothing, "intercept": nothing}
        return Judged(dict.fromkeys(FIELDS, math.nan), fits, np.float64(0), table)
    firsts = isotonic_blocks(table.w, table.wy)
    block_w, block_wy = (np.add.reduceat(values, firsts) for values in (table.w, table.wy))
    frequency, w, events = block_wy / block_w, block_w.sum(), block_wy.sum()
    expected = np.einsum("i,i", table.w, table.p)
    explained = (frequency * block_wy).sum()  # Σw·q·y, which for the isotonic fit q is also Σw·q²
    unexplained = table.yy - explained if table.yy - explained > RESIDUE * table.yy else 0  # Σw·(q − y)²

    brier = table.rr / w
    uncertainty = max(table.yy / w - (events / w) ** 2, 0)
    # Pooling a histogram's forecasts can lose a little more than recalibration gains.
    recalibrated = min(unexplained / w, brier, uncertainty)
    fits = logistic.fits(table.logit, table.w, table.wy)
    values = {
        "brier": brier,
        "miscalibration": brier - recalibrated,
        "discrimination": uncertainty - recalibrated,
        "uncertainty": uncertainty,
        "recalibrated_pccc": _pccc_of_fit(table, w, events, unexplained),
        "slope": fits["slope"].slope,
        "intercept": fits["intercept"].intercept,
        "observed_over_expected": events / expected,
    }
    return Judged(values, fits, expected, table)


def _pccc_of_fit(table: Outcomes, w: float, events: float, unexplained: float) -> Any:
    """Hand the sums of the isotonic fit q to the formula of P-CCC. Its residuals q − y sum to 0."""
    scalars = {"count": table.forecasts, "w": w, "ww": table.ww, "yy": table.yy}
    scalars |= {"rr": unexplained, "ry": -unexplained}
    sums = Sums(**{name: np.float64(value) for name, value in scalars.items()}, r=np.zeros(1), y=np.array([events]))
    options = Options("micro", "u", None, pooled=True)
    return estimate.scores(estimate.moments(sums, options), options)["pccc"]
