"""A `Pipeline` as a TorchMetrics `Metric`. Only this folder touches its private names."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc._distributed.collectives import Channel, Gather
from torch_pccc._input.arrays import Data
from torch_pccc._input.tracing import has_values, traced, uncompiled
from torch_pccc._metric import added_states, own_methods
from torch_pccc._metric.base import BareMetric
from torch_pccc._metric.life import progress
from torch_pccc._metric.loan import is_held_by, last_loan, origin_of
from torch_pccc._metric.pipeline import Pipeline
from torch_pccc._metric.scalars import Logged, Scalar, Scalars
from torch_pccc._metric.stream import Stream
from torch_pccc._state.accumulator import Accumulator, Additive, state_name

_CPU = torch.device("cpu")


class StreamingMetric[Record](BareMetric):
    """One result for any ranks, batches and precision."""

    __jit_ignored_attributes__: ClassVar = ["device", "_pipeline", "_scalars", "_unsynced", "_shared", "_arguments"]
    __jit_unused_properties__: ClassVar = [
        *Metric.__jit_unused_properties__,
        *("_update_count", "update_count", "update_called", "_forward_cache", "device", "_syncs"),
    ]
    _field: str  # of the record, for `compute`
    _shared: Any  # the record that entries of `scalars()` may share, and when they may

    def __init__(
        self, accumulator: Accumulator[Any, Record], logged: dict[str, Logged], drop_padding: bool, **metric_kwargs: Any
    ) -> None:
        super().__init__(**metric_kwargs)
        if self.compute_on_cpu:
            raise ValueError(
                "`compute_on_cpu=True` would make every update wait for the device, so it is not supported. "
                "To keep the state on the CPU, pass CPU tensors."
            )
        self.drop_padding = drop_padding
        device = _CPU if self._device.type in ("meta", "mps") else self._device
        # MetricCollection shares equal states of equal name, so the name carries the options.
        name = state_name(accumulator.name, with_padding=not drop_padding, axis=accumulator.rules.class_dim)
        # This default is only for wrappers, and takes no memory.
        zero = torch.zeros((), dtype=torch.float64, device=_CPU)
        self.add_state(name, zero if isinstance(accumulator, Additive) else [], "sum")
        if isinstance(accumulator, Additive):
            self._defaults[name] = zero.expand(accumulator.fields.size)
        del vars(self)[name]
        self._pipeline, self._name = Pipeline(accumulator, device, drop_padding, self.process_group), name
        self._unsynced: Stream[Record] | None = None
        self._shared, self._iterations, self._has_synced_added_states = None, 0, False
        # Lightning logs only the metrics that it finds among the submodules, and looks once.
        self._scalars: dict[str, Metric] = {key: Scalar(self, f"_{key}", one) for key, one in logged.items()}
        for key, scalar in self._scalars.items():
            self.add_module(f"_{key}", scalar)

    @uncompiled
    def update(self, preds: Data, target: Data, sample_weight: Data | None = None, cluster: Data | None = None) -> None:
        """Add a batch. Wrong shapes raise here; wrong values raise from `compute`, on every rank.

        Args:
            preds: Predictions, with rows on axis 0.
            target: Labels.
            sample_weight: One weight per row, or per position. A weight of 0 removes it.
            cluster: With `keep_units`, the integer id of each row's independent unit, such as its patient.
        """
        if self._is_synced:
            self._require_unsynced()
        if (call := own_methods.open_call(self)) is None:
            self._pipeline.update((preds, target, sample_weight, cluster))
        elif not call.has_its_rows:
            call.values.append(StreamingMetric.forward(self, preds, target, sample_weight, cluster))

    @torch.jit.unused
    @uncompiled
    def forward(self, preds: Any, target: Any, sample_weight: Any = None, cluster: Any = None) -> Tensor:
        """Add a batch as `update` does, and return that batch's value, or NaN if it has wrong values."""
        self._require_unsynced()
        inputs = preds, target, sample_weight, cluster
        return self._pipeline.step(inputs, self._field, bool(self.is_differentiable), self._channel_of_steps())

    def reset(self) -> None:
        """Forget all rows and faults."""
        self._pipeline.reset()
        added_states.reset(self)
        vars(self).update(_is_synced=False, _unsynced=None, _shared=None, _cache=None)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of a metric with the same options, or of its `metric_state`. It is left as it is."""
        self._require_unsynced()
        other: Any = incoming_state
        states = other.metric_state if isinstance(other, StreamingMetric) else other
        if not isinstance(states, dict) or self._name not in states:
            got = f"a state named {list(other)}" if isinstance(other, dict) else repr(other)
            raise ValueError(f"Only metrics with the same options can be merged. This is {self!r}, got {got}.")
        if missing := added_states.of(self).keys() - states.keys():
            raise ValueError(f"The metric to merge lacks the states {sorted(missing)}.")
        self._reduce_states(states)

    @uncompiled
    def summary(self) -> Record:
        """Return all that the state knows, as plain data. Every rank must call this, as with `compute`.

        Raises:
            ValueError: If any rank was given wrong values since the last `reset`.
        """
        pipeline = self._pipeline
        if (call := own_methods.open_call(self)) is not None and call.has_its_rows:
            return pipeline.step_values.record()  # type: ignore[no-any-return]
        with pipeline.lock:
            if self._has_cached_record():
                return _with_own_tensors(pipeline.record)  # type: ignore[no-any-return]
            record: Any = pipeline.accumulator.summary(self._rows_to_report())
            pipeline.record = None if self._syncs or traced() else record
        self._warn_if_empty(record.count)
        return _with_own_tensors(record)  # type: ignore[no-any-return]

    @uncompiled
    def compute(self) -> Tensor:
        """Return the value over all rows on all ranks, in float64. Every rank must call this."""
        pipeline = self._pipeline
        if (call := own_methods.open_call(self)) is not None and call.has_its_rows:
            return call.values[0]
        with pipeline.lock:
            if self._has_cached_record() or traced() or self.device.type == "meta":
                return self._picked(self.summary(), Logged(self._field))
            values, count = pipeline.accumulator.checked_headline(self._rows_to_report())
        self._warn_if_empty(count)
        return values[self._field].to(self.device, copy=True)

    def scalars(self, prefix: str = "") -> dict[str, Metric]:
        """Return metrics for `self.log_dict`. They share this metric's one update and one sync."""
        if not self._scalars:
            raise ValueError(f"{self!r} has too many classes to log each. Average them, or use `summary()`.")
        return Scalars(self, self._scalars, prefix)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot `val`, or else the current value with its interval. Return the figure and axes."""
        if val is not None:
            return self._plot(val, ax)
        record = self.summary()
        _, ax = self._plot(self._picked(record, Logged(self._field)), ax)
        limits = [getattr(record, f"{self._field}_{end}", None) for end in ("low", "high")]
        if limits[0] is not None and limits[1] is not None:
            lows, highs = (limit.reshape(-1).tolist() for limit in (limits[0], limits[1]))
            places = range(len(lows))
            ax.vlines(places, lows, highs, color="black")
            ax.plot([*places, *places], [*lows, *highs], "k_", markersize=24)  # a short bar hides in the marker
        return ax.figure, ax

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        arguments = ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).get("_arguments", {}).items()
            if name in parameters and repr(value) != repr(parameters[name].default)
        )
        return f"{type(self).__name__}({arguments[:300]})"

    def _has_cached_record(self) -> bool:
        # Nothing is cached across ranks: an idle rank cannot know that another has new rows, and would not wait.
        if self._pipeline.record is None or not self.compute_with_cache or self._syncs or progress.phase is not None:
            return False
        self._pipeline.note_reported()
        return True

    def _rows_to_report(self) -> Any:
        return self._pipeline.rows_to_report(self._channel() if self._syncs else None)

    def _warn_if_empty(self, count: Any) -> None:
        if not self._pipeline.updates and not traced():
            count = torch.as_tensor(count, device=None if isinstance(count, Tensor) else _CPU)
            if has_values(count) and not count.any():
                warnings.warn(f"`compute` was called on {self!r} before `update`.", stacklevel=4)

    # Subclasses, whose `update` and `compute` are used wherever TorchMetrics would use them.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (cls._overrides("update") or cls._overrides("compute")) and not cls._overrides("forward"):
            cls.forward = own_methods.forward  # type: ignore[method-assign]

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(StreamingMetric, method)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return own_methods.restarting(self, update) if self._overrides("update") else update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return own_methods.syncing(self, compute) if self._overrides("compute") else compute

    def _drop_finished_rows(self) -> None:
        if self._pipeline.drop_finished_rows():
            added_states.reset(self)

    def _step_without_rows(self) -> Tensor | None:
        self._pipeline.step_without_rows(self._channel_of_steps())
        return self._forward_cache

    # Ranks.

    @property
    def _syncs(self) -> bool:
        return bool(self.sync_on_compute and not self._is_synced and self.distributed_available_fn())

    def sync(
        self,
        dist_sync_fn: Gather | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Hold the rows of all ranks until `unsync`."""
        if should_sync and (distributed_available or self.distributed_available_fn)():
            self._require_unsynced()
            pipeline, channel = self._pipeline, self._channel(dist_sync_fn, process_group)
            with pipeline.lock:
                whole = pipeline.stream.holding(pipeline.across_ranks(channel))
                self._cache = added_states.sync(self, channel)
                whole.is_on_all_ranks = True
                self._unsynced, self._is_synced, pipeline.stream, pipeline.record = pipeline.stream, True, whole, None

    def unsync(self, should_unsync: bool = True) -> None:
        """Go back to this rank's own rows."""
        if should_unsync:
            if self._unsynced is None:
                raise TorchMetricsUserError("The metric is not synced.")
            self._unsynced.move(self.device)
            self._pipeline.stream, self._pipeline.record = self._unsynced, None
            vars(self).update(self._cache or {}, _is_synced=False, _unsynced=None, _cache=None)

    @contextmanager
    def sync_context(
        self,
        dist_sync_fn: Gather | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        should_unsync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> Iterator[None]:
        """Hold the rows of all ranks inside a `with` block, and let go of them even if it raises."""
        self.sync(dist_sync_fn, process_group, should_sync, distributed_available)
        try:
            yield
        finally:
            self.unsync(should_sync and should_unsync and self._is_synced)

    def _channel(self, gather: Gather | None = None, group: Any = None) -> Channel:
        return Channel(group or self.process_group, gather or self.dist_sync_fn)

    def _channel_of_steps(self) -> Channel | None:
        return self._channel() if self.dist_sync_on_step and self.distributed_available_fn() else None

    def _require_unsynced(self) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced already. Call `unsync()` first.")

    # What the entries of `scalars()` ask.

    def _picked(self, record: Any, logged: Logged) -> Tensor:
        value: Tensor = getattr(record, logged.field)
        return (value if logged.index_of_class is None else value[logged.index_of_class]).to(self.device, copy=True)

    def _step_value(self, logged: Logged) -> Tensor | None:
        value = self._pipeline.step_values.get(logged.field)
        return value if value is None or logged.index_of_class is None else value[logged.index_of_class]

    def _epoch_value(self, logged: Logged) -> Tensor:
        """Entries share a record only over a stretch that all ranks see alike: an iteration, or Lightning's reading."""
        stretch = "iteration" if self._iterations else progress.hooks if progress.lightning_is_reading() else None
        occasion = stretch, None if self._syncs else self._pipeline.updates
        if stretch is None or self._shared is None or self._shared[0] != occasion:
            vars(self)["_shared"] = occasion, self.summary()
        return self._picked(self._shared[1], logged)

    @contextmanager
    def _sharing_one_sync(self) -> Iterator[None]:
        vars(self).update(_shared=None, _iterations=self._iterations + 1)
        try:
            yield
        finally:
            vars(self).update(_shared=None, _iterations=self._iterations - 1)

    def _reset_once(self) -> None:
        pipeline = self._pipeline
        if pipeline.updates or pipeline.stream.loaded or pipeline.life.reported:
            self.reset()

    # What TorchMetrics' wrappers and Lightning expect of a `Metric`.

    def __getattr__(self, name: str) -> Any:
        if name != vars(self).get("_name"):
            return super().__getattr__(name)
        return last_loan.take(self._pipeline)

    def __setattr__(self, name: str, value: Any) -> None:
        pipeline = vars(self).get("_pipeline")
        if pipeline is None or name != vars(self).get("_name"):
            super().__setattr__(name, value)
            if pipeline is not None and name in ("drop_padding", "process_group"):
                pipeline.drop_padding = self.drop_padding
                pipeline.group = pipeline.stream.group = self.process_group
            return
        lender = last_loan.lender()
        if lender is not None and lender is not pipeline and (lender is pipeline.leader or last_loan.is_current(value)):
            if not self._is_synced:  # or the rows of all ranks would give way to the leader's own
                pipeline.follow(lender)
        elif _is_whole(value) and not is_held_by(pipeline, value):  # ClasswiseWrapper would cast it
            pipeline.hold(pipeline.accumulator.from_tensors(value), origin_of(value))

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        incoming, pipeline = incoming_state[self._name], self._pipeline
        if _is_whole(incoming):
            pipeline.merge(pipeline.accumulator.from_tensors(incoming), origin_of(incoming))
        elif len(incoming) and (isinstance(incoming, list) or incoming.any()):  # otherwise an unused slot of Running
            raise ValueError("The state to merge was cast to a lower precision. Keep its wrapper from `.to(dtype)`.")
        added_states.apply(self, lambda holder: holder._reduce_states(incoming_state))

    @property
    def _update_count(self) -> int:
        return self._pipeline.updates

    @_update_count.setter
    def _update_count(self, count: int) -> None:
        if "_pipeline" in vars(self):
            self._pipeline.updates = count

    @property  # type: ignore[override]
    def _forward_cache(self) -> Tensor | None:
        values = self._pipeline.step_values
        return values.get(self._field) if values.of_subclass is None else values.of_subclass

    @_forward_cache.setter
    def _forward_cache(self, value: None) -> None:
        """The pipeline holds it."""

    @property
    def device(self) -> torch.device:
        """The device of the state, which follows the input."""
        return self._pipeline.stream.device

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "", recurse: bool = True) -> Self:  # type: ignore[override]
        """The rows follow the device alone. Every `*-true` precision casts the module, and must not cast the sums."""
        torch.nn.Module._apply(self, fn, recurse)
        added_states.apply(self, lambda holder: holder._apply(fn, exclude_state))
        device = fn(torch.empty(0, device=_CPU if self.device.type == "meta" else self.device)).device
        with self._pipeline.lock:
            self._pipeline.stream.move(_CPU if device.type == "mps" else device)
        return self


def _with_own_tensors(record: Any) -> Any:
    """Return a record that the caller may change in place, while the metric keeps the original."""
    twin = copy.copy(record)
    vars(twin).update({name: value.clone() for name, value in vars(record).items() if isinstance(value, Tensor)})
    return twin


def _is_whole(tensors: Any) -> bool:
    """Whether a state that a wrapper held is there, and has not been cast."""
    return len(tensors) > 0 and (tensors if isinstance(tensors, Tensor) else tensors[0]).dtype == torch.float64
