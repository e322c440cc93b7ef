"""From a score table to the record, and to the values of one step."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _faults, _normal
from torch_pccc._arrays import quick, result, where
from torch_pccc._ranking import statistics
from torch_pccc._ranking.record import Ranking, exported
from torch_pccc._ranking.table import Table

LOGGED = ("concordance", "auc", "gini", "ks")


def step_values(table: Table, faults: Tensor) -> dict[str, Tensor]:
    """Return the loggable statistics. The table may have empty columns, and nothing is read back."""
    with np.errstate(all="ignore"):
        mass = quick(table.mass)
        sums = statistics.pairs_of(mass, mass.sum(1))[:4]
        stacked = np.array(sums, np.float64) if faults.is_cpu else torch.stack(sums).double()
        shares = statistics.shares(*where(quick(faults).any(), math.nan, stacked))
    return {name: result(shares[name]) for name in LOGGED}


def summarise(table: Table, diverged: bool, confidence: float | None, bin_width: float | None = None) -> Ranking:
    """Return the record. After NaN scores, all of it but the count is NaN."""
    scores, mass = table.scores.cpu().numpy(), table.mass.cpu().numpy()
    totals = mass.sum(1)
    count = int(totals[0]) + int(totals[1])
    if count and len(mass) == 6:
        _faults.check_weight_scale(totals[4:].sum())
    if diverged:
        scores, mass = np.full(1, np.nan), np.full((6, 1), np.nan)
        totals = mass.sum(1)
    with np.errstate(all="ignore"):
        pairs = statistics.pairs_of(mass, totals)
        concordant, discordant, tied = map(int if len(mass) == 2 else float, pairs[:3])
        shares = statistics.shares(*np.array(pairs[:4], np.float64))
        weight = sum(statistics.weights_of(totals).tolist())
        row_pairs = np.float64(weight * weight - sum(totals[-2:].tolist())) / 2
        ranked = concordant + discordant + tied > 0
        shares["tau_a"] = (concordant - discordant) / row_pairs if ranked else math.nan
        if confidence is not None:
            shares["auc_se"] = statistics.delong_se(mass) if ranked else math.nan
    fields = {name: result(value) for name, value in shares.items()}
    if confidence is not None:
        limits = _normal.plain_limits(fields["auc"], fields["auc_se"], confidence)
        fields["auc_low"], fields["auc_high"] = (limit.clamp(0, 1) for limit in limits)
    threshold = exported(scores[pairs.column : pairs.column + 1])[0] if ranked else np.float64(np.nan)
    return Ranking(
        concordant=concordant,
        discordant=discordant,
        tied=tied,
        pairs=concordant + discordant + tied,
        count=count,
        ks_threshold=result(threshold),
        _scores=scores,
        _weights=statistics.weights_of(mass),
        _bin_width=bin_width,
        **fields,
    )
