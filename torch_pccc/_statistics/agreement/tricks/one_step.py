"""P-CCC and Brier of one small batch, straight from its rows.

Its sums and their formula take some ninety operations, and on a small batch their number is the whole cost. With all
rows at hand, the covariance needs no sums that can be merged: the labels are simply centred. Any fault makes the Brier
score NaN, and P-CCC with it. On the CPU the work is done in NumPy, whose calls are far cheaper.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK, is_squarable
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory
from torch_pccc._input.values import as_real
from torch_pccc._state.arithmetic import (
    at_least,
    for_formulas,
    in_float64,
    library,
    mean_over,
    nan_where,
    to_tensor,
    where,
)
from torch_pccc._statistics.agreement.estimate import LEAST_DISTINCT_PAIRS
from torch_pccc._statistics.agreement.options import Options

# On the CPU, the passes over a larger batch cost more than the operations that they save.
_MOST_ON_THE_CPU = 2**13
_JUST_BELOW_ZERO = -sys.float_info.min  # a number nearer to 0 would be lost under `torch.set_flush_denormal`


class _Means(NamedTuple):
    """Means over the rows: one number each for a micro average, and otherwise one for each class."""

    brier: Any
    covariance: Any
    distinct_pairs: Any  # the share of pairs with i ≠ j, or NaN if there are none


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch has several rows of real predictions and integer labels, each with one weight for all classes."""
    coding, preds, target, weight, _ = batch
    tensors = (preds, target) if weight is None else (preds, target, weight)
    if preds.is_cpu and not (batch.size <= _MOST_ON_THE_CPU and all(map(is_real_memory, tensors))):
        return False
    if target.shape[1] > 1 and (rules.ignored_code is not None or (weight is not None and weight.shape[1] > 1)):
        return False
    is_plain = not coding.preds_are_two_columns and coding.target_is_indices == (rules.task == "multiclass")
    has_rows = preds.numel() > preds.shape[1]
    return is_plain and has_rows and preds.is_floating_point() and not target.is_floating_point()


@np.errstate(all="ignore")
def scores(batch: Batch, rules: Rules, options: Options) -> dict[str, Tensor]:
    """Return P-CCC and Brier, or NaN if the batch has wrong values."""
    batch = batch if batch.preds.ndim == 2 else batch.flattened()
    labels = for_formulas(batch.target.long())
    r_p_y, w = _stacked(batch.preds, labels, rules), _weights(batch.weight, labels, rules)
    if w is not None:  # a row that does not count may hold anything, so it is made a copy of one that does
        heaviest = r_p_y[:, w.argmax(0)]
        r_p_y = where(w != 0, r_p_y, heaviest)
    findings = list(_findings(r_p_y, w, rules, options))
    occurs = r_p_y[2].any(0) if options.average == "macro" else None
    if w is None:
        brier, covariance, distinct_pairs = _means(r_p_y, options)
    else:
        brier, covariance, distinct_pairs = _weighted_means(r_p_y, heaviest, _shares(w, r_p_y[2], rules), options)
    if findings:
        brier = nan_where(functools.reduce(operator.or_, findings), brier)

    # These are the ratio and the bounds of `estimate.scores`, with both its terms times half the share of pairs.
    pairs = distinct_pairs if options.estimator == "u" else distinct_pairs * 0 + 1
    pccc = at_least(covariance / at_least(_plus_half_product(covariance, brier, pairs), 0), -1)
    if occurs is not None:
        is_defined = pccc == pccc
        pccc = nan_where(~(is_defined & occurs).any(), mean_over(where(is_defined, pccc, 0), occurs))
        brier = mean_over(brier, occurs)
    elif options.average == "micro" and not options.pooled:
        brier = brier / batch.coding.classes
    return {"pccc": to_tensor(pccc), "brier": to_tensor(brier)}


def _stacked(preds: Tensor, labels: Any, rules: Rules) -> Any:
    """Return the residuals, probabilities and label vectors as one array, so that one operation can serve them all."""
    rows, classes = preds.shape
    stack: Any
    if isinstance(labels, Tensor):
        stack = preds.new_empty(3, rows, classes, dtype=torch.float64)
        _probabilities(preds, rules, out=stack[1])
    else:  # NumPy is slow on short runs of adjacent numbers, so those of one class lie together
        stack = np.empty((3, classes, rows)).swapaxes(1, 2)
        stack[1] = _probabilities(preds, rules).numpy()
    r, p, y = stack
    if rules.task != "multiclass":
        y[...] = labels
    elif isinstance(labels, Tensor):
        torch.eq(labels, torch.arange(classes, device=y.device), out=y)
    else:
        y[...] = (np.arange(classes)[:, None] == labels.T).T
    library(r).subtract(p, y, out=r)
    return stack


def _probabilities(preds: Tensor, rules: Rules, out: Tensor | None = None) -> Tensor:
    if not rules.from_logits:
        return preds.double() if out is None else out.copy_(preds)
    logits = preds.double()
    return torch.softmax(logits, 1, out=out) if rules.task == "multiclass" else torch.sigmoid(logits, out=out)


def _weights(weight: Tensor | None, labels: Any, rules: Rules) -> Any:
    """Return a column that is 0 for the rows that do not count, or None if each counts once."""
    is_kept = None if rules.ignored_code is None else labels != rules.ignored_code
    if weight is None:
        return None if is_kept is None else is_kept.view(library(is_kept).uint8)
    w = for_formulas(as_real(weight))
    return w if is_kept is None else where(is_kept, w, 0)


def _findings(r_p_y: Any, w: Any, rules: Rules, options: Options) -> Iterator[Any]:
    """Yield whether the rows have each kind of fault that would not make every result NaN by itself."""
    r, p, y = r_p_y
    if rules.task != "multiclass":
        yield _leaves_the_range(y)
    elif w is None:
        yield y.sum() < len(y)  # a wrong index sets no class
    if w is not None and w.itemsize == 8:  # the square of a narrower number always fits
        yield ~is_squarable(_inner(w, w))
    if not rules.from_logits:
        yield _leaves_the_range(p)
    if not rules.from_logits and rules.task == "multiclass":
        yield _largest_size(r.sum(1)) > SUM_SLACK
    if options.average != "micro" and not (rules.from_logits and rules.task == "multiclass"):
        yield library(p).isnan(p.sum())


def _shares(w: Any, y: Any, rules: Rules) -> Any:
    """Return each row's share of the weight in float64. A wrong weight or class index makes it NaN."""
    w = w / y.sum(1)[:, None] if rules.task == "multiclass" else in_float64(w)
    w = _nan_unless_above(w, _JUST_BELOW_ZERO)
    return w / w.sum()


def _means(r_p_y: Any, options: Options) -> _Means:
    """Shifting by one row makes the covariance exactly 0 for a constant forecast or label."""
    r, (p, y) = r_p_y[0], r_p_y[1:] - r_p_y[1:, :1]
    rows = len(r)
    return _Means(_products(r, r, options) / rows, _products(p, y - _mean(y), options) / rows, 1 - 1 / rows)


def _weighted_means(r_p_y: Any, heaviest: Any, shares: Any, options: Options) -> _Means:
    """Do as `_means`. A light row could lie too far out to shift by."""
    r, y, p_y = r_p_y[0], r_p_y[2], r_p_y[1:]
    p_y -= heaviest[1:]
    y -= shares.T @ y
    weighted = r_p_y[:2] * shares
    distinct_pairs = _nan_unless_above(1 - _inner(shares, shares), LEAST_DISTINCT_PAIRS)
    return _Means(_products(weighted[0], r, options), _products(weighted[1], y, options), distinct_pairs)


def _products(a: Any, b: Any, options: Options) -> Any:
    """Return Σ a·b over the rows, and for a micro average over the classes too."""
    if options.average == "micro":
        return _inner(a, b)
    return (a * b).sum(0) if isinstance(a, Tensor) else np.einsum("ij,ij->j", a, b)


def _inner(a: Any, b: Any) -> Any:
    return a.ravel().dot(b.ravel()) if isinstance(a, Tensor) else a.ravel("F").dot(b.ravel("F"))


def _mean(values: Any) -> Any:
    return values.mean(0) if isinstance(values, Tensor) else values.sum(0) / len(values)


def _plus_half_product(a: Any, b: Any, c: Any) -> Any:
    return a.addcmul(b, c, value=0.5) if isinstance(c, Tensor) else a + b * (c / 2)


def _nan_unless_above(values: Any, bound: float) -> Any:
    if isinstance(values, Tensor):
        return torch.threshold(values, bound, math.nan)
    return where(values > bound, values, math.nan)


def _largest_size(values: Any) -> Any:
    return torch.linalg.vector_norm(values, math.inf) if isinstance(values, Tensor) else abs(values).max()


def _leaves_the_range(values: Any) -> Any:
    return _largest_size(values - (LOWEST + HIGHEST) / 2) > (HIGHEST - LOWEST) / 2
