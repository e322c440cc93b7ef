"""What a stream keeps of its units, so that Σ (g·z)² can be had for a g known only at the end.

Up to `EXACT_CLASSES` that is Σ z zᵀ, and the standard error is exact. Beyond, it is the sums of z over
pseudo-random groups of units, which then stand in for the units. Both merge by addition.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from torch_pccc._agreement import influence
from torch_pccc._agreement.estimate import RESIDUE
from torch_pccc._agreement.influence import Units
from torch_pccc._agreement.options import Options

EXACT_CLASSES = 1024
PANEL = 256


def _groups(options: Options) -> int:
    """Return the number of groups, or 0 where the products are kept."""
    length = influence.shape(options)[1]
    if options.classes <= EXACT_CLASSES or options.average is None:
        return 0
    return max(32, min(256, 220 * 2**20 // (8 * length)))


def _edges(options: Options) -> list[int]:
    """Cut the symmetric Σ z zᵀ into bands of rows. Each is kept from its diagonal block rightwards."""
    length = influence.shape(options)[1]
    # With class indices the y of a row has one entry, so its band needs no matrix product.
    first = options.classes if options.pooled and options.classes >= PANEL // 4 else PANEL
    return [0, *range(first, length - PANEL // 4, PANEL), length]


def size(options: Options) -> int:
    """Return the length of the vector: a count of units for each result, then the products or groups."""
    results, length = influence.shape(options)
    if groups := _groups(options):
        return 1 + groups * length
    return results * (1 + sum((end - start) * (length - start) for start, end in pairwise(_edges(options))))


def _panels(flat: Tensor, options: Options) -> Iterator[tuple[int, int, Tensor]]:
    results, length = influence.shape(options)
    offset = results
    for start, end in pairwise(_edges(options)):
        span = results * (end - start) * (length - start)
        yield start, end, flat[offset : offset + span].view(results, end - start, -1)
        offset += span


def add(flat: Tensor, run: Units, options: Options, serial: int) -> None:
    """Add a run of units to the vector."""
    z, (preds, target, weight) = run.z, run.rows
    flat[: len(z)] += run.number
    if groups := _groups(options):
        flat[1:].view(groups, -1).index_add_(0, _draw(run, serial) % groups, z[0])
        return
    one_label = target.numel() == len(preds) and options.task == "multiclass"
    for start, end, panel in _panels(flat, options):
        if one_label and options.pooled and (start, end) == (0, options.classes):
            labels = target.flatten().long().clamp(0, end - 1)  # an ignored row's z is 0
            panel[0].index_add_(0, labels, z[0] if weight is None else z[0] * run.sums.w)
        else:
            panel.baddbmm_(z[..., start:end].mT, z[..., start:])


def _draw(run: Units, serial: int) -> Tensor:
    """Hash each row's place into a number, salted with the data so that ranks draw apart."""
    salt = run.sums.rr.sum().view(torch.int64) + serial * 0x9E3779B97F4A7C15 % 2**62
    x = salt + torch.arange(run.z.shape[1], device=salt.device)
    for factor in (0x2545F4914F6CDD1D, 0x14057B7EF767814F):
        x = (x ^ (x >> 31)) * factor
    return torch.bitwise_right_shift(x, 33)


def standard_errors(flat: Tensor, g: Tensor, options: Options) -> Tensor:
    """Return the standard errors of P-CCC and Brier, shaped (results, 2)."""
    number = flat[: len(g)]
    if groups := _groups(options):
        # Units that share a group cancel a little, since their g·z sum to 0 overall.
        squares = (flat[1:].view(1, groups, -1) @ g).square().sum(1) * groups / (groups - 1)
        return influence.standard_errors(squares, number)
    squares = diagonal = g.new_zeros(len(g), 2)
    for start, end, panel in _panels(flat, options):
        mirrored = torch.cat([g[:, start:end], 2 * g[:, end:]], dim=1)
        squares = squares + (g[:, start:end] * (panel @ mirrored)).sum(1)
        diagonal = diagonal + (panel.diagonal(dim1=1, dim2=2)[..., None] * g[:, start:end].square()).sum(1)
    # The square root would blow rounding up from 1e-16 to 1e-8.
    return influence.standard_errors(torch.where(squares < RESIDUE * diagonal, 0, squares), number)
