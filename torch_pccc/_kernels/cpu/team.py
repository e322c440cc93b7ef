"""Running a fused pass over a batch: on several threads, and all or nothing.

A pass adds some tiles of a job to `out`, a vector of the statistic's fields. It does not know what makes a value wrong,
or what to say about it. It is given bounds, and answers whether the batch stayed within them. If it did not, its sums
are thrown away and the definition counts the faults.
"""

import functools
import zlib
from typing import Any

import numba
import numpy as np

from torch_pccc._kernels.cpu.class_marks import class_marks
from torch_pccc._kernels.cpu.class_sums import class_sums
from torch_pccc._kernels.cpu.compiler import LANES, callback, helper, inlined, kernel
from torch_pccc._kernels.cpu.forecast_sums import forecast_sums
from torch_pccc._kernels.cpu.job import ADDING, ADDRESS, ITEMSIZE, JOB, READING, WHOLE, Job, Known
from torch_pccc._kernels.cpu.label_sums import label_row_sums, label_sums
from torch_pccc._kernels.cpu.memory import Array, Pointer, advanced, pointer
from torch_pccc._kernels.cpu.openmp import fetch_and_increment, run_team
from torch_pccc._kernels.cpu.tiles import in_whole_vectors, inputs_of

CLASS_SUMS, LABEL_SUMS, LABEL_ROW_SUMS, CLASS_FORECASTS, LABEL_FORECASTS, CLASS_MARKS = range(6)


@inlined
def _sums_room(job: Job) -> int:
    """Return the room for one copy of the sums, which a vector may overreach."""
    return 0 if job.kept_room else in_whole_vectors(job.length) + LANES


@inlined
def _share_room(job: Job) -> int:
    """A share has its sums, its latest subtotal, its lines, and a tile of predictions."""
    return 2 * _sums_room(job) + job.line_room + job.tile_room  # type: ignore[no-any-return]


@inlined
def _sums_of(job: Job, share: int, of_subtotal: bool) -> Pointer:
    start = share * _share_room(job) + of_subtotal * _sums_room(job)
    return advanced(pointer(job.buffers, np.float64), start)


@helper
def _add(out: Pointer, values: Pointer, length: int) -> None:
    for i in range(length):
        out[i] += values[i]


@functools.cache
def worker(which: int, single: bool, known: Known) -> Any:
    """Compile the function that threads run, for one pass and one precision. Only those that are used get compiled."""
    dtype = np.dtype(np.float32 if single else np.float64)

    def work(address: int) -> None:
        job = numba.carray(pointer(address, JOB), 1)[0]
        inputs = inputs_of(job, known)
        # The shares are fixed, so the result does not depend on which thread takes which.
        for _ in range(job.shares):
            share = fetch_and_increment(address)
            if share >= job.shares:
                return
            scratch = job.buffers + 8 * (share * _share_room(job) + 2 * _sums_room(job))
            lines, values = pointer(scratch, np.float64), pointer(scratch + 8 * job.line_room, dtype)
            first, last = job.tiles * share // job.shares, job.tiles * (share + 1) // job.shares
            for begin in range(first, last, job.tiles_per_subtotal):
                end = min(begin + job.tiles_per_subtotal, last)
                out = pointer(job.state, np.float64) if job.kept_room else _sums_of(job, share, begin != first)
                for i in range(0 if job.kept_room else job.length + LANES):
                    out[i] = 0
                if which == CLASS_SUMS:
                    fine = class_sums(job, inputs, begin, end, out, lines, values)
                elif which == LABEL_SUMS:
                    fine = label_sums(job, inputs, begin, end, out, lines, values)
                elif which == LABEL_ROW_SUMS:
                    fine = label_row_sums(job, inputs, begin, end, out, lines, values)
                elif which == CLASS_MARKS:
                    fine = class_marks(job, inputs, begin, end, lines, values)
                else:
                    fine = forecast_sums(job, inputs, begin, end, out, lines, values, which == CLASS_FORECASTS)
                if not fine:
                    job.failed = 1
                    return
                if begin != first:
                    _add(_sums_of(job, share, False), out, job.length)

    work.__qualname__ += f"_{which}_{dtype}_{zlib.crc32(repr(known).encode()):x}"  # each has its own file in the cache
    return callback(work)


@kernel
def run(plan: int, preds: int, target: int, weight: int, state: int, threads: int, openmp: int) -> bool:
    """Add a batch to a state if it is within bounds. All but `threads` are addresses, which are cheap to pass."""
    jobs = np.empty(1, JOB)
    jobs[0] = numba.carray(pointer(plan, JOB), 1)[0]
    job = jobs[0]
    # A tensor that is only known to be zero has no memory.
    if not (preds and target and state) or (job.weight[ITEMSIZE] and not weight):
        return False
    job.preds[ADDRESS], job.target[ADDRESS], job.weight[ADDRESS], job.state = preds, target, weight, state
    job.shares = min(threads, job.tiles) if openmp else 1
    return _run_in(jobs, np.empty(job.kept_room + _share_room(job) * job.shares + 8), openmp)


@helper
def _run_in(jobs: Array, buffers: Array, openmp: int) -> bool:
    """Numba frees an array after its last use, and knows nothing of addresses. An argument lives through the call."""
    job, address = jobs[0], np.int64(jobs.ctypes.data)
    job.kept_lines = (np.int64(buffers.ctypes.data) + 63) // 64 * 64
    job.buffers, job.stage = job.kept_lines + 8 * job.kept_room, READING if job.kept_room else WHOLE
    run_team(openmp, job.worker, address, job.shares)
    if job.failed:
        return False
    if job.kept_room:
        job.stage, job.shares, job.next_share = ADDING, 1, 0
        run_team(openmp, job.worker, address, 1)
    else:
        for share in range(job.shares):
            _add(pointer(job.state, np.float64), _sums_of(job, share, False), job.length)
    return True
