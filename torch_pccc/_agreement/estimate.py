"""From sums to P-CCC and Brier. This file is the formula.

    brier        = mean |p_i − y_i|²
    chance_error = mean |p_i − y_j|² over pairs i ≠ j ("u") or over all pairs ("v")
    pccc         = 1 − brier / chance_error

Expanding the square turns the mean over pairs into brier + 2·trace Cov(p, y), which takes O(nK).
"""

import math
from typing import NamedTuple

from torch_pccc._agreement.options import Estimator, Options
from torch_pccc._agreement.sums import Sums
from torch_pccc._arrays import Array, detached, ratio, where

# A difference this small, next to its terms, is rounding.
RESIDUE = 1e-13


class Estimate(NamedTuple):
    """Scalars, or one entry per class for `average=None`."""

    pccc: Array
    brier: Array
    chance_error: Array
    brier_skill: Array


def estimate(sums: Sums, options: Options, estimator: Estimator) -> Estimate:
    """Evaluate each part, then average over the parts. Any fault makes everything NaN."""
    seen = sums.count > 0
    w = where(seen, sums.w, 1)
    y_mean = sums.y / w[..., None]
    brier = where(sums.faults.any(), math.nan, sums.rr / w)

    # mean|y|² − |ȳ|², arranged so that nothing cancels for hard labels.
    label_variance = ((y_mean * (w[..., None] - sums.y)).sum(-1) + (sums.yy - sums.y.sum(-1))) / w
    labels_vary = label_variance > RESIDUE * sums.yy / w
    # Cov(p, y) = Cov(r, y) + Var(y). It is exactly 0 for a constant y, and for a constant p but for its gradient.
    covariance = where(labels_vary, (sums.ry - (sums.r * y_mean).sum(-1)) / w + label_variance, 0)
    vanishes = abs(covariance) <= RESIDUE * (label_variance + abs(sums.ry) / w)
    covariance = covariance - where(vanishes, detached(covariance), 0)

    distinct_pairs = 1 - sums.ww / w / w  # the share of pairs with i ≠ j
    paired = (sums.count > 1) & (distinct_pairs > 0)
    removed = 2 * covariance / where(paired, distinct_pairs, 1) if estimator == "u" else 2 * covariance

    if options.task == "multilabel" and options.average == "micro":  # pool the errors, then take the ratio
        brier, removed, label_variance = (_mean(x, seen) for x in (brier, removed, label_variance))
        seen, paired, labels_vary = seen.any(), paired.any(), labels_vary.any()

    chance_error = brier + removed
    defined = paired & ((brier != 0) | (chance_error != 0))
    # 1 − brier / chance_error. On a handful of rows the "u" form can pass −1, and chance_error can pass 0.
    pccc = where(chance_error <= brier / 2, -1, ratio(removed, chance_error, chance_error > 0))
    fields = [
        (pccc, defined),
        (brier, seen),
        (chance_error, paired),
        (1 - ratio(brier, label_variance, labels_vary), labels_vary),
    ]
    if options.average == "macro":
        occurs = sums.y[..., 0] > 0
        # A label that is always on scores 0 until its error rounds to 0. That must not move the mean.
        fields[0] = (where(defined, pccc, 0), paired & (defined & occurs).any())
        return Estimate(*(_mean(value, valid & occurs) for value, valid in fields))
    return Estimate(*(where(valid, value, math.nan) for value, valid in fields))


def means(sums: Sums, options: Options) -> tuple[Array, Array]:
    """Return the mean prediction and the mean label of each class."""
    w, shape = sums.w[..., None], () if options.task == "binary" else (-1,)
    return ratio(sums.r + sums.y, w, w > 0).reshape(shape), ratio(sums.y, w, w > 0).reshape(shape)


def _mean(values: Array, included: Array) -> Array:
    number = included.sum()
    return ratio(where(included, values, 0).sum(), number, number > 0)
