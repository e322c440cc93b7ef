"""The cost inside whole loops: a Lightning validation epoch, and a sync of two ranks."""

import logging
import tempfile
import warnings
from functools import partial

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy

import data
import peers
from timing import Row, epoch, medians, race, seconds
from torch_pccc import PCCC, Concordance, without_padding


class BrierAndAccuracy(torch.nn.Module):
    """Two peers, which also make two keys."""

    def __init__(self, classes):
        super().__init__()
        self.brier, self.accuracy = peers.brier(classes), MulticlassAccuracy(classes)

    def update(self, logits, target):
        self.brier.update(logits.softmax(1), target)
        self.accuracy.update(logits, target)

    def logged(self):
        return {"brier": self.brier, "accuracy": self.accuracy}


class Scored(lightning.LightningModule):
    def __init__(self, metric, every_step):
        super().__init__()
        self.metric, self.every_step = metric, every_step

    def validation_step(self, batch):
        if self.metric is not None:
            self.metric.update(*batch)
            if self.every_step:
                self.log_metric()

    def on_validation_epoch_end(self):
        if self.metric is not None and not self.every_step:
            self.log_metric()

    def log_metric(self):
        self.log_dict(self.metric.scalars() if isinstance(self.metric, PCCC) else self.metric.logged())


def _added_time(device, rng, every_step):
    """The time that logging adds to a validation epoch whose step does nothing else."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    trainer = partial(lightning.Trainer, accelerator=device, devices=1, logger=False, enable_progress_bar=False)
    for shape in (
        (32, 10),
        (rng.randint(64, 256), rng.randint(20, 100)),
        (rng.randint(64, 256), rng.randint(500, 1000)),
    ):
        loader = DataLoader(data.batches("multiclass", shape, "cpu", logits=True) * 6, batch_size=None)
        metrics = {
            "bare": None,
            "ours": PCCC("multiclass", shape[1], from_logits=True),
            "peer": BrierAndAccuracy(shape[1]),
        }
        runs = {
            name: partial(trainer().validate, Scored(m, every_step), loader, verbose=False)
            for name, m in metrics.items()
        }
        times = medians(runs, rounds=9)
        added = (max(times[name] - times["bare"], 1e-4) for name in ("ours", "peer"))  # noise can exceed it
        where = "each step" if every_step else "epoch end"
        yield Row(f"Logged at {where}, {data.describe(shape, len(loader))}", *added, "Brier and accuracy")


def log_every_step(device, rng):
    return _added_time(device, rng, every_step=True)


def log_at_epoch_end(device, rng):
    return _added_time(device, rng, every_step=False)


def padded_loop(device, rng):
    """A plain step on the rank with a repeat, beside the peer in a bare loop, whose value counts the repeat."""
    for rows, classes in ((32, 10), (rng.randint(64, 256), rng.randint(20, 1000))):
        dataset = TensorDataset(*data.batch("multiclass", (200 * rows - 1, classes), device, logits=True))
        sampler = DistributedSampler(dataset, num_replicas=2, rank=1, shuffle=False)
        loader = DataLoader(dataset, rows, sampler=sampler)
        ours = epoch(PCCC("multiclass", classes, from_logits=True).to(device), without_padding(loader))
        peer = epoch(peers.Adapted(peers.brier(classes).to(device), "multiclass", logits=True), loader)
        yield race(f"With loading, {data.describe((rows, classes), len(loader))}", ours, {"Brier": peer})


def _sync_rank(rank, store, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    cases = [
        ("`compute`, 100 classes", PCCC("multiclass", 100), "Brier", peers.brier(100), ("multiclass", (256, 100))),
        (
            "`compute`, ranking 100,000 rows a rank",
            Concordance(),
            "TorchMetrics",
            BinaryAUROC(),
            ("binary", (100_000,)),
        ),
    ]
    rows = []
    for case, ours, name, peer, source in cases:
        for metric in (ours, peer):
            metric.compute_with_cache = False
            metric.update(*data.batch(*source, "cpu"))
        # A fixed number of calls, since both ranks must make the same ones.
        times = torch.tensor([[seconds(metric.compute, 10) for metric in (ours, peer)] for _ in range(9)])
        rows.append(Row(case, *times.median(0).values.tolist(), name))
    if rank == 0:
        results.put(rows)
    dist.destroy_process_group()


def sync(device, rng):
    """Two gloo ranks on the CPU, whatever the device."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_sync_rank, (f"{folder}/store", results), nprocs=2)
    yield from results.get()
