"""A `Metric` without TorchMetrics' wrappers, which lose state on errors and cache results across ranks."""

from collections.abc import Callable
from typing import Any

from torchmetrics import Metric


class BareMetric(Metric):
    """Its `update` and `compute` run as they are written."""

    full_state_update = False

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return compute

    def __hash__(self) -> int:
        """Be known by identity. TorchMetrics hashes the state, which would empty the backlog at every look-up."""
        return id(self)
