"""Numba building blocks : raw loads of any dtype, a maximum, an exponential, threads."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic as numba_intrinsic

from torch_pccc._arrays import Array

F = TypeVar("F", bound=Callable[..., Any])


# Sums may be reordered, but NaN and infinity keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cfunc_wrapper": True}


def _cached(compiled: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # nowhere to write, as in a read-only container
        compiled.enable_caching()
    return compiled


def kernel(function: F) -> F:
    """Compile on first use, for Python to call, and keep the code on disk."""
    return cast(F, _cached(numba.njit(function, nogil=True, **_OPTIONS)))


def helper(function: F) -> F:
    """Compile as part of the kernels that call it."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


@functools.cache
def callback(function: Callable[[int], None]) -> Any:
    """Compile a function of one address for C to call. It lives at the result's `address`."""
    compiled = _cached(CFunc(function, ((types.intp,), types.void), locals={}, options={}))
    compiled.compile()
    return compiled


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that emits LLVM instructions in place."""
    return cast(Callable[..., Any], numba_intrinsic(function))


@intrinsic
def wide_vectors(_: Any) -> Any:
    """Let the calling function use 512-bit registers where there are some; LLVM stops at 256."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return an address as a pointer to a NumPy scalar type or dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(address, dtype), emit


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


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [byte], ir.FunctionType(ir.VoidType(), [byte, *[flag] * 3])
        )
        builder.call(hint, [builder.inttoptr(args[0], byte), flag(0), flag(2), flag(1)])

    return types.void(address), emit


@intrinsic
def _float32_of_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.uint32), emit


@intrinsic
def _flip(_: Any, value: Any) -> Any:
    """Map a float to an integer of the same order, or back. Only integer maxima vectorise."""
    pairs = {types.float32: types.int32, types.float64: types.int64}
    other = {**pairs, **{integer: real for real, integer in pairs.items()}}[value]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(value.bitwidth)
        bits = builder.bitcast(args[0], word)
        mask = builder.lshr(builder.ashr(bits, word(value.bitwidth - 1)), word(1))
        return builder.bitcast(builder.xor(bits, mask), context.get_value_type(other))

    return other(value), emit


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """e**x for x <= 0, to about one unit in the last place: 2**n times a series in x - n·ln 2."""
    mantissa, bias, degree = (23, 127, 7) if value == types.float32 else (52, 1023, 13)
    coarse_ln2, fine_ln2 = 0.693145751953125, 1.4286068203094173e-06  # n times the first is exact

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        real, word = x.type, ir.IntType(value.bitwidth)
        fma = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
        # Adding this rounds to a whole number and leaves the biased exponent in the low bits.
        rounder = real(1.5 * 2.0**mantissa + bias)
        shifted = builder.call(fma, [x, real(1 / math.log(2)), rounder])
        power = builder.bitcast(builder.shl(builder.bitcast(shifted, word), word(mantissa)), real)
        n = builder.fsub(shifted, rounder, flags=["contract"])
        rest = builder.call(fma, [n, real(-fine_ln2), builder.call(fma, [n, real(-coarse_ln2), x])])
        series = real(1 / math.factorial(degree))
        for k in reversed(range(degree)):
            series = builder.call(fma, [series, rest, real(1 / math.factorial(k))])
        underflow = builder.fcmp_ordered("<", x, real((2 - bias) * math.log(2)))
        return builder.select(underflow, real(0), builder.fmul(series, power, flags=["contract"]))

    return value(value), emit


@helper
def aligned_zeros(length: int, like: Array) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(length + 16, like.dtype)
    start = (64 - np.int64(spare.ctypes.data) % 64) % 64 // spare.itemsize
    return spare[start : start + length]


@helper
def largest(values: Array) -> Any:
    """Return the maximum of a float array."""
    wide_vectors()
    top = _flip(values[0])
    for i in range(len(values)):
        top = max(top, _flip(values[i]))
    return _flip(top)


FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT64, INT32, UINT8 = range(7)
_SIZES = (4, 8, 2, 2, 8, 4, 1)
PREFETCH = 2048  # bytes
KINDS = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int64: INT64,
    torch.int32: INT32,
    torch.uint8: UINT8,
    torch.bool: UINT8,
}


@helper
def read(kind: int, address: int, start: int, step: int, out: Array, length: int) -> None:
    """Copy `length` elements of a tensor, `step` apart, into the float array `out`.

    The dtype is a run-time value, so one compilation serves every mix of input types.
    """
    wide_vectors()
    copies, length = length, length if step else 1  # an expanded tensor, such as a weight per image
    # LLVM gives each loop a vector version for a step of 1.
    if kind == FLOAT32:
        for i in range(length):
            out[i] = pointer(address, np.float32)[start + i * step]
    elif kind == FLOAT64:
        for i in range(length):
            out[i] = pointer(address, np.float64)[start + i * step]
    elif kind == BFLOAT16:
        for i in range(length):
            out[i] = _float32_of_bits(np.uint32(pointer(address, np.uint16)[start + i * step] << 16))
    elif kind == FLOAT16:
        for i in range(length):
            bits = np.int32(pointer(address, np.uint16)[start + i * step])
            size = np.int32(bits & 0x7FFF)
            rebias = 0x38000000 if size < 0x7C00 else 0x70000000  # infinity and NaN stay what they are
            normal = _float32_of_bits(np.uint32((size << 13) + rebias))
            value = normal if size >= 0x400 else np.float32(size) * np.float32(2.0**-24)
            out[i] = -value if bits & 0x8000 else value
    elif kind == INT64:
        for i in range(length):
            out[i] = pointer(address, np.int64)[start + i * step]
    elif kind == INT32:
        for i in range(length):
            out[i] = pointer(address, np.int32)[start + i * step]
    else:
        for i in range(length):
            out[i] = pointer(address, np.uint8)[start + i * step]
    if step == 0:
        out[:copies] = out[0]
    if step == 1:  # let memory fetch what comes next while the caller computes
        itemsize = _SIZES[kind]
        for offset in range(0, min(length * itemsize, PREFETCH), 64):
            _prefetch(address + (start + length) * itemsize + offset)
