"""From the judged problems to the record."""

import math
from typing import Any

import numpy as np

from torch_pccc._inference.limits import log_limits, normal_limits, quantile, wilson_limit
from torch_pccc._report.tables import Columns
from torch_pccc._state.arithmetic import mean_over, ratio, to_tensor
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.calibration.formulas import FIELDS, Judged
from torch_pccc._statistics.calibration.logistic import Vector
from torch_pccc._statistics.calibration.options import CalibrationOptions
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.calibration.reliability import Reliability

LOGGED = ("log_loss", "ece", "miscalibration", "slope")
_POSITIVE = ("log_loss", "observed_over_expected")


def totals(sums: Sums, problem: int) -> tuple[float, float, float, float]:
    """Return the sums over all rows that a problem's `Outcomes` end with."""
    count, ww, yy, rr = (field[problem].sum() for field in (sums.bin_count, sums.bin_ww, sums.bin_wyy, sums.bin_wrr))
    return count, ww, yy, rr


def occurring(sums: Sums) -> Any:
    """Return which problems a macro average is taken over."""
    return sums.bin_wy.sum(1) > 0


def record(
    sums: Sums,
    exact_values: dict[str, Any],
    problems: list[Judged],
    errors: dict[str, Any] | None,
    units: Any,
    squared_weights: Any,
    bin_sizes: Vector,
    options: CalibrationOptions,
    diverged: bool,
) -> Calibration:
    """Average the problems and add the limits.

    `squared_weights` has two rows, with each problem's Σw² over its non-events and over its events, if there are
    `errors`. `bin_sizes` are the numbers of independent rows that bins are worth.
    """
    values = dict(exact_values)
    for name in FIELDS:
        each = np.array([problem.values[name] for problem in problems], np.float64)
        if options.average is not None:
            each = each[0] if options.average == "top" else mean_over(each, occurring(sums))
        values[name] = each
    if diverged:
        values = {name: value * math.nan for name, value in values.items()}
    if errors is not None and options.confidence is not None:
        rarer = _rarer_outcomes(sums, squared_weights, options)
        for name, error in errors.items():
            value = values[name]
            enough = units if name == "log_loss" else np.minimum(units, rarer)
            se = np.where(np.isfinite(value) & (enough > 1), np.reshape(error, np.shape(value)), np.nan)
            low, high = (log_limits if name in _POSITIVE else normal_limits)(value, se, options.confidence, enough)
            values |= {f"{name}_se": se, f"{name}_low": low, f"{name}_high": high}
    level = options.confidence or 0.95
    curves = tuple(
        Reliability(_bins(sums, k, sizes, level), level, problem.table, np.sum(sizes[sums.bin_w[k] > 0]))
        for k, (problem, sizes) in enumerate(zip(problems, bin_sizes, strict=True))
    )
    fields = {name: to_tensor(value) for name, value in values.items()}
    return Calibration(
        count=int(sums.positions),
        **fields,
        _curves=curves,
        _top=options.judges_likeliest_class,
        _names=options.rules.row_names,
    )


def _rarer_outcomes(sums: Sums, squared_weights: Any, options: CalibrationOptions) -> Any:
    """Return how many events or non-events there are, whichever are fewer. The slope's variance rests on those.

    Each outcome has Kish's effective number of its own, since a case-control sample weighs the two very differently.
    Soft labels each hold a part of both, and so count in full.
    """
    w, events, count = sums.bin_w.sum(1), sums.bin_wy.sum(1), sums.bin_count.sum(1)
    are_soft = sums.bin_wyy.sum(1) < events * (1 - 1e-9)
    effective = ratio(np.stack([w - events, events]) ** 2, squared_weights, squared_weights > 0, 0)
    rarer = np.where(are_soft, count, effective.min(0).round(6))
    return (
        rarer if options.average is None else rarer[occurring(sums)].sum() if options.average == "macro" else rarer[0]
    )


def _bins(sums: Sums, problem: int, sizes: Vector, level: float) -> Columns:
    used = np.flatnonzero(sums.bin_w[problem])
    w, bins = sums.bin_w[problem, used], sums.bin_w.shape[1]
    observed = sums.bin_wy[problem, used] / w
    return Columns(
        bin_start=used / bins,
        bin_end=(used + 1) / bins,
        count=sums.bin_count[problem, used].astype(np.int64),
        share=w / w.sum(),
        prediction=sums.bin_wp[problem, used] / w,
        observed=observed,
        low=wilson_limit(observed, sizes[used], -quantile(level)),
        high=wilson_limit(observed, sizes[used], quantile(level)),
    )
