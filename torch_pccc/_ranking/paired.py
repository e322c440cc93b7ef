"""DeLong's standard error for the difference of two AUCs on the same rows."""

import numpy as np
import torch
from torch import Tensor

from torch_pccc._arrays import Array
from torch_pccc._faults import Faults
from torch_pccc._inputs import Batch
from torch_pccc._ranking import statistics, summary
from torch_pccc._ranking.rows import rows_of
from torch_pccc._ranking.table import Part, tabulate


def auc_difference(a: Batch, b: Batch, ignore_index: int | None) -> tuple[Tensor, Tensor] | None:
    """Return AUC(a) − AUC(b) and its standard error, or None if the labels are soft.

    The moves of a row's positions are added before squaring, so correlated pixels are allowed for.
    With one position per row this is DeLong's test.
    """
    aucs, moves = [], []
    for batch in (a, b):
        scores, marks, faults = rows_of(batch, ignore_index)
        tally = scores.new_zeros(1, dtype=torch.float64) if faults is None else faults
        if faults is not None and Faults(*faults).target:
            return None
        table = tabulate([Part(scores, marks)])
        aucs.append(summary.step_values(table, tally)["auc"])
        if aucs[-1].isnan():
            return aucs[-1], aucs[-1]
        column = torch.searchsorted(table.scores, scores.contiguous()).clamp_(max=len(table.scores) - 1).cpu().numpy()
        signed = marks.cpu().numpy()
        weights = np.stack([np.maximum(-signed, 0), np.maximum(signed, 0)]).reshape(2, len(batch.preds), -1)
        placed: Array = statistics.placements(table.mass.cpu().numpy())[:, column].reshape(weights.shape)
        moves.append((weights * placed).sum(2))
    by_class = (moves[0] - moves[1]) * np.sqrt(statistics.bessel(weights.any(2).sum(1)))[:, None]
    variance = (by_class.sum(0) ** 2).sum()
    difference = aucs[0] - aucs[1]
    return difference, difference.new_tensor(np.sqrt(variance))
