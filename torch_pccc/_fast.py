"""Running the optional Numba kernels: loading them late, and spreading them over threads."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@functools.cache
def kernels(package: str) -> Any:
    """Return a subpackage's kernels, or None without Numba."""
    try:
        importlib.import_module("numba")
    except ImportError:
        return None
    return importlib.import_module(f"torch_pccc.{package}.kernels")


def dense(tensor: torch.Tensor) -> Any:
    """Return a contiguous array, since each other layout would cost a compilation."""
    return tensor.contiguous().numpy()


def threads_for(work: int, least: int) -> int:
    """Return how many threads to use so that each has at least `least` of the work."""
    return 1 if work < 2 * least else min(torch.get_num_threads(), work // least)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_pccc")


# Threads do not survive a fork, so a child starts its own. Numba's own pools cannot do that.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_parallel(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs that release the GIL, and return their results in order."""
    futures = [_pool().submit(job) for job in jobs[1:]]
    try:
        # On a busy machine a worker may not have started yet: take its job back instead of waiting.
        return [jobs[0](), *(job() if f.cancel() else f.result() for job, f in zip(jobs[1:], futures, strict=True))]
    finally:
        for future in futures:  # jobs read the caller's memory, so none may outlive an interrupt
            if not future.cancel():
                future.exception()
