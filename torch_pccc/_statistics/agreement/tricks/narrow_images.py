"""The pooled sums of images with few classes on an accelerator, where the work on each pixel would outweigh the rest.

The residuals are formed in place after the softmax, and are read once: for their mean and variance along each line of
pixels. Those are widened, so the rounding of one line does not pile up on that of the next.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._statistics.agreement.tricks import narrow_logits

# The float32 total inside `softmax` can lose a rounding for each class. Here only their mean is put right.
_MOST_CLASSES = 32
_LEAST_LINE = 32


class Lines(NamedTuple):
    """What is kept of some images. Those of one size can be joined along axis 0."""

    variance: Tensor  # of each class's residuals along each line
    mean: Tensor
    own_mean: Tensor  # of the residuals at the labels
    labels_by_column: Tensor  # (1, classes, pixels of a line)
    marked: Tensor  # (1, 2 or 3): how many pixels have a label that is no class, have NaN, and are ignored


def fits(batch: Batch) -> bool:
    """Whether a batch that `narrow_logits` takes has few classes, and long lines of positions."""
    has_lines = batch.preds.ndim > 2 and batch.preds.shape[-1] >= _LEAST_LINE
    return has_lines and batch.coding.classes <= _MOST_CLASSES


def block_limit(batch: Batch) -> int:
    """Return how many elements `block_sums` takes at a time. Its chunks hold whole images."""
    return narrow_logits.block_limit(batch) if batch.size // batch.rows <= narrow_logits.CHUNK else narrow_logits.CHUNK


def block_sums(block: Batch, rules: Rules) -> dict[str, Tensor]:
    """Return the sums of some images."""
    return sums_of_lines(lines_of(block, rules), rules)


def lines_of(block: Batch, rules: Rules) -> Lines:
    """Do all the work on pixels. One that is ignored is made a perfect forecast of the class that stands in for it."""
    classes, given, line = block.coding.classes, block.target.long(), block.preds.shape[-1]
    code, label = rules.ignored_code, given.clamp(0, classes - 1)
    marks = label.new_empty(2 if code is None else 3, *label.shape, dtype=torch.bool)
    torch.ne(label, given, out=marks[0])
    is_ignored = None if code is None else torch.eq(given, code, out=marks[2])
    own = torch.empty_like(marks[0], dtype=torch.float32)
    # The cap is −∞ for an ignored pixel, whatever it holds, and elsewhere NaN, which `fmin` passes over.
    cap = None if is_ignored is None else torch.mul(is_ignored, -math.inf, out=torch.empty_like(own))

    images, found = max(1, narrow_logits.CHUNK * block.rows // block.size), []
    for rows in (slice(start, start + images) for start in range(0, block.rows, images)):
        if is_ignored is None or cap is None:
            logits = block.preds[rows].float()
        else:
            logits = torch.fmin(block.preds[rows], cap[rows])
            logits[:, _stand_in(rules, classes)].masked_fill_(is_ignored[rows, 0], 0)
        found.append(_read(logits, label[rows], own[rows]))
    variances, means = zip(*found, strict=True)
    variance, mean = found[0] if len(found) == 1 else torch.cat([*variances, *means]).chunk(2)
    torch.ne(own, own, out=marks[1])
    # Each column of pixels has counts of its own, so that neighbouring additions do not wait for each other.
    by_column = own.new_zeros(classes, line).scatter_(0, label.reshape(-1, line), 1, reduce="add")
    own_mean = torch.var_mean(own, -1, correction=0)[1]  # unlike a sum, this mean of equal numbers is exact
    return Lines(variance, mean, own_mean, by_column[None], marks.flatten(1).sum(1)[None])


def sums_of_lines(lines: Lines, rules: Rules) -> dict[str, Tensor]:
    """Add up the lines, and take the ignored pixels out of the count of the class that stood in for them."""
    variance, mean, own_mean, by_column, marked = lines
    (_, classes, line), (wrong, nans, *ignored) = by_column.shape, marked[0] if len(marked) == 1 else marked.sum(0)
    of_labels, of_residuals = (mean.new_empty(classes + extra, dtype=torch.float64) for extra in (1, 2))
    y, count = of_labels[:-1], of_labels[-1]
    r, ry, rr = of_residuals[:-2], of_residuals[-2], of_residuals[-1]
    _sum_into(y, by_column.mT)
    if ignored:
        stand_in = _stand_in(rules, classes)
        y[stand_in].sub_(ignored[0])
        wrong = wrong if stand_in == rules.ignored_code else wrong - ignored[0]
    _sum_into(count, y)
    _sum_into(r, mean.movedim(1, -1))
    _sum_into(ry, own_mean)
    _sum_into(rr, variance.addcmul(mean, mean))
    of_residuals *= line
    # A softmax that lost its tail sums to 1 + δ, and the mean δ shows in Σr. That adds δ·(r + y) to r, δ·(r·y + 1) to
    # r·y, and 2δ·(r·r + r·y) to r·r.
    excess = r.sum().div_(count.clamp(min=1))
    rr.addcmul_(excess, rr + ry, value=-2)
    of_residuals[:-1].addcmul_(excess, of_residuals[:-1] + of_labels, value=-1)
    sums = {"faults": faults.of_counts({"target": wrong, "nan": nans}, y), "rr": rr, "ry": ry, "r": r, "y": y}
    return sums | dict.fromkeys(("positions", "count", "w", "ww", "yy"), count)


def _stand_in(rules: Rules, classes: int) -> int:
    """Return the class that the label of an ignored pixel is clamped to."""
    return min(max(rules.ignored_code or 0, 0), classes - 1)


def _read(logits: Tensor, label: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's variance and mean along each line, and write each pixel's residual at its label to `own`."""
    axis = narrow_logits.class_axis_in_memory(logits)
    r = logits.movedim(1, axis).softmax(axis).movedim(axis, 1).scatter_(1, label, -1, reduce="add")
    torch.gather(r, 1, label, out=own)
    return torch.var_mean(r, -1, correction=0)


def _sum_into(total: Tensor, values: Tensor) -> None:
    """Sum over the leading axes that `total` lacks, in its precision."""
    torch.sum(values, list(range(values.ndim - total.ndim)), dtype=total.dtype, out=total)
