"""The states that a subclass adds with `add_state`. TorchMetrics' own code handles them, apart from the rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from torch_pccc._distributed.collectives import Channel

type States = dict[str, Any]


class _Holder(Metric):
    def update(self) -> None:
        """It only holds states."""

    def compute(self) -> None:
        """It only holds states."""


def of(metric: Any) -> States:
    """Return the added states, which are not copied."""
    return {name: getattr(metric, name) for name in metric._defaults if name != metric._name}


def apply(metric: Any, action: Callable[[Metric], object]) -> None:
    """Do something to a plain metric that has the added states alone, and keep what becomes of them."""
    if not (states := of(metric)):
        return
    holder = _Holder()
    for table in ("_defaults", "_reductions", "_persistent"):
        getattr(holder, table).update({name: getattr(metric, table)[name] for name in states})
    vars(holder).update(states, _device=metric.device, _update_count=max(1, metric._update_count))
    action(holder)
    vars(metric).update(holder.metric_state)
    metric._defaults.update(holder._defaults)


def reset(metric: Any) -> None:
    """Give the added states their defaults. A list is replaced and not cleared, since `Running` may still hold it."""
    vars(metric).update({name: [] for name, state in of(metric).items() if isinstance(state, list)})
    apply(metric, Metric.reset)


def sync(metric: Any, channel: Channel) -> States:
    """Reduce the added states over all ranks, unless `synced` has, and return what they were."""
    own = of(metric)
    if not metric._has_synced_added_states:
        apply(metric, lambda holder: holder._sync_dist(channel.gather or gather_all_tensors, channel.group))
    return own


@contextmanager
def synced(metric: Any, channel: Channel | None) -> Iterator[None]:
    """Hold the added states of all ranks for a while, if there is a `channel`."""
    own, were_synced = {} if channel is None else sync(metric, channel), metric._has_synced_added_states
    vars(metric).update(_has_synced_added_states=were_synced or channel is not None)
    try:
        yield
    finally:
        vars(metric).update(own, _has_synced_added_states=were_synced)


def can_be_merged(metric: Any) -> bool:
    """Whether the added states of two runs of batches make those of both."""
    return not metric.full_state_update and all(metric._reductions[name] is not None for name in of(metric))


@contextmanager
def set_aside(metric: Any, merge: bool) -> Iterator[None]:
    """Give the added states their defaults for a while. What they gain is dropped, unless it is to `merge`."""
    earlier = of(metric)
    reset(metric)
    try:
        yield
        if merge:
            apply(metric, lambda holder: holder._reduce_states(earlier))
            earlier = {}
    finally:
        vars(metric).update(earlier)
