"""Keeping an interval honest where a loop shows that an update's rows are not the loader's samples."""

import threading
from typing import NamedTuple

from torch import Tensor

from torch_pccc._distributed.loop import Loop, MetricInfo
from torch_pccc._input.batch import Batch


class Grouping(NamedTuple):
    """How many consecutive rows make one sample, and whether the rows may still not be independent."""

    rows_per_sample: int = 1
    unsure: Tensor | bool = False


def grouping(loop: Loop, batch: Batch, metric: MetricInfo) -> Grouping:
    """Recover the samples of a batch that was flattened batch-first. Any other surplus of rows is a fault."""
    layout, rows, samples = loop.evidence.layout, batch.rows, loop.samples
    if not layout.collates or not samples:
        return Grouping()
    given_before = loop.rows_given.get(metric.serial, 0) if threading.get_ident() == loop.thread else 0
    loop.rows_given[metric.serial] = loop.rows_given.get(metric.serial, 0) + rows
    if rows + given_before <= samples:
        return Grouping()
    if not given_before:
        labels = loop.labels(batch, metric)
        # Logits can have the size of flattened labels by chance.
        could_be_labels = (
            source for source in labels.sources() if source.is_floating_point() <= batch.target.is_floating_point()
        )
        if rows % samples == 0 and any(True for _ in could_be_labels):
            return Grouping(rows // samples, not labels.are_the_batchs_own() and ~labels.in_order())
        if layout.ranks > 1 and rows == layout.ranks * samples:
            # Gathered labels repeat the batch by chance now and then, and stacked views of it always do.
            stacked = labels.repeat_the_batch(layout.ranks) & loop.always_stacked.get(metric.serial, True)
            loop.always_stacked[metric.serial] = stacked
            return Grouping(1, ~labels.hold_the_batch_at(layout.rank, layout.ranks) | (stacked & loop.at_last_batch))
        if layout.ranks > 1 and loop.at_last_batch and rows == layout.real_in_last_round:
            return Grouping()  # gathered, and trimmed of the repeats
    # A step that lags may bring a full batch while the short last one is in hand.
    return Grouping(1, rows + given_before > (layout.batch_size or samples))
