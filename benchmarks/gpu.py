"""The cases that matter on a GPU, with and without the Triton kernels."""

import torch

import data
import peers
from data import describe
from timing import epoch, medians, one_read, race, without_kernels
from torch_pccc import PCCC


def _cases(rng):
    bf16 = {"dtype": torch.bfloat16}
    yield "multiclass", (rng.randint(16, 128), rng.randint(2, 100)), {}
    yield "multiclass", (256, 1000), {}
    yield "multiclass", (rng.randint(2000, 9000), rng.randint(500, 5000)), {}
    yield "multiclass", (8, 19, 512, 1024), bf16 | {"ignored": True}
    yield "multiclass", (rng.randint(2, 16), rng.randint(2, 150), rng.randint(200, 400), 384), bf16 | {"ignored": True}
    yield "multiclass", (8192, 50_257), bf16
    yield (
        "multiclass",
        (4, rng.randint(30_000, 150_000), rng.randint(500, 1100)),
        bf16 | {"ignored": True, "tokens": True},
    )
    yield "binary", (rng.randint(4, 16), 1024, rng.randint(700, 1300)), bf16


def _races(device, rng, call="update"):
    for task, shape, options in _cases(rng):
        classes, ignore_index = 1 if task == "binary" else shape[1], -100 if options.get("ignored") else None
        batches = data.batches(task, shape, device, logits=True, **options)
        batches *= max(1, 10 // len(batches))
        ours = PCCC(task, classes, from_logits=True, ignore_index=ignore_index).to(device)
        peer = peers.Adapted(peers.brier(classes).to(device), task, True, ignore_index)
        case = f"{describe(shape, len(batches))} {str(batches[0][0].dtype)[6:]}{', ignored' if ignore_index else ''}"
        yield race(case, epoch(ours, batches, call), {"Brier": epoch(peer, batches, call)}, one_read(batches), rounds=3)


def gpu_update(device, rng):
    yield from _races(device, rng)


def gpu_forward(device, rng):
    yield from _races(device, rng, "forward")


def gpu_plain(device, rng):
    with without_kernels():
        yield from _races(device, rng)


def gpu_measures():
    """Yield (what, value, unit, most allowed)."""
    x, y = data.batch("multiclass", (8192, 50_257), "cuda", logits=True, dtype=torch.bfloat16)
    metric, copy = PCCC("multiclass", 50_257, from_logits=True).cuda(), torch.empty_like(x)
    times = medians({"ours": lambda: metric.update(x, y), "copy": lambda: copy.copy_(x)})
    yield "Copy bandwidth, counting bytes read and written", 2 * x.nbytes / times["copy"] / 1e12, "TB/s", None
    yield "Input taken in by `update` on 8,192×50,257 bf16 logits", x.nbytes / times["ours"] / 1e12, "TB/s", None
    batch = data.batch("multiclass", (256, 1000), "cuda", logits=True)
    for confidence in (None, 0.95):
        metric = PCCC("multiclass", 1000, from_logits=True, confidence=confidence).cuda()
        for _ in range(5):
            metric(*batch)
        with torch.profiler.profile() as profile:
            metric(*batch)
        calls = [event.name for event in profile.events() if event.name.startswith("cu")]
        launches = sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in calls)
        yield f"`forward` on 256×1,000{' with `confidence`' if confidence else ''}", launches, "launches", 30
