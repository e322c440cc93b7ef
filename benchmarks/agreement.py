"""P-CCC and Brier: epochs of updates, `forward`, NumPy input and intervals."""

import numpy as np
import torch
from sklearn.metrics import brier_score_loss
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.wrappers import BootStrapper

import data
import peers
from data import describe, log_uniform
from timing import epoch, one_read, race, without_numba
from torch_pccc import PCCC, functional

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


def logits(device, rng):
    """The fixed shapes, and fresh ones."""
    fresh = [
        (log_uniform(rng, 16, 2**22 // classes), classes) for classes in (log_uniform(rng, 2, 30_000) for _ in range(8))
    ]
    yield from _against_brier(SHAPES + fresh, device, logits=True)


def no_numba(device, rng):
    with without_numba():
        yield from _against_brier(SHAPES, device)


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


def numpy_input(device, rng):
    for task, shape in (("binary", (10**6,)), ("multiclass", (10**6, rng.randint(3, 12)))):
        p, y = (tensor.numpy() for tensor in data.batch(task, shape, "cpu", dtype=torch.float64))
        p = p if task == "binary" else p / p.sum(1, keepdims=True)
        yield race(
            f"`brier_score`, {describe(shape)}",
            lambda p=p, y=y, task=task: functional.brier_score(p, y, task),
            {"scikit-learn": lambda p=p, y=y: brier_score_loss(y, p)},
            lambda p=p, y=y: (np.sum(p), np.sum(y)),
        )


def intervals(device, rng):
    for classes in (2, 10, 100, 1000):
        batches = data.batches("multiclass", (256, classes), device)[:20]
        ours = PCCC("multiclass", classes, confidence=0.95).to(device)
        peer = BootStrapper(peers.brier(classes), 200).to(device)
        yield race(describe((256, classes), 20), epoch(ours, batches), {"BootStrapper": epoch(peer, batches)}, rounds=3)


def _random_case(rng):
    task = rng.choice(["binary", "multiclass", "multiclass", "multilabel"])
    layout = rng.choice(["rows", "rows", "images", "tokens"] if task == "multiclass" else ["rows", "images"])
    classes = 1 if task == "binary" else log_uniform(rng, 2, {"rows": 2000, "images": 150, "tokens": 50_000}[layout])
    positions = log_uniform(rng, 16, max(64, 2**23 // classes))
    rows = positions if layout == "rows" else rng.randint(1, 8)
    side = max(2, round((positions / rows) ** 0.5))
    extra = {"rows": (), "images": (side, side), "tokens": (side * side,)}[layout]
    options = {name: rng.random() < odds for name, odds in (("logits", 0.6), ("ignored", 0.4), ("weighted", 0.25))}
    options |= {"dtype": rng.choice([torch.float32, torch.bfloat16]), "tokens": layout == "tokens"}
    return task, classes, (rows, *([] if task == "binary" else [classes]), *extra), options


def surface(device, rng):
    """Fresh crossings of task, layout, dtype, options and call."""
    for _ in range(40):
        task, classes, shape, options = _random_case(rng)
        call, per_class = rng.choice(["update", "update", "forward"]), task != "binary" and rng.random() < 0.3
        ignore_index = -100 if options["ignored"] else None
        batches = data.batches(task, shape, device, **options)[:20]
        average = None if per_class else "micro"
        ours = PCCC(task, classes, classes, from_logits=options["logits"], ignore_index=ignore_index, average=average)
        rivals = {"Brier": peers.brier(classes)} if task == "multiclass" else {"MSE": MeanSquaredError()}
        rivals = {
            name: epoch(peers.Adapted(peer.to(device), task, options["logits"], ignore_index), batches, call)
            for name, peer in rivals.items()
        }
        words = [
            str(options["dtype"])[6:],
            *(name for name, on in (options | {"per class": per_class}).items() if on is True),
        ]
        case = f"{call}, {task} {describe(shape, len(batches))} {', '.join(words)}"
        yield race(case, epoch(ours.to(device), batches, call), rivals, one_read(batches), rounds=3)
