"""Wrong values: what counts as one, and what the user is told.

`update` may not read from the device, so it only counts them. The counts lead every state and merge by
addition like the rest of it, which is why all ranks come to the same verdict.
"""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._arrays import Array

# Real files and bf16 miss [0, 1] and a row sum of 1 by about this much.
LOWEST, HIGHEST = -1e-3, 1 + 1e-3
SUM_SLACK = 0.05


class Faults(NamedTuple):
    """How many of each kind were seen."""

    preds: Array
    target: Array
    sample_weight: Array
    nan: Array
    padding: Array


FAULTS = len(Faults._fields)
PADDING = Faults._fields.index("padding")


def screen(weight: Tensor | None, ignored: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return which entries count (None for all), and which have a weight that is not allowed."""
    kept = None if ignored is None else ~ignored
    if weight is None:
        return kept, None
    positive = (weight > 0) & (weight < math.inf)
    wrong = ~positive & (weight != 0)
    return (positive, wrong) if kept is None else (positive & kept, wrong & kept)


def improbable(values: Tensor) -> Tensor:
    """Mark what is too far outside [0, 1] to be a probability. NaN is not marked."""
    return (values < LOWEST) | (values > HIGHEST)


def count(preds: Tensor | None, target: Tensor, weight: Tensor | None, nan: Tensor) -> Tensor:
    """Turn masks into the counts that lead a state."""
    zero = nan.new_zeros((), dtype=torch.int64)
    return torch.stack([zero if mask is None else mask.sum() for mask in (preds, target, weight, nan, None)]).double()


def report(counts: Array, preds_rule: str, target_rule: str, preds_name: str = "preds") -> bool:
    """Raise on wrong values. Return whether predictions were NaN, after one warning."""
    if not any(found := counts.tolist()):
        return False
    faults = Faults(*map(int, found))
    target_rule += " A missing label (NaN) needs a `sample_weight` of 0, or filling with `ignore_index`."
    rules = {preds_name: preds_rule, "target": target_rule, "sample_weight": "Weights must be finite and >= 0."}
    problems = [
        f"`{name}` has {number} invalid {'entry' if number == 1 else 'entries'}. {rule}"
        for (name, rule), number in zip(rules.items(), faults, strict=False)
        if number
    ]
    if faults.padding:
        problems.append(
            f"The distributed sampler repeats rows to even out the ranks, and in {faults.padding} update(s) "
            "the repeats could not be located, so they would count twice. Call `update` within each step "
            "on the whole batch in the loader's order, and mask rows with `ignore_index` or a "
            "`sample_weight` of 0 instead of filtering them. Use the loader's stock sampler and batch "
            "sampler, one loader at a time. Or pass `drop_padding=False` to count every row given."
        )
    if problems:
        raise ValueError(" ".join(problems))
    warnings.warn(f"`{preds_name}` has {faults.nan} NaN prediction(s), so the result is NaN.", stacklevel=4)
    return True


def check_weight_scale(squared_weight: float) -> None:
    """Refuse weights whose squares left the range of float64."""
    if not 1e-290 < squared_weight < 1e290:
        raise ValueError("`sample_weight` is too large or small to square in float64. Scale it towards 1.")
