"""Label values of any type, as class indices."""

import hashlib
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.arrays import Data, as_array, as_tensor

# These stand beside the class indices. `UNKNOWN` is outside every task's range, so it counts as a fault.
UNKNOWN, IGNORED = -1, -100
# Up to this many classes, comparing with each in turn is quicker than a search.
_FEW = 8


class Labels:
    """A user's label values, in class order."""

    def __init__(self, values: Any) -> None:
        if isinstance(values, str | set | frozenset | dict) or not hasattr(values, "__iter__"):
            raise ValueError(f"`labels` must list the label values in class order, got {values!r}.")
        listed = values.tolist() if hasattr(values, "tolist") else values
        self.values = tuple(_python_value(value) for value in listed)
        self._codes = {value: code for code, value in enumerate(self.values)}
        if len(self._codes) < len(self.values) or any(value is None or value != value for value in self.values):
            raise ValueError(f"`labels` must be distinct and not missing, got {self}.")
        self.digest = hashlib.sha256(repr(self.values).encode()).hexdigest()[:12]
        self._numeric = all(isinstance(value, int | float) for value in self.values)
        self._tables: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return repr(self.values) if len(self.values) <= _FEW else f"{repr(self.values[:_FEW])[:-1]}, ...)"

    def encode(self, name: str, data: Data, ignore_index: int | None) -> Tensor:
        """Return the class index of each value, or else `IGNORED` or `UNKNOWN`."""
        if holds_numbers(data):
            return self._encode_numbers(as_tensor(name, data), ignore_index)
        array = as_array(name, data)
        codes = (
            self._codes if ignore_index is None else {str(ignore_index): IGNORED, ignore_index: IGNORED} | self._codes
        )
        if array.dtype.kind == "U" and len(codes) <= _FEW:
            found = np.full(array.shape, UNKNOWN)
            for value, code in codes.items():
                if isinstance(value, str):
                    found += (array == value) * (code - UNKNOWN)
            return torch.from_numpy(found)
        looked_up = map(codes.get, array.ravel().tolist(), repeat(UNKNOWN))
        return torch.from_numpy(np.fromiter(looked_up, np.int64, array.size).reshape(array.shape))

    def _encode_numbers(self, tensor: Tensor, ignore_index: int | None) -> Tensor:
        tensor = tensor.cpu() if tensor.is_mps else tensor
        tensor = tensor.double() if tensor.is_floating_point() else tensor.long()
        if self._numeric:
            ascending, order = self._table_on(tensor.device)
            place = torch.searchsorted(ascending, tensor.contiguous()).clamp(max=len(order) - 1)
            codes = torch.where(ascending.take(place) == tensor, order.take(place), UNKNOWN)
        else:
            codes = torch.full_like(tensor, UNKNOWN, dtype=torch.int64)
        return codes if ignore_index is None else torch.where(tensor == ignore_index, IGNORED, codes)

    def _table_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._tables:
            values = np.array([value + 0 for value in self.values])  # adding 0 turns booleans into integers
            ascending, order = torch.from_numpy(values).sort()
            self._tables[device] = ascending.to(device, non_blocking=True), order.to(device, non_blocking=True)
        return self._tables[device]


def holds_numbers(data: Any) -> bool:
    """Whether `data` is a tensor, a list of tensors, or an array with a numeric dtype."""
    if isinstance(data, Tensor) or (isinstance(data, list | tuple) and data and isinstance(data[0], Tensor)):
        return True
    return isinstance(dtype := getattr(data, "dtype", None), np.dtype) and dtype.kind in "biuf"


def _python_value(value: Any) -> Any:
    if hasattr(value, "as_py"):  # an Arrow scalar
        return value.as_py()
    return value.item() if isinstance(value, np.generic | Tensor) else value
