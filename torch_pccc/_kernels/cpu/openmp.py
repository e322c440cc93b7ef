"""Running on PyTorch's own OpenMP threads.

Those spin between operations and so start work in microseconds. Threads of our own would need waking, and would then
compete with them.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types

from torch_pccc._kernels.cpu.compiler import intrinsic

_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
PARALLEL = 0 if _parallel is None else ctypes.cast(_parallel, ctypes.c_void_p).value or 0
"""The address of `GOMP_parallel`, or 0 where PyTorch's runtime lacks the GNU interface."""


@intrinsic
def fetch_and_increment(_: Any, address: Any) -> Any:
    """Atomically add 1 to the int64 at an address, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw("add", builder.inttoptr(args[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(address), emit


@intrinsic
def run_team(_: Any, openmp: Any, function: Any, argument: Any, threads: Any) -> Any:
    """Call a `callback` on each of several threads through `GOMP_parallel`, or directly for one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        openmp, function, argument, threads = args
        word, unsigned = argument.type, ir.IntType(32)

        def call(address: Any, *values: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.call(builder.inttoptr(address, kind.as_pointer()), values)

        with builder.if_else(builder.icmp_signed(">", threads, word(1))) as (several, one):
            with several:
                # PyTorch's whole team: asking for fewer would make libgomp end the others, to be restarted.
                call(openmp, function, argument, unsigned(0), unsigned(0))
            with one:
                call(function, argument)

    return types.void(*[types.intp] * 4), emit
