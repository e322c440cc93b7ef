"""Running a user's sampler or `collate_fn` once more, without a trace in the random numbers of their program."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def restoring_random_states() -> Iterator[None]:
    """Put the global generators of PyTorch's CPU, NumPy and Python back as they were."""
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002


def twin_of(thing: Any) -> Any:
    """Return a shallow copy that has its own copies of any generators. Its class's code does not run."""
    twin = object.__new__(type(thing))
    attributes = vars(thing).items()
    vars(twin).update({name: copy.deepcopy(one) if isinstance(one, _GENERATORS) else one for name, one in attributes})
    return twin
