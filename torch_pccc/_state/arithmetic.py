"""Operations on tensors and NumPy arrays alike, so that each formula is written once.

A formula runs in NumPy where it can, because small operations cost a fraction of PyTorch's there. It runs in PyTorch
on an accelerator, under a transform, and for a gradient.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.tracing import only_operations_count

type Array = Tensor | np.ndarray[Any, Any] | np.generic | Any
"""A tensor, a NumPy array or a NumPy scalar. `Any` is there because their operators have no common type."""

# A difference this small, next to its terms, is rounding.
RESIDUE = 1e-13


def for_formulas(tensor: Tensor) -> Any:
    """Return a tensor as a NumPy view if nothing would be lost by that, and otherwise as it is."""
    if tensor.is_cpu and not tensor.requires_grad and type(tensor) is Tensor and not only_operations_count():
        return tensor.numpy()
    return tensor


def library(array: Array) -> Any:
    """Return the module whose functions take `array`."""
    return torch if isinstance(array, Tensor) else np


def to_tensor(array: Array) -> Tensor:
    """Return a formula's outcome as a tensor."""
    return array if isinstance(array, Tensor) else torch.from_numpy(np.asarray(array))


def to_tensors(values: dict[str, Any]) -> dict[str, Tensor]:
    """Do as `to_tensor` for named values."""
    return {name: to_tensor(value) for name, value in values.items()}


def in_float64(array: Array) -> Any:
    """Widen an array where it is. `torch.asarray` would move it to the default device."""
    return array.double() if isinstance(array, Tensor) else np.asarray(array, np.float64)


def constant(array: Array) -> Any:
    """Return the same values with no gradient."""
    return array.detach() if isinstance(array, Tensor) else array


def where(condition: Any, yes: Any, no: Any) -> Any:
    """Choose by entry. NumPy's scalars stay scalars, which are ten times as quick as its arrays."""
    kind = type(condition)
    if kind is bool and isinstance(yes if condition else no, Tensor):  # which spares a launch
        return yes if condition else no
    if (kind is np.bool_ or kind is bool) and type(yes) is not np.ndarray and type(no) is not np.ndarray:
        return np.float64(yes if condition else no)
    return torch.where(condition, yes, no) if isinstance(condition, Tensor) else np.where(condition, yes, no)


def ratio(top: Any, bottom: Any, defined: Any, otherwise: Any = np.nan) -> Any:
    """Return top / bottom where it is `defined`, with no warning or NaN gradient from where it is not."""
    return where(defined, top / where(defined, bottom, 1), otherwise)


def at_least(values: Any, bound: Any) -> Any:
    """Return the larger of the two. NaN in `values` stays NaN."""
    return values.clamp(min=bound) if isinstance(values, Tensor) else where(values < bound, bound, values)


def at_most(values: Any, bound: Any) -> Any:
    """Return the smaller of the two. NaN in `values` stays NaN."""
    return values.clamp(max=bound) if isinstance(values, Tensor) else where(values > bound, bound, values)


def last_sum(values: Any) -> Any:
    """Return the sum along the last axis, which for a single column takes no work."""
    return values[..., 0][()] if values.shape[-1] == 1 else values.sum(-1)


def any_of(values: Any) -> Any:
    """Whether any entry is not 0. NumPy counts them far more quickly than it finds one."""
    return values.any() if isinstance(values, Tensor) else np.count_nonzero(values) > 0


def nan_where(condition: Any, value: Any) -> Any:
    """Return a value as it is, or as NaN if one condition holds."""
    if isinstance(value, Tensor):
        return value.masked_fill(condition, np.nan)
    return value * np.nan if condition else value


def nan_unless_above(values: Any, bound: float) -> Any:
    """Return the values that are above a bound, with NaN for the others."""
    if isinstance(values, Tensor):
        return torch.threshold(values, bound, np.nan)
    return where(values > bound, values, np.nan)


def nan_if(condition: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Do as `nan_where` for named values."""
    if not isinstance(condition, Tensor) and not condition:
        return values
    return {name: nan_where(condition, value) for name, value in values.items()}


def mean_over(values: Any, included: Any) -> Any:
    """Return the mean of the entries that are `included`, or NaN if there are none."""
    number = included.sum()
    return ratio(where(included, values, 0).sum(), number, number > 0)
