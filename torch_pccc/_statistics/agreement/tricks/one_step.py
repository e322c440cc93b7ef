"""P-CCC and Brier of one small batch, straight from its rows.

Its sums and their formula take some ninety operations, and on a small batch their number is the whole cost. With all
rows at hand, the covariance needs no sums that can be merged: the labels are simply centred.
"""

import math

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import activated
from torch_pccc._statistics.agreement.estimate import denominator
from torch_pccc._statistics.agreement.options import Options

# On the CPU, the passes over a larger batch cost more than the operations that they save.
_MOST_ON_THE_CPU = 2**12


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch has several rows that all count alike, with real predictions and integer labels."""
    coding, preds, target, weight, _ = batch
    if weight is not None or rules.ignored_code is not None or (preds.is_cpu and batch.size > _MOST_ON_THE_CPU):
        return False
    is_plain = not coding.preds_are_two_columns and coding.target_is_indices == (rules.task == "multiclass")
    return is_plain and preds.is_floating_point() and not target.is_floating_point() and target.numel() > 1


def scores(batch: Batch, rules: Rules, options: Options) -> dict[str, Tensor]:
    """Return the pooled P-CCC and Brier, or NaN if the batch has wrong values."""
    _, preds, target, _, _ = batch if batch.preds.ndim == 2 else batch.flattened()
    rows, multiclass = len(preds), rules.task == "multiclass"
    p = preds.double().softmax(1) if multiclass and rules.from_logits else activated(preds, rules).double()
    if multiclass:
        y = torch.eq(target.long(), torch.arange(p.shape[1], device=p.device), out=torch.empty_like(p))
    else:
        y = target.double()
    r, label_mean = p - y, y.mean(0)

    is_wrong = label_mean.sum() < 1 - 0.5 / rows if multiclass else _leaves_the_range(y)  # a wrong index sets no class
    if not rules.from_logits:
        is_wrong |= _leaves_the_range(p)
    if multiclass and not rules.from_logits:
        is_wrong |= torch.linalg.vector_norm(r.sum(1), math.inf) > SUM_SLACK
    brier = _inner(r, r).div_(rows).masked_fill_(is_wrong, math.nan)
    # Shifting the predictions by one of them makes the covariance of a constant forecast exactly 0.
    removed = _inner(p - p[:1], y - label_mean).mul_(2 / (rows - 1 if options.estimator == "u" else rows))
    return {"pccc": removed.div(denominator(brier, removed)).clamp_(min=-1), "brier": brier}


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return a.reshape(-1).dot(b.reshape(-1))


def _leaves_the_range(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values - (LOWEST + HIGHEST) / 2, math.inf) > (HIGHEST - LOWEST) / 2  # type: ignore[no-any-return]
