"""The sums that P-CCC and Brier are made of, defined in plain PyTorch for every device and option.

All are plain sums, so merging batches or ranks is addition. They are sums of the residual r = p − y
and not of p, because raw moments cancel on a confident model.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._agreement.options import Options
from torch_pccc._agreement.values import prepare, sums_slowly
from torch_pccc._arrays import Array
from torch_pccc._faults import FAULTS
from torch_pccc._inputs import Batch


class Sums(NamedTuple):
    """Views of a flat vector. Axis -1 of `r` and `y` runs over a part's classes; the rest have none."""

    faults: Array
    positions: Array  # that count for at least one class
    count: Array  # from here on, one entry per part unless the classes are pooled
    w: Array  # Σw
    ww: Array  # Σw²
    rr: Array  # Σw|r|²
    ry: Array  # Σw r·y
    yy: Array  # Σw|y|²
    r: Array  # Σw r
    y: Array  # Σw y


def size(options: Options) -> int:
    """Return the length of the flat vector."""
    return FAULTS + 1 + 6 * options.parts + 2 * options.classes


def unpack(flat: Array, options: Options) -> Sums:
    """Name the pieces of a state that starts with the flat vector."""
    parts, classes = options.parts, options.classes
    middle = FAULTS + 1 + 6 * parts
    scalars, vectors = flat[FAULTS + 1 : middle], flat[middle : middle + 2 * classes]
    if options.pooled:
        return Sums._make([flat[:FAULTS], flat[FAULTS], *scalars, vectors[:classes], vectors[classes:]])
    return Sums._make([flat[:FAULTS], flat[FAULTS], *scalars.reshape(6, parts), *vectors.reshape(2, parts, 1)])


def pack(pieces: Sums, by_row: bool = False) -> Tensor:
    """Return the outcome of `block_sums` as the flat vector."""
    return torch.hstack([piece.sum(0) for piece in pieces] if by_row else pieces)


def block_sums(block: Batch, options: Options, by_row: bool = False) -> Sums:
    """Sum one block. With `by_row`, each piece is a matrix with a row for each row of the block."""
    p, y, kept, w, faults = prepare(block, options)
    parts, classes = options.parts, options.classes
    lead = (len(p),) if by_row else ()
    axes = [*([] if by_row else [0]), *range(2, p.ndim)]

    def by_class(values: Tensor) -> Tensor:
        if axes == [0] and values.shape[1] > 1 and sums_slowly(values):
            return values.T.mv(values.new_ones(len(values)))
        return values.sum(axes) if axes else values

    def by_part(values: Tensor) -> Tensor:
        if parts > 1:
            return by_class(values).expand(*lead, parts)
        return values.sum([1, *axes])[:, None] if by_row else values.sum()

    def product(a: Tensor, b: Tensor) -> Tensor:
        if parts == 1 and not by_row and a.is_contiguous() and b.is_contiguous():
            return a.view(-1).dot(b.view(-1))  # spares a temporary
        return by_part(a * b)

    if kept is None or w is None:
        count = weight = squared_weight = p.new_full((*lead, parts), p.numel() // math.prod(lead) // classes)
    else:
        count, weight, squared_weight = by_part(kept.double()), by_part(w), product(w, w)
    if kept is not None and kept.shape[1] > 1:
        positions = by_class(kept.any(1, keepdim=True).double())
    else:
        positions = count if parts == 1 else count[..., :1]

    if y.is_floating_point():
        r = p - y if p.requires_grad or y.requires_grad else p.sub_(y)
        wr, wy = (r, y) if w is None else (r * w, y * w)
        ry, y_sum = product(wr, y), by_class(wy)
        hard = not block.target.is_floating_point() and parts == classes  # then y² = y
        yy = y_sum if hard else product(wy, y)
    else:
        # Class indices: touch the labelled entries alone, and build no one-hot matrix.
        def by_label(values: Tensor) -> Tensor:
            return p.new_zeros(*lead, classes).scatter_add_(-1, y.reshape(*lead, -1), values.reshape(*lead, -1))

        r = p.scatter_add_(1, y, torch.full_like(y, -1, dtype=p.dtype))
        wr = r if w is None else r * w
        own = wr.gather(1, y)
        if w is None and p.is_cpu and not by_row:  # on an accelerator `bincount` reads back
            y_sum = y.reshape(-1).bincount(minlength=classes).double()
        else:
            y_sum = by_label(torch.ones_like(own) if w is None else w)
        ry, yy = (by_label(own), y_sum) if parts > 1 else (by_part(own), weight)

    if faults is None:
        faults = p.new_zeros(*lead, FAULTS)
    elif by_row:
        faults = torch.nn.functional.pad(faults[None], (0, 0, 0, len(p) - 1))
    return Sums(faults, positions, count, weight, squared_weight, product(wr, r), ry, yy, by_class(wr), y_sum)
