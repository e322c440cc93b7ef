"""Inputs that many tests share."""

import numpy as np
import torch

from torch_pccc import PCCC

A = [0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0]
B = [[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.2, 0.3, 0.5], [0.5, 0.4, 0.1], [0.3, 0.3, 0.4]], [0, 1, 2, 1, 0]
TASKS = ["binary", "multiclass", "multilabel"]
AVERAGES = ["micro", "macro", None]


def draw(task, rows=23, classes=4, positions=(), seed=0, logits=False, soft=False, dtype=torch.float64):
    """Return predictions, and labels that depend on them."""
    generator = torch.Generator().manual_seed(seed)
    shape = (rows, *positions) if task == "binary" else (rows, classes, *positions)
    x, noise = (torch.randn(shape, generator=generator, dtype=torch.float64) for _ in range(2))
    x = 1.5 * x
    if task == "multiclass":
        p, y = x.softmax(1), (x + noise).softmax(1) if soft else (x + noise).argmax(1)
    else:
        p, y = x.sigmoid(), (x + noise).sigmoid() if soft else (x + noise > 0).long()
    return (x if logits else p).to(dtype), y


def chance(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def weights(shape):
    """Return weights of which some are 0."""
    return (3 * chance(shape, 7) - 0.4).clamp(min=0)


def with_ignored(target):
    return target.masked_fill(chance(target.shape, 8) < 0.2, -100)


def make(task, classes=4, cls=PCCC, **options):
    return cls(task, num_classes=classes, num_labels=classes, **options)


def stream(metric, *tensors, size=5):
    for batch in zip(*(torch.as_tensor(t).split(size) for t in tensors), strict=True):
        metric.update(*batch)
    return metric


def close(actual, expected, tolerance=1e-12):
    """Compare absolutely. NaN equals nothing, and shapes must agree."""

    def plain(value):
        if isinstance(value, tuple | list):
            return np.array([plain(v) for v in value])
        return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)

    actual, expected = plain(actual), plain(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def both(record):
    return record.pccc, record.brier
