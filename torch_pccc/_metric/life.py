"""A metric's life under a Trainer: which epochs and loaders its rows are from, and when it starts afresh.

The rule is that rows which have been reported never join the rows of a later epoch or loader.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_MOST_LOADERS = 4096


class Part(NamedTuple):
    """One loader of one epoch, or with no `loader` the hooks around them."""

    epoch: int  # counts the training epochs and the evaluations of this process alike
    loader: int | None
    is_sanity_check: bool = False
    is_resumed: bool = False  # whether the epoch began before a checkpoint

    @property
    def order(self) -> int:
        """A number that grows from part to part, and is the same on all ranks."""
        return self.epoch * _MOST_LOADERS + (_MOST_LOADERS - 1 if self.loader is None else self.loader)


@dataclass
class Progress:
    """Where the running Trainer is. The callback keeps it up to date."""

    part: Part | None = None
    open_training_epoch: int | None = None  # whose batches have not all come
    open_evaluation: int | None = None
    hooks: int = 0  # counts the callback's hooks, between which a user's code may have run
    lightning_is_reading: Callable[[], bool] = bool


progress = Progress()


class Life:
    """Where the rows that a metric holds came from."""

    def __init__(self, restarted: int = 0, split_by_loader: bool = False) -> None:
        self.parts: set[Part] = set()
        self.restarted = restarted  # the order of the part at which reported rows were last dropped
        self.reported = False
        self.spent = False  # another member of its collection was reset
        self._split_by_loader = split_by_loader

    @property
    def newest(self) -> int:
        """The order of the latest part that there are rows of."""
        return max((part.order for part in self.parts), default=0)

    def next_life(self, part: Part | None) -> "Life | None":
        """Return the life that begins if rows of this part come now, or None if they join those that are there."""
        if self.spent:
            return Life()
        if part is None or not self.parts or part in self.parts:
            return None
        if any(earlier.epoch == part.epoch for earlier in self.parts):
            is_next_loader = part.loader is not None and any(earlier.loader is not None for earlier in self.parts)
            return Life(part.order, split_by_loader=True) if self.reported and is_next_loader else None
        is_over = all(earlier.epoch != progress.open_training_epoch for earlier in self.parts)
        is_spent = self.reported or all(earlier.is_sanity_check for earlier in self.parts)
        return Life(part.epoch * _MOST_LOADERS) if is_over and is_spent else None

    def faults_of_reading(self) -> list[str]:
        """Return what would be wrong with a value that is reported now."""
        part, found = progress.part, []
        if part is not None and len({earlier.epoch for earlier in self.parts}) > 1:
            found.append("mixed_epochs")
        if self._split_by_loader and (part is None or part.loader is None):
            found.append("mixed_loaders")
        return found

    @property
    def outdates_loaded_rows(self) -> bool:
        """Whether a value that is reported now is that of an epoch which began after the rows were loaded."""
        return progress.part is not None and bool(self.parts) and not any(part.is_resumed for part in self.parts)

    @property
    def is_finished(self) -> bool:
        """Whether a checkpoint made now will not continue these rows. Lightning restarts a broken-off evaluation."""
        epochs = {part.epoch for part in self.parts}
        return bool(epochs) and (
            progress.open_evaluation in epochs or (self.reported and progress.open_training_epoch not in epochs)
        )
