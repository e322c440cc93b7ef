"""From sums to P-CCC and Brier. This file is the formula.

    brier        = mean |p_i − y_i|²
    chance_error = mean |p_i − y_j|² over pairs i ≠ j ("u") or over all pairs ("v")
    pccc         = 1 − brier / chance_error

Expanding the square turns the mean over pairs into brier + 2·trace Cov(p, y), which takes O(nK).
"""

import math
from typing import Any, NamedTuple

from torch_pccc._input.faults import is_squarable
from torch_pccc._state.arithmetic import RESIDUE, at_least, at_most, constant, last_sum, mean_over, ratio, where
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.agreement.options import Options

# If one row outweighs the rest so far that a smaller share of the pairs is distinct, rounding would decide P-CCC.
LEAST_DISTINCT_PAIRS = 1e-9


class Moments(NamedTuple):
    """Means over the rows: one number each if the classes are pooled, and otherwise one for each class."""

    brier: Any
    removed: Any  # chance_error − brier
    covariance: Any  # trace Cov(p, y)
    label_variance: Any
    seen: Any  # whether there is a row
    paired: Any  # whether there are two
    labels_vary: Any
    occurs: Any  # whether the class has a label, which only a macro average asks


def moments(sums: Sums, options: Options) -> Moments:
    """Return the moments, pooled over the labels for a multilabel micro average."""
    return pooled(moments_by_part(sums, options), options)


def moments_by_part(sums: Sums, options: Options) -> Moments:
    """Return the moments of each problem that sums are kept for."""
    seen = sums.count > 0
    # A step cannot raise on weights of an extreme scale, as `compute` does, so it gives NaN.
    w = where(seen, where(is_squarable(sums.ww), sums.w, math.nan), 1)
    r, y = _mapped(sums.r, options), _mapped(sums.y, options)
    each_w = w[..., None]
    y_mean = y / each_w
    # mean|y|² − |ȳ|², arranged so that nothing cancels for hard labels.
    label_variance = (last_sum(y_mean * (each_w - y)) + (sums.yy - last_sum(y))) / w
    labels_vary = label_variance > RESIDUE * (sums.yy / w if options.costs is None else options.costs.largest)

    # Cov(p, y) = Cov(r, y) + Var(y). It is exactly 0 for a constant y, and for a constant p but for its gradient.
    covariance = where(labels_vary, (sums.ry - last_sum(r * y_mean)) / w + label_variance, 0)
    is_rounding = abs(covariance) <= RESIDUE * (label_variance + abs(sums.ry) / w)
    covariance = covariance - where(is_rounding, constant(covariance), 0)

    distinct_pairs = 1 - sums.ww / w / w  # the share of pairs with i ≠ j
    paired = (sums.count > 1) & (distinct_pairs > LEAST_DISTINCT_PAIRS)
    removed = 2 * covariance / where(paired, distinct_pairs, 1) if options.estimator == "u" else 2 * covariance
    occurs = sums.y[..., 0] > 0 if options.average == "macro" else None
    return Moments(sums.rr / w, removed, covariance, label_variance, seen, paired, labels_vary, occurs)


def pooled(by_part: Moments, options: Options) -> Moments:
    """For a multilabel micro average, pool the labels' errors before any ratio is taken."""
    if options.pooled or options.average != "micro":
        return by_part
    brier, removed, covariance, label_variance, seen, paired, labels_vary, _ = by_part
    means = (mean_over(moment, seen) for moment in (brier, removed, covariance, label_variance))
    return Moments._make([*means, seen.any(), paired.any(), labels_vary.any(), None])


def denominator(brier: Any, removed: Any) -> Any:
    """Return the chance error, kept from falling so low that P-CCC would pass −1, as "u" can on a handful of rows."""
    return at_least(brier + removed, brier / 2)


def scores(m: Moments, options: Options) -> dict[str, Any]:
    """Return P-CCC and Brier."""
    chance_error = denominator(m.brier, m.removed)
    defined = m.paired & (chance_error > 0)
    pccc = at_least(m.removed / where(defined, chance_error, 1), -1)  # 1 − brier / chance_error
    if options.average == "macro":
        # A label that is always on scores 0 until its error rounds to 0. That must not move the mean.
        pccc, defined = where(defined, pccc, 0), m.paired & (defined & m.occurs).any()
    return {"pccc": _averaged(pccc, defined, m), "brier": _averaged(m.brier, m.seen, m)}


def skill(m: Moments, options: Options) -> Any:
    """Return 1 − Brier / the Brier score of always forecasting the mean label."""
    return _averaged(1 - ratio(m.brier, m.label_variance, m.labels_vary), m.labels_vary, m)


def everything(sums: Sums, options: Options) -> dict[str, Any]:
    """Return the scores, what they are made of, and the factors of P-CCC."""
    by_part = moments_by_part(sums, options)
    m = pooled(by_part, options)
    w = sums.w[..., None]
    variance = prediction_variance(sums, by_part, options)
    if m is not by_part:
        variance = mean_over(variance, by_part.seen)
    both_vary = m.labels_vary & (variance > 0)
    spreads = where(both_vary, variance * m.label_variance, 1) ** 0.5
    # Over all pairs, the chance error is V_p + V_y + |p̄ − ȳ|².
    all_pairs = m.brier + 2 * m.covariance
    return scores(m, options) | {
        "chance_error": _averaged(m.brier + m.removed, m.paired, m),
        "brier_skill": skill(m, options),
        "prediction_mean": ratio(sums.r + sums.y, w, w > 0).reshape(-1),
        "label_mean": ratio(sums.y, w, w > 0).reshape(-1),
        "correlation": _averaged(at_most(at_least(m.covariance / spreads, -1), 1), both_vary, m),
        "bias_correction": _averaged(ratio(2 * spreads, all_pairs, both_vary, 0), m.paired & (all_pairs > 0), m),
        "spread_ratio": _averaged(ratio(spreads, m.label_variance, both_vary, 0), m.labels_vary, m),
    }


def prediction_variance(sums: Sums, by_part: Moments, options: Options) -> Any:
    """Return V_p, from brier = V_p + V_y − 2·Cov(p, y) + |p̄ − ȳ|²."""
    r_mean = _mapped(sums.r, options) / where(by_part.seen, sums.w, 1)[..., None]
    variance = by_part.brier - (r_mean * r_mean).sum(-1) + 2 * by_part.covariance - by_part.label_variance
    return where(variance > RESIDUE * (by_part.brier + by_part.label_variance), variance, 0)


def _mapped(vectors: Any, options: Options) -> Any:
    return vectors if options.costs is None else options.costs.mapped(vectors)


def _averaged(values: Any, valid: Any, m: Moments) -> Any:
    """Return NaN where a value is not valid, or for a macro average the mean over the classes that occur."""
    return where(valid, values, math.nan) if m.occurs is None else mean_over(values, valid & m.occurs)
