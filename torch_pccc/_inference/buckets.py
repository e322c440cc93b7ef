"""Sums of z in a fixed number of buckets, which then stand in for the units. They merge by addition."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_pccc._inference.delta import Delta, Reading, Run, Units, moves
from torch_pccc._inference.paired import Moves
from torch_pccc._state.fields import Sums
from torch_pccc._state.scatter import add_rows

# Numbers of slots are prime, so that ids with a pattern, such as multiples of 1,024, do not share one.
_SLOTS, _SLOT_BYTES = (16_381, 4_093, 1_021, 251), 2**24
_MOST_GROUPS, _LEAST_GROUPS, _GROUP_BYTES = 256, 32, 220 * 2**20


class Slots:
    """The unit with id i goes to slot i mod the number of slots, in every epoch and on every rank."""

    def __init__(self, delta: Delta) -> None:
        self.delta = delta
        fitting = (slots for slots in _SLOTS if 8 * slots * delta.results * (delta.length + 1) <= _SLOT_BYTES)
        self.slots = next(fitting, _SLOTS[-1])
        self.shapes = {
            "slot_rows": (delta.results, self.slots, 1),
            "slot_sums": (delta.results, self.slots, delta.length),
        }

    def add(self, state: Sums, run: Run) -> None:
        """Add a run of rows, which may be parts of units."""
        ids = _ids(run)
        slot = ids % self.slots
        add_rows(state.slot_sums, slot, run.units.z * _signs(ids)[:, None])
        add_rows(state.slot_rows, slot, run.units.counted[..., None].double())

    def renumbered(self, state: Sums, offset: int) -> dict[str, Tensor]:
        """Return the fields with each unit's id larger by an offset."""
        ids = torch.arange(self.slots, device=state.slot_sums.device)
        sums = state.slot_sums * (_signs(ids) * _signs(ids + offset))[:, None]
        return {"slot_rows": state.slot_rows.roll(offset, 1), "slot_sums": sums.roll(offset, 1)}

    def read(self, state: Sums, g: Tensor) -> Reading:
        """Return the sums over the slots."""
        return self.delta.read([self._units(state)], g)

    def moves(self, state: Sums, g: Tensor) -> Moves:
        """Return how far each slot moves each estimate."""
        z, counted = self._units(state)
        return Moves(moves(z, g), counted)

    def labels(self, state: Sums) -> Tensor:
        """Return checksums of each slot's labels and weights, by which two epochs are known to share their rows."""
        sums = [state.slot_sums[..., self.delta.z_fields.spans[name]] for name in self.delta.statistic.label_only_sums]
        by_class = [field @ torch.arange(1, field.shape[2] + 1, device=field.device).double().sqrt() for field in sums]
        return torch.stack([state.slot_rows[..., 0], *by_class])

    def to_fields(self, state: Sums) -> dict[str, Tensor]:
        """Return the saved form."""
        return {name: getattr(state, name) for name in self.shapes}

    def from_fields(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo `to_fields`."""
        return {name: fields[name] for name in self.shapes}

    @staticmethod
    def _units(state: Sums) -> Units:
        return Units(state.slot_sums, state.slot_rows[..., 0] > 0)


class Groups:
    """Each unit goes to a pseudo-random group. This serves where z is too long for Σ z zᵀ."""

    def __init__(self, delta: Delta) -> None:
        self.delta = delta
        self.groups = max(_LEAST_GROUPS, min(_MOST_GROUPS, _GROUP_BYTES // (8 * delta.length)))
        self.shapes = {"units": (1,), "group_sums": (1, self.groups, delta.length)}

    def add(self, state: Sums, run: Run) -> None:
        """Add a run of units."""
        state.units += run.units.counted.sum(1)
        add_rows(state.group_sums, _scrambled(_ids(run)) % self.groups, run.units.z)

    def renumbered(self, state: Sums, offset: int) -> dict[str, Tensor]:
        """Return the sums in other groups, or short streams that are merged would all fill the same few."""
        turn = int(_scrambled(torch.tensor(offset, device="cpu")))
        return {"group_sums": state.group_sums.roll(turn % self.groups, 1)}

    def read(self, state: Sums, g: Tensor) -> Reading:
        """Return estimates of the sums over the units."""
        groups = Units(state.group_sums, g.new_ones(1, self.groups, dtype=torch.bool))
        squares, _, products = self.delta.read([groups], g)
        # Units that share a group cancel a little, since their moves sum to 0 overall.
        return Reading(squares * self.groups / (self.groups - 1), state.units, products)

    def to_fields(self, state: Sums) -> dict[str, Tensor]:
        """Return the saved form, whose shape says how many groups there were."""
        return {name: getattr(state, name) for name in self.shapes}

    def from_fields(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo `to_fields`, folding any further groups onto the first ones."""
        saved = fields["group_sums"]
        sums = saved.new_zeros(self.shapes["group_sums"])
        add_rows(sums, torch.arange(saved.shape[1], device=saved.device) % self.groups, saved)
        return {"units": fields["units"], "group_sums": sums}


def _ids(run: Run) -> Tensor:
    cluster = run.rows.cluster
    return torch.arange(run.rows.rows, device=run.units.z.device) if cluster is None else cluster


def _signs(ids: Tensor) -> Tensor:
    """With a pseudo-random sign, units that share a slot add no bias to Σ (g·z)², even if they are correlated."""
    return 1 - 2 * (_scrambled(ids) & 1)


def _scrambled(ids: Tensor) -> Tensor:
    """Hash int64 ids into well-mixed bits. The products wrap around."""
    bits = ids + 0x1E3779B97F4A7C15
    for factor in (0x2545F4914F6CDD1D, 0x14057B7EF767814F):
        bits = (bits ^ (bits >> 31)) * factor
    return torch.bitwise_right_shift(bits, 33)
