"""Letting the ranks confirm that the rows which were dropped by position were the repeats.

A few labels can be in order by chance after a step has reordered its batch. But each repeat has an original among some
rank's first samples, and a model gives both the same prediction. So the checksums of the originals, less those of the
dropped rows, add up to 0 over the ranks. They are asked only where the labels proved nothing.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc._distributed.loop import Loop, MetricInfo
from torch_pccc._distributed.repeats import Kept
from torch_pccc._input.batch import Batch

# The same sample's predictions differ this much, relatively, between batches of different shapes.
_SINGLE_PRECISION_NOISE, _HALF_PRECISION_NOISE = 1e-4, 2e-2


class Balance(NamedTuple):
    """One rank's side of the comparison. Any field may be a tensor that waits on the device."""

    unproven: Any = 0  # how many drops need confirming
    unmatched_samples: Any = 0  # originals less repeats; over all of a sampler's ranks, 0
    checksum: Any = 0
    slack: Any = 0


def needs_checksum(loop: Loop) -> bool:
    """Whether the batch in hand may hold originals or repeats."""
    layout = loop.evidence.layout
    return (
        bool(layout.originals or layout.repeats) and loop.end_serial is None and (not loop.index or loop.at_last_batch)
    )


def balance_of(loop: Loop, batch: Batch, metric: MetricInfo, kept: Kept) -> Balance | None:
    """Note the originals in a first batch. With the last batch, return them less the rows that are dropped."""
    layout, rows_per_sample = loop.evidence.layout, batch.rows // max(1, loop.samples)
    if not loop.index and layout.originals and metric.serial not in loop.originals:
        rows = min(batch.rows, layout.originals * rows_per_sample)
        loop.originals[metric.serial], _ = _checksum(batch, 0, rows, metric)
    if not loop.at_last_batch or metric.serial in loop.balanced:
        return None
    loop.balanced.add(metric.serial)
    dropped, slack = _checksum(batch, kept.rows, batch.rows, metric)
    originals = loop.originals.get(metric.serial, 0)
    return Balance(kept.unproven, layout.originals - layout.repeats, originals - dropped, slack)


def summed(balances: Iterable[Balance]) -> Balance:
    """Read the balances of several loops from the device, and add them up."""
    return Balance(*(sum(map(float, column)) for column in zip(*balances, strict=True)))


def checksums_disagree(balances: Balance) -> bool:
    """Whether some rank may have dropped a real row, given a column of each field with an entry for every rank."""
    unproven, unmatched_samples, checksum, slack = map(np.sum, balances)
    # Where the counts do not match, the originals are unknown or on ranks outside this group.
    return bool(unproven and not unmatched_samples and abs(checksum) > slack)


def _checksum(batch: Batch, start: int, end: int, metric: MetricInfo) -> tuple[Tensor, Tensor]:
    """Return the checksum of some rows, and how far it may be off. Tokens that do not count are left out."""
    _, preds, target, weight, _ = batch.detached().narrow(0, start, end - start)
    is_real = preds.is_floating_point()
    preds, target = preds.float().nan_to_num(0, 0, 0), target.double().nan_to_num(0, 0, 0)
    noise = _noise(preds) if is_real else _SINGLE_PRECISION_NOISE
    if (ignored := metric.rules.ignored_code) is not None:
        preds, target = preds * (target != ignored), target * (target != ignored)
    if weight is not None:
        preds, target = preds * (weight != 0), target * (weight != 0)
    axes = [0, *range(2, preds.ndim)]
    by_class = torch.linspace(1, 2, preds.shape[1], dtype=torch.float64, device=preds.device)
    total, size = ((values.sum(axes) * by_class).sum() for values in (preds, preds.abs()))
    return total + target.sum(), noise * size


def _noise(preds: Tensor) -> Tensor | float:
    """A half-precision model's predictions often come as float32: widened by the user, or by autocast's softmax."""
    kind = preds.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return _HALF_PRECISION_NOISE
    were_half = (preds.bfloat16().float() == preds).all() | (preds.half().float() == preds).all()
    return _SINGLE_PRECISION_NOISE + were_half * (_HALF_PRECISION_NOISE - _SINGLE_PRECISION_NOISE)
