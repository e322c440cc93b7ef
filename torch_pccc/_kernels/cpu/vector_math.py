"""The exponential and the logarithm of a vector. LLVM would call the C library once for each lane."""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from torch_pccc._kernels.cpu.compiler import by_type, inlined
from torch_pccc._kernels.cpu.vectors import Vector, converted, floor, reinterpreted, smaller, where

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
def _reduced(x: Any) -> Any:
    """Split e**x, for x <= 0, into 2**n · e**rest. Return the power, the rest, and where the result underflows."""
    real, word, mantissa, bias = (
        (np.float32, np.int32, 23, 127) if x.dtype == types.float32 else (np.float64, np.int64, 52, 1023)
    )
    # Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**mantissa + bias

    def body(x: Vector) -> tuple[Vector, Vector, Vector]:
        shifted = x * (1 / _LN2) + rounder
        n = shifted - rounder
        power = reinterpreted(reinterpreted(shifted, word) << mantissa, real)
        return power, x - n * _COARSE_LN2 - n * _FINE_LN2, x < (2 - bias) * _LN2

    return body


@by_type
def exp(x: Any) -> Any:
    """e**x for x <= 0, to about one unit in the last place."""
    # Cutting a series short in Chebyshev's polynomials spreads its error evenly, so fewer terms will do.
    taylor = Polynomial([1 / math.factorial(power) for power in range(2, 20)])
    shortened = taylor.convert(domain=(-_LN2 / 2, _LN2 / 2), kind=Chebyshev).cutdeg(
        5 if x.dtype == types.float32 else 9
    )
    coefficients = tuple(shortened.convert(kind=Polynomial).coef[::-1].tolist())

    def body(x: Vector) -> Vector:
        power, rest, underflows = _reduced(x)
        return where(underflows, 0, (1 + (rest * rest * _polynomial(rest, coefficients) + rest)) * power)

    return body


@by_type
def packed_sigmoid(x: Any) -> Any:
    """p = 1 / (1 + e**−x) where x <= 0, and elsewhere p − 1, which keeps its digits in float32 as p does not.

    It must divide anyway, so e**rest is Padé's ratio (even + odd) / (even − odd), which needs half the terms.
    """
    degree = 3 if x.dtype == types.float32 else 7
    terms = [math.comb(degree, power) / math.perm(2 * degree, power) for power in range(degree, -1, -1)]
    odd_terms, even_terms = tuple(terms[::2]), tuple(terms[1::2])

    def body(x: Vector) -> Vector:
        power, rest, underflows = _reduced(smaller(x, 0 - x))
        even, odd_over_rest = _polynomial(rest * rest, even_terms), _polynomial(rest * rest, odd_terms)
        top = (even + rest * odd_over_rest) * power
        smaller_side = where(underflows, 0, top / (top + (even - rest * odd_over_rest)))
        return where(x > 0, -1e-37 - smaller_side, smaller_side)  # a result of 0 would lose its sign

    return body


@inlined
def unpacked_sigmoid(packed: Vector) -> Vector:
    """Return the float64 p of a `packed_sigmoid`."""
    wide = converted(packed, np.float64)
    return wide - floor(wide)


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
