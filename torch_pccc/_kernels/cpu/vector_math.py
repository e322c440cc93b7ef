"""An exponential, a logarithm and a maximum that LLVM can vectorise, which it cannot do with the usual ones."""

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


@intrinsic
def log(_: Any, value: Any) -> Any:
    """ln x for a float64 x >= 0, to about 1e-16: n·ln 2 plus a series for a mantissa between √½ and √2."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, real, word = args[0], ir.DoubleType(), ir.IntType(64)
        fma = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
        # Scaling first gives subnormal numbers an exponent too.
        bits = builder.bitcast(builder.fmul(x, real(2.0**54)), word)
        exponent = builder.ashr(builder.sub(bits, word(0x3FE6A09E667F3BCD)), word(52))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, word(52))), real)
        n = builder.sitofp(builder.trunc(builder.sub(exponent, word(54)), ir.IntType(32)), real)
        s = builder.fdiv(builder.fsub(mantissa, real(1)), builder.fadd(mantissa, real(1)))
        square, series = builder.fmul(s, s), real(2 / 21)
        for power in range(19, 0, -2):
            series = builder.call(fma, [series, square, real(2 / power)])
        found = builder.call(fma, [n, real(math.log(2)), builder.fmul(series, s)])
        return builder.select(builder.fcmp_ordered("==", x, real(0)), real(-math.inf), found)

    return types.float64(types.float64), emit
