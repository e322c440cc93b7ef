"""Reading the tiles of a job. A tile is up to `width` neighbouring positions of the inner loop."""

from typing import Any

import numpy as np

from torch_pccc._kernels.cpu.compiler import helper, wide_vectors
from torch_pccc._kernels.cpu.memory import Array, read

Job = Any  # a record of `team.JOB`
Source = tuple[int, int, int, int, int]  # kind, address, and the steps of the outer, class and inner axes

LANES = 32


@helper
def in_whole_vectors(length: int) -> int:
    """Round up to whole vectors."""
    return -(-length // LANES) * LANES


@helper
def source_of(fields: Array) -> Source:
    """Return a tensor of a job as a tuple, which stays in registers."""
    return fields[0], fields[1], fields[2], fields[3], fields[4]


@helper
def tile_of(job: Job, index: int) -> tuple[int, int, int]:
    """Return a tile's outer position, its first inner position and its length."""
    per_outer = -(-job.inners // job.width)
    inner = index % per_outer * job.width
    return index // per_outer, inner, min(job.width, job.inners - inner)


@helper
def read_along_positions(source: Source, outer: int, column: int, inner: int, out: Array, length: int) -> None:
    """Read one class of some positions."""
    kind, address, outer_step, class_step, inner_step = source
    read(kind, address, outer * outer_step + column * class_step + inner * inner_step, inner_step, out, length)


@helper
def weigh(y: Array, w: Array, n: int, weighted: bool, ignore: float) -> tuple[bool, float, float, float]:
    """Put 0 in both lines where an entry does not count. Return whether the weights are fine, count, Σw and Σw²."""
    wide_vectors()
    fine, count, total, squares = True, 0.0, 0.0, 0.0
    for i in range(n):
        value = 0.0 if y[i] == ignore else (w[i] if weighted else 1.0)
        fine &= (value >= 0) & (value < np.inf)
        w[i] = value
        y[i] = y[i] if value > 0 else 0.0
        count += 1.0 if value > 0 else 0.0
        total += value
        squares += value * value
    return fine, count, total, squares


@helper
def read_along_classes(source: Source, outer: int, inner: int, out: Array, classes: int) -> None:
    """Read all classes of one position."""
    kind, address, outer_step, class_step, inner_step = source
    read(kind, address, outer * outer_step + inner * inner_step, class_step, out, classes)
