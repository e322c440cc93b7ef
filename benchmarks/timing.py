"""Timing rivals side by side, and reporting them."""

import contextlib
import dataclasses
import math
import statistics
import time
from unittest import mock

import torch

from torch_pccc._kernels import dispatch

ROUNDS = 5
ROUND_SECONDS = 0.03


@dataclasses.dataclass
class Row:
    case: str
    ours: float
    peer: float
    peer_name: str
    floor: float | None = None

    @property
    def ratio(self):
        return self.peer / self.ours


def seconds(function, repeats=1):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    wait()
    return (time.perf_counter() - start) / repeats


def medians(functions, rounds=ROUNDS):
    """Warm each function up, then time them in turns, so that a noisy moment hits all alike."""
    repeats = {}
    for name, function in functions.items():
        first = seconds(function)
        if name == "ours":  # a kernel may be loaded only once its form of input has come again
            function()
        repeats[name] = math.ceil(ROUND_SECONDS / (seconds(function) if first < 1 or name == "ours" else first))
    times = [{name: seconds(function, repeats[name]) for name, function in functions.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in functions}


def race(case, ours, peers, floor=None, rounds=ROUNDS):
    """Return our time beside the fastest peer's."""
    times = medians({"ours": ours, **peers, **({"floor": floor} if floor else {})}, rounds)
    fastest = min(peers, key=times.get)
    return Row(case, times["ours"], times[fastest], fastest, times.get("floor"))


def epoch(metric, batches, call="update", finish="compute"):
    """Return a function that resets a metric, feeds it and reads it."""

    def run():
        metric.reset()
        feed = metric.update if call == "update" else metric
        for batch in batches:
            feed(*batch)
        return getattr(metric, finish)()

    return run


def one_read(batches):
    """Return a function that reads every byte of the input once: no metric can be faster."""
    tensors = [tensor for batch in batches for tensor in batch]
    return lambda: [tensor.sum() for tensor in tensors]


@contextlib.contextmanager
def without_kernels():
    with mock.patch.object(dispatch, "WORK_BEFORE_COMPILING", math.inf):
        yield


def duration(value):
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e3)) if value * s >= 0.9995), ("µs", 1e6))
    return f"{value * scale:.3g} {unit}"


def table(rows):
    """Return a Markdown table, with the worst ratio first."""
    lines = ["| Case | Ours | Fastest peer | Ratio | Ours / one read |", "|---|--:|---|--:|--:|"]
    for row in sorted(rows, key=lambda row: row.ratio):
        floor = f"{row.ours / row.floor:.1f}" if row.floor else ""
        peer = f"{duration(row.peer)} {row.peer_name}"
        lines.append(f"| {row.case} | {duration(row.ours)} | {peer} | {row.ratio:.2f}× | {floor} |")
    return "\n".join(lines)
