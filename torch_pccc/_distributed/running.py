"""The current and the just-ended loops of this process, and what metrics ask and tell them.

The list is shared by all threads, since an update may come from another thread than the batch did.
"""

import threading
from typing import NamedTuple

from torch import Tensor

from torch_pccc._distributed import originals, repeats, units
from torch_pccc._distributed.loop import Loop, MetricInfo
from torch_pccc._input.batch import Batch

# The innermost loop is last. A loop that has ended stays until the next begins, since its rows may yet come.
loops: list[Loop] = []


class Admitted(NamedTuple):
    """The rows of an update that count, with each sample as one row where that matters."""

    batch: Batch
    doubts: dict[str, Tensor | bool]  # by the name of their fault
    surplus: int = 0
    balance: originals.Balance | None = None


def admit(batch: Batch, metric: MetricInfo) -> Admitted:
    """Leave a sampler's repeats out of an update."""
    doubts: dict[str, Tensor | bool] = {}
    surplus, balance = 0, None
    for loop in _loops_for_update():
        layout, in_hand = loop.evidence.confirmed_layout(), loop.end_serial is None
        kept = repeats.kept(loop, batch, metric) if layout.has_repeats else repeats.Kept(batch.rows)
        if originals.needs_checksum(loop):
            balance = originals.balance_of(loop, batch, metric, kept)
        grouping = units.Grouping()
        if in_hand and metric.needs_units and batch.cluster is None:
            grouping = units.grouping(loop, batch, metric)
        if in_hand:
            loop.was_used, surplus = True, layout.surplus
        if kept.rows < batch.rows:
            batch = batch.narrow(0, 0, kept.rows)
        if grouping.rows_per_sample > 1 and batch.rows:
            batch = batch.grouped(batch.rows // grouping.rows_per_sample)
        for fault, unsure in (("padding", kept.unsure), ("units", grouping.unsure)):
            if unsure is not False:
                doubts[fault] = unsure | doubts.get(fault, False)
    return Admitted(batch, doubts, surplus, balance)


def try_admit_unchanged(metric: MetricInfo, rows: int) -> bool:
    """Return whether `admit` would leave an update of this many rows as it is. If so, note the update."""
    if len(every := loops[:]) != 1:
        return not every
    (loop,) = every
    if metric.serial in loop.finished_with:  # the loop has ended, and the metric has been read since
        return True
    layout = loop.evidence.confirmed_layout()
    if (
        not layout.located
        or layout.surplus
        or metric.needs_units
        or (layout.originals and originals.needs_checksum(loop))
    ):
        return False
    if layout.repeats and not (loop.end_serial is None and repeats.try_skip_observation(loop, metric, rows)):
        return False
    loop.was_used = True
    return True


def note_use() -> None:
    """Note an update by a metric that counts every row given."""
    for loop in _loops_for_update() if loops else ():
        loop.was_used = True


def note_reported(serial: int) -> None:
    """Stop expecting the rows of ended loops for a metric that has been read."""
    for loop in list(loops):
        if loop.end_serial is not None:
            loop.finished_with.add(serial)


def _loops_for_update() -> list[Loop]:
    """Return the innermost running loop, preferably one of this thread, or else all that have ended."""
    every = list(loops)
    running = [loop for loop in every if loop.end_serial is None]
    if len(running) > 1:
        running = [loop for loop in running if loop.thread == threading.get_ident()] or running
    return running[-1:] or every
