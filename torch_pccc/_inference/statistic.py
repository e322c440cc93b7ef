"""What a statistic declares. Streaming, ranks, saving, intervals and paired tests follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pccc._inference.limits import normal_limits
from torch_pccc._inference.paired import Estimates, KeptUnits
from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import Values, values_of
from torch_pccc._state.accumulator import with_faults
from torch_pccc._state.backlog import PartialSums
from torch_pccc._state.fields import Fields, Shape, Sums


class Uncertainty(NamedTuple):
    """What is known of how the independent units differ. Each array is shaped like the estimate or field it is for."""

    se: dict[str, Any]
    units: Any  # their number
    products: dict[tuple[str, str], Any]  # over the units, Σ a·b for each of the statistic's `crossed` pairs


class Statistic(ABC):
    """Some sums over the rows, and a formula of them that is unchanged if all weights are scaled."""

    name: str  # of the state; it must spell out every option that affects the sums
    shapes: Mapping[str, Shape]  # of the sums: one number each, or one for each class
    estimates: tuple[str, ...]  # the outcomes of the formula that get intervals

    # The number of separate results. If it is above 1, each class has its own, and the sums include a `count`.
    results = 1
    # How the classes are averaged. It is part of the name of a state with intervals.
    pooling = "micro"
    # Pairs of sums, the wider one first, whose products over the units `limits` needs.
    crossed: tuple[tuple[str, str], ...] = ()
    # The sums that depend on labels and weights alone, which two models must share to be paired.
    label_only_sums: tuple[str, ...] = ()
    # Whether the first of the `smooth_sums` is Σw·y, which has a single entry for a row with one class index.
    starts_with_one_hot = False

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    @abstractmethod
    def terms(self, values: Values) -> dict[str, Tensor]:
        """Return what each entry adds to each sum."""

    @abstractmethod
    def formula(self, sums: Sums) -> dict[str, Any]:
        """Return the estimates, by operations that tensors and NumPy arrays share."""

    @property
    def kind(self) -> tuple[Any, ...]:
        """What two records must have in common to be paired."""
        return (self.name,)

    @property
    def smooth_sums(self) -> tuple[str, ...]:
        """The sums that the standard errors follow."""
        return tuple(self.shapes)

    def smooth_formula(self, sums: Sums) -> dict[str, Any]:
        """Return the estimates from the `smooth_sums`, without any correction for small samples."""
        return self.formula(sums)

    def headline(self, sums: Sums) -> dict[str, Any]:
        """Return the estimates that are wanted at every step."""
        return self.formula(sums)

    def headline_of_batch(self, batch: Batch) -> dict[str, Tensor] | None:
        """Return the same for one small batch, NaN on faults, if there is a shorter way than through its sums."""
        return None

    def way_to_partial_sums(self, batch: Batch) -> Callable[[Batch], PartialSums] | None:
        """Return the first part of `totals` for a large batch, if the rest is worth doing once for many."""
        return None

    def sums_by_cluster(self, batch: Batch, clusters: int) -> dict[str, Tensor] | None:
        """Return what `block_sums` does by row, but for each cluster, if there is a shorter way than through rows."""
        return None

    def limits(
        self, sums: Sums, values: dict[str, Any], spread: Uncertainty, level: float
    ) -> dict[str, tuple[Any, Any]]:
        """Return the lower and upper limit of each estimate."""
        return {name: normal_limits(values[name], spread.se[name], level) for name in self.estimates}

    def record(self, sums: Sums, values: dict[str, Any], kept_units: KeptUnits | None) -> Any:
        """Return the result that a user sees. `values` holds the count, the estimates and any intervals."""
        return Estimates(values, kept_units)

    @cached_property
    def fields(self) -> Fields:
        """The declared sums, after the faults and the number of positions that count for at least one class."""
        return with_faults({"positions": (), **self.shapes})

    def totals(self, batch: Batch) -> Tensor:
        """Return the sums of a batch that has rows, as the flat vector."""
        pieces = (self.block_sums(block, by_row=False) for block in blocks(batch, self.block_limit(batch)))
        return reduce(torch.add, map(self.fields.pack, pieces))

    def block_limit(self, batch: Batch) -> int:
        """Return how many elements to sum at a time."""
        return block_limit(batch)

    def block_sums(self, block: Batch, by_row: bool) -> dict[str, Tensor]:
        """Sum one block. With `by_row`, each sum but the faults is a matrix with a row for each row of the block."""
        values = values_of(block, self.rules)
        counted = values.counted if values.counted.shape[1] == 1 else values.counted.amax(1, keepdim=True)
        terms = {"positions": counted, **self.terms(values)}
        sums = {name: _reduced(term, self.fields.width(name), by_row) for name, term in terms.items()}
        return {"faults": faults.counted(values.fault_masks, values.p), **sums}


def _reduced(term: Tensor, width: int, by_row: bool) -> Tensor:
    """Sum over the positions, over the rows unless `by_row`, and over the classes if one number is wanted."""
    axes = [*([] if by_row else [0]), *([1] if width < term.shape[1] else []), *range(2, term.ndim)]
    summed = term.sum(axes, keepdim=True) if axes else term
    return summed.flatten(1).expand(-1, width)


def added(pieces: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Add named sums of the same shapes."""
    return reduce(lambda total, piece: {name: total[name] + piece[name] for name in total}, pieces)
