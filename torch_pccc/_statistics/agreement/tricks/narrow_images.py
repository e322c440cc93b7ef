"""The pooled sums of images with few classes on an accelerator, where the work on each pixel would outweigh the rest.

The residuals are formed in place after the softmax, and are read once: for their mean and variance along each line of
pixels. Those are widened, so the rounding of one line does not pile up on that of the next.
"""

import math

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._statistics.agreement.tricks import narrow_logits

# The float32 total inside `softmax` can lose a rounding for each class. Here only their mean is put right.
_MOST_CLASSES = 32
_LEAST_LINE = 32


def fits(batch: Batch) -> bool:
    """Whether a batch that `narrow_logits` takes has few classes, and long lines of positions."""
    has_lines = batch.preds.ndim > 2 and batch.preds.shape[-1] >= _LEAST_LINE
    return has_lines and batch.coding.classes <= _MOST_CLASSES


def block_limit(batch: Batch) -> int:
    """Return how many elements `block_sums` takes at a time. Its chunks hold whole images."""
    return narrow_logits.block_limit(batch) if batch.size // batch.rows <= narrow_logits.CHUNK else narrow_logits.CHUNK


def block_sums(block: Batch, rules: Rules) -> dict[str, Tensor]:
    """An ignored pixel is made a perfect forecast of one class, and then taken out of that class's count."""
    classes, given, line = block.coding.classes, block.target.long(), block.preds.shape[-1]
    code, label = rules.ignored_code, given.clamp(0, classes - 1)
    stand_in = 0 if code is None else min(max(code, 0), classes - 1)  # the label that an ignored pixel now has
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
            logits[:, stand_in].masked_fill_(is_ignored[rows, 0], 0)
        found.append(_read(logits, label[rows], own[rows]))
    variances, means = zip(*found, strict=True)
    variance, mean = found[0] if len(found) == 1 else torch.cat([*variances, *means]).chunk(2)
    torch.ne(own, own, out=marks[1])
    wrong, nans, *ignored = marks.flatten(1).sum(1)

    # Each column of pixels has counts of its own, so that neighbouring additions do not wait for each other.
    by_column = own.new_zeros(classes, line).scatter_(0, label.reshape(-1, line), 1, reduce="add")
    of_labels, of_residuals = (own.new_empty(classes + extra, dtype=torch.float64) for extra in (1, 2))
    y, count = of_labels[:-1], of_labels[-1]
    r, ry, rr = of_residuals[:-2], of_residuals[-2], of_residuals[-1]
    _sum_into(y, by_column.T)
    if ignored:
        y[stand_in].sub_(ignored[0])
        wrong = wrong if stand_in == code else wrong - ignored[0]
    _sum_into(count, y)
    _sum_into(r, mean.movedim(1, -1))
    _sum_into(ry, torch.var_mean(own, -1, correction=0)[1])  # unlike a sum, this mean of equal numbers is exact
    _sum_into(rr, variance.addcmul_(mean, mean))
    of_residuals *= line
    # A softmax that lost its tail sums to 1 + δ, and the mean δ shows in Σr. That adds δ·(r + y) to r, δ·(r·y + 1) to
    # r·y, and 2δ·(r·r + r·y) to r·r.
    excess = r.sum().div_(count.clamp(min=1))
    rr.addcmul_(excess, rr + ry, value=-2)
    of_residuals[:-1].addcmul_(excess, of_residuals[:-1] + of_labels, value=-1)
    sums = {"faults": faults.of_counts({"target": wrong, "nan": nans}, y), "rr": rr, "ry": ry, "r": r, "y": y}
    return sums | dict.fromkeys(("positions", "count", "w", "ww", "yy"), count)


def _read(logits: Tensor, label: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's variance and mean along each line, and write each pixel's residual at its label to `own`."""
    axis = narrow_logits.class_axis_in_memory(logits)
    r = logits.movedim(1, axis).softmax(axis).movedim(axis, 1).scatter_(1, label, -1, reduce="add")
    torch.gather(r, 1, label, out=own)
    return torch.var_mean(r, -1, correction=0)


def _sum_into(total: Tensor, values: Tensor) -> None:
    """Sum over the leading axes that `total` lacks, in its precision."""
    torch.sum(values, list(range(values.ndim - total.ndim)), dtype=total.dtype, out=total)
