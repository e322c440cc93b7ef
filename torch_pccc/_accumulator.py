"""What a statistic must provide to be streamed. Nothing here knows of `Metric`, ranks or Lightning."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from torch_pccc._arrays import Data
from torch_pccc._inputs import Batch

State = TypeVar("State")
Record = TypeVar("Record")


class Accumulator(ABC, Generic[State, Record]):
    """A state with an empty value, a way to add a batch, a merge and a summary.

    The merge is associative and commutative, with the empty state as its identity. That is what makes
    the result the same for any batches and ranks. Accumulators are immutable, and equal if their
    options are.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """An identifier that spells out every option that affects the state."""

    @abstractmethod
    def empty(self, device: torch.device) -> State:
        """Return the state of no rows."""

    @abstractmethod
    def batch(self, preds: Data, target: Data, sample_weight: Data | None) -> Batch:
        """Check the shapes and types of a user's input."""

    @abstractmethod
    def add(self, state: State, batch: Batch, serial: int = 0) -> State:
        """Return `state` with the batch in it, perhaps in place. `serial` differs from batch to batch."""

    def add_directly(self, state: State, preds: Data, target: Data, sample_weight: Data | None) -> bool:
        """Add a user's input in place by a shortcut and return True, or do nothing and return False."""
        return False

    @abstractmethod
    def merge(self, state: State, other: State) -> State:
        """Return both as one. `state` may be reused; `other` is left as it is."""

    @abstractmethod
    def tally(self, state: State) -> Tensor:
        """Return the state's float64 tensor that starts with the fault counts."""

    @abstractmethod
    def pack(self, state: State) -> Tensor:
        """Return the state as one new vector, to send or save."""

    @abstractmethod
    def unpack(self, packed: Tensor) -> State:
        """Undo `pack`."""

    @abstractmethod
    def values(self, state: State) -> dict[str, Tensor]:
        """Return the loggable fields of the summary, NaN on faults, without reading from the device."""

    @abstractmethod
    def summary(self, state: State) -> Record:
        """Return all that the state knows, or raise on its faults."""

    def of(self, batch: Batch) -> State:
        """Return the state of one batch."""
        return self.add(self.empty(batch.preds.device), batch)

    def summary_of(self, preds: Data, target: Data, sample_weight: Data | None) -> Record:
        """Return the summary of one input, with no gradient."""
        return self.summary(self.of(self.batch(preds, target, sample_weight).detached()))

    def plain_values(self, batch: Batch) -> dict[str, Tensor]:
        """Return the `values` of one batch, through autograd if the statistic has a gradient."""
        return self.values(self.of(batch))


class Additive(Accumulator[Tensor, Record]):
    """An accumulator whose state is one float64 vector of sums, with a length set by the options."""

    @property
    @abstractmethod
    def length(self) -> int:
        """The length of the vector."""

    def empty(self, device: torch.device) -> Tensor:
        return torch.zeros(self.length, dtype=torch.float64, device=device)

    def merge(self, state: Tensor, other: Tensor) -> Tensor:
        return state.add_(other)

    def tally(self, state: Tensor) -> Tensor:
        return state

    def pack(self, state: Tensor) -> Tensor:
        return state.clone()

    def unpack(self, packed: Tensor) -> Tensor:
        if packed.shape != (self.length,) or packed.dtype != torch.float64:
            raise ValueError(f"Expected {self.length} float64 sums, got {packed.dtype} {tuple(packed.shape)}.")
        return packed.contiguous()  # kernels write to its memory


def state_name(stem: str, **options: object) -> str:
    """Return an identifier made of the options that are set."""
    words = [
        key if value is True else f"{key}_{value}"
        for key, value in options.items()
        if value is not None and value is not False
    ]
    return "_".join([stem, *words]).replace("-", "m").replace(".", "p").replace("+", "")
