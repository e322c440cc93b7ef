"""What a metric remembers of its last step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_pccc._input.tracing import only_operations_count
from torch_pccc._state.accumulator import Accumulator


class FaultyStepError(Exception):
    """A step has no record. Its value is NaN, since a fault must raise on all ranks at once, from `compute`."""


class StepValues:
    """The values of one batch. Those that cost more are worked out only if they are asked for."""

    of_subclass: Any = None  # what a subclass's own `compute` made of them

    def __init__(
        self, accumulator: Accumulator[Any, Any], headline: dict[str, Tensor], state: Callable[[], Any] | None = None
    ) -> None:
        self._accumulator, self._values, self._state = accumulator, headline, state
        self._has_details = False

    def get(self, name: str) -> Tensor | None:
        """Return a value, or None if there is none of that name."""
        if name not in self._values and self._state is not None and not self._has_details:
            self._values, self._has_details = self._accumulator.details(self._state()) | self._values, True
        return self._values.get(name)

    def record(self) -> Any:
        """Return the batch's record."""
        if self._state is None or only_operations_count():
            raise RuntimeError("A step has no `summary()` under a transform. Use `super().compute()` there.")
        try:
            return self._accumulator.summary(self._state())
        except ValueError as error:
            raise FaultyStepError from error
