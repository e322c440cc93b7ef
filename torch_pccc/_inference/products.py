"""Σ z zᵀ: what a stream keeps of its units so that Σ (g·z)² is exact for a g known only at the end."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from torch_pccc._inference.delta import Delta, Reading, Run
from torch_pccc._state.arithmetic import RESIDUE
from torch_pccc._state.fields import Sums

# The matrix is symmetric, so it is kept as bands of about this many rows, each from its diagonal block rightwards.
BAND = 128


class Products:
    """The sum over the units of the products of their sums."""

    def __init__(self, delta: Delta) -> None:
        self.delta = delta
        length, first_field = delta.length, next(iter(delta.z_fields.spans.values())).stop
        # With one class index per row, the band of the labels needs no matrix product.
        self._label_band = delta.statistic.starts_with_one_hot and first_field >= 32
        self._edges = [0, *range(first_field if self._label_band else BAND, length - BAND // 4, BAND), length]
        stored = sum((end - start) * (length - start) for start, end in pairwise(self._edges))
        self.shapes = {"units": (delta.results,), "unit_products": (delta.results * stored,)}

    def add(self, state: Sums, run: Run) -> None:
        """Add a run of units."""
        z, rows = run.units.z, run.rows
        state.units += run.units.counted.sum(1)
        one_label_each = rows.coding.target_is_indices and rows.target.numel() == rows.rows
        for start, end, band in self._bands(state.unit_products):
            if start == 0 and self._label_band and one_label_each:
                labels = rows.target.flatten().long().clamp(0, end - 1)  # the z of an ignored row is 0
                band[0].index_add_(0, labels, z[0] if rows.weight is None else z[0] * z[0].gather(1, labels[:, None]))
            else:
                band.baddbmm_(z[..., start:end].mT, z[..., start:])

    def read(self, state: Sums, g: Tensor) -> Reading:
        """Return the sums over the units."""
        squares = diagonal = g.new_zeros(len(g), g.shape[2])
        for start, end, band in self._bands(state.unit_products):
            mirrored = torch.cat([g[:, start:end], 2 * g[:, end:]], dim=1)
            squares = squares + (g[:, start:end] * (band @ mirrored)).sum(1)
            diagonal = diagonal + (band.diagonal(dim1=1, dim2=2)[..., None] * g[:, start:end].square()).sum(1)
        # A square root would blow rounding up from 1e-16 to 1e-8.
        squares = torch.where(squares < RESIDUE * diagonal, 0, squares)
        products = {pair: self._entries(state.unit_products, *pair) for pair in self.delta.statistic.crossed}
        return Reading(squares, state.units, products)

    def to_fields(self, state: Sums) -> dict[str, Tensor]:
        """Return the upper triangle row by row, which is the same for any bands."""
        rows = [band[:, _upper(band)] for _, _, band in self._bands(state.unit_products)]
        return {"units": state.units, "unit_products": torch.cat(rows, dim=1)}

    def from_fields(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo `to_fields`."""
        triangle = fields["unit_products"]
        flat = triangle.new_zeros(self.shapes["unit_products"])
        for start, end, band in self._bands(flat):
            upper = _upper(band)
            size = int(upper.sum())
            band[:, upper], triangle = triangle[:, :size], triangle[:, size:]
            block = band[..., : end - start]
            block += block.triu(1).mT
        return {"units": fields["units"], "unit_products": flat}

    def _bands(self, flat: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        results, offset = self.delta.results, 0
        for start, end in pairwise(self._edges):
            size = results * (end - start) * (self.delta.length - start)
            yield start, end, flat[offset : offset + size].view(results, end - start, -1)
            offset += size

    def _entries(self, flat: Tensor, a: str, b: str) -> Tensor:
        """Return Σ a·b for two fields of the same width, or of which one is a single number."""
        first, second = sorted((self.delta.z_fields.spans[name] for name in (a, b)), key=lambda span: span.start)
        pieces = []
        for start, end, band in self._bands(flat):
            top, bottom = max(first.start, start), min(first.stop, end)
            if top < bottom:
                rows = band[:, top - start : bottom - start]
                if first.stop - first.start == second.stop - second.start:
                    pieces.append(rows.diagonal(second.start - first.start + top - start, 1, 2))
                else:
                    pieces.append(rows[..., second.start - start : second.stop - start].flatten(1))
        return torch.cat(pieces, dim=1)


def _upper(band: Tensor) -> Tensor:
    return torch.ones(band.shape[1:], dtype=torch.bool, device=band.device).triu()
