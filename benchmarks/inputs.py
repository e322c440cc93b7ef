"""Input in other forms: NumPy arrays, text labels and classes on the last axis."""

from functools import partial

import numpy as np
from sklearn.metrics import brier_score_loss

import data
from data import describe, log_uniform
from timing import epoch, race
from torch_pccc import PCCC, functional


def _million(task, rng):
    shape = (10**6,) if task == "binary" else (10**6, rng.randint(3, 12))
    p, y = (tensor.numpy() for tensor in data.batch(task, shape, "cpu"))
    p = p.astype(float)
    return (p if task == "binary" else p / p.sum(1, keepdims=True)), y


def numpy_input(device, rng):
    for task in ("binary", "multiclass"):
        p, y = _million(task, rng)
        ours, peer = partial(functional.brier_score, p, y, task), partial(brier_score_loss, y, p)
        yield race(
            f"`brier_score`, {describe(p.shape)}", ours, {"scikit-learn": peer}, lambda p=p, y=y: (p.sum(), y.sum())
        )


def text_labels(device, rng):
    for task in ("binary", "multiclass"):
        p, y = _million(task, rng)
        names = np.array([f"class {chr(97 + index)}" for index in range(y.max() + 1)])
        options = {"pos_label": names[1]} if task == "binary" else {}
        for kind, text in (("a text array", names[y]), ("Python strings", names.astype(object)[y])):
            ours = partial(functional.brier_score, p, text, task, labels=names)
            peer = partial(brier_score_loss, text, p, **options)
            yield race(f"`brier_score`, {describe(p.shape)}, {kind}", ours, {"scikit-learn": peer}, rounds=3)


def classes_last(device, rng):
    """Logits shaped (batch, tokens, classes), beside the transposed view of the same memory."""
    for classes in (rng.randint(3, 20), log_uniform(rng, 100, 30_000)):
        shape = (rng.randint(2, 8), classes, rng.randint(21, 99))
        views = data.batches("multiclass", shape, device, logits=True, tokens=True)
        batches = [(x.mT, y) for x, y in views]
        metric = PCCC("multiclass", classes, from_logits=True).to(device)

        def transposing(metric=metric, batches=batches):
            return epoch(metric, ((x.mT, y) for x, y in batches))()

        yield race(
            describe(batches[0][0].shape, len(batches)), epoch(metric, batches), {"transposed": transposing}, rounds=9
        )
