"""The calibration slope and intercept: logistic regressions of the outcome on the logit of the forecast."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

type Vector = NDArray[np.float64]

# Forecasts are kept this far from 0 and 1, where the logit is infinite.
EDGE = 1e-7
# Newton's method squares the error at each step, so one this small leaves about 1e-9.
_LAST_STEP = 3e-5
_COARSE_COLUMNS = 2**12
# Columns that are worked on at a time: few enough for the cache, and enough for PyTorch's threads.
_PIECE = 2**17


class Fit(NamedTuple):
    """P(event) = sigmoid(intercept + slope · logit)."""

    intercept: float
    slope: float
    sensitivity: Vector  # of the fitted coefficient to Σw·(y − fitted)·(1, logit)

    def fitted(self, logits: Vector) -> Vector:
        """Return the probabilities that this fit gives."""
        return _sigmoid(self.intercept, self.slope, logits)  # type: ignore[no-any-return]


def logit(p: Vector) -> Vector:
    """Return the logits of some forecasts."""
    odds: Vector = p.clip(EDGE, 1 - EDGE)
    # Without AVX-512, NumPy takes float64 logarithms and exponentials one at a time, where PyTorch uses vectors.
    for piece in torch.from_numpy(odds).split(_PIECE):
        piece.div_(1 - piece).log_()
    return odds


def fits(logits: Vector, w: Vector, wy: Vector) -> dict[str, Fit]:
    """Fit ascending logits, with the weight and the weight of events at each. For the intercept, the slope is 1."""
    undefined = np.full(2, math.nan)
    events, non_events = wy > 0, wy < w * (1 - 1e-13)
    if not (events.any() and non_events.any()):
        return dict.fromkeys(("slope", "intercept"), Fit(math.inf if events.any() else -math.inf, math.nan, undefined))
    starts = _starts(logits, w, wy)
    (lowest, highest), (other_lowest, other_highest) = _ends(logits, events), _ends(logits, non_events)
    if logits[-1] - logits[0] < 1e-9:
        slope = Fit(math.nan, math.nan, undefined)
    elif lowest >= other_highest or highest <= other_lowest:  # a threshold separates the classes
        slope = Fit(math.nan, math.inf if lowest >= other_highest else -math.inf, undefined)
    else:
        slope = _newton(logits, w, wy, starts["slope"], free_slope=True)
    return {"slope": slope, "intercept": _newton(logits, w, wy, starts["intercept"], free_slope=False)}


def _starts(logits: Vector, w: Vector, wy: Vector) -> dict[str, Vector]:
    """Return first guesses at the coefficients. For a long table, a coarse one gets close at a fraction of the cost."""
    weighted_logits, rough = w * logits, {}
    if len(logits) > 8 * _COARSE_COLUMNS:
        firsts = np.unique(logits.searchsorted(np.linspace(logits[0], logits[-1], _COARSE_COLUMNS)))
        w, wy, weighted_logits = (np.add.reduceat(values, firsts) for values in (w, wy, weighted_logits))
        rough = {name: np.array(fit[:2]) for name, fit in fits(weighted_logits / w, w, wy).items()}
    rate = wy.sum() / w.sum()
    level = math.log(rate / (1 - rate))
    plain = {"slope": np.array([level, 0]), "intercept": np.array([level - weighted_logits.sum() / w.sum(), 1])}
    return plain | {name: start for name, start in rough.items() if np.isfinite(start).all()}


def _newton(logits: Vector, w: Vector, wy: Vector, coefficients: Vector, free_slope: bool) -> Fit:
    step = np.zeros(2)
    for _ in range(200):
        score, information = _score_and_information(logits, w, wy, coefficients, free_slope)
        # The likelihood is concave, so a score that points well back means that the last step went too far.
        if step @ score < -0.5 * step @ information @ step and abs(step).max() > _LAST_STEP:
            step = step / 2
            coefficients = coefficients - step
            continue
        inverse = _pseudo_inverse(information)
        step = inverse @ score
        coefficients = coefficients + step
        if abs(step).max() < _LAST_STEP * 1e-3 or (len(logits) > 2 * _COARSE_COLUMNS and abs(step).max() < _LAST_STEP):
            return Fit(coefficients[0], coefficients[1], inverse[int(free_slope)])
    return Fit(math.nan, math.nan, np.full(2, math.nan))


def _pseudo_inverse(information: Vector) -> Vector:
    """NumPy's takes longer than a step on a short table, so it is kept for matrices that are nearly singular."""
    a, b, _, c = information.ravel().tolist()
    if a > 0 and b == c == 0:
        return np.array([[1 / a, 0], [0, 0]])
    if (determinant := a * c - b * b) > 1e-10 * (a + c) * (a + c):
        return np.array([[c, -b], [-b, a]]) / determinant  # type: ignore[no-any-return]
    return np.linalg.pinv(information, hermitian=True)


def _score_and_information(
    logits: Vector, w: Vector, wy: Vector, coefficients: Vector, free_slope: bool
) -> tuple[Vector, Vector]:
    score, information = np.zeros(2), np.zeros((2, 2))
    for start in range(0, len(logits), _PIECE):
        x, weights, events = (values[start : start + _PIECE] for values in (logits, w, wy))
        if len(x) > 2 * _COARSE_COLUMNS:  # on fewer, NumPy's cheap calls count for more than PyTorch's vectors
            x, weights, events = map(torch.from_numpy, (x, weights, events))  # type: ignore[assignment]
        fitted = _sigmoid(float(coefficients[0]), float(coefficients[1]), x)
        variances = weights * fitted
        residuals = events - variances
        fitted *= variances
        variances -= fitted
        score[0] += float(residuals.sum())
        information[0, 0] += float(variances.sum())
        if free_slope:
            residuals *= x
            score[1] += float(residuals.sum())
            variances *= x
            information[[0, 1], [1, 0]] += float(variances.sum())
            variances *= x
            information[1, 1] += float(variances.sum())
    return score, information


def _sigmoid(intercept: float, slope: float, logits: Any) -> Any:
    if isinstance(logits, torch.Tensor):
        return logits.mul(slope).add_(intercept).sigmoid_()
    return 1 / (1 + np.exp(-intercept - slope * logits))


def _ends(logits: Vector, chosen: NDArray[np.bool_]) -> tuple[float, float]:
    return logits[chosen.argmax()], logits[len(chosen) - 1 - chosen[::-1].argmax()]
