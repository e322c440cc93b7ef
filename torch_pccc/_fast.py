"""Loading the optional Numba kernels, late."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def kernels(package: str) -> Any:
    """Return a subpackage's kernels, or None without Numba."""
    try:
        importlib.import_module("numba")
    except ImportError:
        return None
    return importlib.import_module(f"torch_pccc.{package}.kernels")


def plain(data: Any) -> bool:
    """Whether `data` is a tensor whose values lie in CPU memory as they are."""
    return type(data) is torch.Tensor and data.is_cpu and data.layout is torch.strided and not data.is_neg()


def dense(tensor: torch.Tensor) -> Any:
    """Return a contiguous array, since each other layout would cost a compilation."""
    return tensor.contiguous().numpy()
