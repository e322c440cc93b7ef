"""What a state must provide to be streamed. Nothing here knows of `Metric`, ranks or Lightning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._state.backlog import PartialSums
from torch_pccc._state.fields import Fields

type Adder = Callable[[Tensor, Tensor, Tensor, Tensor | None], bool]
"""Adds predictions, labels and weights of one form to a state in place, or adds nothing and returns False."""


class Accumulator[State, Record](ABC):
    """An empty state, a way to add a batch, a merge and a summary.

    The merge is associative and commutative, with the empty state as its identity. That is what makes the result
    the same for any batches and ranks. An accumulator holds options only, and never changes.
    """

    rules: Rules
    name: str  # spells out every option that affects what the state means
    confidence: float | None = None
    takes_clusters = False  # whether `update` may name each row's unit
    needs_row_ids = False  # whether rows without a cluster need an id that is unique in the epoch

    @abstractmethod
    def empty(self, device: torch.device) -> State:
        """Return the state of no rows."""

    @abstractmethod
    def add(self, state: State, batch: Batch) -> State:
        """Return `state` with the batch in it. `state` may be reused, and nothing of the batch is aliased."""

    @abstractmethod
    def merge(self, state: State, other: State) -> State:
        """Return both as one. `state` may be reused; `other` is left as it is."""

    @abstractmethod
    def add_faults(self, state: State, counts: Tensor) -> State:
        """Return `state` with more faults. `state` may be reused."""

    @abstractmethod
    def copy(self, state: State, device: torch.device) -> State:
        """Return a state on `device` that can be added to without changing this one."""

    @abstractmethod
    def to_fields(self, state: State) -> dict[str, Tensor]:
        """Return the state as named float64 or int64 tensors, in a form that depends on no tuning constant."""

    @abstractmethod
    def from_fields(self, fields: Mapping[str, Tensor]) -> State:
        """Undo `to_fields`."""

    @abstractmethod
    def to_tensors(self, state: State) -> Tensor | list[Tensor]:
        """Return the state as TorchMetrics' wrappers can hold it, without copying."""

    @abstractmethod
    def from_tensors(self, tensors: Any) -> State:
        """Undo `to_tensors`."""

    @abstractmethod
    def signature(self, state: State) -> NDArray[np.float64]:
        """Return a few checksums and their magnitudes, as two rows. The same rows in any order give the same."""

    @abstractmethod
    def headline(self, state: State) -> dict[str, Tensor]:
        """Return the cheapest loggable values, NaN on faults, without reading from the device."""

    def headline_of_batch(self, batch: Batch) -> dict[str, Tensor] | None:
        """Return the `headline` of one small batch, if there is a shorter way than through its state."""
        return None

    def details(self, state: State) -> dict[str, Tensor]:
        """Return the loggable values that `headline` leaves out, NaN on faults."""
        return {}

    @abstractmethod
    def summary(self, state: State) -> Record:
        """Return all that the state knows, or raise on its faults."""

    @property
    def for_headline(self) -> "Accumulator[Any, Any]":
        """The cheapest accumulator with the same headline."""
        return self

    def adder_for(self, batch: Batch) -> Adder | None:
        """Return a kernel that does what `add` does, for any batch of this one's form, if there is one."""
        return None

    def partial_sums(self, batch: Batch) -> PartialSums | None:
        """Do the first part of `add` for a large batch, if the rest is worth doing once for many."""
        return None

    def checked_headline(self, state: State) -> tuple[dict[str, Tensor], int]:
        """Raise as `summary` does, and return the headline and the count, if that is quicker than a whole record."""
        record: Any = self.summary(state)
        return vars(record), record.count

    def check(self, batch: Batch) -> None:  # noqa: B027
        """Refuse, from its shapes alone, a batch that this state cannot take."""

    def check_total(self, elements: int) -> None:  # noqa: B027
        """Refuse to hold this many predictions, if the state keeps them all."""

    def of(self, batch: Batch) -> State:
        """Return the state of one batch."""
        return self.add(self.empty(batch.preds.device), batch)

    def renumbered(self, state: State, offset: int) -> State:
        """Return a state as if each of its rows had been given a larger id. It is left as it is."""
        return state

    def compact(self, state: State) -> State:
        """Return the same state in the form that is quickest to read and send."""
        return state


class Additive[Record](Accumulator[Tensor, Record]):
    """An accumulator whose state is one float64 vector of sums, with a length set by the options."""

    fields: Fields  # the first is "faults"

    def empty(self, device: torch.device) -> Tensor:
        return torch.zeros(self.fields.size, dtype=torch.float64, device=device)

    def merge(self, state: Tensor, other: Tensor) -> Tensor:
        return writable(state).add_(other)

    def add_faults(self, state: Tensor, counts: Tensor) -> Tensor:
        state = writable(state)
        state[self.fields.spans["faults"]] += counts
        return state

    def copy(self, state: Tensor, device: torch.device) -> Tensor:
        return state.to(device, copy=True)

    def to_fields(self, state: Tensor) -> dict[str, Tensor]:
        return vars(self.fields.view(state))

    def from_fields(self, fields: Mapping[str, Tensor]) -> Tensor:
        return self.fields.pack(fields)

    def to_tensors(self, state: Tensor) -> Tensor:
        return state

    def from_tensors(self, tensors: Any) -> Tensor:
        if tensors.shape != (self.fields.size,):
            raise ValueError(f"Expected {self.fields.size} sums, got shape {tuple(tensors.shape)}.")
        return tensors.contiguous()  # type: ignore[no-any-return]

    def signature(self, state: Tensor) -> NDArray[np.float64]:
        return checksums(state.cpu().numpy(), [span.start for span in self.fields.spans.values()])


def with_faults(shapes: Mapping[str, tuple[int, ...]]) -> Fields:
    """Declare the fields of an additive state."""
    return Fields({"faults": (len(faults.NAMES),), **shapes})


def writable(state: Tensor) -> Tensor:
    """Return a tensor that may be changed in place. One made under inference mode is read-only outside it."""
    return state.clone() if state.is_inference() and not torch.is_inference_mode_enabled() else state


def checksums(values: NDArray[Any], starts: list[int]) -> NDArray[np.float64]:
    """Return a signature with one checksum for each run of `values` that begins at one of the `starts`."""
    values = np.where(np.isfinite(values), values, 0)
    by_place = values * (1 + np.arange(len(values)) * 0.6180339887498949 % 1)
    return np.stack([np.add.reduceat(by_place, starts), np.add.reduceat(abs(by_place), starts)])


def state_name(stem: str, **options: object) -> str:
    """Return an identifier made of the options that are set."""
    words = [
        key if value is True else f"{key}_{value}"
        for key, value in options.items()
        if value is not None and value is not False
    ]
    return "_".join([stem, *words]).replace("-", "m").replace(".", "p").replace("+", "")
