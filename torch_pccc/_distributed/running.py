"""The loops that are running in this process, and the one question that a metric asks of them.

The list is shared by all threads, since an update may come from another thread than the batch did.
"""

import threading
from typing import NamedTuple

from torch import Tensor

from torch_pccc._distributed import originals, repeats, units
from torch_pccc._distributed.loop import Loop, Reader
from torch_pccc._input.batch import Batch

# The innermost loop is last. A loop that has ended stays until the next begins, since its rows may yet come.
loops: list[Loop] = []


class Admitted(NamedTuple):
    """The rows of an update that count, with each sample as one row where that matters."""

    batch: Batch
    doubts: dict[str, Tensor | bool]  # by the name of their fault
    surplus: int = 0
    balance: originals.Balance | None = None


def admit(batch: Batch, reader: Reader) -> Admitted:
    """Leave a sampler's repeats out of an update."""
    doubts: dict[str, Tensor | bool] = {}
    surplus, balance = 0, None
    for loop in _concerned():
        layout, in_hand = loop.evidence.layout, loop.ended is None
        kept = repeats.kept(loop, batch, reader) if layout.has_repeats else repeats.Kept(batch.rows)
        if originals.is_wanted(loop):
            balance = originals.balance_of(loop, batch, reader, kept)
        grouping = units.Grouping()
        if in_hand and reader.needs_units and batch.cluster is None:
            grouping = units.grouping(loop, batch, reader)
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


def pass_whole(reader: Reader, rows: int) -> bool:
    """Return whether `admit` would leave an update of this many rows as it is. If so, note the update."""
    if len(every := loops[:]) != 1:
        return not every
    (loop,) = every
    layout = loop.evidence.layout
    if not layout.located or layout.surplus or reader.needs_units or (layout.originals and originals.is_wanted(loop)):
        return False
    if layout.repeats and not (loop.ended is None and repeats.shows_nothing_new(loop, reader, rows)):
        return False
    loop.was_used = True
    return True


def note_use() -> None:
    """Note an update by a metric that counts every row given."""
    for loop in _concerned():
        loop.was_used = True


def note_reading(serial: int) -> None:
    """Stop expecting the rows of ended loops for a metric that has been read."""
    for loop in list(loops):
        if loop.ended is not None:
            loop.finished_with.add(serial)


def _concerned() -> list[Loop]:
    """Return the innermost running loop, preferably one of this thread, or else all that have ended."""
    every = list(loops)
    running = [loop for loop in every if loop.ended is None]
    if len(running) > 1:
        running = [loop for loop in running if loop.thread == threading.get_ident()] or running
    return running[-1:] or every
