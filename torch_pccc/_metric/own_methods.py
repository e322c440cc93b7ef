"""A subclass with an `update` or a `compute` of its own, such as one that filters its input or rescales its value."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc._input.tracing import uncompiled
from torch_pccc._metric import added_states


class Call(NamedTuple):
    """A metric that is being called, and the value of each batch that its `update` has passed on."""

    metric: Any
    values: list[Tensor]


_open_call: ContextVar[Call | None] = ContextVar("open_call", default=None)


def open_call(metric: Any) -> Call | None:
    """Return the call of a metric that this thread is inside of, if there is one."""
    call = _open_call.get()
    return call if call is not None and call.metric is metric else None


def restarting(metric: Any, update: Callable[..., None]) -> Callable[..., None]:
    """Return an `update` before which whatever the subclass keeps is reset, if the rows start afresh."""

    @functools.wraps(update)
    @uncompiled
    def wrapped(*args: Any, **kwargs: Any) -> None:
        metric._pipeline.restart_if_due(metric.reset)
        update(*args, **kwargs)

    return wrapped


def syncing(metric: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `compute` that sees the added states of as many ranks as it sees the rows of."""

    @functools.wraps(compute)
    @uncompiled
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        channel = metric._channel_of_steps() if open_call(metric) else metric._channel() if metric._syncs else None
        with added_states.synced(metric, channel):
            return compute(*args, **kwargs)

    return wrapped


@uncompiled
def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Add a batch through `update`, and return what `compute` makes of the rows that it passed on."""
    self._require_unsynced()
    self._pipeline.restart_if_due(self.reset)
    call, has_own_compute = Call(self, []), self._overrides("compute")
    token = _open_call.set(call)
    try:
        with added_states.afresh(self) if has_own_compute else nullcontext():
            self.update(*args, **kwargs)
            if not call.values:
                call.values.append(self._step_without_rows())
            value = self.compute() if has_own_compute else call.values[0]
    finally:
        _open_call.reset(token)
    if len(call.values) > 1:
        raise TorchMetricsUserError(
            f"`{type(self).__name__}.update` added several batches, so the call has no single value. Their rows have "
            "been counted. Use `update` in place of the call, or join the batches."
        )
    if has_own_compute:
        self._pipeline.step_values.of_subclass = value
    return value
