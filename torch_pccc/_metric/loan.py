"""The state that was last taken from a metric. A collection hands it, or a copy, straight to its other members."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_pccc._metric.pipeline import Pipeline


class _LastLoan(threading.local):
    """It keeps nothing alive, and each thread has its own."""

    def __init__(self) -> None:
        self.lender: Callable[[], Pipeline[Any] | None] = lambda: None
        self._first_tensor: Callable[[], Any] = lambda: None
        self._stream: Callable[[], Any] = lambda: None
        self._updates = 0

    def take(self, pipeline: Pipeline[Any]) -> Any:
        """Return a pipeline's state as tensors, and remember whose it is."""
        with pipeline.lock:
            state = pipeline.accumulator.to_tensors(pipeline.stream.lent())
            self.lender, self._stream = weakref.ref(pipeline), weakref.ref(pipeline.stream)
            self._first_tensor, self._updates = weakref.ref(_first_tensor(state)), pipeline.updates
        return state

    def is_current(self, state: Any) -> bool:
        """Whether this is the state that was taken, and its lender's rows are still the same."""
        lender = self.lender()
        is_unchanged = lender is not None and lender.stream is self._stream() and lender.updates == self._updates
        return is_unchanged and len(state) > 0 and _first_tensor(state) is self._first_tensor()


def _first_tensor(state: Any) -> Any:
    return state if isinstance(state, Tensor) else state[0]


last_loan = _LastLoan()
