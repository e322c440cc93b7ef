"""P-CCC and Brier of one small batch, straight from its rows.

Its sums and their formula take some ninety operations, and on a small batch their number is the whole cost. With all
rows at hand, the covariance needs no sums that can be merged: the labels are simply centred. Here NaN stands for
whatever is not defined, and any fault makes all results NaN.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory
from torch_pccc._state.arithmetic import at_least, library, nan_unless_above, to_tensor, where
from torch_pccc._statistics.agreement.estimate import LEAST_DISTINCT_PAIRS
from torch_pccc._statistics.agreement.options import Options
from torch_pccc._statistics.agreement.tricks.step_rows import Rows, rows_of

# On the CPU, the passes over a larger batch cost more than the operations that they save.
_MOST_ON_THE_CPU = 2**13


def fits(batch: Batch, options: Options) -> bool:
    """Whether a batch has several rows, with a real prediction for each class."""
    _, preds, target, weight, _ = batch
    tensors = (preds, target) if weight is None else (preds, target, weight)
    if preds.is_cpu and not (batch.size <= _MOST_ON_THE_CPU and all(map(is_real_memory, tensors))):
        return False
    if options.costs is not None and not options.costs.tell_all_apart:  # or rounding could pass for a covariance
        return False
    return preds.numel() > preds.shape[1] and preds.is_floating_point()


@np.errstate(all="ignore")
def scores(batch: Batch, rules: Rules, options: Options) -> dict[str, Tensor]:
    """Return P-CCC and Brier, or NaN if the batch has wrong values."""
    rows = rows_of(batch if batch.preds.ndim == 2 else batch.flattened(), rules)
    rows_differ_by_label = rows.shares is not None and rows.shares.shape[1] > 1
    means = _brier_and_covariance(rows, options, by_class=rows_differ_by_label or options.average != "micro")
    if rows.is_sound is not None:
        means = where(rows.is_sound, means, math.nan)
    (brier, covariance), pairs = means, _share_of_pairs(rows, options)

    if options.average == "macro":
        occurs = rows.p_y[1].sum(0) > 0
        is_scored = occurs & (pairs == pairs) if rows_differ_by_label else occurs
        pccc = _macro_average(_ratio(covariance, brier, pairs), is_scored)
        brier = (where(occurs, brier, 0) if rows_differ_by_label else brier * occurs).sum() / occurs.sum()
    elif options.average == "micro" and rows_differ_by_label:
        pccc, brier = _micro_average(covariance, brier, pairs)
    else:
        pccc = _ratio(covariance, brier, pairs)
        brier = brier / batch.coding.classes if options.average == "micro" and not options.pooled else brier
    return {"pccc": to_tensor(pccc), "brier": to_tensor(brier)}


def _brier_and_covariance(rows: Rows, options: Options, by_class: bool) -> Any:
    """Return them as one array, for each class or summed over the classes."""
    p_y, heaviest, shares, _ = rows
    r_p_y = _empty_with_three_planes(p_y)
    r, y = r_p_y[0], r_p_y[2]
    library(r).subtract(p_y[0], p_y[1], out=r)
    # The shift makes the covariance exactly 0 for a constant forecast or label. A light row could lie too far out.
    library(r).subtract(p_y, heaviest, out=r_p_y[1:])
    y -= _column_means(y, shares)
    if options.costs is not None:
        r_p_y = options.costs.mapped(r_p_y)
    r_p, r_y = r_p_y[:2] if shares is None else r_p_y[:2] * shares, r_p_y[::2]
    if isinstance(r_p, Tensor):
        sums = (r_p * r_y).sum(1 if by_class else (1, 2))
    else:
        sums = np.einsum("kij,kij->kj" if by_class else "kij,kij->k", r_p, r_y)
    return sums / len(r) if shares is None else sums


def _empty_with_three_planes(p_y: Any) -> Any:
    shape = (3, *p_y.shape[1:])
    return p_y.new_empty(shape) if isinstance(p_y, Tensor) else np.empty_like(p_y, shape=shape)


def _column_means(values: Any, shares: Any) -> Any:
    if shares is None:
        return values.mean(0) if isinstance(values, Tensor) else values.sum(0) / len(values)
    return shares.T @ values if shares.shape[1] == 1 else (shares * values).sum(0)


def _share_of_pairs(rows: Rows, options: Options) -> Any:
    """Return the share of all pairs of rows that the estimator uses, or NaN if too few of them are distinct."""
    shares = rows.shares
    if shares is None:
        distinct = 1 - 1 / rows.p_y.shape[1]
    else:
        alike = shares[:, 0].dot(shares[:, 0]) if shares.shape[1] == 1 else (shares * shares).sum(0)
        distinct = nan_unless_above(1 - alike, LEAST_DISTINCT_PAIRS)
    return distinct if options.estimator == "u" else distinct * 0 + 1


def _ratio(covariance: Any, brier: Any, pairs: Any) -> Any:
    """Return the P-CCC of `estimate.scores`, within its bounds, from both its terms times half the share of pairs."""
    if isinstance(covariance, Tensor):
        is_one_number = not isinstance(pairs, Tensor)
        chance = (
            covariance.add(brier, alpha=pairs / 2) if is_one_number else covariance.addcmul(brier, pairs, value=0.5)
        )
    else:
        chance = covariance + brier * (pairs / 2)
    return at_least(covariance / at_least(chance, 0), -1)


def _macro_average(pccc: Any, is_scored: Any) -> Any:
    """A class with no P-CCC counts as 0, unless none has one."""
    any_is_defined = ((pccc == pccc) & is_scored).any()
    return library(pccc).nansum(pccc * is_scored) / (is_scored.sum() * any_is_defined)


def _micro_average(covariance: Any, brier: Any, pairs: Any) -> tuple[Any, Any]:
    """Return P-CCC and Brier, pooled over those labels that have rows."""
    nansum, removed = library(brier).nansum, covariance / pairs
    total = nansum(brier)
    pccc = where((removed == removed).any(), _ratio(nansum(removed), total, 1), math.nan)
    return pccc, total / (brier == brier).sum()
