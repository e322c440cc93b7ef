"""Running a fused pass over a batch: on several threads, and all or nothing."""

import functools
from typing import Any

import numba
import numpy as np

from torch_pccc._kernels.cpu.agreement_passes import class_sums, label_row_sums, label_sums
from torch_pccc._kernels.cpu.calibration_passes import class_forecasts, label_forecasts
from torch_pccc._kernels.cpu.compiler import callback, helper, kernel
from torch_pccc._kernels.cpu.memory import Array, aligned_zeros, pointer
from torch_pccc._kernels.cpu.openmp import fetch_and_increment, run_team
from torch_pccc._kernels.cpu.tiles import LANES, in_whole_vectors

# The fields that the passes write. A job has the offset of each that its state has, and −1 for the others.
SUMS = (
    *("positions", "count", "w", "ww", "rr", "ry", "yy", "r", "y"),
    *("rows", "loss_w", "loss", "loss_ww", "loss_ww_loss", "loss_ww_loss_squared"),
    *("bin_count", "bin_w", "bin_ww", "bin_wp", "bin_wy", "bin_wyy", "bin_wrr"),
    *("cell_w", "cell_wy", "cell_wp", "cell_wlogit", "cell_ww", "cell_wwy", "cell_wwyy"),
)
CLASS_SUMS, LABEL_SUMS, LABEL_ROW_SUMS, CLASS_FORECASTS, LABEL_FORECASTS = range(5)

JOB = np.dtype(
    [
        ("next_share", "i8"),  # first, so that the job's address is the counter's
        # Kind, address, and the steps of the outer, class and inner axes. Positions form the outer and inner.
        *((name, "i8", (5,)) for name in ("preds", "target", "weight")),
        *((name, "i8") for name in ("classes", "parts", "logits", "along_classes", "length", "worker")),
        *((f"at_{name}", "i8") for name in SUMS),
        # A tile is `width` positions along the inner axis. Totalling each `run` of tiles apart limits rounding.
        *((name, "i8") for name in ("inners", "width", "tiles", "run")),
        *((name, "f8") for name in ("ignore", "lowest", "highest", "slack")),
        # These are for calibration.
        *((name, "i8") for name in ("rows", "bins", "cells")),
        *((name, "f8") for name in ("logit_range", "edge")),
        *((name, "i8") for name in ("shares", "outs", "failed")),
    ]
)


@helper
def _room(job: Any) -> tuple[int, int]:
    """Return the length of a share's buffer, and where its sums start so that `r` is aligned."""
    return in_whole_vectors(job.length) + 2 * LANES, in_whole_vectors(job.at_r) - job.at_r


@helper
def _add(out: Array, values: Array) -> None:
    for i in range(len(out)):
        out[i] += values[i]


@functools.cache
def worker(which: int, single: bool) -> Any:
    """Compile the function that threads run, for one pass and one precision. Only those that are used get compiled."""
    dtype = np.dtype(np.float32 if single else np.float64)

    def work(address: int) -> None:
        job, like = numba.carray(pointer(address, JOB), 1)[0], np.empty(0, dtype)
        room, start = _room(job)
        # The shares are fixed, so the result does not depend on which thread takes which.
        for _ in range(job.shares):
            share = fetch_and_increment(address)
            if share >= job.shares:
                return
            buffer = numba.carray(pointer(job.outs + 8 * room * share, np.float64), room)
            buffer[:] = 0
            first, last = job.tiles * share // job.shares, job.tiles * (share + 1) // job.shares
            for begin in range(first, last, job.run):
                out = (buffer if begin == first else aligned_zeros(room, buffer))[start:]
                end = min(begin + job.run, last)
                if which == CLASS_SUMS:
                    fine = class_sums(job, begin, end, out, like)
                elif which == LABEL_SUMS:
                    fine = label_sums(job, begin, end, out, like)
                elif which == LABEL_ROW_SUMS:
                    fine = label_row_sums(job, begin, end, out, like)
                elif which == CLASS_FORECASTS:
                    fine = class_forecasts(job, begin, end, out, like)
                else:
                    fine = label_forecasts(job, begin, end, out)
                if not fine:
                    job.failed = 1
                    return
                if begin != first:
                    _add(buffer[start : start + job.length], out)

    work.__qualname__ += f"_{which}_{dtype}"  # each has its own file in the cache
    return callback(work)


@kernel
def run(plan: int, preds: int, target: int, weight: int, sums: int, threads: int, openmp: int) -> bool:
    """Add a batch to the sums if it is within bounds. All but `threads` are addresses, which are cheap to pass."""
    jobs = np.empty(1, JOB)
    jobs[0] = numba.carray(pointer(plan, JOB), 1)[0]
    job = jobs[0]
    job.preds[1], job.target[1], job.weight[1] = preds, target, weight
    job.shares = min(threads, job.tiles) if openmp else 1
    room, start = _room(job)
    outs = np.empty(room * job.shares + 8)
    job.outs = (np.int64(outs.ctypes.data) + 63) // 64 * 64
    start += (job.outs - np.int64(outs.ctypes.data)) // 8
    run_team(openmp, job.worker, np.int64(jobs.ctypes.data), job.shares)
    if jobs[0].failed:
        return False
    for share in range(jobs[0].shares):
        _add(numba.carray(pointer(sums, np.float64), jobs[0].length), outs[room * share + start :])
    return True
