"""Random batches."""

import math

import torch

EPOCH_ELEMENTS = 2**25
MOST_BATCHES = 50


def batch(task, shape, device, logits=False, dtype=torch.float32, ignored=False, weighted=False, tokens=False):
    """Return predictions and labels. With `tokens`, the classes are last in memory, as a language model has them."""
    x = 2 * torch.randn(shape, device=device)
    multiclass = task == "multiclass"
    x = x if logits else x.softmax(1) if multiclass else x.sigmoid()
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if tokens else x).to(dtype)
    y = torch.randint(shape[1] if multiclass else 2, (shape[0], *shape[2:]) if multiclass else shape, device=device)
    if ignored:
        y[torch.rand(y.shape, device=device) < 0.1] = -100
    return (x, y, torch.rand(shape[0], device=device)) if weighted else (x, y)


def batches(task, shape, device, **options):
    """Return an epoch of distinct batches: 50 small ones, or at least 2 large ones."""
    number = max(2, min(MOST_BATCHES, EPOCH_ELEMENTS // math.prod(shape)))
    return [batch(task, shape, device, **options) for _ in range(number)]


def describe(shape, number=None):
    return (f"{number} of " if number else "") + "×".join(f"{size:,}" for size in shape)


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
