"""The `Metric` base class. TorchMetrics' private members are touched here alone."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc import _gradient, _padding, _ranks, _saved
from torch_pccc._accumulator import Accumulator, Additive, Record
from torch_pccc._arrays import Data, tracked
from torch_pccc._eager import eager
from torch_pccc._faults import PADDING
from torch_pccc._inputs import Batch

_CPU = torch.device("cpu")
_UPDATE_NOT_SCALAR = "An entry of `scalars()` has no state. Update the metric that it came from."


class _Unwrapped(Metric):
    """A `Metric` without the stock wrappers, which lose state on errors and cache across ranks."""

    full_state_update = False

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return compute


class Streaming(_Unwrapped, Generic[Record]):
    """An accumulator's state as a `Metric`: one result for any ranks, batches and precision."""

    __jit_ignored_attributes__: ClassVar = ["device", "_accumulator", "_computed", "_scalars", "_unread", "_step"]
    __jit_unused_properties__: ClassVar = [*Metric.__jit_unused_properties__, "_state"]
    _field: ClassVar[str]  # of the record, for `compute`
    _limits: ClassVar[tuple[str, ...]] = ()  # the fields of its interval
    if TYPE_CHECKING:  # on Python 3.10, TorchScript takes `Any` for `Final`
        _computed: Any  # the last record
        _forward_cache: Any
    _step: dict[str, Tensor]  # the values of the last `forward`
    _unread: set[int]  # the scalars that have not yet read the last record
    _owner: int | None  # the rank that a loaded state belongs to

    def __init__(
        self,
        accumulator: Accumulator[Any, Record],
        scalars: dict[str, tuple[str, int | None]],
        drop_padding: bool,
        **metric_kwargs: Any,
    ) -> None:
        super().__init__(**metric_kwargs)
        self.drop_padding = drop_padding
        self._accumulator = accumulator
        # MetricCollection shares equal states of equal name, so the name carries the options.
        self._name = accumulator.name + ("" if drop_padding else "_with_padding")
        self._serial = _padding.serial()
        # `reset` builds its own zeros. This default is for wrappers, and takes no memory.
        zero = torch.zeros((), dtype=torch.float64, device=_CPU)
        self.add_state(self._name, zero if isinstance(accumulator, Additive) else [], "sum")
        if isinstance(accumulator, Additive):
            self._defaults[self._name] = zero.expand(accumulator.length)
        # Lightning logs only the metrics that it finds among the submodules, and looks once.
        self._scalars = {name: _Scalar(self, *source) for name, source in scalars.items()}
        for name, scalar in self._scalars.items():
            self.add_module(f"_{name}", scalar)
        self._device = _CPU if self._device.type in ("meta", "mps") else self._device
        self.reset()

    @property
    def _state(self) -> Any:
        return self.__dict__[self._name]

    def _keep(self, state: Any) -> None:
        self.__dict__[self._name], self.__dict__["_computed"] = state, None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != self.__dict__.get("_name") or name not in self.__dict__:
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            self._keep(value)
        elif value.dtype == torch.float64:  # ClasswiseWrapper would cast it
            self._keep(self._accumulator.unpack(value))

    def reset(self) -> None:
        """Forget all rows and faults."""
        self._keep(self._accumulator.empty(self._device))
        self.__dict__.update(
            _update_count=0, _forward_cache=None, _cache=None, _is_synced=False, _step={}, _unread=set(), _owner=None
        )

    # Adding rows.

    @eager
    def update(self, preds: Data, target: Data, sample_weight: Data | None = None) -> None:
        """Add a batch. Wrong shapes raise here; wrong values raise from `compute`, on every rank.

        Args:
            preds: Predictions, with rows on axis 0 and any classes on axis 1.
            target: Labels.
            sample_weight: One weight per row, or per position. A weight of 0 removes it.
        """
        self._keep(self._with_batch(preds, target, sample_weight, alone=False)[0])

    @torch.jit.unused
    @eager
    def forward(self, preds: Any, target: Any, sample_weight: Any = None) -> Tensor:
        """Add a batch as `update` does, and return that batch's value, or NaN if it has wrong values."""
        accumulator = self._accumulator
        state, batch = self._with_batch(preds, target, sample_weight, alone=True)
        shared = self.dist_sync_on_step and self.distributed_available_fn()
        step = accumulator.values(self._merged(state) if shared else state)
        # Never in place: the members of a MetricCollection may share the old state.
        self._keep(accumulator.merge(state, self._state))
        value = step[self._field]
        self.__dict__.update(_step=step, _forward_cache=value)
        if self.is_differentiable and not shared and any(map(tracked, (preds, target, sample_weight))):
            batch = batch or accumulator.batch(preds, target, sample_weight)
            return _gradient.attach(value, self._value_of, batch)
        return value

    def _value_of(self, batch: Batch) -> Tensor:
        return self._accumulator.plain_values(batch)[self._field]

    def _with_batch(self, preds: Data, target: Data, weight: Data | None, alone: bool) -> tuple[Any, Batch | None]:
        """Return the state with the batch in it, or `alone` the batch's own, and the rows that counted."""
        self._require_unsynced()
        self._claim()
        accumulator, batch = self._accumulator, None
        state = accumulator.empty(self._device) if alone else self._state
        whole = not self.drop_padding or _padding.counts_whole(preds, self._serial)
        if not (whole and accumulator.add_directly(state, preds, target, weight)):
            batch = accumulator.batch(preds, target, weight)
            batch, located = _padding.drop_repeats(batch, self._serial) if self.drop_padding else (batch, True)
            if batch.preds.device != self._device:
                self._move(batch.preds.device)
                state = accumulator.empty(self._device) if alone else self._state
            if not torch.is_inference_mode_enabled() and accumulator.tally(state).is_inference():
                state = _each(state, Tensor.clone)  # made under inference mode, and read-only outside it
            state = accumulator.add(state, batch.detached(), self._update_count)
            if not located:
                fault = accumulator.empty(self._device)
                accumulator.tally(fault)[PADDING].fill_(1)
                state = accumulator.merge(fault, state)
        self.__dict__["_update_count"] += 1
        return state, batch

    def _require_unsynced(self) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced already. Call `unsync()` first.")

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of a metric with the same options, or of its `metric_state`. It is left as it is."""
        self._require_unsynced()
        other: Any = incoming_state
        if isinstance(other, Streaming) and other._accumulator == self._accumulator:
            other._claim()
            other = other.metric_state
        if not isinstance(other, dict) or self._name not in other:
            got = f"a state named {list(other)}" if isinstance(other, dict) else repr(other)
            raise ValueError(f"Only metrics with the same options can be merged. This is {self!r}, got {got}.")
        self._reduce_states(other)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        accumulator, incoming = self._accumulator, incoming_state[self._name]
        if not len(incoming) or accumulator.tally(incoming).dtype != torch.float64:
            if len(incoming) and (isinstance(incoming, list) or incoming.any()):
                raise ValueError(
                    "The state to merge was cast to a lower precision. Keep its wrapper from `.to(dtype)`."
                )
            return  # an unused slot of Running
        self._claim()
        self._keep(accumulator.merge(_each(self._state, Tensor.clone), _each(incoming, lambda t: t.to(self._device))))
        self._update_count += 1

    # Reading the result.

    @eager
    def summary(self) -> Record:
        """Return all that the state knows, as plain data. Every rank must call this, as with `compute`.

        Raises:
            ValueError: If any rank was given wrong values since the last `reset`.
        """
        _padding.forget_ended_loop()
        # No cache across ranks: an idle rank cannot know that another has new rows, and would leave it waiting.
        shared = self.sync_on_compute and not self._is_synced and self.distributed_available_fn()
        if shared or self._computed is None or not self.compute_with_cache:
            self._claim()
            record: Any = self._accumulator.summary(self._merged(self._state) if shared else self._state)
            if not self.update_called and not torch.as_tensor(record.count, device=_CPU).any():
                warnings.warn(f"`compute` was called on {self!r} before `update`.", stacklevel=3)
            self.__dict__.update(_computed=record, _unread=set())
        return self._computed  # type: ignore[no-any-return]

    def compute(self) -> Tensor:
        """Return the value over all rows on all ranks, in float64. Every rank must call this."""
        return self._pick(self.summary(), self._field)

    def _pick(self, record: Any, field: str, index: int | None = None) -> Tensor:
        value: Tensor = getattr(record, field)
        return (value if index is None else value[index]).to(self._device, copy=True)

    def scalars(self, prefix: str = "") -> dict[str, Metric]:
        """Return metrics for `self.log_dict`. They share this metric's one update and one sync."""
        if not self._scalars:
            raise ValueError(f"{self!r} has too many classes to log each. Average them, or use `summary()`.")
        return {prefix + name: scalar for name, scalar in self._scalars.items()}

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot `val`, or else the current value with its interval. Return the figure and axes."""
        if val is not None:
            return self._plot(val, ax)
        record = self.summary()
        _, ax = self._plot(self._pick(record, self._field), ax)
        limits = [getattr(record, field) for field in self._limits]
        if limits and limits[0] is not None:
            ends, places = [limit.reshape(-1).tolist() for limit in limits], range(limits[0].numel())
            ax.vlines(places, *ends, color="black")
            ax.plot([*places, *places], [*ends[0], *ends[1]], "k_", markersize=24)  # a short bar hides in the marker
        return ax.figure, ax

    # Ranks.

    def _merged(self, state: Any, gather: _ranks.Gather | None = None, group: Any = None) -> Any:
        return _ranks.merged(self._accumulator, state, group or self.process_group, gather or self.dist_sync_fn)

    def sync(
        self,
        dist_sync_fn: _ranks.Gather | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Hold the rows of all ranks until `unsync`."""
        if should_sync and (distributed_available or self.distributed_available_fn)():
            self._require_unsynced()
            self._claim(syncing=True)
            own = self._state
            self._keep(self._merged(own, dist_sync_fn, process_group))
            self._cache, self._is_synced = {self._name: own}, True

    @contextmanager
    def sync_context(
        self,
        dist_sync_fn: _ranks.Gather | None = None,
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

    # Devices and copies.

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> "Streaming[Record]":
        """Follow the device alone. Every `*-true` precision casts the module, and must not cast the sums."""
        device = fn(torch.empty(0, device=_CPU if self._device.type == "meta" else self._device)).device
        self._move(_CPU if device.type == "mps" else device)
        return self

    def _move(self, device: torch.device) -> None:
        if device != self._device:
            hollow, self._device = self._device.type == "meta", device
            self._keep(self._accumulator.empty(device) if hollow else _each(self._state, lambda t: t.to(device)))
            if self._cache is not None:
                self._cache = {self._name: _each(self._cache[self._name], lambda t: t.to(device))}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_computed": None, "_unread": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._serial = _padding.serial()
        # `ddp_spawn` hands all ranks the same shared memory, and `update` works in place.
        self._keep(_each(self._state, Tensor.clone))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Streaming[Record]":
        memo[id(self.process_group)] = self.process_group  # a handle, which cannot be copied
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._accumulator!r})"

    # Saving.

    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return this rank's rows if the metric is persistent, or all ranks' inside `sync_context`."""
        destination = {} if destination is None else destination
        if self._persistent[self._name]:
            self._claim()
            place = (0, 1) if self._is_synced else _ranks.place(self.process_group)
            destination.update(
                _saved.write(_saved.Saved(self._accumulator.pack(self._state), *place), prefix, self._accumulator.name)
            )
        return destination

    def whole_state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Return `state_dict()` with the rows of all ranks. Every rank must call this."""
        with self.sync_context(
            should_sync=self._persistent[self._name] and self.sync_on_compute and not self._is_synced
        ):
            return self.state_dict(prefix=prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *lists: Any) -> None:
        if prefix + _saved.HEADER not in state_dict:
            _, _, _, unexpected_keys, _ = lists
            unexpected_keys += [key for key in state_dict if key.startswith(prefix)]
            return
        accumulator = self._accumulator
        dtype = torch.float64 if isinstance(accumulator, Additive) else torch.int64
        saved = _saved.read(state_dict, prefix, accumulator.name, dtype)
        state = accumulator.unpack(saved.packed.to(self._device))
        if saved.ranks > 1 and (saved.rank, saved.ranks) != _ranks.place(self.process_group):
            warnings.warn(
                f"The saved metric holds only the rows of rank {saved.rank} of {saved.ranks}. "
                "To save all ranks' rows in one file, call `state_dict()` inside `metric.sync_context()`.",
                stacklevel=2,
            )
        self.reset()
        self._keep(state)
        self._owner = saved.rank

    def _claim(self, syncing: bool = False) -> None:
        """Keep a loaded state on one rank. Not decided on loading, which may come before the ranks start."""
        if self._owner is not None and not self._update_count and not self._is_synced:
            rank, ranks = _ranks.place(self.process_group)
            if rank != self._owner % ranks and (syncing or self.sync_on_compute):
                self._keep(self._accumulator.empty(self._device))


def _each(state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(state) if isinstance(state, Tensor) else [change(tensor) for tensor in state]


class _Scalar(_Unwrapped):
    """One field of a metric's record, as the `Metric` with a scalar result that Lightning can log."""

    __jit_ignored_attributes__: ClassVar = ["device", "_source"]
    __jit_unused_properties__: ClassVar = [*Metric.__jit_unused_properties__, "_forward_cache", "device"]

    def __init__(self, parent: Streaming[Any], field: str, index: int | None) -> None:
        super().__init__()
        self._source = (parent, field, index)  # in a tuple, the parent is not made a submodule

    @property  # type: ignore[override]
    def _forward_cache(self) -> Tensor | None:
        parent, field, index = self._source
        value: Tensor | None = parent._step.get(field)
        return value if value is None or index is None else value[index]

    @_forward_cache.setter
    def _forward_cache(self, value: None) -> None:
        """The parent holds it."""

    @property
    def device(self) -> torch.device:
        return self._source[0].device

    def update(self, *_: Any, **__: Any) -> None:
        raise TorchMetricsUserError(_UPDATE_NOT_SCALAR)

    @torch.jit.unused
    def forward(self, preds: Any = None, target: Any = None, sample_weight: Any = None) -> Tensor:
        raise TorchMetricsUserError(_UPDATE_NOT_SCALAR)

    def compute(self) -> Tensor:
        # The first entry to ask syncs, and each other may read that record once, on all ranks alike.
        parent, field, index = self._source
        if parent._computed is None or id(self) not in parent._unread:
            parent.summary()
            parent._unread.update(map(id, parent._scalars.values()))
        parent._unread.discard(id(self))
        return parent._pick(parent._computed, field, index)

    def reset(self) -> None:
        parent = self._source[0]
        if parent.update_called or parent._owner is not None or parent._computed is not None:
            parent.reset()

    def __repr__(self) -> str:
        return f"<{self._source[1]} for Lightning's log_dict; outside it, use summary()>"

    def to(self, *_: Any, **__: Any) -> "_Scalar":
        return self  # `self.log` calls this on every step

    def _apply(self, *_: Any, **__: Any) -> "_Scalar":
        return self
