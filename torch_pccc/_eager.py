"""Keeping entry points out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Run `function` untraced. Tracing would recompile on every step's counter, and cannot enter Numba."""
    return cast(F, torch.compiler.disable(function))
