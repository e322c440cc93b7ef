"""The whole ranking summary, beside peers that compute the AUC alone."""

from functools import partial

import torch
from sklearn.metrics import roc_auc_score
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc, multiclass_auroc

import data
from data import describe, log_uniform
from peers import torcheval
from timing import epoch, race, without_kernels
from torch_pccc import Concordance, functional


def _scores(rows, events, logits, device):
    y = (torch.rand(rows, device=device) < events).long()
    x = torch.randn(rows, device=device) + 1.2 * y - 1
    return x if logits else x.sigmoid(), y


def _one_call(rows, events, logits, device):
    s, y = _scores(rows, events, logits, device)
    rivals = {
        "torcheval": partial(torcheval.functional.binary_auroc, s, y),
        "TorchMetrics": partial(binary_auroc, s, y, validate_args=False),
        "scikit-learn": partial(roc_auc_score, y.cpu().numpy(), s.cpu().numpy()),
    }
    case = f"{rows:,} {'logits' if logits else 'probabilities'}, {events:.0%} events"
    return race(case, partial(functional.ranking, s, y), rivals, rounds=9 if rows < 10**7 else 3)


def ranking(device, rng):
    for rows in (10**4, 10**6, 10**7):
        for logits in (False, True):
            for events in (0.5, 0.05):
                yield _one_call(rows, events, logits, device)


def ranking_more(device, rng):
    """Streams, weights, and the path without Numba."""
    for size, number, call in ((256, 400, "update"), (256, 100, "forward"), (16_384, 100, "update")):
        batches = [_scores(size, 0.3, False, device) for _ in range(number)]
        rivals = {"TorchMetrics": epoch(BinaryAUROC(validate_args=False).to(device), batches, call)}
        if call == "update":
            rivals["torcheval"] = epoch(torcheval.BinaryAUROC(device=device), batches)
        yield race(f"{call}, {describe([size], number)}", epoch(Concordance().to(device), batches, call), rivals)
    s, y = _scores(10**6, 0.3, False, device)
    w = torch.rand(len(s), device=device)
    ours, peer = (
        partial(functional.ranking, s, y, sample_weight=w),
        partial(torcheval.functional.binary_auroc, s, y, weight=w),
    )
    yield race("1,000,000 with weights", ours, {"torcheval": peer})
    with without_kernels():
        row = _one_call(10**6, 0.5, False, device)
    row.case += ", without Numba"
    yield row


def _several_classes(sizes, device, rng):
    for classes in sizes:
        for logits in (False, True):
            rows = log_uniform(rng, 2000, 2**24 // classes)
            x, y = data.batch("multiclass", (rows, classes), device, logits=logits)
            probabilities = partial(x.softmax, 1) if logits else lambda x=x: x
            rivals = {
                "torcheval": lambda p=probabilities, y=y, k=classes: torcheval.functional.multiclass_auroc(
                    p(), y, num_classes=k
                ),
                "TorchMetrics": partial(multiclass_auroc, x, y, classes, validate_args=False),
            }
            ours = partial(functional.ranking, x, y, "multiclass", from_logits=logits)
            yield race(f"{describe((rows, classes))} {'logits' if logits else 'probabilities'}", ours, rivals, rounds=3)


def class_ranking(device, rng):
    yield from _several_classes((2, rng.randint(3, 9), rng.randint(10, 40), rng.randint(41, 500)), device, rng)


def class_ranking_1000(device, rng):
    yield from _several_classes((1000, 1000), device, rng)
