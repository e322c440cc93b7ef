"""What the ways to sum one sound block share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK

# PyTorch starts no thread for fewer elements than this.
THREAD_WORK = 2**15
# Products are summed in runs of about this many, since the rounding of one long sum could pass 1e-12.
RUN_ELEMENTS = 2**11
# In float32, a sum of this many equal squares is right to 3e-7. A P-CCC near −1 magnifies that twofold.
NARROW_RUN_ELEMENTS = 2**6
# Rows may be summed in float32. So one that is this near a limit is left to the definition.
_ROUNDING = 1e-4


@dataclass
class RunningSums:
    """The sums that do not follow from the number of rows. NaN predictions show in `rr`."""

    r: NDArray[np.float64]
    y: NDArray[np.float64]
    rr: float = 0
    ry: float = 0


def are_probability_vectors(p: Tensor, row_sums: Any) -> bool:
    """Whether rows with these sums, which are a NumPy array, are known to be sound."""
    least, low, high = p.amin().item(), float(row_sums.min()), float(row_sums.max())
    if not (least >= LOWEST and low >= 1 - SUM_SLACK + _ROUNDING and high <= 1 + SUM_SLACK - _ROUNDING):
        return False
    # An entry can pass the sum of its row only by as much as the others are below 0.
    return high - p.shape[1] * min(least, 0) <= HIGHEST - _ROUNDING or p.amax().item() <= HIGHEST
