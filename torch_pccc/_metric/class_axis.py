"""Which axis holds the classes, in a stream where some batches fit both axis 1 and the last axis."""

from typing import Any

import torch

from torch_pccc._input.batch import Batch
from torch_pccc._state.accumulator import Accumulator


class ClassAxis:
    """The axis that a batch has shown. Until one does, the rows are kept under both readings."""

    def __init__(self, accumulator: Accumulator[Any, Any]) -> None:
        self._accumulator = accumulator
        self._shown: int | None = None
        self._state_by_axis: dict[int, Any] = {}

    @property
    def is_in_doubt(self) -> bool:
        """Whether there are rows that no batch has shown how to read."""
        return bool(self._state_by_axis)

    def resolved(self, ambiguous: Batch) -> Batch | None:
        """Return a batch as the stream's other batches read, or None if none has shown how."""
        if self._shown is None:
            return None
        return ambiguous if self._shown == 1 else ambiguous.with_classes_last()

    def keep_both_readings(self, ambiguous: Batch) -> None:
        """Add a batch to the state of each axis."""
        for axis, batch in ((1, ambiguous), (-1, ambiguous.with_classes_last())):
            if axis not in self._state_by_axis:
                self._state_by_axis[axis] = self._accumulator.empty(batch.preds.device)
            self._state_by_axis[axis] = self._accumulator.add(self._state_by_axis[axis], batch)

    def show(self, axis: int) -> Any:
        """Note the axis of a batch that fitted only one. Return the state of the rows that were in doubt, or None."""
        state, self._shown, self._state_by_axis = self._state_by_axis.get(axis), axis, {}
        return state

    def copy(self, device: torch.device, with_rows: bool = True) -> "ClassAxis":
        """Return an independent copy on a device."""
        twin = ClassAxis(self._accumulator)
        twin._shown = self._shown
        if with_rows:
            twin._state_by_axis = {
                axis: self._accumulator.copy(state, device) for axis, state in self._state_by_axis.items()
            }
        return twin
