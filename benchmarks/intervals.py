"""Intervals: streamed, with kept units, and with clusters."""

from functools import partial

import numpy as np
import pandas as pd
from torchmetrics.wrappers import BootStrapper

import data
import peers
from data import describe
from timing import epoch, race, without_kernels
from torch_pccc import PCCC, functional


def _against_the_bootstrap(sizes, device, **options):
    for classes in sizes:
        batches = data.batches("multiclass", (256, classes), device)[:20]
        ours = PCCC("multiclass", classes, confidence=0.95, **options).to(device)
        peer = BootStrapper(peers.brier(classes), 200).to(device)
        yield race(describe((256, classes), 20), epoch(ours, batches), {"BootStrapper": epoch(peer, batches)}, rounds=3)


def intervals(device, rng):
    yield from _against_the_bootstrap((2, 10, 100, 1000), device)


def kept_units(device, rng):
    yield from _against_the_bootstrap((2, 10, 100), device, keep_units=True)


def clusters(device, rng):
    """The interval with `cluster=`, beside the plain one. A ratio of 0.33 is three times the cost."""
    import polars as pl  # here, since `make gpu-check` must start on images that lack it

    # Many small clusters cost the most, since their sums outgrow the cache.
    patients = np.random.default_rng(rng.randrange(2**32)).integers(rng.randint(150_000, 200_000), size=10**6)
    ids = {
        "integer": patients,
        "sparse integer": patients * 982_451_653,
        "text": np.char.add("p", patients.astype(str)),
    }
    columns = {
        "pandas text": pd.Series(ids["text"], dtype="string[pyarrow]"),
        "pandas category": pd.Series(ids["text"], dtype="category"),
        "Polars text": pl.Series(ids["text"]),
        "Python string": ids["text"].tolist(),
    }
    binary, classes = (data.batch(*case, device) for case in (("binary", (10**6,)), ("multiclass", (10**6, 5))))
    forms = {
        "binary `agreement`": partial(functional.agreement, *binary, "binary", confidence=0.95),
        "5-class `agreement`": partial(functional.agreement, *classes, "multiclass", confidence=0.95),
        "`ranking`": partial(functional.ranking, *binary, confidence=0.95),
        "`calibration`": partial(functional.calibration, *binary, "binary", confidence=0.95),
    }
    for name, plain in forms.items():
        for kind, cluster in (ids | columns if name.startswith("binary") else ids).items():
            yield race(f"{name}, {kind} ids", partial(plain, cluster=cluster), {"plain": plain}, rounds=9)


def plain_clusters(device, rng):
    """The same without the kernels, as in the default install and in the first calls of any program."""
    with without_kernels():
        yield from clusters(device, rng)
