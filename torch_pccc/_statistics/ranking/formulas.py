"""From the score table to concordance, AUC, Gini, KS and average precision. This file is the formula.

A table's `mass` has (non-events, events) on axis 0 and ascending scores on the last axis. Axes between are classes.
"""

from typing import Any, NamedTuple

import numpy as np

from torch_pccc._shortcut import Replaceable
from torch_pccc._state.arithmetic import in_float64, library, ratio, where


class Pairs(NamedTuple):
    """What one pass over a table gives. The first three are sums of w_i·w_j over pairs of an event and a non-event."""

    concordant: Any  # the event has the higher score
    discordant: Any
    tied: Any
    gap: Any  # the largest |true − false positive rate|, times all pairs
    precision: Any  # Σ over the events of w times the precision at their score
    events: Any  # Σw
    non_events: Any
    column: Any  # the highest one at which the gap is reached


def below(weights: Any) -> Any:
    """Return the weight that lies at lower scores."""
    return weights.cumsum(-1) - weights


@Replaceable
def count_pairs(mass: Any) -> Pairs:
    """Sum over the pairs, given a table with at least one column. Counts cannot overflow."""
    non_total, total = mass.sum(-1)
    if isinstance(mass, np.ndarray) and mass.dtype.kind == "i" and (non_total * 1.0 * total).max() >= 2**62:
        mass = mass.astype(object if mass.ndim == 2 else np.float64)
        non_total, total = mass.sum(-1)
    non_events, events = mass
    all_non_events, all_events = (x if mass.ndim == 2 else x[..., None] for x in (non_total, total))
    non_events_below, events_below = below(non_events), below(events)
    concordant, discordant = (events * non_events_below).sum(-1), (non_events * events_below).sum(-1)

    gaps = abs(non_events_below * all_events - events_below * all_non_events)
    arrays = library(gaps)
    column, gap = gaps.shape[-1] - 1 - arrays.flip(gaps, (-1,)).argmax(-1), arrays.amax(gaps, -1)
    del gaps

    hits = in_float64(all_events - events_below)
    flagged = hits + in_float64(all_non_events - non_events_below)
    precision = (events * ratio(hits, flagged, flagged > 0, 0)).sum(-1)
    return Pairs(concordant, discordant, (events * non_events).sum(-1), gap, precision, total, non_total, column)


def shares(pairs: Pairs) -> dict[str, Any]:
    """Return the statistics that are ratios, from float64 sums. With one class they are NaN."""
    concordant, discordant, tied = pairs[:3]
    untied, excess = concordant + discordant, concordant - discordant
    all_pairs = where(untied + tied > 0, untied + tied, np.nan)
    return {
        "concordance": concordant / all_pairs,
        "discordance": discordant / all_pairs,
        "tie_rate": tied / all_pairs,
        "auc": (concordant + tied / 2) / all_pairs,
        "gini": excess / all_pairs,
        "gamma": ratio(excess, untied, untied > 0),
        "ks": pairs.gap / all_pairs,
        "average_precision": ratio(pairs.precision, pairs.events, all_pairs > 0),
    }


def class_shares(pairs: Pairs, average: str) -> Any:
    """Return what each class weighs in an average. One that lacks events or non-events has no value, and weighs 0."""
    ranked = (pairs.events > 0) & (pairs.non_events > 0)
    weights = where(ranked, pairs.events if average == "weighted" else pairs.events * 0 + 1, 0)
    return weights / weights.sum()


def averaged(values: Any, weights: Any) -> Any:
    """Return the mean of the classes' values under `class_shares`."""
    return where(weights == 0, 0, values * weights).sum(-1)


def each_averaged(values: dict[str, Any], weights: Any) -> dict[str, Any]:
    """Do as `averaged` for several statistics at once."""
    stacked = library(weights).stack(list(values.values()))
    return dict(zip(values, averaged(stacked, weights), strict=True))
