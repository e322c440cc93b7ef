"""Clearing a CPU block of suspicion by its extremes, which is far quicker than marking each wrong value.

An accelerator would have to stall for the answer, so there nothing is cleared and the marks are always made.
"""

from torch import Tensor

from torch_pccc._input.tracing import has_values


def known_within(values: Tensor, low: float, high: float) -> bool:
    """Whether all values are known to lie within the bounds. NaN lies within none."""
    if not (values.is_cpu and has_values(values)):
        return False
    # `aminmax` copies a tensor that is not contiguous, and many are contiguous in some order of their axes.
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    least, most = values.detach().aminmax()
    return bool(low <= least.item() and most.item() <= high)
