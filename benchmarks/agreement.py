"""P-CCC and Brier: epochs of updates, and `forward`."""

import torch
from torchmetrics.classification import MulticlassAccuracy

import data
import peers
from data import describe, log_uniform
from timing import epoch, one_read, race, without_kernels
from torch_pccc import PCCC

SHAPES = [(32, 10), (256, 100), (256, 1000), (4096, 1000), (524_288, 19), (512, 50_257), (256,), (1_048_576,)]


def _against_brier(shapes, device, logits=False):
    for shape in shapes:
        task, classes = ("binary", 1) if len(shape) == 1 else ("multiclass", shape[1])
        batches = data.batches(task, shape, device, logits=logits)
        peer = peers.brier(classes).to(device)
        peer = peers.Adapted(peer, task, logits=True) if logits else peer
        ours = epoch(PCCC(task, classes, from_logits=logits).to(device), batches)
        yield race(describe(shape, len(batches)), ours, {"Brier": epoch(peer, batches)}, one_read(batches))


def probabilities(device, rng):
    yield from _against_brier(SHAPES, device)


def _fresh_shapes(rng, number):
    sizes = (log_uniform(rng, 2, 30_000) for _ in range(number))
    return [(log_uniform(rng, 16, 2**22 // classes), classes) for classes in sizes]


def logits(device, rng):
    """The fixed shapes, and fresh ones."""
    yield from _against_brier(SHAPES + _fresh_shapes(rng, 8), device, logits=True)


def plain_probabilities(device, rng):
    """The default install, which has no kernels."""
    with without_kernels():
        yield from _against_brier(SHAPES + _fresh_shapes(rng, 4), device)


def plain_logits(device, rng):
    with without_kernels():
        yield from _against_brier(SHAPES + _fresh_shapes(rng, 4), device, logits=True)


def accuracy(device, rng):
    """Images with void pixels, and `forward` on small batches, beside the metric that most loops log."""
    images = [(rng.randint(2, 8), rng.randint(2, 40), rng.randint(48, 256), rng.randint(48, 256)) for _ in range(3)]
    cases = [(shape, dtype, "update") for shape in images for dtype in (torch.float32, torch.bfloat16)]
    cases += [((rng.randint(8, 128), log_uniform(rng, 2, 200)), torch.float32, "forward") for _ in range(4)]
    for shape, dtype, call in cases:
        ignore_index = -100 if call == "update" else None
        batches = data.batches("multiclass", shape, device, logits=True, dtype=dtype, ignored=call == "update")[:20]
        ours = PCCC("multiclass", shape[1], from_logits=True, ignore_index=ignore_index).to(device)
        peer = MulticlassAccuracy(shape[1], ignore_index=ignore_index).to(device)
        case = f"{call}, {describe(shape, len(batches))} {str(dtype)[6:]}"
        yield race(case, epoch(ours, batches, call), {"Accuracy": epoch(peer, batches, call)}, one_read(batches))
