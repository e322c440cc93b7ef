"""Running a fused pass over a batch: on several threads, and all or nothing."""

import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from torch_pccc import _simd
from torch_pccc._agreement import passes
from torch_pccc._agreement.passes import LANES, class_sums, label_row_sums, label_sums, whole
from torch_pccc._arrays import Array
from torch_pccc._simd import KINDS, aligned_zeros, callback, fetch_and_increment, helper, kernel, pointer, run_team

__all__ = ["JOB", "KINDS", "LANES", "run", "worker"]

JOB = np.dtype(
    [
        ("next_share", "i8"),  # first, so that the job's address is the counter's
        # Kind, address, and the steps of the outer, class and inner axes. Positions form the outer and inner.
        *((name, "i8", (5,)) for name in ("preds", "target", "weight")),
        *((name, "i8") for name in ("classes", "parts", "logits", "along_classes", "length", "worker")),
        # A tile is `width` positions along the inner axis. Totalling each `run` of tiles apart limits rounding.
        *((name, "i8") for name in ("inners", "width", "tiles", "run")),
        *((name, "f8") for name in ("ignore", "lowest", "highest", "slack")),
        *((name, "i8") for name in ("shares", "outs", "failed")),
    ]
)


@helper
def _room(job: Any) -> tuple[int, int]:
    """Return the length of a share's buffer, and where its sums start so that `r` is aligned."""
    before = job.length - 2 * job.classes
    return whole(job.length) + LANES, whole(before) - before


@helper
def _add(out: Array, values: Array) -> None:
    for i in range(len(out)):
        out[i] += values[i]


def worker(multiclass: bool, along_classes: bool, single: bool) -> int:
    """Return the address of the function that threads run. Only the passes that are used get compiled."""
    return int(callback(_worker(0 if multiclass else 2 if along_classes else 1, single)).address)


@functools.cache
def _worker(which: int, single: bool) -> Callable[[int], None]:
    dtype = np.dtype(np.float32 if single else np.float64)
    # Numba's disk cache notices changes to this file and to the closure, but not to the files it calls.
    sources = zlib.crc32("".join(map(inspect.getsource, (passes, _simd))).encode())

    def work(address: int) -> None:
        job, like = numba.carray(pointer(address, JOB), 1)[0], np.empty(sources * 0, dtype)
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
                out = (buffer if begin == first else aligned_zeros(room, buffer))[start : start + job.length]
                end = min(begin + job.run, last)
                if which == 0:
                    fine = class_sums(job, begin, end, out, like)
                elif which == 1:
                    fine = label_sums(job, begin, end, out, like)
                else:
                    fine = label_row_sums(job, begin, end, out, like)
                if not fine:
                    job.failed = 1
                    return
                if begin != first:
                    _add(buffer[start : start + job.length], out)

    return work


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
