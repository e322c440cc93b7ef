"""Calibration: an epoch beside TorchMetrics' calibration error, and one call beside scikit-learn's isotonic fit."""

from functools import partial

import torch
from sklearn.isotonic import IsotonicRegression

import data
import peers
from data import describe, log_uniform
from timing import epoch, one_read, race
from torch_pccc import CalibrationError, functional


def _epochs(device, rng, checks):
    sizes = (1, 1, 2, rng.randint(3, 9), rng.randint(10, 40), rng.randint(41, 200), rng.randint(201, 999), 1000)
    for classes in sizes:
        for logits in (False, True):
            task, rows = "binary" if classes == 1 else "multiclass", log_uniform(rng, 32, min(2**16, 2**21 // classes))
            shape = (rows,) if classes == 1 else (rows, classes)
            batches = data.batches(task, shape, device, logits=logits)
            ours = epoch(CalibrationError(task, classes, from_logits=logits).to(device), batches)
            peer = epoch(peers.calibration_error(classes, checks).to(device), batches)
            case = f"{describe(shape, len(batches))} {'logits' if logits else 'probabilities'}"
            yield race(case, ours, {"TorchMetrics": peer}, one_read(batches), rounds=3)


def calibration(device, rng):
    yield from _epochs(device, rng, checks=True)


def calibration_unchecked(device, rng):
    """The peer has `validate_args=False`, while our checks stay on."""
    yield from _epochs(device, rng, checks=False)


def isotonic(device, rng):
    for dtype, decimals in ((torch.float64, None), (torch.float32, None), (torch.float64, 3)):
        p = (rng.uniform(0.5, 3) * torch.randn(10**6, dtype=dtype) - rng.uniform(0, 3)).sigmoid()
        y = (torch.rand(len(p)) < p).long().numpy()
        p = (p if decimals is None else p.round(decimals=decimals)).numpy()
        case = f"1,000,000 {str(dtype)[6:]}{'' if decimals is None else f', to {decimals} decimals'}"
        peer = partial(IsotonicRegression().fit, p, y)
        yield race(case, partial(functional.calibration, p, y, "binary"), {"scikit-learn": peer})
