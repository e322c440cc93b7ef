"""One sound block of binary input, in float64."""

import numpy as np
from torch import Tensor

from torch_pccc._input.faults import HIGHEST, LOWEST
from torch_pccc._state.scratch import carved, remembered
from torch_pccc._statistics.agreement.tricks.sound_block import RunningSums

BLOCK = 2**18


def add_block(sums: RunningSums, x: Tensor, labels: Tensor, from_logits: bool) -> bool:
    """Add some rows, and return whether they were sound."""
    r, y = _room(len(labels))
    r.copy_(x.view(-1))
    if from_logits:
        r.sigmoid_()
    else:
        least, most = x.aminmax()
        if not (least.item() >= LOWEST and most.item() <= HIGHEST):
            return False
    events = y.copy_(labels).sum().item()
    if y.dot(y).item() != events:  # of all integers, only 0 and 1 are no smaller than their squares
        return False
    sums.y[0] += events
    sums.r[0] += r.sub_(y).sum().item()
    # `sum` adds in a tree. The rounding of one long `dot` could pass 1e-12.
    sums.ry += y.mul_(r).sum().item()
    sums.rr += r.mul_(r).sum().item()
    return True


@remembered
def _room(rows: int) -> list[Tensor]:
    return carved(((rows,), np.float64), ((rows,), np.float64))
