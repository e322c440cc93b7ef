"""From the score table to concordance, AUC, Gini, KS and DeLong's standard error. This file is the formula."""

from typing import NamedTuple

import numpy as np

from torch_pccc import _fast
from torch_pccc._arrays import Array, library, ratio, where


class Pairs(NamedTuple):
    """Sums of w_i·w_j over the pairs of an event and a non-event."""

    concordant: Array  # the event has the higher score
    discordant: Array
    tied: Array
    gap: Array  # the largest |true − false positive rate|, times all pairs
    column: Array  # the highest column at which that is reached


def weights_of(mass: Array) -> Array:
    """Return the rows with the weight of non-events and of events."""
    return mass[2:4] if len(mass) == 6 else mass


def _below(weights: Array) -> Array:
    return weights.cumsum(0) - weights


def pairs_of(mass: Array, totals: Array) -> Pairs:
    """Count the pairs in one pass over the table, given `mass.sum(1)`. Counts cannot overflow."""
    non_events, events = weights_of(mass)
    non_total, total = weights_of(totals)
    if not len(events):
        return Pairs(total, total, total, total, 0)
    if isinstance(mass, np.ndarray) and len(mass) == 2:
        non_total, total = int(non_total), int(total)
        if non_total * total >= 2**63:
            non_events, events = non_events.astype(object), events.astype(object)
        elif kernels := _fast.kernels("_ranking"):
            return Pairs(*kernels.pair_sums(non_events, events, non_total, total))
    non_below, below = _below(non_events), _below(events)
    gaps = abs(non_below * total - below * non_total)
    column = len(gaps) - 1 - library(gaps).flip(gaps, (0,)).argmax()
    return Pairs(
        (events * non_below).sum(), (non_events * below).sum(), (events * non_events).sum(), gaps.max(), column
    )


def shares(concordant: Array, discordant: Array, tied: Array, gap: Array) -> dict[str, Array]:
    """Return the statistics that are ratios of pairs, from float64 sums. With one class they are NaN."""
    pairs, untied, excess = concordant + discordant + tied, concordant + discordant, concordant - discordant
    whole = where(pairs > 0, pairs, np.nan)
    return {
        "concordance": concordant / whole,
        "discordance": discordant / whole,
        "tie_rate": tied / whole,
        "auc": (concordant + tied / 2) / whole,
        "gini": excess / whole,
        "gamma": ratio(excess, untied, untied > 0),
        "ks": gap / whole,
    }


def placements(mass: Array) -> Array:
    """Return the share of the other class that each score gets right, minus the AUC, over its class's weight.

    That is how far one unit of weight there moves the AUC. Row 0 is for non-events, row 1 for events.
    """
    non_events, events = weights = weights_of(mass).astype(np.float64)
    totals = weights.sum(1, keepdims=True)
    right = np.stack([totals[1] - _below(events) - events / 2, _below(non_events) + non_events / 2]) / totals[::-1]
    return (right - right[1] @ events / totals[1]) / totals


def delong_se(mass: Array) -> Array:
    """Return the standard error of the AUC (DeLong, DeLong and Clarke-Pearson, 1988)."""
    rows = mass[:2].sum(1)
    return np.sqrt(((mass[-2:] * placements(mass) ** 2).sum(1) * bessel(rows)).sum())


def bessel(units: Array) -> Array:
    """Return m / (m − 1) for each class, or NaN where it has too few units for a variance."""
    return ratio(units, units - 1, units > 1)
