"""From the things that hold numbers to tensors."""

import numbers
import sys
from decimal import Decimal
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torch_pccc._input.tracing import without_subclass

type Data = Tensor | ArrayLike
"""What a user may pass: a tensor, a NumPy array, a pandas, Polars or Arrow column or frame, or a list."""

_NUMBER_OR_MISSING = (numbers.Real, Decimal, np.bool_, type(None))


def as_tensor(name: str, data: Data) -> Tensor:
    """Return `data` at full precision, sharing its memory where that is possible. A missing value becomes NaN."""
    if isinstance(data, list | tuple) and data and all(isinstance(item, Tensor) for item in data):
        data = _stacked(name, data)
    if not isinstance(data, Tensor):
        return torch.from_numpy(_for_torch(_numeric(name, as_array(name, data))))
    if type(data) is not Tensor:
        data = without_subclass(_local_part(name, data))
    if data.is_complex() or data.layout is not torch.strided or data.is_nested:
        raise TypeError(f"`{name}` must be a dense tensor of real numbers, got {data.dtype}, {data.layout}.")
    return data


def as_array(name: str, data: Any) -> NDArray[Any]:
    """Return `data` as a NumPy array of any type. In an array of objects, a missing value is None."""
    if np.ma.is_masked(data):
        raise TypeError(f"`{name}` has masked entries. Fill them, and give those rows a `sample_weight` of 0.")
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from error
    if array.dtype == object and hasattr(data, "isna") and not hasattr(data, "levels"):
        # pandas has several markers of its own. The entries of a `MultiIndex` are tuples, and never missing.
        missing = np.asarray(data.isna())
        if missing.any():
            array = np.where(missing, np.array(None), array)
    return array


def check_alignment(**inputs: Any) -> None:
    """Refuse tables and series that pair up one way by position, and another way by column name or index."""
    columns = [(name, names) for name, data in inputs.items() if (names := column_names(data))]
    for (name, names), (other_name, others) in combinations(columns, 2):
        check_column_order(name, names, other_name, others)
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return
    indexes = [
        (name, data.index) for name, data in inputs.items() if isinstance(data, pandas.Series | pandas.DataFrame)
    ]
    for (name, index), (other_name, other) in combinations(indexes, 2):
        if len(index) == len(other) and not index.equals(other) and index.isin(other).all() and other.isin(index).all():
            raise ValueError(
                f"`{name}` and `{other_name}` have the same index labels in different orders, so position and index "
                f"disagree. Match them by index with `{other_name}.loc[{name}.index]`, "
                "or by position with `.to_numpy()`."
            )


def column_names(data: Any) -> list[str]:
    """Return the names of a table's columns, unless it is no table or they are only pandas' default numbers."""
    names = getattr(data, "column_names", None) or getattr(data, "columns", ())
    return [] if type(names).__name__ == "RangeIndex" else [str(name) for name in names]


def check_column_order(name: str, names: list[str], other_name: str, others: list[str]) -> None:
    """Refuse two lists of the same class names in different orders."""
    if names != others and sorted(names) == sorted(others):
        raise ValueError(
            f"The columns of `{name}` name the same classes as `{other_name}` in another order, so position and name "
            f"disagree. Select them in the order of `{other_name}`, or match them by position with `.to_numpy()`."
        )


def _stacked(name: str, tensors: Any) -> Tensor:
    try:
        with torch.autocast("cpu", enabled=False):  # which would refuse the half type that is not its own
            return torch.stack([as_tensor(name, tensor) for tensor in tensors])
    except RuntimeError as error:
        raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from error


def _local_part(name: str, tensor: Any) -> Tensor:
    """Return this rank's rows of a DTensor. Any other tensor passes through."""
    if not hasattr(tensor, "placements"):
        return tensor  # type: ignore[no-any-return]
    if not all(place.is_replicate() or place.is_shard(0) for place in tensor.placements):
        raise TypeError(f"`{name}` is a DTensor of which no rank holds whole rows. Pass its `full_tensor()`.")
    return tensor.to_local()  # type: ignore[no-any-return]


def _numeric(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == object and array.ndim:
        array = _unboxed(name, array)
    if array.dtype.kind not in "biuf":
        hint = " Name text labels with `labels=`, as in `labels=('no', 'yes')`." if array.ndim else ""
        raise TypeError(f"`{name}` must hold real numbers, got dtype {array.dtype}.{hint}")
    return array


def _unboxed(name: str, objects: NDArray[Any]) -> NDArray[Any]:
    """Convert an array of objects, which is how columns of mixed types, of lists or with nulls arrive."""
    array = as_array(name, objects.tolist())
    if array.dtype == object and all(issubclass(kind, _NUMBER_OR_MISSING) for kind in set(map(type, array.flat))):
        return array.astype(np.float64)
    return array


def _for_torch(array: NDArray[Any]) -> NDArray[Any]:
    """Return an array that `torch.from_numpy` takes without an error or a warning."""
    native = np.dtype(f"{array.dtype.kind}{min(array.itemsize, 8)}")
    if array.dtype != native or any(step < 0 or step % array.itemsize for step in array.strides):
        return array.astype(native, order="C")
    if not array.flags.writeable:
        # PyTorch warns of read-only memory. Nothing here writes to its input, so a copy would be wasted.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(native)
