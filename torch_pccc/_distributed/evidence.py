"""What the steps on one loader have shown, and whether its last batch must therefore come without the repeats."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pccc._distributed.derived_labels import DerivedLabels
from torch_pccc._distributed.labels_in_batch import GivenLabels, Path, tensors_in
from torch_pccc._distributed.last_batch import Collation, LastBatch
from torch_pccc._distributed.samplers import Layout

_MOST_LOOKS = 40
# Labels that could have stood in this many orders cannot have stayed in theirs by chance.
_TELLING_ORDERS = 2**12


class _Look(NamedTuple):
    """How the labels of one update compare with those of the batch."""

    samples: int
    flat: bool  # there are more rows than samples
    in_order: bool
    reordered: bool
    earlier: bool  # they are those of the batch before
    held: bool  # they hold the batch where a gather would put it
    stacked: bool  # they are the batch once for each rank
    changes: int  # from one sample to the next


@dataclass
class Habit:
    """How one metric is fed from a loader's batches."""

    misplaces: bool = False  # its last rows are not the batch's last samples
    splits: bool = False  # it has several updates for one batch
    flattens: bool = False
    last_rows: int = 0  # of the last update that was observed
    derives_labels: bool = False  # they are no tensor of the batch, so any likeness to one is chance
    is_gathered: bool = False  # it is given the batches of all ranks
    lags: bool = False  # it is given an earlier batch
    _orders: int = 1  # at least this many would have looked different from that of the labels so far
    _looks: list[tuple[int, bool, Tensor]] = field(default_factory=list)
    _derived: DerivedLabels = field(default_factory=DerivedLabels)

    @property
    def is_known_to_keep_order(self) -> bool:
        """Whether its labels varied enough that a reordering would have shown."""
        return self._orders >= _TELLING_ORDERS and not self.misplaces

    def look(self, labels: GivenLabels, earlier: GivenLabels, layout: Layout) -> None:
        """Compare an update's labels with the batch. The answers wait on the device for `conclude`."""
        if self.misplaces or len(self._looks) >= _MOST_LOOKS or labels.are_the_batchs_own():
            return
        among_others = labels.hold_the_batch_at(layout.rank, layout.ranks), labels.repeat_the_batch(layout.ranks)
        orders = labels.in_order(), labels.reordered(), earlier.in_order()
        answers = torch.stack([*orders, *among_others, labels.changes()])
        self._looks.append((labels.samples, len(labels.target) > labels.samples, answers))
        self._derived.note(labels)

    def conclude(self) -> None:
        """Read the answers from the device."""
        looks, derived, self._looks, self._derived = self._looks, self._derived, [], DerivedLabels()
        if not looks:
            return
        answers = torch.stack([answer.to(looks[0][-1].device) for *_, answer in looks]).tolist()
        seen = [_Look(samples, flat, *answer) for (samples, flat, _), answer in zip(looks, answers, strict=True)]
        # A sample whose labels differ from its neighbours' makes at most two changes.
        orders = math.prod(math.comb(look.samples, min(12, -(-look.changes // 2))) for look in seen)
        self._orders = min(_TELLING_ORDERS, self._orders * orders)
        strays = [look for look in seen if not look.in_order]
        # A few labels can match by chance, so every look must agree.
        self.is_gathered |= all(look.held for look in strays) and any(not look.stacked for look in strays)
        self.derives_labels |= any(not (look.flat or look.reordered or look.earlier) for look in strays)
        self.misplaces |= any(look.flat or not self.derives_labels for look in strays)
        self.misplaces |= self.derives_labels and not derived.follow_the_batch()
        self.lags |= bool(strays) and all(look.earlier for look in strays)


class Evidence:
    """What is known of the steps on one loader. It outlives a pass, so that a sanity check serves the first epoch."""

    def __init__(self, layout: Layout, forced: bool = False, exact_layout: Callable[[], Layout] = Layout) -> None:
        """`exact_layout` replaces one that is provisional. A user's code is run again only once a metric needs that."""
        self.layout, self.forced, self._exact_layout = layout, forced, exact_layout
        self.habits: dict[int, Habit] = defaultdict(Habit)
        self.comes_late = False  # rows reach a metric after their batch has gone, or from another thread
        self.gathers = False  # the program gathers tensors from all ranks, so their shapes must stay equal
        # Of the current pass.
        self.shortened = False
        self.collation: Callable[[], Collation] = Collation
        self.sizes: Counter[Any] = Counter()  # how many rows the batches so far would make, in each way of joining them
        self._last_lengths: dict[Path, int] = {}  # of the tensors of the latest batch

    def fetch(self, loader: Iterable[Any], needs_a_metric: bool) -> Iterator[Any]:
        """Start a pass, and return its batches. With `needs_a_metric`, none is changed unless a metric was updated."""
        self.shortened, self.collation, self.sizes = False, Collation, Counter()
        last = LastBatch(loader)
        with last.recording():
            batches = iter(loader)
        return self._batches(batches, last, needs_a_metric)

    def confirmed_layout(self) -> Layout:
        """Return the layout, having replaced a provisional one by the exact one."""
        if self.layout.is_provisional:
            self.layout = self._exact_layout()
        return self.layout

    def misplaces(self, habit: Habit) -> bool:
        """Whether the last rows given to a metric may not be the last samples."""
        if habit.misplaces:
            return True
        return self.collation().moves_samples or (habit.flattens and self.collation().has_uneven_shares)

    def _batches(self, batches: Iterator[Any], last: LastBatch, needs_a_metric: bool) -> Iterator[Any]:
        with last.recording():
            first = list(islice(batches, 1))  # Fabric's and Accelerate's loaders start only now
        for count, batch in enumerate(chain(first, batches), 1):
            if count == self.layout.batches:
                batch = self._last(batch, last, needs_a_metric)
            self._measure(batch)
            yield batch

    def _last(self, batch: Any, last: LastBatch, needs_a_metric: bool) -> Any:
        """Decide on the last batch. Each rank does so alone, and the number of steps never changes."""
        for habit in list(self.habits.values()):
            habit.conclude()
            self.comes_late |= habit.lags
            self.gathers |= habit.is_gathered
        flat_rows = {habit.last_rows for habit in self.habits.values() if habit.flattens}
        row_paths = {path for path, length in self._last_lengths.items() if length in flat_rows}
        self.collation = functools.cache(
            lambda: last.collation(self.layout.repeats, row_paths) if self._has_a_short_form(last) else Collation()
        )
        is_needed = self.forced or self.comes_late or self.habits or not needs_a_metric
        may_be_short = is_needed and self._has_a_short_form(last)
        if may_be_short and (self.forced or (not self.gathers and self._wants_it_short())):
            self.shortened = True
            return last.without(self.layout.repeats, batch)
        return batch

    def _has_a_short_form(self, last: LastBatch) -> bool:
        """Whether the last batch can come without its repeats. It cannot if it would be empty, which breaks steps."""
        layout = self.confirmed_layout()
        return last.can_be_fetched and layout.repeats not in (0, layout.last_size)

    def _wants_it_short(self) -> bool:
        habits = list(self.habits.values()) or [Habit()]
        return self.comes_late or any(habit.splits or self.misplaces(habit) for habit in habits)

    def _measure(self, batch: Any) -> None:
        sizes = self.sizes
        for path, tensor in tensors_in(batch):
            rows = self._last_lengths[path] = tensor.shape[0]
            sizes[path, "rows"] += rows
            if not tensor.is_floating_point():
                sizes[path, "entries"] += tensor.numel()
                sizes[path, "shifted"] += tensor.numel() - rows
                if tensor.is_cpu and not self.habits:  # counting takes a pass, which a plain step is spared
                    values = tensor.numpy()
                    sizes[path, "unmasked"] += int((values != 0).sum())
                    sizes[path, "unignored"] += int((values >= 0).sum())
