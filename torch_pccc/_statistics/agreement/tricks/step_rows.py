"""The rows of one small batch as probabilities, label vectors and weights, read and checked in few operations.

On the CPU they are NumPy arrays, whose calls are far cheaper.
"""

import functools
import math
import operator
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK, is_squarable
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import as_real
from torch_pccc._state.arithmetic import for_formulas, library, nan_unless_above, where

_JUST_BELOW_ZERO = -sys.float_info.min  # a number nearer to 0 would be lost under `torch.set_flush_denormal`


class Rows(NamedTuple):
    """A batch in float64."""

    p_y: Any  # (2, rows, classes), so that one operation can serve both
    heaviest: Any  # (2, 1, classes): a row of `p_y` with the most weight
    shares: Any  # of the weight: one column, or one for each label if theirs differ; None if each row counts once
    is_sound: Any  # None if there is no fault, or if any has made NaN of the shares or of a whole row


def rows_of(batch: Batch, rules: Rules) -> Rows:
    """Read a batch with real predictions for each class and no positions."""
    has_indices = batch.coding.target_is_indices
    labels = for_formulas(as_real(batch.target) if batch.target.is_floating_point() else batch.target.long())
    preds = _second_column(batch.preds.double(), rules) if batch.coding.preds_are_two_columns else batch.preds
    p_y = _stacked(preds, labels, has_indices, rules)
    only_indices_can_be_wrong = has_indices and rules.from_logits  # and such an index sets no class
    if batch.weight is None and rules.ignored_code is None:
        is_sound = p_y[1].sum() == len(labels) if only_indices_can_be_wrong else _are_probabilities(p_y, rules)
        return Rows(p_y, p_y[:, :1], None, None if is_sound is np.True_ else is_sound)

    w, is_counted = _weights(batch.weight, labels, rules)
    p_y, heaviest = _filled(p_y, w, is_counted)
    checks = [] if only_indices_can_be_wrong else [_are_probabilities(p_y, rules)]
    if w.itemsize == 8:  # the square of a narrower number always fits
        checks.append(is_squarable((w * w).sum()))
    if batch.weight is not None and w.shape[1] > 1:  # or a wrong weight would spoil only its own label
        checks += [w.min() >= 0, w.max() < math.inf]
    if only_indices_can_be_wrong:
        w = w / p_y[1].sum(1)[:, None]
    if checks:  # a fault leaves no weight to share
        arrays = library(w)
        w = arrays.multiply(w, functools.reduce(operator.and_, checks), out=arrays.empty_like(w, dtype=arrays.float64))
    if batch.weight is not None:
        w = nan_unless_above(w, _JUST_BELOW_ZERO)
    return Rows(p_y, heaviest, w / w.sum(0), None)


def _second_column(both: Tensor, rules: Rules) -> Tensor:
    """Return the event's logit or probability, which is NaN where the first column does not fit it."""
    first, second = both[:, :1], both[:, 1:]
    if rules.from_logits:
        return second - first
    misfits = ((first + second - 1).abs() > SUM_SLACK) | (first < LOWEST) | (first > HIGHEST)
    return second.masked_fill(misfits, math.nan)


def _stacked(preds: Tensor, labels: Any, has_indices: bool, rules: Rules) -> Any:
    rows, classes = preds.shape
    p_y: Any
    if isinstance(labels, Tensor):
        p_y = preds.new_empty(2, rows, classes, dtype=torch.float64)
        _probabilities(preds, rules, out=p_y[0])
    else:  # NumPy is slow on short runs of adjacent numbers, so those of one class lie together
        p_y = np.empty((2, classes, rows)).swapaxes(1, 2)
        p_y[0] = _probabilities(preds, rules).numpy()
    if not has_indices:
        p_y[1] = labels
    elif isinstance(labels, Tensor):
        torch.eq(labels, torch.arange(classes, device=labels.device), out=p_y[1])
    else:
        p_y[1] = (np.arange(classes)[:, None] == labels.T).T
    return p_y


def _probabilities(preds: Tensor, rules: Rules, out: Tensor | None = None) -> Tensor:
    if not rules.from_logits:
        return preds.double() if out is None else out.copy_(preds)
    logits = preds.double()
    return torch.softmax(logits, 1, out=out) if rules.task == "multiclass" else torch.sigmoid(logits, out=out)


def _weights(weight: Tensor | None, labels: Any, rules: Rules) -> tuple[Any, Any]:
    """Return weights that are 0 for what does not count, and a mask of the rest."""
    is_kept: Any = None if rules.ignored_code is None else labels != rules.ignored_code
    if is_kept is not None and rules.task == "multiclass" and labels.shape[1] > 1:
        is_kept = is_kept.any(1)[:, None]
    if weight is None:
        return is_kept.view(library(is_kept).uint8), is_kept
    w = for_formulas(as_real(weight))
    w = w if is_kept is None else where(is_kept, w, 0)
    return w, w != 0


def _filled(p_y: Any, w: Any, is_counted: Any) -> tuple[Any, Any]:
    """Replace what does not count, which may hold anything, by values that pass. Return the heaviest row too."""
    if w.shape[1] == 1:
        heaviest = p_y[:, w.argmax(0)]
        return where(is_counted, p_y, heaviest), heaviest
    p_y, rows = where(is_counted, p_y, 0), w.argmax(0)[None, None]
    return p_y, p_y.gather(1, rows.expand(2, 1, -1)) if isinstance(p_y, Tensor) else np.take_along_axis(p_y, rows, 1)


def _are_probabilities(p_y: Any, rules: Rules) -> Any:
    are_in_range = _lie_within(p_y, LOWEST, HIGHEST)
    if rules.task != "multiclass":
        return are_in_range
    return are_in_range & _lie_within(p_y.sum(2), 1 - SUM_SLACK, 1 + SUM_SLACK)


def _lie_within(values: Any, low: float, high: float) -> Any:
    """NaN does not. PyTorch takes the way with fewer launches, and NumPy that with no temporary."""
    if isinstance(values, Tensor):
        return torch.linalg.vector_norm(values - (low + high) / 2, math.inf) <= (high - low) / 2
    return (values.min() >= low) & (values.max() <= high)
