"""From a standard error to confidence limits. All functions take tensors or NumPy arrays."""

import math
from statistics import NormalDist
from typing import Any

from torch_pccc._state.arithmetic import at_least, at_most, library, ratio, where


def standard_error(squared_moves: Any, units: Any) -> Any:
    """Return the delta method's standard error, or NaN with fewer than two units."""
    return ratio(squared_moves * units, units - 1, units > 1) ** 0.5


def quantile(level: float, units: Any = math.inf) -> Any:
    """Return Student's two-sided quantile on `units` − 1 degrees of freedom, to first order in their inverse."""
    z = NormalDist().inv_cdf((1 + level) / 2)
    return z * (1 + (z * z + 1) / (4 * (units - 1)))


def effective_units(moves: Any, units: Any) -> Any:
    """Return how many normal units would know their variance as well as these do, whose moves are on the last axis.

    This is Satterthwaite's rule. If a few units carry the variance, as rare events do, it is about twice their number.
    """
    squares = moves * moves
    variance = squares.sum(-1)
    shares = squares / where(variance > 0, variance, 1)[..., None]
    unevenness = (shares * shares).sum(-1) - 1 / at_least(units * 1.0, 1)
    return at_most(1 + ratio(2, unevenness, unevenness > 0, math.inf), units)


def normal_limits(value: Any, se: Any, level: float, units: Any = math.inf) -> tuple[Any, Any]:
    """Return value ± q·se."""
    half = quantile(level, units) * se
    return value - half, value + half


def log_limits(value: Any, se: Any, level: float, units: Any) -> tuple[Any, Any]:
    """Return limits that are symmetric in the logarithm of a positive value. At 0 there are none."""
    factor = library(value).exp(quantile(level, units) * ratio(se, value, value > 0))
    return value / factor, value * factor


def share_limits(share: Any, se: Any, unseen_low: Any, unseen_high: Any, q: Any) -> tuple[Any, Any]:
    """Return limits for a number between 0 and 1 that hold when a few rare cases carry it.

    A sample that lacks such cases has both a wrong value and a small standard error. So the lower limit supposes that
    a fraction `unseen_low` of the whole went unseen and lies at 0, and the upper one that `unseen_high` lies at 1.
    Each limit is then Wilson's, for the number of trials that would have the same variance. As those fractions shrink
    with the sample, the limits tend to share ± q·se.
    """
    low = _padded_limit(share, se, unseen_low, 0, -q)
    high = _padded_limit(share, se, unseen_high, 1, q)
    return at_most(low, share), at_least(high, share)


def unseen(added: Any, total: Any) -> Any:
    """Return the fraction of the whole that a mass `added` to a `total` would be."""
    return ratio(added, total + added, total + added > 0, 0)


def wilson_limit(share: Any, trials: Any, q: Any) -> Any:
    """Return Wilson's limit for a share of some trials: the upper one for a positive quantile."""
    spread = q * (trials * at_least(share * (1 - share), 0) + q * q / 4) ** 0.5
    return at_most(at_least((trials * share + q * q / 2 + spread) / (trials + q * q), 0), 1)


def _padded_limit(share: Any, se: Any, fraction: Any, end: int, q: Any) -> Any:
    shift = fraction * (end - share)
    mean, variance = share + shift, ((1 - fraction) * se) ** 2 + 2 * shift**2
    trials = ratio(at_least(mean * (1 - mean), 0), variance, variance > 0, 0)
    return where(se == se, wilson_limit(mean, trials, q), math.nan)
