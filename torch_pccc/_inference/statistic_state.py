"""Any statistic as a state: its sums and, for intervals, what is kept of its units."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._inference.buckets import Groups, Slots
from torch_pccc._inference.delta import Delta, Reading, moves
from torch_pccc._inference.limits import standard_error
from torch_pccc._inference.paired import Difference, KeptUnits, Moves, differences
from torch_pccc._inference.products import Products
from torch_pccc._inference.statistic import Statistic, Uncertainty
from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import checked_confidence
from torch_pccc._input.tracing import has_values, only_operations_count
from torch_pccc._shortcut import Replaceable
from torch_pccc._state.accumulator import Adder, Additive, checksums, writable
from torch_pccc._state.arithmetic import any_of, for_formulas, nan_if, to_tensor, where
from torch_pccc._state.backlog import PartialSums
from torch_pccc._state.fields import Fields, Sums

# Beyond this many pooled classes Σ z zᵀ is too large. It decides what is saved, so it is part of the format.
MOST_CLASSES_WITH_PRODUCTS = 1024


@Replaceable
def add_totals(statistic: Statistic, state: Tensor, batch: Batch) -> Tensor:
    """Add the sums of a batch to a state. They are added last, so running out of memory leaves it as it was."""
    if batch.needs_gradient or only_operations_count():
        return state + statistic.totals(batch)
    return writable(state).add_(statistic.totals(batch))


@Replaceable
def totals_adder(statistic: Statistic, batch: Batch) -> Adder | None:
    """Return `add_totals` as a kernel that is ready for this form of batch. The definition has none."""
    return None


@Replaceable
def headline_of(statistic: Statistic, totals: Tensor) -> dict[str, Tensor]:
    """Return the estimates that are wanted at every step."""
    return _headline(statistic, statistic.fields.view(for_formulas(totals)))


@Replaceable
def has_kernel(statistic: Statistic, batch: Batch) -> bool:
    """Whether `add_totals` would hand this batch to a kernel."""
    return False


@np.errstate(all="ignore")
def _headline(statistic: Statistic, sums: Sums) -> dict[str, Tensor]:
    return {name: to_tensor(value) for name, value in nan_if(any_of(sums.faults), statistic.headline(sums)).items()}


def _moved_together(values: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    moved = torch.cat([value.reshape(-1) for value in values.values()]).to(device)
    # Views that were made together could not be changed in place by a caller who tracks gradients.
    pieces = map(Tensor.detach, moved.split([value.numel() for value in values.values()]))
    return {name: piece.view(value.shape) for (name, value), piece in zip(values.items(), pieces, strict=True)}


class StatisticAccumulator(Additive[Any]):
    """The state of a statistic, and its one-call forms."""

    def __init__(self, statistic: Statistic, confidence: float | None = None, keep_units: bool = False) -> None:
        self.statistic, self.rules, self.confidence = statistic, statistic.rules, checked_confidence(confidence)
        if keep_units and confidence is None:
            raise ValueError("`keep_units=True` is for intervals, so it needs a `confidence` such as 0.95.")
        self.spread: Products | Slots | Groups | None = None
        self.name, self.fields = statistic.name, statistic.fields
        if confidence is not None:
            too_wide = statistic.results == 1 and (self.rules.classes or 0) > MOST_CLASSES_WITH_PRODUCTS
            self.spread = (Slots if keep_units else Groups if too_wide else Products)(self.delta)
            self.name += f"_{'slots' if keep_units else 'spread'}_{statistic.pooling}"
            self.fields = Fields(statistic.fields.shapes | self.spread.shapes)
        self.takes_clusters, self.needs_row_ids = keep_units, isinstance(self.spread, Slots | Groups)

    @cached_property
    def delta(self) -> Delta:
        """The delta method for this statistic."""
        return Delta(self.statistic)

    @cached_property
    def for_headline(self) -> "StatisticAccumulator":
        return self if self.spread is None else StatisticAccumulator(self.statistic)

    def adder_for(self, batch: Batch) -> Adder | None:
        return totals_adder(self.statistic, batch) if self.spread is None else None

    def partial_sums(self, batch: Batch) -> PartialSums | None:
        way = self.statistic.way_to_partial_sums(batch) if self.spread is None else None
        return None if way is None or has_kernel(self.statistic, batch) else way(batch)

    def add(self, state: Tensor, batch: Batch) -> Tensor:
        if self.spread is None:
            return add_totals(self.statistic, state, batch) if batch.size else state
        state, totals = writable(state), self.statistic.fields
        named = self.fields.view(state)
        for run in self.delta.runs(batch):
            self.spread.add(named, run)
            over_rows = {name: sums.sum(0) for name, sums in run.sums.items() if name != "faults"}
            state[: totals.size] += totals.pack(run.sums | over_rows)
        return state

    def renumbered(self, state: Tensor, offset: int) -> Tensor:
        if not isinstance(self.spread, Slots | Groups):
            return state
        named = self.fields.view(state)
        return self.fields.pack(vars(named) | self.spread.renumbered(named, offset))

    def to_fields(self, state: Tensor) -> dict[str, Tensor]:
        named = self.fields.view(state)
        return vars(named) | ({} if self.spread is None else self.spread.to_fields(named))

    def from_fields(self, fields: Mapping[str, Tensor]) -> Tensor:
        return self.fields.pack(dict(fields) | ({} if self.spread is None else self.spread.from_fields(fields)))

    def signature(self, state: Tensor) -> NDArray[np.float64]:
        # What is kept of the units is left out, since it can depend on the rank.
        totals = self.statistic.fields
        return checksums(state[: totals.size].cpu().numpy(), [span.start for span in totals.spans.values()])

    def headline(self, state: Tensor) -> dict[str, Tensor]:
        return headline_of(self.statistic, state if self.spread is None else state[: self.statistic.fields.size])

    def headline_of_batch(self, batch: Batch) -> dict[str, Tensor] | None:
        return None if has_kernel(self.statistic, batch) else self.statistic.headline_of_batch(batch)

    def details(self, state: Tensor) -> dict[str, Tensor]:
        reading = None if self.spread is None else self.spread.read(self.fields.view(state), self.delta.gradient(state))
        return self._values(self.statistic.fields.view(for_formulas(state)), reading)

    def checked_headline(self, state: Tensor) -> tuple[dict[str, Tensor], int]:
        totals = state if self.spread is None else state[: self.statistic.fields.size]
        sums = self.statistic.fields.view(for_formulas(totals.cpu()))
        count = self._checked_count(sums)
        return _headline(self.statistic, sums), count

    def summary(self, state: Tensor) -> Any:
        if self.spread is None:
            return self.record(state)
        named, g = self.fields.view(state), self.delta.gradient(state)
        kept = (self.spread.moves(named, g), self.spread.labels(named)) if isinstance(self.spread, Slots) else None
        return self.record(state, self.spread.read(named, g), kept)

    def record(
        self,
        state: Tensor,
        reading: Reading | None = None,
        kept: tuple[Moves, Tensor] | None = None,
        preds_name: str = "preds",
    ) -> Any:
        """Raise on the faults of a state, or return its record."""
        device, readable = state.device, has_values(state)
        if readable and not state.is_cpu and not state.requires_grad and not only_operations_count():
            # The faults must be read back anyway, and the formula would be hundreds of launches.
            state, reading = state[: self.statistic.fields.size].cpu(), reading and reading.cpu()
        sums = self.statistic.fields.view(for_formulas(state))
        count = self._checked_count(sums, preds_name) if readable else sums.positions
        values = self._values(sums, reading)
        values = values if state.device == device else _moved_together(values, device)
        kept_units = None
        if kept is not None and self.confidence is not None:
            estimates = {name: values[name] for name in self.statistic.estimates}
            kept_units = KeptUnits(self.statistic.kind, self.confidence, estimates, *kept)
        return self.statistic.record(sums, {"count": count, **values}, kept_units)

    def one_call(self, batch: Batch) -> Any:
        """Return the record of a whole input. Its intervals are exact, from a second pass."""
        totals = self.for_headline.of(batch)
        if self.confidence is None:
            return self.record(totals)
        return self.record(totals, self.delta.read(self.delta.units(batch.detached()), self.delta.gradient(totals)))

    def judged(self, batch: Batch, preds_name: str = "preds") -> tuple[Any, Moves]:
        """Return the record of a whole input, and the moves of its units for paired tests."""
        totals = self.for_headline.of(batch)
        g = self.delta.gradient(totals)
        found = [Moves(g.new_zeros(len(g), g.shape[2], 0), g.new_zeros(len(g), 0, dtype=torch.bool))]

        def noting_moves() -> Any:
            for units in self.delta.units(batch):
                found.append(Moves(moves(units.z, g), units.counted))
                yield units

        record = self.record(totals, self.delta.read(noting_moves(), g), preds_name=preds_name)
        return record, Moves(*(torch.cat(pieces, dim=-1) for pieces in zip(*found, strict=True)))

    def compare(self, a: Batch, b: Batch) -> dict[str, Difference]:
        """Test the differences between two models' estimates on the same rows."""
        assert self.confidence is not None
        (first, first_moves), (second, second_moves) = self.judged(a, "preds_a"), self.judged(b, "preds_b")
        values = {name: getattr(first, name) - getattr(second, name) for name in self.statistic.estimates}
        return differences(values, first_moves.minus(second_moves), self.confidence)

    def _checked_count(self, sums: Sums, preds_name: str = "preds") -> int:
        faults.report(sums.faults, self.rules, preds_name=preds_name)
        count = int(sums.positions)
        if count and "ww" in vars(sums):
            faults.check_weight_scale((sums.ww.max() if sums.ww.ndim else sums.ww).item())
        return count

    def _values(self, sums: Sums, reading: Reading | None) -> dict[str, Tensor]:
        with np.errstate(all="ignore"):
            values = nan_if(any_of(sums.faults), self.statistic.formula(sums))
            if reading is not None and self.confidence is not None:
                spread = self._uncertainty(sums, values, reading)
                for name, (low, high) in self.statistic.limits(sums, values, spread, self.confidence).items():
                    interval = {"se": spread.se[name], "low": low, "high": high}
                    values |= {f"{name}_{part}": to_tensor(value).detach() for part, value in interval.items()}
        # A formula may return a sum as it is, and a record must not change with the state.
        return {
            name: to_tensor(value if isinstance(value, Tensor) else np.array(value)) for name, value in values.items()
        }

    def _uncertainty(self, sums: Sums, values: dict[str, Any], reading: Reading) -> Uncertainty:
        def like(model: Any, tensor: Tensor) -> Any:
            shaped = tensor.reshape(model.shape)
            return shaped if isinstance(model, Tensor) else shaped.numpy()[()]

        errors = standard_error(reading.squares, reading.units[:, None])
        se = {}
        for column, name in enumerate(self.statistic.estimates):
            se[name] = where(values[name] == values[name], like(values[name], errors[:, column]), math.nan)
        products = {pair: like(getattr(sums, pair[0]), product) for pair, product in reading.products.items()}
        return Uncertainty(se, like(values[self.statistic.estimates[0]], reading.units), products)
