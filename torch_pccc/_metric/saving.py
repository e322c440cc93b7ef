"""A metric in a state dict, in a pickle and in a copy."""

import copy
import warnings
import weakref
from typing import Any

import torch
from torchmetrics.metric import jit_distributed_available

from torch_pccc._distributed.collectives import place
from torch_pccc._metric import added_states
from torch_pccc._metric.adapter import StreamingMetric
from torch_pccc._metric.old_pickles import upgraded
from torch_pccc._metric.scalars import Scalars
from torch_pccc._state import format_1, saved

ENTRY = "saved._extra_state"
_SETTINGS = ("dist_sync_on_step", "process_group", "dist_sync_fn", "sync_on_compute", "compute_with_cache")
_MEMBERS = ("_modules", "_parameters", "_buffers", "_defaults", "_reductions")
# The pipelines of rebuilt metrics, by the id of their `token`.
_rebuilt: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _EntryHolder(torch.nn.Module):
    """Tells `torch.distributed.checkpoint` that the entry's key exists. The metric itself writes and reads it."""

    def get_extra_state(self) -> None:
        return None

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        return None


class _Rows:
    """A metric's rows in `__getstate__`. A pickle takes their saved form, and a copy takes them as they are.

    The metric cannot have a `__deepcopy__` for that: `ClasswiseWrapper` would pass it off as its own.
    """

    def __init__(self, metric: "SavableMetric[Any]") -> None:
        pipeline = metric._pipeline
        self._metric = metric
        with pipeline.lock:
            self._stream = (metric._unsynced or pipeline.stream).copy()
            self._life = (pipeline.leader or pipeline).life.for_a_copy()

    def __reduce__(self) -> Any:
        return self._metric._entry().__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Rows":
        memo[id(self._metric.process_group)] = self._metric.process_group  # a handle, which cannot be copied
        return self

    def give_to(self, twin: "SavableMetric[Any]") -> None:
        twin._pipeline.stream, twin._pipeline.life = self._stream.copy(), self._life
        twin.training = self._metric.training


class SavableMetric[Record](StreamingMetric[Record]):
    """A metric whose saved forms name only public classes, so that later releases can open them."""

    def _remember(self, **arguments: Any) -> None:
        """End a constructor. A pickle holds its arguments, and whatever is added to the metric from now on."""
        self._arguments = arguments | {"drop_padding": self.drop_padding}
        self._own_names = frozenset([*vars(self), *self._modules, self._name, "_own_names", "saved"])

    def persistent(self, mode: bool = False) -> None:
        """Say whether `state_dict()` holds the metric's rows."""
        super().persistent(mode)
        self._modules.pop("saved", None)
        if mode:
            self.add_module("saved", _EntryHolder())

    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return this rank's rows if the metric is persistent, or all ranks' inside `sync_context`."""
        destination = {} if destination is None else destination
        torch.nn.Module.state_dict(self, destination=destination, prefix=prefix, keep_vars=keep_vars)
        destination.pop(prefix + ENTRY, None)  # which `_EntryHolder` left empty
        added_states.apply(self, lambda holder: holder.state_dict(destination, prefix, keep_vars))
        if self._persistent[self._name]:
            destination[prefix + ENTRY] = self._entry()
        return destination

    def whole_state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Return `state_dict()` with the rows of all ranks. Every rank must call this."""
        should_sync = self._persistent[self._name] and self.sync_on_compute and not self._is_synced
        with self.sync_context(should_sync=should_sync):
            if should_sync:  # every rank will load the added states, and they would then count once for each
                vars(self).update(self._cache or {})
            return self.state_dict(prefix=prefix)

    def _entry(self) -> saved.Entry:
        pipeline = self._pipeline
        whose = (0, 1) if self._is_synced else place(self.process_group)
        with pipeline.lock:
            life = (pipeline.leader or pipeline).life
            pieces = pipeline.stream.pieces(*whose, life.is_finished or life.spent)
        return saved.write(pipeline.accumulator.name, pieces, *place())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name, pieces, own_keys = self._pipeline.accumulator.name, None, [ENTRY]
        if prefix + ENTRY in state_dict:
            pieces = saved.read(state_dict[prefix + ENTRY], name)
        elif prefix + format_1.HEADER in state_dict:
            pieces, own_keys = [format_1.read(state_dict, prefix, name)], [format_1.HEADER, name]
        if pieces is not None:
            self._warn_of_missing_ranks(pieces)
            self._hold(pieces)
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in own_keys}
        added = {name: others.pop(prefix + name) for name in added_states.of(self) if prefix + name in others}
        vars(self).update(copy.deepcopy(added))
        # A buffer or parameter that the file lacks keeps its value, since files up to release 0.5.1 hold none.
        torch.nn.Module._load_from_state_dict(
            self, others, prefix, local_metadata, strict, [], unexpected_keys, error_msgs
        )

    def _hold(self, pieces: list[saved.Piece]) -> None:
        stream = self._pipeline.stream.holding(None)
        stream.load(pieces)
        self._pipeline.leader = None
        self.reset()
        self._pipeline.stream = stream

    def _warn_of_missing_ranks(self, pieces: list[saved.Piece]) -> None:
        """Each of as many ranks may load its own file. Any other number of ranks must find its part of them all."""
        if not pieces or pieces[-1].finished:
            return
        (rank, ranks), last = place(self.process_group), pieces[-1]
        found = {piece.rank for piece in pieces if piece.ranks == last.ranks}
        if last.ranks > 1 and not (found >= set(range(rank, last.ranks, ranks)) and rank < last.ranks):
            warnings.warn(
                f"The saved metric holds only the rows of rank {last.rank} of {last.ranks}. "
                "To save all ranks' rows in one file, call `whole_state_dict()` on every rank.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        # The rows come first, so that a deep copy learns from them to leave the process group alone.
        rows, leader = {"saved": _Rows(self), "updates": self._update_count}, self._pipeline.leader
        tokens = {"token": self._pipeline.token, "leader_token": None if leader is None else leader.token}
        return rows | tokens | self._description()

    def _description(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        if self.distributed_available_fn is not jit_distributed_available:
            settings["distributed_available_fn"] = self.distributed_available_fn
        added = {name: {k: v for k, v in vars(self)[name].items() if k not in self._own_names} for name in _MEMBERS}
        attributes = {name: value for name, value in vars(self).items() if name not in self._own_names}
        attributes |= self._cache or {}  # a copy is not synced
        # A copy of the metric's own entries cannot be made before that of the metric.
        own = {name: one.prefix for name, one in attributes.items() if isinstance(one, Scalars) and one.parent is self}
        return {
            "arguments": self._arguments | settings,
            "drop_padding": self.drop_padding,  # it may have been set since, and the argument is in the state's name
            "persistent": self._persistent[self._name],
            "persistent_by_name": self._persistent,  # `ClasswiseWrapper` holds this very dict, and so must its copy
            "members": added,
            "attributes": {name: value for name, value in attributes.items() if name not in own},
            "prefixes_of_scalars": own,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "arguments" in state else upgraded(state)
        self._rebuild(state)
        if isinstance(state["saved"], _Rows):
            state["saved"].give_to(self)
        else:
            self._pipeline.stream.load(saved.read(state["saved"], self._pipeline.accumulator.name))
        pipeline = self._pipeline
        pipeline.updates, pipeline.token = state["updates"], state.get("token", pipeline.token)
        pipeline.leader = _rebuilt.get(id(state.get("leader_token")))
        _rebuilt[id(pipeline.token)] = pipeline

    def _rebuild(self, description: dict[str, Any]) -> None:
        # A user's subclass may have any constructor, so the library's own is run.
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("torch_pccc."))
        ours.__init__(self, **description["arguments"])  # type: ignore[misc]
        self.drop_padding = description.get("drop_padding", self.drop_padding)
        self.persistent(description["persistent"])
        by_name = description.get("persistent_by_name", {})
        by_name.update(self._persistent)
        self._persistent = by_name
        vars(self).update(description["attributes"])
        for name, prefix in description.get("prefixes_of_scalars", {}).items():
            vars(self)[name] = ours.scalars(self, prefix)  # type: ignore[attr-defined]
        for name, members in description["members"].items():
            vars(self)[name].update(members)
