"""Named sums in one flat vector. Packing, the kernels' offsets and the saved form all follow from the declaration."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

type Shape = tuple[int, ...]


class Sums(SimpleNamespace):
    """Views of a flat vector, as attributes with the fields' names and shapes."""


class Fields:
    """The names and shapes of some sums, in the order in which they are stored."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = dict(shapes)
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in shapes.items():
            self.spans[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        # Indexing alone gives scalars and vectors their shape, which spares most fields a reshape.
        self._indices = {name: span if shapes[name] else span.start for name, span in self.spans.items()}
        self._matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}

    def width(self, name: str) -> int:
        """Return how many numbers a field has."""
        return math.prod(self.shapes[name])

    def view(self, flat: Any) -> Sums:
        """Name the pieces of a tensor or array that starts with these fields."""
        pieces = {name: flat[index] for name, index in self._indices.items()}
        for name, shape in self._matrices.items():
            pieces[name] = pieces[name].reshape(shape)
        return Sums(**pieces)

    def pack(self, pieces: Mapping[str, Tensor]) -> Tensor:
        """Return a tensor for each field as the flat vector."""
        flat = torch.cat([pieces[name].reshape(-1) for name in self.shapes])
        if len(flat) != self.size:
            raise ValueError(f"Expected {self.size:,} numbers in the fields {list(self.shapes)}, got {len(flat):,}.")
        return flat
