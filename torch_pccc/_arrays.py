"""Between tensors and the other things that hold numbers."""

from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Data: TypeAlias = Tensor | ArrayLike
"""What a user may pass: a tensor, a NumPy array, a pandas column or frame, or a list."""

Array: TypeAlias = Any
"""A tensor or a NumPy array. Formulas take either, so that each is written once."""


def as_tensor(name: str, data: Data) -> Tensor:
    """Return `data` at full precision, sharing its memory where that is possible."""
    if not isinstance(data, Tensor):
        return torch.from_numpy(_as_numpy(name, data))
    if data.is_complex() or data.layout is not torch.strided:
        raise TypeError(f"`{name}` must be a dense tensor of real numbers, got {data.dtype}, {data.layout}.")
    return data


def _as_numpy(name: str, data: ArrayLike) -> Array:
    if np.ma.is_masked(data):
        raise TypeError(f"`{name}` has masked entries. Fill them, and give those rows a `sample_weight` of 0.")
    try:
        array = np.asarray(data)
        if array.dtype == object:  # pandas holds mixed and nullable columns this way
            array = np.array(array.tolist())
        if array.dtype == object and hasattr(data, "isna"):
            array = np.array(np.where(data.isna(), np.nan, array).tolist())
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"`{name}` must hold real numbers, got dtype {getattr(data, 'dtype', array.dtype)}. "
            "Encode text labels as numbers, as in `target == 'yes'`."
        )
    native = np.dtype(f"{array.dtype.kind}{min(array.itemsize, 8)}")
    if array.dtype != native or any(step < 0 or step % array.itemsize for step in array.strides):
        return array.astype(native, order="C")
    if not array.flags.writeable:
        # Torch warns of read-only memory. Nothing here writes to its input, so spare the copy.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(native)


def tracked(data: object) -> bool:
    """Whether autograd would record work on `data`."""
    return isinstance(data, Tensor) and data.requires_grad and torch.is_grad_enabled()


def quick(tensor: Tensor) -> Array:
    """View a CPU tensor in NumPy, whose small operations cost a fraction of PyTorch's."""
    return tensor.numpy() if tensor.is_cpu and not tensor.requires_grad else tensor


def library(array: Array) -> Any:
    """Return the module whose functions take `array`."""
    return torch if isinstance(array, Tensor) else np


def result(array: Array) -> Tensor:
    """Return a formula's outcome as a tensor."""
    return array if isinstance(array, Tensor) else torch.from_numpy(np.asarray(array))


def detached(array: Array) -> Array:
    """Return the same values as a constant to autograd."""
    return array.detach() if isinstance(array, Tensor) else array


def where(condition: Array, yes: Array, no: Array) -> Array:
    """Choose by entry. NumPy's scalars stay scalars, which are ten times as quick as its arrays."""
    if isinstance(condition, np.bool_) and not isinstance(yes, np.ndarray) and not isinstance(no, np.ndarray):
        return np.float64(yes if condition else no)
    return library(condition).where(condition, yes, no)


def ratio(top: Array, bottom: Array, defined: Array) -> Array:
    """Return top / bottom where it is `defined` and NaN elsewhere, with no warning or NaN gradient."""
    return where(defined, top / where(defined, bottom, 1), np.nan)
