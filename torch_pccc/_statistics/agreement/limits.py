"""The limits of P-CCC, Brier and the Brier skill. docs/intervals.md gives the reasoning and the coverage.

Each estimate is put on a scale from 0 to 1 and handed to `share_limits`, with the fractions that a sample may have
missed: up to a whole hit for the upper limit, and half an error for the lower. The constants were tuned by simulation.
"""

from typing import Any, NamedTuple

from torch_pccc._inference.limits import quantile, share_limits, unseen
from torch_pccc._inference.statistic import Uncertainty
from torch_pccc._state.arithmetic import at_least, at_most, mean_over, ratio, where
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.agreement import estimate
from torch_pccc._statistics.agreement.estimate import Moments
from torch_pccc._statistics.agreement.options import Options


class _Scales(NamedTuple):
    """Sums over the rows, for each problem. All but `w` and `lump` are in the units of Σw·|p − y|²."""

    w: Any
    lump: Any  # the weight that errs together: 1 for plain rows, more for images, clusters and uneven weights
    error: Any  # of a lump of hard predictions that are wrong
    brier: Any
    chance_error: Any
    label_variance: Any
    prediction_variance: Any
    most_variance: Any  # that predictions with these means could have
    most_added: Any  # to the chance error, by pairing these predictions and labels in the worst way (Fréchet's bound)


def agreement_limits(
    sums: Sums, values: dict[str, Any], spread: Uncertainty, level: float, options: Options
) -> dict[str, tuple[Any, Any]]:
    """Return the lower and upper limit of each estimate."""
    m = estimate.moments_by_part(sums, options)
    scales = _scales(sums, m, spread, options)
    if options.average == "micro" and not options.pooled:
        totals = _Scales(*(scale.sum() for scale in scales))
        scales = totals._replace(lump=scales.lump.max(), error=scales.error.max())
    q = quantile(level, spread.units)
    # Predictions that stay near their mean could not have scored a whole hit.
    reach = ((scales.prediction_variance + scales.error / 20) / (scales.most_variance + scales.error / 20)) ** 0.5
    hit = reach * scales.error
    worst = _whole_error(sums) if options.costs is None else options.costs.largest
    return {
        "pccc": _pccc_limits(values["pccc"], spread.se["pccc"], scales, hit, q, m),
        "brier": _brier_limits(values["brier"], spread.se["brier"], scales, worst, q, m),
        "brier_skill": _skill_limits(values["brier_skill"], spread.se["brier_skill"], scales, hit, q, m),
    }


def _pccc_limits(pccc: Any, se: Any, scales: _Scales, hit: Any, q: Any, m: Moments) -> tuple[Any, Any]:
    lowest = -ratio(scales.most_added, scales.chance_error, scales.chance_error > 0, 1)
    if m.occurs is not None:
        lowest = mean_over(at_least(lowest, -1), m.occurs)
    floor = at_least(lowest + at_most(pccc, 0), -1)  # the bound is an estimate too, so keep clear of it
    span = 1 - floor
    total = at_least(scales.chance_error, 0) * span
    low, high = share_limits((pccc - floor) / span, se / span, _unseen(hit / 2, total, m), _unseen(hit, total, m), q)
    return at_most(floor + span * low, pccc), at_least(floor + span * high, pccc)


def _brier_limits(brier: Any, se: Any, scales: _Scales, worst: float, q: Any, m: Moments) -> tuple[Any, Any]:
    fraction = _unseen(scales.lump / 4, scales.w, m)
    low, high = share_limits(brier / worst, se / worst, fraction, fraction, q)
    return at_most(worst * low, brier), at_least(worst * high, brier)


def _skill_limits(skill: Any, se: Any, scales: _Scales, hit: Any, q: Any, m: Moments) -> tuple[Any, Any]:
    share = 1 / (2 - skill)  # V_y / (V_y + brier), which unlike the skill has a lower end
    total = scales.label_variance + scales.brier
    low, high = share_limits(share, se * share**2, _unseen(hit / 4, total, m), _unseen(hit / 2, total, m), q)
    return at_most(2 - 1 / low, skill), at_least(2 - 1 / high, skill)


def _unseen(added: Any, total: Any, m: Moments) -> Any:
    """A missed case belongs to one class, so it moves a macro average by that class's share."""
    fraction = unseen(added, total)
    return fraction if m.occurs is None else where(m.occurs, fraction, 0).max() / m.occurs.sum()


def _whole_error(sums: Sums) -> int:
    """Return |p − y|² for a hard prediction that is wrong: 2 for pooled classes, and 1 for a single column."""
    return int(min(sums.y.shape[-1], 2))


def _scales(sums: Sums, m: Moments, spread: Uncertainty, options: Options) -> _Scales:
    w = where(m.seen, sums.w, 1)
    p, y, r = ((total / w[..., None]) for total in (sums.r + sums.y, sums.y, sums.r))
    most_variance = at_least((p * (1 - p)).sum(-1), 0)
    most_added = 2 * at_least(at_most(p * y, (1 - p) * (1 - y)), 0).sum(-1)
    cost = 1
    if options.costs is None:
        lump = _lump(sums, w, r, m.brier, spread)
    else:
        # Take every error to cost the mean of those that chance makes.
        hard_chance = 2 * (1 - (p * y).sum(-1))
        cost = ratio(options.costs.expected(p, y), hard_chance, hard_chance > 1e-9, options.costs.largest / 2)
        lump = spread.products["w", "w"] / w
    return _Scales(
        w=sums.w,
        lump=lump,
        error=lump * cost * _whole_error(sums),
        brier=sums.rr,
        chance_error=sums.w * (m.brier + m.removed),
        label_variance=sums.w * m.label_variance,
        prediction_variance=sums.w * estimate.prediction_variance(sums, m, options),
        most_variance=sums.w * cost * most_variance,
        most_added=sums.w * cost * most_added,
    )


def _lump(sums: Sums, w: Any, r_mean: Any, brier: Any, spread: Uncertainty) -> Any:
    """Return the spread of the units' summed residuals over that of single rows, or the mean weight if none vary."""
    products, squared_mean = spread.products, (r_mean * r_mean).sum(-1)
    between = products["r", "r"].sum(-1) - 2 * (r_mean * products["r", "w"]).sum(-1) + squared_mean * products["w", "w"]
    within = brier - squared_mean
    return ratio(at_least(between, 0), w * within, within > 1e-10 * brier, sums.ww / w)
