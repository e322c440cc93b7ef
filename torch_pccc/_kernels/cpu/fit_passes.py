"""The fused passes that fit a table of forecasts: a step of logistic regression, and isotonic regression."""

import math

import numpy as np

from torch_pccc._kernels.cpu.compiler import LANES, helper, kernel
from torch_pccc._kernels.cpu.memory import Array, load_some, pointer_to
from torch_pccc._kernels.cpu.vector_math import exp
from torch_pccc._kernels.cpu.vectors import smaller, spread, total, where


@kernel
def logistic_sums(
    logits: Array, w: Array, wy: Array, intercept: float, slope: float, centre: float
) -> tuple[float, ...]:
    """Return the residuals' sums with 1 and x, and the variances' sums with 1, x and x², where x = logit − centre."""
    residuals = residual_moments = variances = moments = squares = spread(0.0)
    for i in range(0, len(logits), LANES):
        left = len(logits) - i
        x = load_some(pointer_to(logits), i, 1, left) - centre
        weight, events = load_some(pointer_to(w), i, 1, left), load_some(pointer_to(wy), i, 1, left)
        fitted_logit = x * slope + intercept
        power = exp(smaller(fitted_logit, 0 - fitted_logit))
        less_likely = power / (1 + power)
        expected = weight * less_likely
        residual = where(fitted_logit > 0, expected - (weight - events), events - expected)
        variance = expected - expected * less_likely
        residuals, residual_moments = residuals + residual, residual_moments + residual * x
        variances, moments, squares = variances + variance, moments + variance * x, squares + variance * x * x
    return total(residuals), total(residual_moments), total(variances), total(moments), total(squares)


@kernel
def isotonic_blocks(w: Array, wy: Array) -> Array:
    """Pool neighbouring columns until their frequencies rise, and return the first column of each block."""
    block_w, block_wy, ends = np.empty(len(w)), np.empty(len(w)), np.empty(len(w), np.int64)
    # Most columns join the one before. Rounds that pool those need no branch that the processor could mispredict.
    before, runs = len(w), _pool_falling(w, wy, None, len(w), block_w, block_wy, ends)
    while 4 * runs < 3 * before:
        before, runs = runs, _pool_falling(block_w, block_wy, ends, runs, block_w, block_wy, ends)

    blocks = 0
    for i in range(runs):
        weight, events = block_w[i], block_wy[i]
        while blocks and block_wy[blocks - 1] / block_w[blocks - 1] >= events / weight:
            blocks -= 1
            weight, events = weight + block_w[blocks], events + block_wy[blocks]
        block_w[blocks], block_wy[blocks], ends[blocks] = weight, events, ends[i]
        blocks += 1
    return np.append(0, ends[: blocks - 1])


@helper
def _pool_falling(
    w: Array, wy: Array, ends: Array | None, length: int, run_w: Array, run_wy: Array, run_ends: Array
) -> int:
    """Pool each run of columns whose frequencies do not rise, and return the number of runs. It may work in place."""
    last, weight, events, previous = 0, 0.0, 0.0, np.inf
    for i in range(length):
        frequency, end = wy[i] / w[i], i + 1 if ends is None else ends[i]
        # This is 0 where the frequency rises, and otherwise 1. LLVM would turn a comparison into a branch.
        carried, previous = 0.5 + math.copysign(0.5, previous - frequency), frequency
        last += 1 - int(carried)
        weight, events, at = weight * carried + w[i], events * carried + wy[i], np.uint64(last)
        run_w[at], run_wy[at], run_ends[at] = weight, events, end
    return last + 1
