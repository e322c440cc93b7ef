"""P-CCC and Brier of one small batch, straight from its rows.

Its sums and their formula take some ninety operations, and on a small batch their number is the whole cost. With all
rows at hand, the covariance needs no sums that can be merged: the labels are simply centred.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK, is_squarable
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory
from torch_pccc._state.arithmetic import at_least, for_formulas, nan_where, to_tensor, where
from torch_pccc._statistics.agreement.estimate import denominator
from torch_pccc._statistics.agreement.options import Options

# On the CPU, the passes over a larger batch cost more than the operations that they save.
_MOST_ON_THE_CPU = 2**13


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch has several rows, with real predictions and integer labels."""
    coding, preds, target, weight, _ = batch
    tensors = (preds, target) if weight is None else (preds, target, weight)
    if preds.is_cpu and not (batch.size <= _MOST_ON_THE_CPU and all(map(is_real_memory, tensors))):
        return False
    is_plain = not coding.preds_are_two_columns and coding.target_is_indices == (rules.task == "multiclass")
    return is_plain and preds.is_floating_point() and not target.is_floating_point() and target.numel() > 1


@np.errstate(all="ignore")
def scores(batch: Batch, rules: Rules, options: Options) -> dict[str, Tensor]:
    """Return the pooled P-CCC and Brier, or NaN if the batch has wrong values."""
    p, labels, w = _rows(batch if batch.preds.ndim == 2 else batch.flattened(), rules)
    counts = None if rules.ignored_code is None else labels != rules.ignored_code
    if w is not None:
        w = w if counts is None else where(counts, w, 0)
        counts = w > 0
    elif counts is not None:
        w = _in_float64(counts)
    if w is not None:  # a row that does not count may hold anything, so it is made a copy of one that does
        heaviest = w.argmax(0)
        heaviest_p = p[heaviest]
        p, labels = where(counts, p, heaviest_p), where(counts, labels, labels[heaviest])

    multiclass = rules.task == "multiclass"
    y = _one_hot(labels, p) if multiclass else _in_float64(labels)
    r = p - y
    is_wrong = y.sum() < len(y) if multiclass else _leaves_the_range(y)  # a wrong index sets no class
    if batch.weight is not None:
        is_wrong |= (w.min() < 0) | ~is_squarable(_inner(w, w))
    if not rules.from_logits:
        is_wrong |= _leaves_the_range(p)
    if multiclass and not rules.from_logits:
        is_wrong |= _largest_size(r.sum(1)) > SUM_SLACK

    # Shifting by one row makes the covariance of a constant forecast exactly 0. A light row could be far from the rest.
    if w is None:
        brier, removed = _errors(p - p[:1], y, r, options)
    else:
        brier, removed = _weighted_errors(p - heaviest_p, y - y[heaviest], r, w / w.sum(), options)
    brier = nan_where(is_wrong, brier)
    return {"pccc": to_tensor(at_least(removed / denominator(brier, removed), -1)), "brier": to_tensor(brier)}


def _rows(batch: Batch, rules: Rules) -> tuple[Any, Any, Any]:
    """Return the probabilities, labels and weights. On the CPU they are NumPy arrays, whose calls are far cheaper."""
    p, labels, w = batch.preds.double(), batch.target.long(), None if batch.weight is None else batch.weight.double()
    if rules.from_logits:
        p = p.softmax(1) if rules.task == "multiclass" else p.sigmoid()
    return for_formulas(p), for_formulas(labels), None if w is None else for_formulas(w)


def _errors(p: Any, y: Any, r: Any, options: Options) -> tuple[Any, Any]:
    """Return the Brier score, and by how much the chance error exceeds it. `p` may be shifted."""
    rows = len(p)
    products = _inner(p, y - y.mean(0))
    return _inner(r, r) / rows, products * (2 / (rows - 1 if options.estimator == "u" else rows))


def _weighted_errors(p: Any, y: Any, r: Any, shares: Any, options: Options) -> tuple[Any, Any]:
    """Do as `_errors`. The shares sum to 1 only nearly, so the labels must come shifted too."""
    covariance = _inner(p * shares, y - shares.T @ y)
    distinct_pairs = 1 - _inner(shares, shares)
    removed = 2 * covariance / distinct_pairs if options.estimator == "u" else 2 * covariance
    return _inner(r * shares, r), nan_where(distinct_pairs <= 0, removed)


def _one_hot(labels: Any, like: Any) -> Any:
    if isinstance(like, Tensor):
        return torch.eq(labels, torch.arange(like.shape[1], device=like.device), out=torch.empty_like(like))
    return np.equal(labels, np.arange(like.shape[1]), out=np.empty_like(like))


def _in_float64(values: Any) -> Any:
    return values.double() if isinstance(values, Tensor) else values.astype(np.float64)


def _inner(a: Any, b: Any) -> Any:
    return a.reshape(-1).dot(b.reshape(-1))


def _largest_size(values: Any) -> Any:
    return torch.linalg.vector_norm(values, math.inf) if isinstance(values, Tensor) else abs(values).max()


def _leaves_the_range(values: Any) -> Any:
    return _largest_size(values - (LOWEST + HIGHEST) / 2) > (HIGHEST - LOWEST) / 2
