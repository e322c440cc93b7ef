"""How much each independent unit moves the estimate.

The estimate is a smooth function f of t = Σ z_u, where z_u holds the sums of one row of the input: one
case, image or sequence. With g = ∇f(t) and m units, the delta method gives

    se² = m / (m − 1) · Σ_u (g·z_u)²

No mean is subtracted, because scaling t leaves f unchanged and so g·t = 0.

Arrays here have an axis of results, which is longer than 1 only for `average=None`.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._agreement import sums
from torch_pccc._agreement.estimate import estimate
from torch_pccc._agreement.options import Options
from torch_pccc._agreement.sums import Sums
from torch_pccc._arrays import ratio
from torch_pccc._blocks import blocks, row_blocks
from torch_pccc._inputs import Batch


def shape(options: Options) -> tuple[int, int]:
    """Return the number of results, and the length of z for each."""
    results = options.parts if options.average is None else 1
    return results, (2 * options.classes + 3 * options.parts) // results


def _layout(y: Tensor, w: Tensor, rr: Tensor, py: Tensor, r: Tensor, options: Options) -> Tensor:
    """Arrange matrices of (rows, classes or parts) as (results, rows, length of z)."""
    if options.average is None:
        return torch.stack([y.T, w.T, rr.T, py.T, r.T], dim=-1)
    return torch.cat([y, w, rr, py, r], dim=1)[None]


class Units(NamedTuple):
    """A run of rows."""

    rows: Batch
    sums: Sums  # by row
    z: Tensor
    number: Tensor  # of rows that count, for each result


def units(batch: Batch, options: Options) -> Iterator[Units]:
    """Yield the z of each row, in runs of bounded size."""
    for rows in row_blocks(batch):
        pieces = (sums.block_sums(block, options, by_row=True) for block in blocks(rows))
        s = functools.reduce(lambda a, b: Sums(*map(torch.add, a, b)), pieces)
        # f reads r·y and |y|² only through their sum, p·y.
        z = _layout(s.y, s.w, s.rr, s.ry + s.yy, s.r, options)
        yield Units(rows, s, z, ((s.count if options.average is None else s.positions) > 0).sum(0))


def gradient(flat: Tensor, options: Options) -> Tensor:
    """Return g for P-CCC and for Brier, shaped (results, length of z, 2)."""
    with torch.inference_mode(False), torch.enable_grad():
        t = flat[: sums.size(options)].detach().clone().requires_grad_()
        value = estimate(sums.unpack(t, options), options, "v")
        # Classes do not share sums, so the gradient of their total holds the gradient of each.
        both = [torch.autograd.grad(f.sum(), t, retain_graph=True)[0] for f in (value.pccc, value.brier)]
    views = [sums.unpack(g, options) for g in both]
    pieces = (torch.stack([getattr(g, name).flatten() for g in views]) for name in ("y", "w", "rr", "ry", "r"))
    return _layout(*pieces, options).mT  # type: ignore[call-arg, arg-type]


def standard_errors(squares: Tensor, number: Tensor) -> Tensor:
    """Turn Σ (g·z)², shaped (results, 2), and the units of each result into standard errors."""
    m = number[:, None]
    return ratio(squares * m, m - 1, m > 1).sqrt()  # type: ignore[no-any-return]


def two_pass(models: Iterable[tuple[Batch, Tensor]], options: Options) -> Tensor:
    """Return exact standard errors from batches and their sums: of one model, or of the first minus the second."""
    batches, totals = zip(*models, strict=True)
    slopes = [gradient(total, options) for total in totals]
    results = len(slopes[0])
    squares, number = slopes[0].new_zeros(results, 2), slopes[0].new_zeros(results)
    for runs in zip(*(units(batch, options) for batch in batches), strict=True):
        moves = functools.reduce(torch.sub, (run.z @ g for run, g in zip(runs, slopes, strict=True)))
        squares += moves.square().sum(1)
        number += runs[0].number
    return standard_errors(squares, number)
