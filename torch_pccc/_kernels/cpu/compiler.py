"""How kernels are compiled and cached. Numba's undocumented options stay here, behind the dispatcher's guard."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import torch
from numba import extending, types

if numba.config.DISABLE_JIT:
    raise ImportError("Numba's compiler is switched off, and these kernels cannot run as Python.")

# The numbers in a vector: one register of float32, or two of float64.
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

# A product and a sum may be fused, but nothing is reordered, and NaN and infinity keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()


def _cached(compile_: Callable[..., Any], function: Callable[..., Any]) -> Any:
    # Numba notices changes to a function's own file only. It names the cache after the function, so the name is made
    # to change with every file of this folder. Constants from elsewhere must reach a kernel as arguments.
    function.__qualname__ += f"_{LANES}_{_SOURCES[:12]}"
    try:
        return compile_(cache=True)(function)
    except RuntimeError:  # there is nowhere to write, as in a read-only container
        return compile_(cache=False)(function)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, for Python to call, and keep the code on disk."""
    return cast(Function, _cached(functools.partial(numba.njit, nogil=True, **_OPTIONS), function))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile as a function of its own, for kernels to call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile into the body of each caller, so that its vectors stay in registers."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS))


def shared[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call a plain Python function."""
    return cast(Function, extending.register_jitable(forceinline=True)(function))


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Declare an inlined function whose body is chosen, from the types of its arguments, when it is compiled."""
    extending.overload(choose, jit_options={"forceinline": True, **_OPTIONS}, strict=False)(choose)
    return choose


def callback(function: Callable[[int], None]) -> Any:
    """Compile a function of one address now, for C to call. It lives at the result's `address`."""
    return _cached(functools.partial(numba.cfunc, types.void(types.intp)), function)


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that emits LLVM instructions in place."""
    return cast(Callable[..., Any], extending.intrinsic(function))
