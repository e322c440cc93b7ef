"""The exponential and the logarithm of a vector. LLVM would call the C library once for each lane."""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from torch_pccc._kernels.cpu.compiler import by_type, inlined
from torch_pccc._kernels.cpu.vectors import Vector, converted, reinterpreted, smaller, spread, where

_LN2 = math.log(2)
_COARSE_LN2, _FINE_LN2 = 0.693145751953125, 1.4286068203094173e-06  # a small integer times the first is exact
_LOG_SERIES = tuple(2 / power for power in range(19, 0, -2))


@inlined
def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    """Take an even number of coefficients, highest first. They go in pairs, which halves the chain of waiting steps."""
    square, value = x * x, x * coefficients[0] + coefficients[1]
    for at in range(2, len(coefficients), 2):
        value = value * square + (x * coefficients[at] + coefficients[at + 1])
    return value


@by_type
def exp(x: Any) -> Any:
    """e**x for x <= 0, to about one unit in the last place: 2**n times a series in x − n·ln 2."""
    real, word, mantissa, bias, degree = (
        (np.float32, np.int32, 23, 127, 7) if x.dtype == types.float32 else (np.float64, np.int64, 52, 1023, 11)
    )
    # Cutting a series short in Chebyshev's polynomials spreads its error evenly, so fewer terms will do.
    taylor = Polynomial([1 / math.factorial(power) for power in range(2, 20)])
    shortened = taylor.convert(domain=(-_LN2 / 2, _LN2 / 2), kind=Chebyshev).cutdeg(degree - 2)
    coefficients = tuple(shortened.convert(kind=Polynomial).coef[::-1].tolist())
    # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**mantissa + bias

    def body(x: Vector) -> Vector:
        shifted = x * (1 / _LN2) + rounder
        n = shifted - rounder
        rest = x - n * _COARSE_LN2 - n * _FINE_LN2
        series = 1 + (rest * rest * _polynomial(rest, coefficients) + rest)
        power = reinterpreted(reinterpreted(shifted, word) << mantissa, real)
        return where(x < (2 - bias) * _LN2, 0, series * power)

    return body


@inlined
def packed_sigmoid(x: Vector) -> Vector:
    """Return p = 1 / (1 + e**−x) where x <= 0, and elsewhere p − 1, which keeps its digits in float32 as p does not."""
    power = exp(smaller(x, 0 - x))
    smaller_side = power / (1 + power)
    return where(x > 0, -1e-37 - smaller_side, smaller_side)  # a result of 0 would lose its sign


@inlined
def unpacked_sigmoid(packed: Vector) -> Vector:
    """Return the float64 p of a `packed_sigmoid`."""
    wide = converted(packed, np.float64)
    return wide + where(wide < 0, spread(1.0), 0)


@inlined
def log(x: Vector) -> Vector:
    """ln x for a finite float64 x >= 0, to about 1e-16: n·ln 2 plus a series for a mantissa between √½ and √2."""
    bits = reinterpreted(x * 2.0**54, np.int64)  # scaling first gives subnormal numbers an exponent too
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52
    mantissa = reinterpreted(bits - (exponent << 52), np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(s * s, _LOG_SERIES)
    n = converted(converted(exponent - 54, np.int32), np.float64)
    return where(x == 0, -math.inf, n * _LN2 + series * s)


@inlined
def log1p(x: Vector) -> Vector:
    """Return ln(1 + x) for x >= 0, which keeps its relative precision however small x is."""
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded
