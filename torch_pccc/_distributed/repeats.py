"""Which rows of an update count, on a rank whose sampler has a repeat.

| When the update comes | What happens |
|---|---|
| Before the last batch | Every row counts, and `_observe` notes how the step treats its batch |
| With a last batch that was shortened | Every row counts, since the repeat never reached the step |
| With a last batch that has the repeat | `_kept_of_last_batch` drops it by position, or doubts that it can |
| After the loop | `_kept_after_the_end` decides whether the rows are the loop's at all |
"""

import threading
from typing import NamedTuple

from torch import Tensor

from torch_pccc._distributed.evidence import Habit
from torch_pccc._distributed.labels_in_batch import GivenLabels
from torch_pccc._distributed.loop import Loop, MetricInfo
from torch_pccc._input.batch import Batch

_FIRST_LOOKS, _SPACED_LOOKS = 4, 36


class Kept(NamedTuple):
    """How many of an update's first rows count. A tensor is an answer that waits on the device."""

    rows: int
    unsure: Tensor | bool = False  # whether that may be wrong, which is a fault
    unproven: Tensor | bool = False  # whether the labels cannot confirm it, so that the other ranks must


def kept(loop: Loop, batch: Batch, metric: MetricInfo) -> Kept:
    """Return which rows of an update count."""
    if loop.end_serial is not None:
        return _kept_after_the_end(loop, batch, metric) if batch.rows else Kept(0)
    previous = loop.last_update.get(metric.serial)
    loop.last_update[metric.serial] = loop.index
    if not loop.evidence.layout.located:
        return Kept(batch.rows, unsure=True)
    habit = loop.evidence.habits[metric.serial]
    if not loop.at_last_batch:
        _observe(loop, batch, metric, habit, is_second_update=previous == loop.index)
    elif batch.rows and not loop.evidence.shortened:
        return _kept_of_last_batch(loop, batch, metric, habit, previous)
    return Kept(batch.rows)


def try_skip_observation(loop: Loop, metric: MetricInfo, rows: int) -> bool:
    """Return whether `kept` would keep all rows of an update and learn nothing from it. If so, note the update."""
    layout, index = loop.evidence.layout, loop.index
    follows_on = loop.last_update.get(metric.serial) == index - 1 and loop.thread == threading.get_ident()
    if not follows_on or rows != layout.batch_size or loop.at_last_batch or _is_watched(loop):
        return False
    loop.last_update[metric.serial] = index
    return True


def _is_watched(loop: Loop) -> bool:
    """Whether to inspect this batch. The first few are, and others all along, since data may be sorted by label."""
    spacing = -(-(loop.evidence.layout.batches or 1) // _SPACED_LOOKS)
    return loop.index < _FIRST_LOOKS or loop.index % spacing == 0


def _observe(loop: Loop, batch: Batch, metric: MetricInfo, habit: Habit, is_second_update: bool) -> None:
    layout, samples = loop.evidence.layout, loop.samples
    habit.splits |= is_second_update
    habit.flattens |= batch.rows > samples
    habit.last_rows = batch.rows
    if threading.get_ident() != loop.thread:
        loop.evidence.comes_late = True
    elif batch.rows % samples or not batch.rows:
        habit.misplaces = True
    elif _is_watched(loop) and layout.collates:
        habit.look(loop.labels(batch, metric), loop.labels(batch, metric, earlier=True), layout)


def _kept_of_last_batch(loop: Loop, batch: Batch, metric: MetricInfo, habit: Habit, previous: int | None) -> Kept:
    """`previous` is the index of the batch that was in hand at this metric's update before this one."""
    evidence, rows, samples, origin = loop.evidence, batch.rows, loop.samples, loop.origin(batch)
    if habit.is_gathered:  # the program itself must have trimmed the repeats, as `gather_for_metrics` does
        return Kept(rows, unsure=rows != evidence.layout.real_in_last_round)
    if origin == "earlier":
        return Kept(rows)
    if origin is None and threading.get_ident() != loop.thread:  # there is no telling which batch it is from
        return Kept(rows, unsure=True)

    labels = loop.labels(batch, metric)
    exceeds_the_batch = origin is None and rows > samples and not any(True for _ in labels.sources())
    only_others_read_this_loop = previous is None and len(loop.last_update) > 1
    if exceeds_the_batch and only_others_read_this_loop and not loop.is_as_long_as(batch):
        return Kept(rows)

    if evidence.layout.repeats == samples:
        if origin is None:
            loop.skipped_blindly.add(metric.serial)
        may_hold_earlier_batches = loop.index > 0 and (previous is None or previous < loop.index - 1)
        return Kept(0, unsure=exceeds_the_batch and (may_hold_earlier_batches or evidence.gathers))

    habit.flattens |= rows > samples
    if rows % samples or evidence.misplaces(habit):
        return Kept(rows, unsure=True)
    return _by_position(loop, labels, loop.labels(batch, metric, earlier=True), habit, previous == loop.index)


def _by_position(loop: Loop, labels: GivenLabels, earlier: GivenLabels, habit: Habit, is_second_update: bool) -> Kept:
    """Drop the last samples' rows, and let the labels say whether those are the repeats."""
    rows, repeats = len(labels.target), loop.evidence.layout.repeats
    real_rows = rows - rows // loop.samples * repeats
    if labels.are_the_batchs_own():
        return Kept(real_rows)
    if habit.derives_labels and not habit.flattens and not habit.splits:  # they are not expected to match
        return Kept(real_rows, unproven=not habit.is_known_to_keep_order)

    in_order = labels.in_order()
    unproven = False if habit.is_known_to_keep_order else ~(in_order & labels.set_apart_the_last(repeats))
    if rows > loop.samples or habit.splits or is_second_update:
        # Rows that are not one for each sample can be located only if they are the batch's labels in order.
        return Kept(real_rows, unsure=~in_order, unproven=unproven)
    # Other labels may be computed ones, which is fine. The batch's own in another order, or the last batch's, are not.
    return Kept(real_rows, unsure=(labels.reordered() | earlier.in_order()) & ~in_order, unproven=unproven)


def _kept_after_the_end(loop: Loop, batch: Batch, metric: MetricInfo) -> Kept:
    evidence, rows, origin = loop.evidence, batch.rows, loop.origin(batch)
    if metric.serial in loop.finished_with:
        return Kept(rows)
    of_the_loop = origin is not None or _seems_of_the_loop(loop, batch, metric)
    evidence.comes_late |= of_the_loop  # so that the next pass shortens its last batch
    if not evidence.layout.located:
        return Kept(rows, unsure=of_the_loop)
    repeats_were_handed_out = loop.at_last_batch and not evidence.shortened
    if not repeats_were_handed_out or origin == "earlier":
        return Kept(rows)

    samples, repeats = loop.samples, evidence.layout.repeats
    if origin == "last" and repeats == samples:
        return Kept(0)
    if origin == "last" and rows % samples == 0 and not any(evidence.collation()):
        return Kept(rows - rows // samples * repeats)

    # Rows that seem unrelated may still be several for each of the loop's samples, which their last labels show.
    seems_unrelated = not of_the_loop and metric.serial not in loop.last_update
    if seems_unrelated and not evidence.gathers and rows % loop.samples_so_far == 0:
        return Kept(rows, unsure=loop.labels(batch, metric).end_with_the_batch())
    return Kept(rows, unsure=of_the_loop)


def _seems_of_the_loop(loop: Loop, batch: Batch, metric: MetricInfo) -> bool:
    """Whether an update after the end brings this loop's rows, rather than unrelated ones."""
    if metric.serial in loop.last_update:
        missed_the_last_batch = loop.last_update[metric.serial] < loop.index
        return missed_the_last_batch or (metric.serial in loop.skipped_blindly and loop.evidence.comes_late)
    is_new = metric.serial > (loop.end_serial or 0)
    if is_new and loop.finished_with and loop.expected is None:  # the program has moved on, so sizes prove little
        return False
    is_expected = not is_new if loop.expected is None else metric.serial in loop.expected
    return (is_expected and not loop.last_update) or loop.is_as_long_as(batch)
