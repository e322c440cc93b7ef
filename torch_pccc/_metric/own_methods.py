"""A subclass with an `update` or a `compute` of its own, such as one that filters its input or rescales its value."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc._input.tracing import uncompiled
from torch_pccc._metric import added_states
from torch_pccc._metric.step_values import FaultyStepError


class Call(NamedTuple):
    """A metric that is being called, and the value of each batch that its `update` has passed on."""

    metric: Any
    values: list[Tensor]
    has_its_rows: bool = False  # then `update` adds no more, and `compute` and `summary` are those of the batch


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
        _restart_if_due(metric)
        update(*args, **kwargs)

    return wrapped


def syncing(metric: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `compute` that sees the added states of as many ranks as it sees the rows of."""

    @functools.wraps(compute)
    @uncompiled
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        is_of_step = (call := open_call(metric)) is not None and call.has_its_rows
        channel = metric._channel_of_steps() if is_of_step else metric._channel() if metric._syncs else None
        with added_states.synced(metric, channel):
            return compute(*args, **kwargs)

    return wrapped


@uncompiled
def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Add a batch through `update`, and return what `compute` makes of the rows that it passed on."""
    _restart_if_due(self)
    call, has_own_compute = Call(self, []), self._overrides("compute")
    updates_once = added_states.can_be_merged(self)
    with added_states.set_aside(self, merge=True) if has_own_compute and updates_once else nullcontext():
        with _inside(call):
            self.update(*args, **kwargs)
        value = call.values[0] if call.values else self._step_without_rows()
        if has_own_compute:
            aside = nullcontext() if updates_once else added_states.set_aside(self, merge=False)
            with _inside(Call(self, [value], has_its_rows=True)), aside, suppress(FaultyStepError):
                if not updates_once:  # TorchMetrics too gets such states of one batch from a second update
                    self.update(*args, **kwargs)
                value = self._pipeline.step_values.of_subclass = self.compute()
    if len(call.values) > 1:
        raise TorchMetricsUserError(
            f"`{type(self).__name__}.update` added several batches, so the call has no single value. Their rows have "
            "been counted. Use `update` in place of the call, or join the batches."
        )
    return value


def _restart_if_due(metric: Any) -> None:
    metric._pipeline.restart_if_due(metric.reset)
    metric._drop_finished_rows()


@contextmanager
def _inside(call: Call) -> Iterator[None]:
    token = _open_call.set(call)
    try:
        yield
    finally:
        _open_call.reset(token)
