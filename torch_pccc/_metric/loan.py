"""What is known of the states that wrappers take from a metric, which are bare tensors."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_pccc._input.tracing import has_values
from torch_pccc._metric.origin import UNKNOWN, Origin
from torch_pccc._metric.pipeline import Pipeline

# By the first tensor of each state, for as long as that lives.
_origins: Any = WeakIdKeyDictionary()


class _LastLoan(threading.local):
    """The state that this thread took last. A collection hands it, or a copy, straight to its other members."""

    def __init__(self) -> None:
        self.lender: Callable[[], Pipeline[Any] | None] = lambda: None
        self._first_tensor: Callable[[], Any] = lambda: None
        self._stream: Callable[[], Any] = lambda: None
        self._updates = 0

    def take(self, pipeline: Pipeline[Any]) -> Any:
        """Return a pipeline's state as tensors, and remember whose it is."""
        with pipeline.lock:
            stream = pipeline.stream
            rows, origin = stream.lent()
            state = pipeline.accumulator.to_tensors(rows)
            self.lender, self._stream = weakref.ref(pipeline), weakref.ref(stream)
            self._first_tensor, self._updates = weakref.ref(_listed(state)[0]), pipeline.updates
            if any(origin):
                _origins[_listed(state)[0]] = origin
        return state

    def is_current(self, state: Any) -> bool:
        """Whether this is the state that was taken, and its lender's rows are still the same."""
        lender = self.lender()
        is_unchanged = lender is not None and lender.stream is self._stream() and lender.updates == self._updates
        return is_unchanged and len(state) > 0 and _listed(state)[0] is self._first_tensor()


last_loan = _LastLoan()


def origin_of(state: Any) -> Origin:
    """Return where the rows of a state that was taken came from."""
    return _origins.get(_listed(state)[0], UNKNOWN)  # type: ignore[no-any-return]


def is_held_by(pipeline: Pipeline[Any], state: Any) -> bool:
    """Whether a pipeline has this state already. Replacing it would lose all else that is known of its rows."""
    with pipeline.lock:
        own, given = _listed(pipeline.accumulator.to_tensors(pipeline.stream.all_rows())), _listed(state)
        return len(own) == len(given) and all(
            a is b or (a.device == b.device and has_values(a) and torch.equal(a, b))
            for a, b in zip(own, given, strict=True)
        )


def _listed(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else state
