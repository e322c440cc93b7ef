"""The pooled sums of multiclass logits on an accelerator, where a large batch costs what its memory traffic does.

A block is widened to float32, goes through the softmax, and is read twice more: along its classes, and across them.
Everything else is done once, on a few numbers for each position.
"""

import math

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import blocks
from torch_pccc._input.rules import Rules
from torch_pccc._state.scatter import sums_by_index
from torch_pccc._statistics.agreement.tricks.in_place import LEAST_IN_FLOAT32, may_sum_in_float32

# Either limit keeps the largest temporary at 256 MiB.
CHUNK, _POSITIONS = 2**26, 2**24


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch is large narrow logits with integer class indices, on an accelerator."""
    has_indices = batch.coding.target_is_indices and not batch.target.is_floating_point()
    is_narrow = may_sum_in_float32(batch, rules) and batch.preds.itemsize > 1 and batch.size >= LEAST_IN_FLOAT32
    return not batch.preds.is_cpu and has_indices and is_narrow


def block_limit(batch: Batch) -> int:
    """Return how many elements `block_sums` takes at a time."""
    return _POSITIONS * batch.coding.classes


def block_sums(block: Batch, rules: Rules) -> dict[str, Tensor]:
    """With the labelled entry set aside, r is p everywhere else, and −miss there, where miss = 1 − p(label)."""
    classes, given = block.coding.classes, block.target.long()
    label, blanks = given.clamp(0, classes - 1), None
    is_wrong = label != given
    if rules.ignored_code is not None:
        is_ignored = given == rules.ignored_code
        is_wrong = _and_not(is_wrong, is_ignored)
        blanks = torch.zeros_like(label, dtype=torch.float32).masked_fill_(is_ignored, math.nan)

    # The blanks travel in the place of weights, so that they are cut into the same chunks.
    chunks = [_read(chunk) for chunk in blocks(block._replace(target=label, weight=blanks), CHUNK)]
    own, mean, variance, by_class = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
    # The float32 total inside `softmax` loses the tail of a large vocabulary, and this one does not.
    total = own.add_(mean, alpha=classes)
    # These are |r|² and the miss, each divided by the number of classes. Their sums are multiplied back.
    squares_per_class = variance.addcmul_(mean, mean, value=classes + 1).div_(total).div_(total)
    miss_per_class = mean.div_(total)

    is_nan, count = total.isnan(), total.new_full((), len(total), dtype=torch.float64)
    if blanks is not None:
        is_nan, count = _and_not(is_nan, is_ignored.reshape(-1)), count.sub_(is_ignored.sum())
        label = label.masked_fill_(is_ignored, classes)  # an index of their own, which is then dropped
    by_label = total.new_ones(2, len(total), dtype=torch.float64)
    by_label[1] = miss_per_class
    y, missed = sums_by_index(label.reshape(-1), by_label, classes + 1)[:, :classes]
    missed, others = missed * classes, by_class.sum(0, dtype=torch.float64)
    all_missed = missed.sum()
    # The other entries were not divided by their total. What they hold in all must still equal the misses.
    rescaling = all_missed.div(others.sum()).nan_to_num_(nan=1, posinf=1)
    return dict.fromkeys(("positions", "count", "w", "ww", "yy"), count) | {
        "faults": faults.counted({"target": is_wrong, "nan": is_nan}, total),
        "rr": squares_per_class.nansum(dtype=torch.float64) * classes,
        "ry": -all_missed,
        "r": others * rescaling - missed,
        "y": y,
    }


def class_axis_in_memory(logits: Tensor) -> int:
    """Return where to move the classes for the softmax, which would copy them out of the last place in memory."""
    return logits.ndim - 1 if logits.stride(1) == 1 else 1


def _and_not(a: Tensor, b: Tensor) -> Tensor:
    return a > b  # one launch, where `a & ~b` takes two


def _read(chunk: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each position's p(label), the mean and variance of its entries without that, and each class's sum.

    Adding a blank makes an ignored position NaN whatever it holds, in the same pass that widens the logits.
    """
    _, logits, label, blanks, _ = chunk
    axis = class_axis_in_memory(logits)
    logits, label = logits.movedim(1, axis), label.movedim(1, axis)
    others = (logits.float() if blanks is None else logits + blanks.movedim(1, axis)).softmax(axis)
    own = others.gather(axis, label)
    variance, mean = torch.var_mean(others.scatter_(axis, label, 0), axis, correction=0)
    by_class = others.nansum([other for other in range(others.ndim) if other != axis])
    return own.reshape(-1), mean.reshape(-1), variance.reshape(-1), by_class[None]
