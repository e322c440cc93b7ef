"""How many CPU threads to use."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


# A parent's OpenMP threads do not exist in a forked child, which would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def usable_threads() -> int:
    """Return how many threads PyTorch's setting allows."""
    return 1 if _forked else torch.get_num_threads()


def threads_for(work: int, least: int) -> int:
    """Return how many threads to use so that each has at least `least` of the work."""
    return max(1, min(usable_threads(), work // least))


def map_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Apply a function that spends its time in NumPy, which has no threads of its own."""
    if threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(threads, len(items))) as pool:
        return list(pool.map(function, items))
