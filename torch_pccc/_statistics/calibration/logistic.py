"""The calibration slope and intercept: logistic regressions of the outcome on the logit of the forecast."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]

# Forecasts are kept this far from 0 and 1, where the logit is infinite.
EDGE = 1e-7
# Newton's method squares the error at each step, so one this small leaves about 1e-9.
_LAST_STEP = 3e-5
_COARSE_COLUMNS = 2**13


class Fit(NamedTuple):
    """P(event) = sigmoid(intercept + slope · logit)."""

    intercept: float
    slope: float
    sensitivity: Vector  # of the fitted coefficient to Σw·(y − fitted)·(1, logit)

    def fitted(self, logits: Vector) -> Vector:
        """Return the probabilities that this fit gives."""
        return _sigmoid(self.intercept, self.slope, logits)


def logit(p: Vector) -> Vector:
    """Return the logits of some forecasts."""
    p = p.clip(EDGE, 1 - EDGE)
    odds: Vector = p / (1 - p)
    return np.log(odds, out=odds)


def fit(logits: Vector, w: Vector, wy: Vector, free_slope: bool) -> Fit:
    """Fit ascending logits, with the weight and the weight of events at each. The slope is 1 unless it is free."""
    undefined = np.full(2, math.nan)
    events, non_events = wy > 0, wy < w * (1 - 1e-13)
    if not (events.any() and non_events.any()):
        return Fit(math.inf if events.any() else -math.inf, math.nan, undefined)
    if free_slope:
        (lowest, highest), (other_lowest, other_highest) = _ends(logits, events), _ends(logits, non_events)
        if logits[-1] - logits[0] < 1e-9:
            return Fit(math.nan, math.nan, undefined)
        if lowest >= other_highest or highest <= other_lowest:  # a threshold separates the classes
            return Fit(math.nan, math.inf if lowest >= other_highest else -math.inf, undefined)
    rate = wy.sum() / w.sum()
    start = math.log(rate / (1 - rate)), 0.0
    if not free_slope:
        start = start[0] - (w * logits).sum() / w.sum(), 1.0
    if len(logits) > 4 * _COARSE_COLUMNS:  # a coarse table gets close, at a fraction of the cost
        firsts = np.unique(logits.searchsorted(np.linspace(logits[0], logits[-1], _COARSE_COLUMNS)))
        coarse_w, coarse_wy, coarse_logits = (np.add.reduceat(values, firsts) for values in (w, wy, w * logits))
        rough = fit(coarse_logits / coarse_w, coarse_w, coarse_wy, free_slope)
        start = rough[:2] if math.isfinite(rough.intercept + rough.slope) else start
    return _newton(logits, w, wy, np.array(start), free_slope)


def _newton(logits: Vector, w: Vector, wy: Vector, coefficients: Vector, free_slope: bool) -> Fit:
    step = np.zeros(2)
    for _ in range(200):
        score, information = _score_and_information(logits, w, wy, coefficients, free_slope)
        # The likelihood is concave, so a score that points well back means that the last step went too far.
        if step @ score < -0.5 * step @ information @ step and abs(step).max() > _LAST_STEP:
            step = step / 2
            coefficients = coefficients - step
            continue
        inverse = np.linalg.pinv(information, hermitian=True)
        step = inverse @ score
        coefficients = coefficients + step
        if abs(step).max() < _LAST_STEP * 1e-3 or (len(logits) > _COARSE_COLUMNS and abs(step).max() < _LAST_STEP):
            return Fit(coefficients[0], coefficients[1], inverse[int(free_slope)])
    return Fit(math.nan, math.nan, np.full(2, math.nan))


def _score_and_information(
    logits: Vector, w: Vector, wy: Vector, coefficients: Vector, free_slope: bool
) -> tuple[Vector, Vector]:
    score, information = np.zeros(2), np.zeros((2, 2))
    for start in range(0, len(logits), 2**15):  # in pieces that stay in the cache
        x, weights, events = (values[start : start + 2**15] for values in (logits, w, wy))
        fitted = _sigmoid(coefficients[0], coefficients[1], x)
        expected = weights * fitted
        residuals, variances = events - expected, expected * (1 - fitted)
        score[0] += residuals.sum()
        information[0, 0] += variances.sum()
        if free_slope:
            score[1] += (residuals * x).sum()
            information[[0, 1], [1, 0]] += (by_logit := variances * x).sum()
            information[1, 1] += (by_logit * x).sum()
    return score, information


def _sigmoid(intercept: float, slope: float, logits: Vector) -> Vector:
    odds_against: Vector = np.exp(-intercept - slope * logits)
    return 1 / (1 + odds_against)


def _ends(logits: Vector, chosen: NDArray[np.bool_]) -> tuple[float, float]:
    return logits[chosen.argmax()], logits[len(chosen) - 1 - chosen[::-1].argmax()]
