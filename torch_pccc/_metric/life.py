"""A metric's life under a Trainer: which epochs and loaders its rows are from, and when it starts afresh.

The rule is that rows which have been reported never join the rows of a later epoch or loader.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch_pccc._distributed.merge import Age

_MOST_LOADERS = 4096


class Phase(NamedTuple):
    """One loader of one epoch, or with no `loader` the hooks around them."""

    epoch: int  # counts the training epochs and the evaluations of this process alike
    loader: int | None
    is_sanity_check: bool = False
    is_resumed: bool = False  # whether the epoch began before a checkpoint

    @property
    def is_never_reported(self) -> bool:
        """Whether rows of this phase may be left unread through no fault of the user's."""
        return self.is_sanity_check or self.epoch in broken_epochs

    @property
    def order(self) -> int:
        """A number that grows from phase to phase, and is the same on all ranks."""
        return self.epoch * _MOST_LOADERS + (_MOST_LOADERS - 1 if self.loader is None else self.loader)


@dataclass
class Progress:
    """Where the running Trainer is. The callback keeps it up to date."""

    phase: Phase | None = None
    open_training_epoch: int | None = None  # whose batches have not all come
    open_evaluation: int | None = None
    hooks: int = 0  # counts the callback's hooks, between which a user's code may have run
    lightning_is_reading: Callable[[], bool] = bool


progress = Progress()
# The epochs that an exception ended.
broken_epochs: set[int | None] = set()


class Life:
    """Where the rows that a metric holds came from."""

    def __init__(self, restarted: int = 0, split_by_loader: bool = False) -> None:
        self.phases: set[Phase] = set()
        self.restarted = restarted  # the order of the phase at which reported rows were last dropped
        self.reported = False
        self.spent = False  # another member of its collection was reset
        self._split_by_loader = split_by_loader

    @property
    def age(self) -> Age:
        """What the other ranks must know to tell whose rows are outdated."""
        began = min((phase.epoch for phase in self.phases), default=0) * _MOST_LOADERS
        return Age(began, max((phase.order for phase in self.phases), default=0), self.restarted, self._may_be_dropped)

    @property
    def _may_be_dropped(self) -> bool:
        is_over = all(phase.epoch != progress.open_training_epoch for phase in self.phases)
        return is_over and (self.reported or all(phase.is_never_reported for phase in self.phases))

    def for_a_copy(self) -> "Life":
        """Return the life of a copy of the rows. Nothing will report and reset it, so they count as reported."""
        twin = copy.deepcopy(self)
        twin.reported |= bool(self.phases)
        return twin

    def next_life(self, phase: Phase | None) -> "Life | None":
        """Return the life that begins if rows of this phase come now, or None if they join those that are there."""
        if self.spent:
            return Life()
        if phase is None or not self.phases or phase in self.phases:
            return None
        if any(earlier.epoch == phase.epoch for earlier in self.phases):
            is_next_loader = phase.loader is not None and any(earlier.loader is not None for earlier in self.phases)
            return Life(phase.order, split_by_loader=True) if self.reported and is_next_loader else None
        return Life(phase.epoch * _MOST_LOADERS) if self._may_be_dropped else None

    def faults_of_reading(self) -> list[str]:
        """Return what would be wrong with a value that is reported now."""
        phase, found = progress.phase, []
        if phase is not None and len({earlier.epoch for earlier in self.phases}) > 1:
            found.append("mixed_epochs")
        if self._split_by_loader and (phase is None or phase.loader is None):
            found.append("mixed_loaders")
        return found

    @property
    def outdates_loaded_rows(self) -> bool:
        """Whether a value that is reported now is that of an epoch which began after the rows were loaded."""
        return progress.phase is not None and bool(self.phases) and not any(phase.is_resumed for phase in self.phases)

    @property
    def is_finished(self) -> bool:
        """Whether a checkpoint made now will not continue these rows. Lightning restarts a broken-off evaluation."""
        epochs = {phase.epoch for phase in self.phases}
        return bool(epochs) and (
            progress.open_evaluation in epochs or (self.reported and progress.open_training_epoch not in epochs)
        )
