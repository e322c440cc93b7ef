"""An exponential and a maximum that LLVM can vectorise, which it cannot do with the usual ones."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from torch_pccc._kernels.cpu.compiler import helper, intrinsic, wide_vectors
from torch_pccc._kernels.cpu.memory import Array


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
def largest(values: Array) -> Any:
    """Return the maximum of a float array."""
    wide_vectors()
    top = _flip(values[0])
    for i in range(len(values)):
        top = max(top, _flip(values[i]))
    return _flip(top)
