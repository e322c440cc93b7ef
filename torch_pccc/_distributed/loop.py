"""One pass over a loader, and which rows of an update belong in a metric because of it."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Container
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torch_pccc._distributed.evidence import Evidence, Habit
from torch_pccc._distributed.labels_in_batch import GivenLabels, address, tensors_in
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules

next_serial = itertools.count().__next__
"""Numbers metrics and the ends of loops, in the order in which they come to be."""

_FIRST_LOOKS, _SPACED_LOOKS = 4, 12


class Reader(NamedTuple):
    """A metric, as a loop knows it."""

    serial: int
    rules: Rules
    needs_units: bool  # whether it takes rows to be independent


class Kept(NamedTuple):
    """How many of an update's first rows count, and whether that may be wrong: a bool, or one on the device."""

    rows: int
    unsure: Tensor | bool = False


class Loop:
    """A pass over a loader. It knows the batch in hand, and what each metric has made of the batches so far."""

    def __init__(self, evidence: Evidence, expected: Container[int] | None = None) -> None:
        """`expected` are the metrics that the loop is presumably for; None stands for all that exist at its end."""
        self.evidence, self._expected = evidence, expected
        self.thread = threading.get_ident()
        self.index = -1
        self.ended: int | None = None
        self.batch: Any = None
        self.was_used = False  # whether any metric was updated with the batch in hand
        self.rows_given: Counter[int] = Counter()  # to each metric, with the batch in hand
        self.always_stacked: dict[int, Tensor] = {}  # whether a metric's labels have been copies of each batch's
        self.finished_with: set[int] = set()  # the metrics that were read after the end
        self.zipped_with: Loop | None = None  # whose batch is in hand too
        self._tensors: list[Tensor] | None = None
        self._earlier_tensors: list[Tensor] = []
        self._earlier_addresses: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._last_update: dict[int, int] = {}  # the index of the batch in hand at each metric's latest update
        self._skipped_blindly: set[int] = set()

    def enter(self, index: int, batch: Any) -> None:
        """Take the next batch in hand."""
        if self.evidence.layout.repeats:
            self._earlier_tensors = self.tensors
            self._earlier_addresses.update((address(tensor), tensor) for tensor in self.tensors)
        self.index, self.batch, self._tensors, self.was_used = index, batch, None, False
        self.rows_given.clear()
        if self.evidence.layout.repeats:
            self._tensors = self.tensors  # now, before the step can take them out of the batch

    @property
    def tensors(self) -> list[Tensor]:
        """Those of the batch in hand."""
        if self._tensors is None:
            self._tensors = [tensor for _, tensor in tensors_in(self.batch)]
            self._tensors += [] if self.zipped_with is None else self.zipped_with.tensors
        return self._tensors

    @property
    def at_last_batch(self) -> bool:
        """Whether the batch in hand, or the latest one, is the loader's last."""
        return self.index + 1 == self.evidence.layout.batches

    @property
    def samples(self) -> int:
        """The number of samples in the batch in hand."""
        layout = self.evidence.layout
        if layout.batch_size is None or layout.last_size is None:
            found = len(self.tensors[0]) if self.tensors else 0
            return min(found, layout.batch_size or found)
        return layout.last_size - layout.repeats * self.evidence.shortened if self.at_last_batch else layout.batch_size

    def labels(self, batch: Batch, reader: Reader, earlier: bool = False) -> GivenLabels:
        """Set an update's labels beside the batch in hand, or beside the one before it."""
        samples = (self.evidence.layout.batch_size or 0) if earlier else self.samples
        tensors = self._earlier_tensors if earlier else self.tensors
        if reader.rules.labels is not None:
            tensors = [reader.rules.labels.encode("batch", tensor, reader.rules.ignore_index) for tensor in tensors]
        return GivenLabels(batch.target, reader.rules.ignored_code, tensors, samples)

    def kept(self, batch: Batch, reader: Reader) -> Kept:
        """Return which rows of an update count, on a rank that has a repeat."""
        if self.ended is not None:
            return self._kept_after_the_end(batch, reader) if batch.rows else Kept(0)
        previous = self._last_update.get(reader.serial)
        self._last_update[reader.serial] = self.index
        if not self.evidence.layout.located:
            return Kept(batch.rows, unsure=True)
        habit = self.evidence.habits[reader.serial]
        if not self.at_last_batch:
            self._observe(batch, reader, habit, repeated=previous == self.index)
        elif batch.rows and not self.evidence.shortened:
            return self._kept_of_last_batch(batch, reader, habit, previous)
        return Kept(batch.rows)

    def _observe(self, batch: Batch, reader: Reader, habit: Habit, repeated: bool) -> None:
        """Note the signs that an update gives of how the step treats its batch."""
        layout, samples = self.evidence.layout, self.samples
        habit.splits |= repeated
        habit.flattens |= batch.rows > samples
        # Data may be sorted by label, so that the first batches alone would show no reordering.
        watched = self.index < _FIRST_LOOKS or self.index % max(1, (layout.batches or 0) // _SPACED_LOOKS) == 0
        if threading.get_ident() != self.thread:
            self.evidence.comes_late = True
        elif batch.rows % samples or not batch.rows:
            habit.misplaces = True
        elif watched and layout.collates:
            habit.look(self.labels(batch, reader), self.labels(batch, reader, earlier=True), layout)

    def _kept_of_last_batch(self, batch: Batch, reader: Reader, habit: Habit, previous: int | None) -> Kept:
        """The batch in hand has repeats in it."""
        evidence, rows, samples, origin = self.evidence, batch.rows, self.samples, self._origin(batch)
        if habit.is_gathered:
            return Kept(rows, unsure=rows != evidence.layout.real_in_last_round)
        if origin == "earlier":
            return Kept(rows)
        if origin is None and threading.get_ident() != self.thread:
            return Kept(rows, unsure=True)
        labels = self.labels(batch, reader)
        exceeds_the_batch = origin is None and rows > samples and not any(True for _ in labels.sources())
        if (
            exceeds_the_batch
            and previous is None
            and len(self._last_update) > 1
            and not self._has_the_loops_size(batch)
        ):
            return Kept(rows)  # other metrics read this loop, and this one is about something else
        if evidence.layout.repeats == samples:
            if origin is None:
                self._skipped_blindly.add(reader.serial)
            has_been_saving_up = self.index > 0 and (previous is None or previous < self.index - 1)
            return Kept(0, unsure=exceeds_the_batch and (has_been_saving_up or evidence.gathers))

        habit.flattens |= rows > samples
        if rows % samples or evidence.misplaces(habit):
            return Kept(rows, unsure=True)
        kept = Kept(rows - rows // samples * evidence.layout.repeats)
        if labels.are_the_batchs_own() or (habit.derives_labels and not habit.flattens and not habit.splits):
            return kept
        if rows > samples or habit.splits or previous == self.index:
            return kept._replace(unsure=~labels.in_order())
        earlier = self.labels(batch, reader, earlier=True)
        return kept._replace(unsure=(labels.reordered() | earlier.in_order()) & ~labels.in_order())

    def _kept_after_the_end(self, batch: Batch, reader: Reader) -> Kept:
        evidence, rows, origin = self.evidence, batch.rows, self._origin(batch)
        if reader.serial in self.finished_with:
            return Kept(rows)
        of_the_loop = origin is not None or self._seems_of_the_loop(batch, reader)
        evidence.comes_late |= of_the_loop
        if not evidence.layout.located:
            return Kept(rows, unsure=of_the_loop)
        if evidence.shortened or not self.at_last_batch or origin == "earlier":
            return Kept(rows)
        samples, repeats = self.samples, evidence.layout.repeats
        if origin == "last" and (repeats == samples or (rows % samples == 0 and not any(evidence.collation))):
            return Kept(0 if repeats == samples else rows - rows // samples * repeats)
        is_unrelated = not of_the_loop and reader.serial not in self._last_update
        if is_unrelated and not evidence.gathers and rows % self._samples_so_far == 0:
            return Kept(rows, unsure=self.labels(batch, reader).end_with_the_batch())
        return Kept(rows, unsure=of_the_loop)

    def _seems_of_the_loop(self, batch: Batch, reader: Reader) -> bool:
        """Whether an update after the end brings this loop's rows, rather than unrelated ones."""
        if reader.serial in self._last_update:
            missed_the_last_batch = self._last_update[reader.serial] < self.index
            return missed_the_last_batch or (reader.serial in self._skipped_blindly and self.evidence.comes_late)
        is_new = reader.serial > (self.ended or 0)
        if is_new and self.finished_with and self._expected is None:  # the program has moved on, so sizes prove little
            return False
        expected = not is_new if self._expected is None else reader.serial in self._expected
        return (expected and not self._last_update) or self._has_the_loops_size(batch)

    @property
    def _samples_so_far(self) -> int:
        return self.index * (self.evidence.layout.batch_size or 0) + self.samples

    def _has_the_loops_size(self, batch: Batch) -> bool:
        own = self._samples_so_far
        return batch.rows in (own, own * self.evidence.layout.ranks, *self.evidence.sizes.values())

    def _origin(self, batch: Batch) -> Literal["last", "earlier", None]:
        """Return which batch an update's labels are a tensor of, if they were not copied."""
        where = address(batch.target)
        if any(address(tensor) == where for tensor in self.tensors):
            return "last"
        return "earlier" if where in self._earlier_addresses else None
