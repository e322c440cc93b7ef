"""The memory that each thread keeps."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from torch_pccc._state import scratch


@scratch.remembered
def room(size):
    return scratch.carved(((size,), np.uint8))[0]


def test_layouts_share_the_memory_of_their_own_thread():
    assert room(5) is room(5)
    assert room(5).data_ptr() == room(9).data_ptr()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(room, 5).result().data_ptr() != room(5).data_ptr()


def test_more_than_the_scratch_is_not_kept():
    large = weakref.ref(room(scratch.SCRATCH_BYTES + 1))
    assert large() is None
