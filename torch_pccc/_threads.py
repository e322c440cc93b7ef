"""How many CPU threads to use, and how to reach them."""

import ctypes
import functools
import os

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


# A parent's OpenMP threads do not exist in a forked child, which would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads_for(work: int, least: int) -> int:
    """Return how many threads to use so that each has at least `least` of the work."""
    return 1 if work < 2 * least or _forked else min(torch.get_num_threads(), work // least)


@functools.cache
def openmp() -> int:
    """Return the address of `GOMP_parallel` in PyTorch's own OpenMP runtime, or 0 where it has none.

    PyTorch's threads spin between operations. They start work in microseconds, whereas threads of our
    own would need waking and then compete with them.
    """
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0
