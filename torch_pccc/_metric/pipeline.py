"""The steps of an update and of a reading, in order. `Pipeline` is all of a metric but its TorchMetrics interface."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pccc._distributed import running
from torch_pccc._distributed.collectives import Channel
from torch_pccc._distributed.loop import MetricInfo, next_serial
from torch_pccc._input import tracing
from torch_pccc._input.arrays import Data
from torch_pccc._input.batch import Batch, read_batch
from torch_pccc._input.familiar import Familiar
from torch_pccc._input.shapes import Arrangement
from torch_pccc._metric import gradient
from torch_pccc._metric.life import Life, Phase, progress
from torch_pccc._metric.origin import Origin
from torch_pccc._metric.routine import Routine
from torch_pccc._metric.step_values import StepValues
from torch_pccc._metric.stream import Stream
from torch_pccc._state.accumulator import Accumulator
from torch_pccc._state.backlog import is_small

type Inputs = tuple[Data, Data, Data | None, Data | None]
"""Predictions, labels, weights and cluster ids."""


class Pipeline[Record]:
    """A stream, and what loops and Trainers mean for it. Any number of threads may use it."""

    def __init__(
        self, accumulator: Accumulator[Any, Record], device: torch.device, drop_padding: bool, group: Any
    ) -> None:
        self.accumulator, self.drop_padding, self.group = accumulator, drop_padding, group
        self.info = MetricInfo(next_serial(), accumulator.rules, needs_units=accumulator.confidence is not None)
        self.lock = threading.RLock()
        # An empty list keeps its identity within one pickle or copy, so a follower can find its leader there by it.
        self.token: list[None] = []
        self.was_called_in: int | None = None  # an evaluation whose value has not been read since
        self._routine: Routine | None = None
        self._routine_holds_in: tuple[Stream[Record] | None, Phase | None] = None, None
        self._begin(Life(), device)

    def _begin(self, life: Life, device: torch.device) -> None:
        self.stream, self.life, self.updates = Stream(self.accumulator, device, self.group), life, 0
        self.step_values = StepValues(self.accumulator, {})
        self.record: Any = None  # of the rows as they are now, if it has been worked out
        self.leader: Pipeline[Any] | None = None  # the member of a collection whose rows these are a copy of

    def reset(self) -> None:
        """Forget all rows and faults."""
        with self.lock:
            if self.leader is not None and self.leader.updates:
                self.leader.life.spent = True  # at its next update, since it may be read until then
            self._begin(Life(), self.stream.device)

    def restart_if_due(self, reset: Callable[[], None] = lambda: None) -> None:
        """Start afresh, with a call of `reset`, if rows that come now must not join those that are there."""
        with self.lock:
            if (life := self.life.next_life(progress.phase)) is not None:
                self.leader = None  # which starts afresh by itself, and may have its first batch already
                reset()
                self._begin(life, self.stream.device)

    def follow(self, leader: "Pipeline[Any]") -> None:
        """Hold the same rows as another member of a collection, which is updated on behalf of both."""
        with leader.lock, self.lock:
            self.stream, self.leader, self.record = leader.stream.copy(self.accumulator), leader, None

    def hold(self, state: Any, origin: Origin) -> None:
        """Replace the rows with those of a state that a wrapper hands back."""
        with self.lock:
            self.stream, self.record = self.stream.holding(None if any(origin) else state), None
            if any(origin):
                self.stream.merge(state, origin)

    def merge(self, state: Any, origin: Origin) -> None:
        """Add the rows of a state, which is left as it is."""
        with self.lock:
            if self.life.spent:  # or the next update would drop these rows with the old ones
                self._begin(Life(), self.stream.device)
            self.stream.merge(state, origin)
            self.updates, self.record = self.updates + 1, None

    def update(self, inputs: Inputs) -> None:
        """Add a batch."""
        if tracing.only_operations_count():
            self._update_from_inside_a_transform(inputs)
            return
        tracing.refuse_cuda_graphs(inputs[0])
        with self.lock:
            tensors: Any = inputs[:3]
            if (routine := self._try_routine(inputs)) is not None:
                self.stream.add_routinely(routine, tensors)
                return
            batch, _ = self._prepare(inputs)
            if batch is None:
                return
            if self._routine is None or self._routine.is_new:
                self.stream.add(batch.detached())
            else:  # the form is known, but the checks had to run, as they do after a reset
                self.stream.add_routinely(self._routine, tensors, batch.detached())

    def step(self, inputs: Inputs, field: str, differentiable: bool, channel: Channel | None) -> Tensor:
        """Add a batch, and return one of its own values: over all ranks, if there is a `channel`."""
        if tracing.only_operations_count():
            self._update_from_inside_a_transform(inputs)
            whole, arrangement = read_batch(self.accumulator.rules, *inputs)
            if not differentiable:
                tracing.require_values(whole.preds, "This metric")
            resolved = self.stream.class_axis.resolved(whole) if arrangement.ambiguous else whole
            return (
                self._by_definition(whole, field) * math.nan
                if resolved is None
                else self._by_definition(resolved, field)
            )
        tracing.refuse_cuda_graphs(inputs[0])
        with self.lock:
            if channel is None and (routine := self._try_routine(inputs)) is not None:
                tensors: Any = inputs[:3]
                values = self.stream.step_routinely(routine, tensors)
                batch = routine.familiar.batch(*tensors) if routine.familiar.has_graph else None
            else:
                batch, doubts = self._prepare(inputs)
                values = self._step_values(batch, doubts, channel)
            self.step_values, self.was_called_in = values, progress.open_evaluation
        value = values.get(field)
        assert value is not None
        if differentiable and channel is None and batch is not None and batch.needs_gradient:
            return gradient.attach(value, lambda saved: self._by_definition(saved, field), batch)
        return value

    def step_without_rows(self, channel: Channel | None) -> None:
        """Make NaN the values of a step, or those of the other ranks if there is a `channel`."""
        with self.lock:
            alone = Stream(self.accumulator, self.stream.device, self.group)
            self.step_values = self._values_of(alone, channel)

    def rows_to_report(self, channel: Channel | None) -> Any:
        """Return the state that a value is read from: over all ranks, if there is a `channel`."""
        running.note_reported(self.info.serial)
        owner = self.leader or self
        life = owner.life
        if life.outdates_loaded_rows:
            self.stream.loaded.clear()
            owner.stream.loaded.clear()
        faults = life.faults_of_reading()
        self.stream.prepare_to_report()
        state = self.stream.all_rows(faults) if channel is None else self.across_ranks(channel, faults)
        self.note_reported()
        return state

    def note_reported(self) -> None:
        """Note that the rows have been reported."""
        for pipeline in (self, self.leader or self):
            pipeline.life.reported, pipeline.was_called_in = True, None

    def across_ranks(self, channel: Channel, faults: list[str] | None = None) -> Any:
        """Return the state of all ranks' rows. Every rank must call this."""
        owner = self.leader or self
        age = owner.life.age._replace(is_spent=owner.life.spent, is_current=owner.updates > 0 and not owner.life.spent)
        return self.stream.across_ranks(channel, faults or (), age, copies_count=not self.drop_padding)

    def drop_finished_rows(self) -> bool:
        """Forget the loaded rows of an epoch that was over, as another begins. Return whether there were any."""
        with self.lock:
            loaded = self.stream.loaded
            finished = [identity for identity, piece in loaded.items() if piece.finished]
            for identity in finished:
                del loaded[identity]
                self.record = None
        return bool(finished)

    def _try_routine(self, inputs: Inputs) -> Routine | None:
        """Count an update and return its routine, if `_prepare` would do nothing but what it did for the last."""
        routine, stream = self._routine, self.stream
        preds, target, weight, cluster = inputs
        if routine is None or cluster is not None or self._routine_holds_in != (stream, progress.phase):
            return None
        familiar = routine.familiar
        if self.life.spent or not (familiar.fits(preds, target, weight) and familiar.device == stream.device):
            return None
        if not stream.has_its_sample or (running.loops and not running.try_admit_unchanged(self.info, familiar.rows)):
            return None
        self.updates += 1
        self.record = None
        return routine

    def _prepare(self, inputs: Inputs) -> tuple[Batch | None, dict[str, Tensor | bool]]:
        """Take all the steps of an update up to the adding, and count it. Nothing changes if the input is refused.

        Return the rows that count, or None while their class axis is in doubt, and any doubts of the loop.
        """
        if inputs[3] is not None and not self.accumulator.takes_clusters:
            raise ValueError(
                "`cluster=` in `update` needs `PCCC` or `BrierScore` with `confidence` and `keep_units=True`. "
                "The one-call forms take it for every statistic."
            )
        given, arrangement = read_batch(self.accumulator.rules, *inputs)
        admitted = self._without_repeats(given)
        batch = admitted.batch
        self.accumulator.check(batch)

        self._restart_if_phase_is_new()
        self.updates, self.record, self.leader = self.updates + 1, None, None
        self._record_findings(admitted)
        if arrangement.shown_axis is not None:
            self.stream.show_class_axis(arrangement.shown_axis)
        self._note_the_form(inputs, batch if batch is given else None, arrangement)
        return self.stream.resolved(batch) if arrangement.ambiguous else batch, admitted.doubts

    def _without_repeats(self, batch: Batch) -> running.Admitted:
        if running.loops and self.drop_padding:
            return running.admit(batch, self.info)
        running.note_use()
        return running.Admitted(batch, {})

    def _restart_if_phase_is_new(self) -> None:
        """Rows that were reported, or loaded from a finished epoch, must not join those of a new epoch or loader."""
        self.restart_if_due()
        if progress.phase is not None:
            self.life.phases.add(progress.phase)
        if self.stream.loaded:
            self.drop_finished_rows()

    def _record_findings(self, admitted: running.Admitted) -> None:
        """Keep what the loop found with the rows, so that all ranks learn of it when they sync."""
        stream = self.stream
        if admitted.surplus:
            stream.surplus = admitted.surplus
        if admitted.balance is not None:
            stream.balances += (admitted.balance,)
        if admitted.doubts:
            stream.move(admitted.batch.preds.device)
            stream.add_doubts(admitted.doubts)

    def _note_the_form(self, inputs: Inputs, whole_batch: Batch | None, arrangement: Arrangement) -> None:
        """Make the routine that of this input, or None unless it became a whole batch through views alone."""
        preds, target, weight, cluster = inputs
        self._routine_holds_in = self.stream, progress.phase
        needs_more = self.accumulator.rules.labels is not None or self.accumulator.needs_row_ids
        if whole_batch is None or cluster is not None or needs_more:
            self._routine = None
        elif self._routine is None or not self._routine.familiar.fits(preds, target, weight):
            familiar = Familiar.of((preds, target, weight), whole_batch, arrangement)
            self._routine = None if familiar is None else Routine(familiar, is_small(whole_batch))

    def _step_values(
        self, batch: Batch | None, doubts: dict[str, Tensor | bool], channel: Channel | None
    ) -> StepValues:
        accumulator = self.accumulator
        if batch is not None and channel is None and not doubts:
            return self.stream.step(batch.detached())
        alone = Stream(accumulator, self.stream.device if batch is None else batch.preds.device, self.group)
        alone.add_doubts(doubts | ({"class_axis": True} if batch is None else {}))
        if batch is not None:
            self.stream.add(batch.detached())
            alone.add(batch.detached())
        return self._values_of(alone, channel)

    def _values_of(self, alone: Stream[Record], channel: Channel | None) -> StepValues:
        accumulator = self.accumulator
        state = alone.own_rows() if channel is None else alone.across_ranks(channel, copies_count=not self.drop_padding)
        return StepValues(accumulator, accumulator.headline(state), lambda: state)

    def _update_from_inside_a_transform(self, inputs: Inputs) -> None:
        """The state is no part of what is differentiated or traced, and fake tensors have nothing to add to it."""
        if tracing.faking():
            return
        preds, target, weight, cluster = map(tracing.unwrapped, inputs)
        tracing.refuse_cuda_graphs(preds)
        with self.lock, tracing.outside_transforms():
            batch, _ = self._prepare((preds, target, weight, cluster))
            if batch is not None:
                self.stream.add(batch.map(Tensor.detach))

    def _by_definition(self, batch: Batch, field: str) -> Tensor:
        quick = self.accumulator.for_headline
        return quick.headline(quick.of(batch))[field]
