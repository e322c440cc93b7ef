"""The calibration slope and intercept: logistic regressions of the outcome on the logit of the forecast."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torch_pccc._shortcut import Replaceable

type Vector = NDArray[np.float64]

# Forecasts are kept this far from 0 and 1, where the logit is infinite.
EDGE = 1e-7
# Newton's method squares the error at each step, so one this small leaves about 1e-9.
_LAST_STEP = 3e-5
_COARSE_COLUMNS = 2**12
# Columns that are worked on at a time: few enough for the cache, and enough for PyTorch's threads.
_PIECE = 2**17


class Fit(NamedTuple):
    """P(event) = sigmoid(intercept + slope · (logit − centre)). A fit whose slope is held at 1 has a centre of 0."""

    intercept: float
    slope: float
    centre: float = 0
    sensitivity: tuple[float, float] = (math.nan, math.nan)  # of the fitted coefficient to the two scores

    def fitted(self, logits: Vector) -> Vector:
        """Return the probabilities that this fit gives."""
        return _sigmoid(self.intercept, self.slope, logits - self.centre)  # type: ignore[no-any-return]

    def leverage(self, logits: Vector) -> Vector:
        """Return how far a weighted residual at each of these logits moves the fitted coefficient."""
        return self.sensitivity[0] + self.sensitivity[1] * (logits - self.centre)


def logit(p: Vector) -> Vector:
    """Return the logits of some forecasts."""
    odds: Vector = p.clip(EDGE, 1 - EDGE)
    # Without AVX-512, NumPy takes float64 logarithms and exponentials one at a time, where PyTorch uses vectors.
    for piece in torch.from_numpy(odds).split(_PIECE):
        piece.div_(1 - piece).log_()
    return odds


def fits(logits: Vector, w: Vector, wy: Vector) -> dict[str, Fit]:
    """Fit ascending logits, with the weight and the weight of events at each. For the intercept, the slope is 1."""
    events, non_events = wy > 0, wy < w * (1 - 1e-13)
    if not (events.any() and non_events.any()):
        return dict.fromkeys(("slope", "intercept"), Fit(math.inf if events.any() else -math.inf, math.nan))
    starts = _starts(logits, w, wy)
    (lowest, highest), (other_lowest, other_highest) = _ends(logits, events), _ends(logits, non_events)
    if logits[-1] - logits[0] < 1e-9:
        slope = Fit(math.nan, math.nan)
    elif lowest >= other_highest or highest <= other_lowest:  # a threshold separates the classes
        slope = Fit(math.nan, math.inf if lowest >= other_highest else -math.inf)
    else:
        slope = _newton(logits, w, wy, starts["slope"], free_slope=True)
    return {"slope": slope, "intercept": _newton(logits, w, wy, starts["intercept"], free_slope=False)}


def _starts(logits: Vector, w: Vector, wy: Vector) -> dict[str, Fit]:
    """Return first guesses. For a long table, a coarse one gets close at a fraction of the cost."""
    rough = {}
    if len(logits) > 8 * _COARSE_COLUMNS:
        firsts = np.unique(logits.searchsorted(np.linspace(logits[0], logits[-1], _COARSE_COLUMNS)))
        w, wy = (np.add.reduceat(values, firsts) for values in (w, wy))
        logits = logits[(firsts + np.append(firsts[1:], len(logits))) // 2]
        rough = fits(logits, w, wy)
    rate, mean = wy.sum() / w.sum(), (w * logits).sum() / w.sum()
    level = math.log(rate / (1 - rate))
    plain = {"slope": Fit(level, 0, mean), "intercept": Fit(level - mean, 1)}
    return plain | {name: start for name, start in rough.items() if np.isfinite(start[:2]).all()}


@np.errstate(all="ignore")
def _newton(logits: Vector, w: Vector, wy: Vector, start: Fit, free_slope: bool) -> Fit:
    """The centre follows the mean of the logits that carry the information, which makes its matrix diagonal.

    About a fixed centre, that matrix would be lost to rounding if those logits lay close together.
    """
    coefficients, centre, step = np.array(start[:2]), start.centre, np.zeros(2)
    least_scales = np.array([1, 1 / min(1, logits[-1] - logits[0]) if free_slope else 1])
    small_steps_left = 1 if len(logits) > 2 * _COARSE_COLUMNS else 2  # a short table can afford the last digits

    def step_is_small() -> Any:
        return (abs(step) < _LAST_STEP * np.maximum(least_scales, abs(coefficients - step))).all()

    for _ in range(200):
        fit = Fit(coefficients[0], coefficients[1], centre)
        score, information = score_and_information(logits, w, wy, fit, free_slope)
        # The likelihood is concave, so a score that points well back means that the last step went too far.
        if step @ score < -0.5 * step @ information @ step and not step_is_small():
            step = step / 2
            coefficients = coefficients - step
            continue
        (total, moment), (_, squares) = information
        mean = moment / total
        spread, centre = squares - moment * mean, centre + mean
        moved = centre - fit.centre  # a steep slope would magnify the rounding by which this differs from the mean
        coefficients[0] += coefficients[1] * moved
        if free_slope and not spread > 1e-8 * squares:  # it has cancelled, and is measured again about the new centre
            step = np.zeros(2)
            continue
        slope_step = (score[1] - mean * score[0]) / spread if free_slope else 0
        step = np.array([score[0] / total + (moved - mean) * slope_step, slope_step])
        coefficients = coefficients + step
        small_steps_left -= step_is_small()
        if not small_steps_left:
            return Fit(coefficients[0], coefficients[1], centre, (0, 1 / spread) if free_slope else (1 / total, 0))
    return Fit(math.nan, math.nan)


@Replaceable
def score_and_information(logits: Vector, w: Vector, wy: Vector, fit: Fit, free_slope: bool) -> tuple[Vector, Vector]:
    """Return the likelihood's gradient and curvature at a fit. The entries of a slope that is held are 0.

    Each piece is reckoned from the outcome that the fit finds less likely, since 1 − p would lose its digits.
    """
    score, information = np.zeros(2), np.zeros((2, 2))
    crossing = int(logits.searchsorted(fit.centre - np.divide(fit.intercept, fit.slope)))
    for start, end in pairwise(sorted({*range(0, len(logits), _PIECE), crossing, len(logits)})):
        x, weights, events = (values[start:end] for values in (logits, w, wy))
        sign = -1 if fit.intercept + fit.slope * (x[len(x) // 2] - fit.centre) > 0 else 1
        if len(x) > 2 * _COARSE_COLUMNS:  # on fewer, NumPy's cheap calls count for more than PyTorch's vectors
            x, weights, events = map(torch.from_numpy, (x, weights, events))  # type: ignore[assignment]
        x = x - float(fit.centre) if free_slope else x
        fitted = _sigmoid(float(sign * fit.intercept), float(sign * fit.slope), x)
        variances = weights * fitted
        residuals = (events if sign > 0 else weights - events) - variances
        fitted *= variances
        variances -= fitted
        score[0] += sign * float(residuals.sum())
        information[0, 0] += float(variances.sum())
        if free_slope:
            residuals *= x
            score[1] += sign * float(residuals.sum())
            variances *= x
            information[0, 1] += float(variances.sum())
            variances *= x
            information[1, 1] += float(variances.sum())
    information[1, 0] = information[0, 1]
    return score, information


def _sigmoid(intercept: float, slope: float, logits: Any) -> Any:
    if isinstance(logits, torch.Tensor):
        return logits.mul(slope).add_(intercept).sigmoid_()
    return 1 / (1 + np.exp(-intercept - slope * logits))


def _ends(logits: Vector, chosen: NDArray[np.bool_]) -> tuple[float, float]:
    return logits[chosen.argmax()], logits[len(chosen) - 1 - chosen[::-1].argmax()]
