"""The record of a paired comparison."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pccc import _normal, _text
from torch_pccc._plain import Plain


@dataclass(frozen=True, eq=False)
class Difference(Plain):
    """One statistic of model a minus that of model b, on the same rows.

    Attributes:
        difference: a − b.
        se: Its standard error, which allows for the pairing.
        low: The lower confidence limit.
        high: The upper confidence limit.
        p_value: Two-sided, against a difference of 0.
    """

    difference: Tensor
    se: Tensor
    low: Tensor
    high: Tensor
    p_value: Tensor


def tested(difference: Tensor, se: Tensor, confidence: float) -> Difference:
    """Add the limits and the p-value."""
    se = torch.where(difference.isnan(), math.nan, se.reshape(difference.shape))
    return Difference(
        difference, se, *_normal.plain_limits(difference, se, confidence), _normal.p_value(difference, se)
    )


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Model a minus model b.

    Attributes:
        pccc: Above 0 where a is better.
        brier: Below 0 where a is better.
        auc: Above 0 where a is better. None unless the task is binary and the labels are hard.
    """

    pccc: Difference
    brier: Difference
    auc: Difference | None = None

    def __repr__(self) -> str:
        found = {name: vars(value) for name, value in vars(self).items() if value is not None}
        if self.pccc.difference.ndim:
            return "\n\n".join(f"{name}\n{_text.by_class(c, len(self.pccc.se))}" for name, c in found.items())
        return _text.table(["a − b", *found["pccc"]], ([name, *c.values()] for name, c in found.items()))
