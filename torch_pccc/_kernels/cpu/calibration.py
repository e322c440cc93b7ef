"""Filling the bins and the histogram of calibration in one pass."""

import numpy as np
from torch import Tensor

from torch_pccc._kernels.cpu.compiler import kernel
from torch_pccc._kernels.cpu.memory import Array
from torch_pccc._statistics.calibration.accumulator import BIN_SUMS, CELL_SQUARES, CELL_SUMS, LOGIT_RANGE
from torch_pccc._statistics.calibration.logistic import EDGE

# Where each sum is, in the order in which `_add` names them.
_IN_BINS = tuple(BIN_SUMS.index(f"bin_{name}") for name in ("count", "w", "ww", "wp", "wy", "wyy", "wrr"))
_IN_CELLS = tuple(
    (CELL_SUMS + CELL_SQUARES).index(f"cell_{name}") for name in ("w", "wy", "wp", "wlogit", "ww", "wwy", "wwyy")
)


def add_forecasts(bins: Tensor, cells: Tensor, p: Tensor, y: Tensor, w: Tensor | None) -> bool:
    """Add forecasts to the bins and cells in place."""
    logits = p.logit(EDGE) if len(cells) else p  # PyTorch's logarithm is vectorised, and Numba's is not
    arrays = (np.ascontiguousarray(tensor.numpy()) for tensor in (p, logits, y))
    weights = None if w is None else np.ascontiguousarray(w.numpy())
    _add(bins.numpy(), cells.numpy(), *arrays, weights, LOGIT_RANGE, _IN_BINS, _IN_CELLS)  # type: ignore[call-arg, arg-type]
    return True


@kernel
def _add(
    bins: Array, cells: Array, ps: Array, logits: Array, ys: Array, weights: Array | None, reach: int,
    in_bins: tuple[int, ...], in_cells: tuple[int, ...],
) -> None:  # fmt: skip
    count, bin_w, bin_ww, bin_wp, bin_wy, bin_wyy, bin_wrr = in_bins
    cell_w, cell_wy, cell_wp, cell_wlogit, cell_ww, cell_wwy, cell_wwyy = in_cells
    last_bin, last_cell, cells_per_logit = bins.shape[2] - 1, cells.shape[2] - 1, cells.shape[2] / 2 / reach
    for k in range(ps.shape[0]):
        for i in range(ps.shape[1]):
            p, y, w = ps[k, i], ys[k, i], 1.0 if weights is None else weights[k, i]
            b = np.uint64(max(0, min(int(p * bins.shape[2]), last_bin)))
            bins[count, k, b] += w > 0
            bins[bin_w, k, b] += w
            bins[bin_ww, k, b] += w * w
            bins[bin_wp, k, b] += w * p
            bins[bin_wy, k, b] += w * y
            bins[bin_wyy, k, b] += w * y * y
            bins[bin_wrr, k, b] += w * (p - y) * (p - y)
            if len(cells):
                c = np.uint64(max(0, min(int((logits[k, i] + reach) * cells_per_logit), last_cell)))
                cells[cell_w, k, c] += w
                cells[cell_wy, k, c] += w * y
                cells[cell_wp, k, c] += w * p
                cells[cell_wlogit, k, c] += w * logits[k, i]
                if len(cells) > cell_ww:
                    cells[cell_ww, k, c] += w * w
                    cells[cell_wwy, k, c] += w * w * y
                    cells[cell_wwyy, k, c] += w * w * y * y
