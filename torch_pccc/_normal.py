"""Limits and p-values from a standard error."""

import math
from statistics import NormalDist

import torch
from torch import Tensor


def plain_limits(value: Tensor, se: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Return value ± z·se."""
    half = NormalDist().inv_cdf((1 + confidence) / 2) * se
    return value - half, value + half


def bounded_limits(value: Tensor, se: Tensor, confidence: float, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return limits that are symmetric in the logit of the range. On [−1, 1] that is Fisher's z."""
    share, share_se = (value - low) / (high - low), se / (high - low)
    inside = (share > 0) & (share < 1)
    logits = plain_limits(share.logit(), share_se / (share * (1 - share)), confidence)
    # At an end of the range the logit is infinite, and the plain form is all there is.
    lower, upper = (
        torch.where(inside & (se > 0), low + (high - low) * logit.sigmoid(), plain.clamp(low, high))
        for logit, plain in zip(logits, plain_limits(value, se, confidence), strict=True)
    )
    return lower, upper


def p_value(difference: Tensor, se: Tensor) -> Tensor:
    """Return the two-sided p-value against a difference of 0."""
    z = torch.where((difference == 0) & (se == 0), 0, difference / se)
    return torch.erfc(z.abs() / math.sqrt(2))
