"""The pooled sums on the CPU in a handful of operations, for the usual batch: integer labels, no weights, no faults.

Extremes show whether a block is sound. If one is not, the whole batch is left to a way that can count its faults.
"""

import math
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory
from torch_pccc._input.values import as_real
from torch_pccc._state.fields import Fields
from torch_pccc._statistics.agreement.tricks import binary_logits, binary_rows, few_classes, many_classes
from torch_pccc._statistics.agreement.tricks.sound_block import RunningSums


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch is of the usual kind, with each position's classes side by side in memory."""
    coding, preds, target, weight, _ = batch
    if not preds.is_cpu or weight is not None or not preds.is_floating_point() or target.is_floating_point():
        return False
    if coding.preds_are_two_columns or coding.target_is_indices != (rules.task == "multiclass"):
        return False
    is_rows = (preds if preds.ndim == 2 else preds.movedim(1, -1)).is_contiguous()
    return is_rows and not preds.requires_grad and is_real_memory(preds) and is_real_memory(target)


def totals(batch: Batch, rules: Rules, fields: Fields) -> Tensor | None:
    """Return the sums as the flat vector, or None if the batch may have faults."""
    classes, flat, spans = batch.coding.classes, np.zeros(fields.size), fields.spans
    preds = batch.preds if batch.preds.ndim == 2 else batch.preds.movedim(1, -1).view(-1, classes)
    labels = batch.target.ravel()
    way = _way_for(preds, rules.from_logits)
    # The blocks are of even size, since a short last one would cost nearly as much as a whole one.
    blocks = -(-preds.shape[0] // max(1, way.BLOCK // classes))
    pieces = [(preds, labels)] if blocks == 1 else zip(preds.chunk(blocks), labels.chunk(blocks), strict=True)
    sums, count = RunningSums(flat[spans["r"]], flat[spans["y"]]), 0
    for x, given in pieces:
        given = given.long()
        if rules.ignored_code is not None:
            kept = torch.from_numpy(np.flatnonzero(given.numpy() != rules.ignored_code))
            x, given = x.index_select(0, kept), given.index_select(0, kept)
        rows = x.shape[0]
        if rows and (not way.add_block(sums, as_real(x), given, rules.from_logits) or math.isnan(sums.rr)):
            return None
        count += rows
    numbers = {"positions": count, "count": count, "w": count, "ww": count, "rr": sums.rr, "ry": sums.ry}
    for name, number in (numbers | {"yy": sums.y[0] if classes == 1 else count}).items():
        flat[spans[name].start] = number
    return torch.from_numpy(flat)


def _way_for(preds: Tensor, from_logits: bool) -> ModuleType:
    classes = preds.shape[1]
    if classes == 1:
        return binary_logits if binary_logits.fits(preds, from_logits) else binary_rows
    return few_classes if few_classes.fits(classes, from_logits) else many_classes
