"""A formula as a list of steps. It is recorded by running the definition itself on stand-ins for its arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

CONSTANT, SPREAD, COPY, SUM, ADD, SUBTRACT, MULTIPLY, DIVIDE, GREATER, AT_MOST, ABSOLUTE, WHERE = range(12)


class Recording:
    """The steps so far. They work on one float64 memory, which starts with the sums and holds truths as 0 and 1."""

    def __init__(self, inputs: int) -> None:
        self.size = inputs
        self.steps: list[tuple[int, ...]] = []  # the operation, its length, and where its result and operands start
        self.constants: list[float] = []

    def step(self, operation: int, shape: tuple[int, ...], *operands: int, length: int | None = None) -> "StandIn":
        """Note a step, and return its result."""
        result = StandIn(self, self.size, shape)
        self.steps.append((operation, length or result.size, self.size, *operands, *[0] * (3 - len(operands))))
        self.size += result.size
        return result

    def by_entry(self, operation: int, *operands: Any) -> "StandIn":
        """Note a step that takes its operands entry by entry. Only single numbers are broadcast."""
        shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
        return self.step(operation, shape, *(self._filling(shape, operand).start for operand in operands))

    def _filling(self, shape: tuple[int, ...], operand: Any) -> "StandIn":
        if not isinstance(operand, StandIn):
            self.constants.append(float(operand))
            return self.step(CONSTANT, shape, len(self.constants) - 1)
        if operand.size not in (1, math.prod(shape)):
            raise NotImplementedError(f"Shape {operand.shape} cannot be broadcast to {shape} in a recording.")
        return operand if operand.size == math.prod(shape) else self.step(SPREAD, shape, operand.start)


def _operator(operation: int, swapped: bool = False) -> Callable[["StandIn", Any], "StandIn"]:
    return lambda self, other: self.recording.by_entry(operation, *((other, self) if swapped else (self, other)))


class StandIn:
    """What a formula takes for a NumPy array. Anything that cannot be recorded raises."""

    __array_ufunc__ = None

    def __init__(self, recording: Recording, start: int, shape: tuple[int, ...]) -> None:
        self.recording, self.start, self.shape, self.size = recording, start, shape, math.prod(shape)

    __add__, __radd__ = _operator(ADD), _operator(ADD, swapped=True)
    __sub__, __rsub__ = _operator(SUBTRACT), _operator(SUBTRACT, swapped=True)
    __mul__, __rmul__, __and__ = _operator(MULTIPLY), _operator(MULTIPLY, swapped=True), _operator(MULTIPLY)
    __truediv__, __gt__, __lt__ = _operator(DIVIDE), _operator(GREATER), _operator(GREATER, swapped=True)

    def __le__(self, other: Any) -> "StandIn":
        return self.recording.by_entry(AT_MOST, self, other)

    def __abs__(self) -> "StandIn":
        return self.recording.by_entry(ABSOLUTE, self)

    def __bool__(self) -> bool:
        raise NotImplementedError("A recorded formula cannot branch on a value.")

    def __getitem__(self, index: Any) -> "StandIn":
        shape = np.empty(self.shape)[index].shape
        if math.prod(shape) != self.size or isinstance(index, slice):
            raise NotImplementedError("A recorded formula can only add and drop axes of length 1.")
        return StandIn(self.recording, self.start, shape)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self.recording.by_entry(WHERE, *arguments) if function is np.where else NotImplemented

    def sum(self, axis: int | None = None) -> "StandIn":
        """Add up a vector."""
        if len(self.shape) > 1:
            raise NotImplementedError("A recorded formula can only sum vectors.")
        return self.recording.step(SUM, (), self.start, length=self.size)

    def any(self) -> "StandIn":
        """Whether any of a vector of truths holds."""
        return self.sum() > 0
