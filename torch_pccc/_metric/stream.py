"""A stream of batches and the state that they make. It knows no framework."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_pccc._distributed import merge, originals
from torch_pccc._distributed.collectives import Channel, place
from torch_pccc._distributed.merge import NO_AGE, Age
from torch_pccc._distributed.replicas import Sample
from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.misreading import Suspicion
from torch_pccc._metric.class_axis import ClassAxis
from torch_pccc._metric.origin import UNKNOWN, Origin
from torch_pccc._metric.routine import Routine
from torch_pccc._metric.step_values import StepValues
from torch_pccc._state import saved
from torch_pccc._state.accumulator import Accumulator, Additive
from torch_pccc._state.backlog import Backlog, Tensors, is_small


class Stream[Record]:
    """This rank's rows since the last reset. It is not safe for threads; its owner holds a lock."""

    def __init__(self, accumulator: Accumulator[Any, Record], device: torch.device, group: Any = None) -> None:
        self.accumulator, self.device = accumulator, device
        self.loaded: dict[str, saved.Piece] = {}  # rows from files, which other ranks may have loaded too
        self._merged: dict[str, saved.Piece] = {}  # such rows, or those of all ranks, from other streams
        self.is_on_all_ranks = False
        self.surplus = 0  # rows that a sampler of an unknown kind dealt this rank, beyond an even share
        self.balances: tuple[originals.Balance, ...] = ()  # one for each loop that had repeats
        self.group = group
        self._rank, self._ranks = 0, 1
        self._state: Any = None  # made when first needed
        self._is_shared = False  # with something that must not see it change
        self._backlog = Backlog()
        self._suspicion = Suspicion(accumulator.rules)
        self.sample = Sample()
        self._rows = 0  # that were given ids
        self._elements = 0
        self.class_axis = ClassAxis(accumulator)

    # Adding rows.

    def add(self, batch: Batch) -> None:
        """Add a batch with no graph behind it."""
        batch = self._received(batch)
        if is_small(batch):
            self._let_wait(batch)
        else:
            self._add_large(batch)

    @property
    def has_its_sample(self) -> bool:
        """Whether it has seen enough predictions to tell its rows from those of other ranks."""
        return self.sample.full

    def add_routinely(self, routine: Routine, tensors: Tensors, batch: Batch | None = None) -> None:
        """Add an input of a form that has come before. Unless the stream `has_its_sample`, it needs the `batch` too."""
        if batch is None:
            self._received_routinely(routine, tensors)
        else:
            self._received(batch)
        if routine.adder is not None and routine.adder(self._own_state(), *tensors):
            return
        if routine.waits:
            self._let_wait_routinely(routine, tensors)
        else:
            self._add_large(routine.familiar.batch(*tensors).detached())
            routine.note_work_without_kernel()

    def step(self, batch: Batch) -> StepValues:
        """Add a batch, and return its own values."""
        return self._stepped(self._received(batch))

    def step_routinely(self, routine: Routine, tensors: Tensors) -> StepValues:
        """Do as `step`, on an input that `add_routinely` would take."""
        self._received_routinely(routine, tensors)
        if routine.adder is not None:
            alone = self.accumulator.empty(self.device)
            if routine.adder(alone, *tensors):
                return self._merged_as_step(alone)
        routine.note_work_without_kernel()
        return self._stepped(routine.familiar.batch(*tensors).detached())

    def show_class_axis(self, axis: int) -> None:
        """Note which axis a batch showed to be the classes'. Batches that fitted both are read that way."""
        if (state := self.class_axis.show(axis)) is not None:
            self._add_state(state)

    def resolved(self, ambiguous: Batch) -> Batch | None:
        """Return a batch as the stream's other batches read. If none has shown how, keep it under both readings."""
        batch = self.class_axis.resolved(ambiguous)
        if batch is None:
            self.class_axis.keep_both_readings(self._received(ambiguous.detached(), knows_class_axis=False))
        return batch

    def add_doubts(self, doubts: dict[str, Tensor | bool]) -> None:
        """Count the faults that hold."""
        for name, holds in doubts.items():
            self._state = self.accumulator.add_faults(self._own_state(), faults.one(name, self.device) * holds)

    def merge(self, state: Any, origin: Origin = UNKNOWN) -> None:
        """Add the rows of a state, which is left as it is, as if they came after this stream's."""
        accumulator = self.accumulator
        self._rank, self._ranks = place(self.group)
        pieces: list[saved.Piece] = []
        if self._ranks > 1 and origin.is_on_all_ranks:
            state, pieces = accumulator.empty(self.device), [saved.new_piece(accumulator.to_fields(state))]
        elif self._ranks > 1 and origin.parts is not None:
            state, pieces = origin.parts
        if origin.ids_used and (offset := self._rows * self._ranks):
            state = accumulator.renumbered(state, offset)
            states = (accumulator.renumbered(accumulator.from_fields(piece.fields), offset) for piece in pieces)
            pieces = [one._replace(fields=accumulator.to_fields(new)) for one, new in zip(pieces, states, strict=True)]
        self._add_state(state)
        for piece in pieces:  # one rank that merges the same rows twice means them to count twice
            is_repeat = piece.identity in self._merged or piece.identity in self.loaded
            identity = f"{piece.identity}+{len(self._merged)}" if is_repeat else piece.identity
            self._merged[identity] = piece._replace(identity=identity, finished=False)
        self._rows += -(-origin.ids_used // self._ranks)
        self.surplus, self.balances = self.surplus + origin.surplus, self.balances + origin.balances
        if origin.sample is not None:
            self.sample = self.sample.joined(origin.sample)

    def load(self, pieces: Iterable[saved.Piece]) -> None:
        """Take saved rows. They stay apart, so that a file which several ranks load can count once."""
        for piece in pieces:
            self.accumulator.from_fields(piece.fields)  # fail now, if it does not fit
            self.loaded[piece.identity] = piece
            self._rows = max(self._rows, -(-piece.ids_used // place(self.group)[1]))

    def holding(self, state: Any) -> "Stream[Record]":
        """Return a stream like this one with other rows: those of a state that is shared, or with None no rows."""
        stream = Stream(self.accumulator, self.device, self.group)
        stream._state, stream._is_shared = state, True
        if state is not None:
            stream._rows, stream._ranks = self._rows, self._ranks
        return stream

    # Reading. Whatever reads must go through `own_rows`, which empties the backlog.

    def prepare_to_report(self) -> None:
        """Do what is quicker on the host, for a caller that will wait for the device anyway."""
        self._suspicion.read_back()

    def own_rows(self, faults_too: Iterable[str] = ()) -> Any:
        """Return the state of the rows that are not kept apart. The caller must not change it."""
        self._flush()
        accumulator = self.accumulator
        state = accumulator.empty(self.device) if self._state is None else self._state
        found = [faults.one(name, self.device) for name in faults_too]
        if self.class_axis.is_in_doubt:
            found.append(faults.one("class_axis", self.device))
        if (misread := self._suspicion.faults(self.device)) is not None:
            found.append(misread)
        return (
            accumulator.add_faults(accumulator.copy(state, self.device), torch.stack(found).sum(0)) if found else state
        )

    def all_rows(self, faults_too: Iterable[str] = ()) -> Any:
        """Return the state of all the rows that this rank holds. The caller must not change it."""
        state = self.own_rows(faults_too)
        if not (pieces := self._kept_apart()):
            return state
        return merge.with_pieces(self.accumulator, self.accumulator.copy(state, self.device), pieces, self.device)

    def lent(self) -> tuple[Any, Origin]:
        """Return `all_rows` to something that will keep them, and where they came from."""
        state, pieces = self.all_rows(), self._kept_apart()
        self._is_shared = True
        sample, parts = self.sample if self.sample.values else None, (self.own_rows(), pieces) if pieces else None
        ids_used = self._rows * place(self.group)[1] if self._rows else 0
        return state, Origin(sample, self.surplus, self.balances, ids_used, self.is_on_all_ranks, parts)

    def across_ranks(
        self, channel: Channel, faults_too: Iterable[str] = (), age: Age = NO_AGE, copies_count: bool = False
    ) -> Any:
        """Return the state of all ranks' rows. Every rank must call this."""
        self._flush()
        if self._state is not None:
            self._state = self.accumulator.compact(self._state)
        balance = originals.summed(self.balances)
        remarks = merge.Remarks(Sample() if copies_count else self.sample, self.surplus, age, balance)
        state = self.own_rows(faults_too)
        return merge.across_ranks(self.accumulator, state, remarks, self._kept_apart(), channel, self.device)

    def pieces(self, rank: int, ranks: int, finished: bool) -> list[saved.Piece]:
        """Return this rank's rows, to be saved as those of one `rank` among `ranks`."""
        pieces = [piece._replace(finished=piece.finished or finished) for piece in self._kept_apart()]
        if self._state is not None or self._backlog or self.class_axis.is_in_doubt or ranks > 1:
            fields = self.accumulator.to_fields(self.own_rows())
            pieces.append(saved.new_piece(fields, rank, ranks, finished, self._rows * self._ranks))
        return pieces

    # Devices and copies.

    def move(self, device: torch.device) -> None:
        """Follow the input or the model to a device. The meta device has no values, so leaving it leaves no rows."""
        if device == self.device:
            return
        self._flush()
        if self.device.type == "meta":
            self._state, self._suspicion = None, Suspicion(self.accumulator.rules)
        elif self._state is not None:
            self._state = self.accumulator.copy(self._state, device)
        self.class_axis = self.class_axis.copy(device, with_rows=self.device.type != "meta")
        self.device = device

    def copy(self, accumulator: Accumulator[Any, Record] | None = None) -> "Stream[Record]":
        """Return an independent stream of the same rows, perhaps read with other options."""
        self._flush()
        self._is_shared = True
        twin = copy.copy(self)
        twin.accumulator = accumulator or self.accumulator
        twin.loaded, twin._backlog, twin._suspicion = dict(self.loaded), Backlog(), copy.copy(self._suspicion)
        twin._merged, twin.class_axis = dict(self._merged), self.class_axis.copy(self.device)
        return twin

    def _kept_apart(self) -> list[saved.Piece]:
        return [*self.loaded.values(), *self._merged.values()]

    def _add_state(self, state: Any) -> None:
        self._state = self.accumulator.merge(self._own_state(), self.accumulator.copy(state, self.device))

    def _received(self, batch: Batch, knows_class_axis: bool = True) -> Batch:
        self._count(batch.size)
        if batch.preds.device != self.device:
            self.move(batch.preds.device)
        if knows_class_axis and not self._suspicion.cleared:
            self._suspicion.watch(batch)
        if not self.sample.full:
            # Asked only now, since a metric is often made before the ranks start.
            self._rank, self._ranks = place(self.group)
            self.sample = self.sample.extended(batch, self.accumulator.rules) if self._ranks > 1 else Sample(full=True)
        return self._with_ids(batch) if self.accumulator.needs_row_ids else batch

    def _received_routinely(self, routine: Routine, tensors: Tensors) -> None:
        familiar = routine.familiar
        self._count(familiar.size)
        if not (self._suspicion.cleared or self._suspicion.passes_over(familiar.rows)):
            self._suspicion.watch(familiar.batch(*tensors).detached())
        if routine.should_look_for_kernel:
            routine.look_for_kernel(self.accumulator, tensors)

    def _stepped(self, batch: Batch) -> StepValues:
        """A small batch waits if its headline can be had without its whole state."""
        accumulator, quick = self.accumulator, self.accumulator.for_headline
        small = is_small(batch)
        state_dwarfs_it = isinstance(accumulator, Additive) and batch.size < accumulator.fields.size
        headline = accumulator.headline_of_batch(batch) if small else None
        if headline is None and quick is not accumulator and (small or state_dwarfs_it):
            headline = quick.headline(quick.of(batch))
        if headline is None:
            return self._merged_as_step(accumulator.of(batch))
        kept = self._let_wait(batch)
        return StepValues(accumulator, headline, lambda: accumulator.of(kept))

    def _merged_as_step(self, alone: Any) -> StepValues:
        accumulator = self.accumulator
        self._state = accumulator.merge(self._own_state(), alone)
        return StepValues(accumulator, accumulator.headline(alone), lambda: alone)

    def _count(self, elements: int) -> None:
        self.accumulator.check_total(self._elements + elements)  # now, and not when the backlog is summed
        self._elements += elements

    def _with_ids(self, batch: Batch) -> Batch:
        """Know each row that has no cluster by its place in the epoch, counting as a sampler deals rows to ranks."""
        if batch.cluster is not None:
            return batch
        first, self._rows = self._rows * self._ranks + self._rank, self._rows + batch.rows
        ids = torch.arange(first, first + batch.rows * self._ranks, self._ranks, device=batch.preds.device)
        return batch._replace(cluster=ids)

    def _add_large(self, batch: Batch) -> None:
        if (sums := self.accumulator.partial_sums(batch)) is None:
            self._state = self.accumulator.add(self._own_state(), batch)
            return
        self._backlog.put_partial(sums)
        if self._backlog.full:
            self._flush()

    def _let_wait(self, batch: Batch) -> Batch:
        kept = self._backlog.put(batch)
        if self._backlog.full:
            self._flush()
        return kept

    def _let_wait_routinely(self, routine: Routine, tensors: Tensors) -> None:
        if self._backlog.full:  # an error has kept it from being emptied
            self._flush()
        self._backlog.put_familiar(routine.familiar, tensors, routine.shelf_for(tensors))
        if self._backlog.full:
            self._flush()
            routine.note_work_without_kernel()

    def _flush(self) -> None:
        if self._backlog:
            for waiting in self._backlog.drain():
                include = self.accumulator.add if isinstance(waiting, Batch) else self.accumulator.merge
                self._state = include(self._own_state(), waiting)

    def _own_state(self) -> Any:
        """Return the state, in a form that may be changed in place."""
        if self._state is None:
            self._state = self.accumulator.empty(self.device)
        elif self._is_shared:
            self._state = self.accumulator.copy(self._state, self.device)
        self._is_shared = False
        return self._state
