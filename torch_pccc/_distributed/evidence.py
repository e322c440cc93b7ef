"""What the steps on one loader have shown, and whether its last batch must therefore come without the repeats."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from torch_pccc._distributed.labels_in_batch import GivenLabels, tensors_in
from torch_pccc._distributed.last_batch import Collation, LastBatch
from torch_pccc._distributed.samplers import Layout

_MOST_LOOKS = 32


@dataclass
class Habit:
    """How one metric is fed from a loader's batches."""

    misplaces: bool = False  # its last rows are not the batch's last samples
    splits: bool = False  # it has several updates for one batch
    flattens: bool = False
    derives_labels: bool = False  # they are no tensor of the batch, so any likeness to one is chance
    is_gathered: bool = False  # it is given the batches of all ranks
    lags: bool = False  # it is given an earlier batch
    _looks: list[tuple[bool, Tensor]] = field(default_factory=list)

    def look(self, labels: GivenLabels, earlier: GivenLabels, layout: Layout) -> None:
        """Compare an update's labels with the batch. The answers wait on the device for `conclude`."""
        if self.misplaces or len(self._looks) >= _MOST_LOOKS or labels.are_the_batchs_own():
            return
        gathered = labels.hold_the_batch_at(layout.rank, layout.ranks) & ~labels.repeat_the_batch(layout.ranks)
        answers = torch.stack([labels.in_order(), labels.reordered(), earlier.in_order(), gathered])
        self._looks.append((len(labels.target) > labels.samples, answers))

    def conclude(self) -> None:
        """Read the answers from the device."""
        looks, self._looks = self._looks, []
        if not looks:
            return
        answers = torch.stack([answer.to(looks[0][1].device) for _, answer in looks]).tolist()
        strays = [(flat, *rest) for (flat, _), (in_order, *rest) in zip(looks, answers, strict=True) if not in_order]
        self.is_gathered |= any(gathered for *_, gathered in strays)
        self.derives_labels |= any(not (flat or reordered or earlier) for flat, reordered, earlier, _ in strays)
        self.misplaces |= any(flat or not self.derives_labels for flat, *_ in strays)
        self.lags |= bool(strays) and all(earlier for _, _, earlier, _ in strays)


class Evidence:
    """What is known of the steps on one loader. It outlives a pass, so that a sanity check serves the first epoch."""

    def __init__(self, layout: Layout, forced: bool = False) -> None:
        self.layout, self.forced = layout, forced
        self.habits: dict[int, Habit] = defaultdict(Habit)
        self.comes_late = False  # rows reach a metric after their batch has gone, or from another thread
        self.gathers = False  # the program gathers tensors from all ranks, so their shapes must stay equal
        # Of the current pass.
        self.shortened = False
        self.collation = Collation()
        self.sizes: Counter[Any] = Counter()  # how many rows the batches so far would make, in each way of joining them

    def fetch(self, loader: Iterable[Any], needs_a_metric: bool) -> Iterator[Any]:
        """Start a pass, and return its batches. With `needs_a_metric`, none is changed unless a metric was updated."""
        self.shortened, self.collation, self.sizes = False, Collation(), Counter()
        last = LastBatch(loader)
        with last.recording():
            batches = iter(loader)
            first = list(islice(batches, 1))  # Fabric's and Accelerate's loaders start only now
        return self._batches(chain(first, batches), last, needs_a_metric)

    def misplaces(self, habit: Habit) -> bool:
        """Whether the last rows given to a metric may not be the last samples."""
        return habit.misplaces or self.collation.moves_samples or (habit.flattens and self.collation.has_uneven_shares)

    def _batches(self, batches: Iterator[Any], last: LastBatch, needs_a_metric: bool) -> Iterator[Any]:
        for count, batch in enumerate(batches, 1):
            if count == self.layout.batches and self.layout.repeats:
                batch = self._last(batch, last, needs_a_metric)
            self._measure(batch)
            yield batch

    def _last(self, batch: Any, last: LastBatch, needs_a_metric: bool) -> Any:
        """Decide on the last batch. Each rank does so alone, and the number of steps never changes."""
        repeats = self.layout.repeats
        for habit in list(self.habits.values()):
            habit.conclude()
            self.comes_late |= habit.lags
            self.gathers |= habit.is_gathered
        if repeats == self.layout.last_size or not last.can_be_fetched:  # an empty batch would break most steps
            return batch
        if not self.forced and (self.gathers or not self._wants_it_short(needs_a_metric)):
            self.collation = last.collation(repeats)
        if self.forced or (not self.gathers and self._wants_it_short(needs_a_metric)):
            self.shortened = True
            return last.without(repeats, batch)
        return batch

    def _wants_it_short(self, needs_a_metric: bool) -> bool:
        habits = list(self.habits.values()) or ([] if needs_a_metric else [Habit()])
        return self.comes_late or any(habit.splits or self.misplaces(habit) for habit in habits)

    def _measure(self, batch: Any) -> None:
        for path, tensor in tensors_in(batch):
            sizes = {"rows": len(tensor)}
            if not tensor.is_floating_point():
                sizes |= {"entries": tensor.numel(), "shifted": tensor.numel() - len(tensor)}
                if tensor.is_cpu and not self.habits:  # counting takes a pass, which a plain step is spared
                    values = tensor.numpy()
                    sizes |= {"unmasked": int((values != 0).sum()), "unignored": int((values >= 0).sum())}
            self.sizes.update({(path, way): size for way, size in sizes.items()})
