"""The delta method: how much each independent unit moves an estimate.

An estimate is a smooth function f of t = Σ z, where z holds the sums of one unit: a case, an image, a sequence or a
cluster. With g = ∇f(t), a unit's *move* is g·z, and for m units

    se² = m / (m − 1) · Σ (g·z)²

No mean is subtracted, because scaling t leaves f unchanged and so g·t = 0.

Tensors here have a leading axis of results, which is longer than 1 only if each class has its own.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._inference.statistic import Statistic, added
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks, row_blocks
from torch_pccc._state.fields import Fields
from torch_pccc._state.scatter import SHORT_ROW, add_rows


class Units(NamedTuple):
    """Some independent units."""

    z: Tensor  # (results, units, length)
    counted: Tensor  # (results, units), true for the units that have any weight


class Run(NamedTuple):
    """Some consecutive rows of a batch, each taken as a unit."""

    rows: Batch
    sums: dict[str, Tensor]  # by row
    units: Units


class Reading(NamedTuple):
    """Sums over all units."""

    squares: Tensor  # (results, estimates): Σ (g·z)²
    units: Tensor  # (results,): their number
    products: dict[tuple[str, str], Tensor]  # of the statistic's crossed pairs

    def cpu(self) -> "Reading":
        """Return the same on the CPU."""
        return Reading(self.squares.cpu(), self.units.cpu(), {pair: sums.cpu() for pair, sums in self.products.items()})


class Delta:
    """The z and g of one statistic."""

    def __init__(self, statistic: Statistic) -> None:
        self.statistic, self.results = statistic, statistic.results
        self.z_fields = Fields(
            {name: (statistic.fields.width(name) // self.results,) for name in statistic.smooth_sums}
        )
        self.length = self.z_fields.size

    def runs(self, batch: Batch) -> Iterator[Run]:
        """Yield the z of each row, in runs of bounded size."""
        for rows, sums in self._sums_by_row(batch):
            yield Run(rows, sums, self._units_of(sums))

    def units(self, batch: Batch) -> Iterator[Units]:
        """Yield the units of a whole input: its rows, or its clusters, which must be numbered from 0."""
        if batch.cluster is None or not batch.size:
            yield from (run.units for run in self.runs(batch))
            return
        clusters = int(batch.cluster.max()) + 1
        sums = self.statistic.sums_by_cluster(batch, clusters)
        yield self._added_by_cluster(batch, clusters) if sums is None else self._units_of(sums)

    def gradient(self, totals: Tensor) -> Tensor:
        """Return g for each estimate, shaped (results, length, estimates). It is 0 where there is no estimate."""
        fields = self.statistic.fields
        with torch.inference_mode(False), torch.enable_grad():
            t = totals[: fields.size].detach().clone().requires_grad_()
            values = self.statistic.smooth_formula(fields.view(t))
            # Results do not share sums, so the gradient of their total holds the gradient of each.
            slopes = [
                torch.autograd.grad(values[name].sum(), t, retain_graph=True) for name in self.statistic.estimates
            ]
        by_estimate = torch.stack([slope for (slope,) in slopes])
        return self._arranged({name: by_estimate[:, span] for name, span in fields.spans.items()}).mT

    def read(self, groups: Iterable[Units], g: Tensor) -> Reading:
        """Sum the squared moves and the crossed products of some units."""
        squares, number = g.new_zeros(self.results, g.shape[2]), g.new_zeros(self.results)
        spans = self.z_fields.spans
        products = {pair: g.new_zeros(self.results, self.z_fields.width(pair[0])) for pair in self.statistic.crossed}
        for z, counted in groups:
            squares += moves(z, g).square().sum(2)
            number += counted.sum(1)
            for a, b in products:
                products[a, b] += (z[..., spans[a]] * z[..., spans[b]]).sum(1)
        return Reading(squares, number, products)

    def _added_by_cluster(self, batch: Batch, clusters: int) -> Units:
        table = batch.preds.new_zeros(self.results, clusters, self.length, dtype=torch.float64)
        if self.length < SHORT_ROW:
            table = table.view(self.results, -1, clusters).mT
        counted = table.new_zeros(self.results, clusters, dtype=torch.bool)
        for rows, sums in self._sums_by_row(batch):
            assert rows.cluster is not None
            if self.length < SHORT_ROW:  # it is added a column at a time, so the sums need not be joined first
                for name, span in self.z_fields.spans.items():
                    add_rows(table[..., span], rows.cluster, sums[name].T.unflatten(0, (self.results, -1)).mT)
            else:
                add_rows(table, rows.cluster, self._arranged(sums))
            counted.scatter_add_(1, rows.cluster.expand(self.results, -1), self._counted(sums))
        return Units(table, counted)

    def _sums_by_row(self, batch: Batch) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
        # With few classes z is several times as long as the predictions.
        limit = block_limit(batch) // (4 if batch.coding.classes < 8 and batch.preds.is_cpu else 1)
        for rows in row_blocks(batch, limit):
            yield rows, added(self.statistic.block_sums(block, by_row=True) for block in blocks(rows, limit))

    def _units_of(self, sums: Mapping[str, Tensor]) -> Units:
        return Units(self._arranged(sums), self._counted(sums))

    def _counted(self, sums: Mapping[str, Tensor]) -> Tensor:
        return sums["count" if self.results > 1 else "positions"].T > 0

    def _arranged(self, sums: Mapping[str, Tensor]) -> Tensor:
        """Arrange matrices of (rows, classes or 1) as (results, rows, length)."""
        pieces = [sums[name] for name in self.z_fields.shapes]
        if self.length == len(pieces):  # stacking whole columns is far quicker than interleaving them
            return torch.stack([piece.T for piece in pieces], dim=1).mT
        return torch.cat(pieces, dim=1)[None]


def moves(z: Tensor, g: Tensor) -> Tensor:
    """Return each unit's move of each estimate, shaped (results, estimates, units)."""
    return g.mT @ z.mT
