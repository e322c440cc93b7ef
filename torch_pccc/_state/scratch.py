"""One block of CPU memory for each thread. A new one for each batch would be paged in anew, which costs more."""

import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCRATCH_BYTES = 2**23
_MOST_LAYOUTS = 64
_of_thread = threading.local()


def carved(*pieces: tuple[tuple[int, ...], Any]) -> list[Tensor]:
    """Return a tensor for each shape and NumPy dtype. If they fit the scratch, the next call shares their memory."""
    starts = np.cumsum([0, *(-(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64 for shape, dtype in pieces)])
    if not hasattr(_of_thread, "memory"):
        _of_thread.memory = _aligned(SCRATCH_BYTES)
    _of_thread.did_fit = starts[-1] <= SCRATCH_BYTES
    memory = _of_thread.memory if _of_thread.did_fit else _aligned(starts[-1])
    with torch.inference_mode(False):  # or they would be read-only outside it
        return [
            torch.from_numpy(np.ndarray(*piece, memory, start)) for piece, start in zip(pieces, starts, strict=False)
        ]


def remembered[Views](layout: Callable[..., Views]) -> Callable[..., Views]:
    """Keep the views that a function makes of the scratch. On a small batch, making them costs as much as the sums."""

    @functools.wraps(layout)
    def recalled(*sizes: Hashable) -> Views:
        known = vars(_of_thread).setdefault("layouts", {})
        if (views := known.get((layout, sizes))) is None:
            if len(known) >= _MOST_LAYOUTS:
                known.clear()
            with torch.inference_mode(False):
                views = layout(*sizes)
            if _of_thread.did_fit:  # otherwise the views would keep memory of their own alive
                known[layout, sizes] = views
        return views  # type: ignore[no-any-return]

    return recalled


def _aligned(size: int) -> Any:
    """NumPy asks for huge pages, but does not start an array on a cache line."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :]
