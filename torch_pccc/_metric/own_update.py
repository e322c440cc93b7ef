"""Calling a metric whose class has an `update` of its own, such as one that filters or reshapes its input."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc._input.tracing import uncompiled


class Call(NamedTuple):
    """A metric that is being called, and the value of each batch that its `update` has passed on."""

    metric: Any
    values: list[Tensor]


open_call: ContextVar[Call | None] = ContextVar("open_call", default=None)


@uncompiled
def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Add a batch through `update`, and return the value of what that passed on, or NaN if it passed on nothing."""
    call = Call(self, [])
    token = open_call.set(call)
    try:
        self.update(*args, **kwargs)
    finally:
        open_call.reset(token)
    if len(call.values) > 1:
        raise TorchMetricsUserError(
            f"`{type(self).__name__}.update` added several batches, so the call has no single value. Their rows have "
            "been counted. Use `update` in place of the call, or join the batches."
        )
    return call.values[0] if call.values else self._step_without_rows()
