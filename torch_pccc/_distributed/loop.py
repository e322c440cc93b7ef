"""One pass over a loader: the batch in hand, and what each metric has been given so far."""

import itertools
import threading
import weakref
from collections.abc import Container
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torch_pccc._distributed.evidence import Evidence
from torch_pccc._distributed.labels_in_batch import GivenLabels, address, tensors_in
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules

next_serial = itertools.count().__next__
"""Numbers metrics and the ends of loops, in the order in which they come to be."""


class MetricInfo(NamedTuple):
    """A metric, as a loop knows it."""

    serial: int
    rules: Rules
    needs_units: bool  # whether it takes rows to be independent


class Loop:
    """A pass over a loader. It knows the batch in hand, and what each metric has made of the batches so far."""

    def __init__(self, evidence: Evidence, expected: Container[int] | None = None) -> None:
        """`expected` are the metrics that the loop is presumably for; None stands for all that exist at its end."""
        self.evidence, self.expected = evidence, expected
        self.thread = threading.get_ident()
        self.index = -1
        self.end_serial: int | None = None  # from `next_serial`, once the loop has ended
        self.batch: Any = None
        self.was_used = False  # whether any metric was updated with the batch in hand
        self.zipped_with: Loop | None = None  # whose batch is in hand too

        # These are by the serial number of a metric.
        self.last_update: dict[int, int] = {}  # the index of the batch that was in hand
        self.rows_given: dict[int, int] = {}  # with the batch in hand
        self.always_stacked: dict[int, Tensor] = {}  # whether its labels have been copies of each batch's
        self.originals: dict[int, Tensor] = {}  # the checksum of its rows that are repeated on some rank
        self.balanced: set[int] = set()  # its originals have been set against its dropped rows
        self.skipped_blindly: set[int] = set()  # an update was dropped as repeats, but its labels were not traced
        self.finished_with: set[int] = set()  # it was read after the end

        self._tensors: list[Tensor] | None = None
        self._earlier_tensors: list[Tensor] = []
        self._earlier_addresses: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def enter(self, index: int, batch: Any) -> None:
        """Take the next batch in hand."""
        has_repeats = self.evidence.layout.repeats
        if has_repeats:
            self._earlier_tensors = self.tensors
            for tensor in self._earlier_tensors:
                self._earlier_addresses[address(tensor)] = tensor
        self.index, self.batch, self._tensors, self.was_used = index, batch, None, False
        self.rows_given.clear()
        if has_repeats:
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

    def labels(self, batch: Batch, metric: MetricInfo, earlier: bool = False) -> GivenLabels:
        """Set an update's labels beside the batch in hand, or beside the one before it."""
        samples = (self.evidence.layout.batch_size or 0) if earlier else self.samples
        tensors = self._earlier_tensors if earlier else self.tensors
        if metric.rules.labels is not None:
            tensors = [metric.rules.labels.encode("batch", tensor, metric.rules.ignore_index) for tensor in tensors]
        return GivenLabels(batch.target, metric.rules.ignored_code, tensors, samples)

    @property
    def samples_so_far(self) -> int:
        """The number of samples in the batches up to the one in hand."""
        return self.index * (self.evidence.layout.batch_size or 0) + self.samples

    def is_as_long_as(self, batch: Batch) -> bool:
        """Whether an update has as many rows as this loop's batches would make, joined in any of the usual ways."""
        own = self.samples_so_far
        return batch.rows in (own, own * self.evidence.layout.ranks, *self.evidence.sizes.values())

    def origin(self, batch: Batch) -> Literal["last", "earlier", None]:
        """Return which batch an update's labels are a tensor of, if they were not copied."""
        where = address(batch.target)
        if any(address(tensor) == where for tensor in self.tensors):
            return "last"
        return "earlier" if where in self._earlier_addresses else None
