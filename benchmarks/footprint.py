"""Memory, scaling and first-call latency on the CPU. Each yields (what, value, unit, most allowed)."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import data
from timing import epoch, medians, seconds, without_kernels
from torch_pccc import PCCC, CalibrationError, Concordance, functional
from torch_pccc._kernels import dispatch

MIB = 2**20


def _in_new_process(function, *args, **environment):
    code = f"import footprint; print(footprint.{function.__name__}(*{args!r}))"
    command = [sys.executable, "-c", code]
    return float(subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | environment))


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _peak_of_update(numba):
    if not numba:
        sys.modules["numba"] = None
    dispatch.WORK_BEFORE_COMPILING = 0
    logits, target = torch.empty(8, 512, 50_257, dtype=torch.bfloat16).normal_(), torch.randint(50_257, (8, 512))
    metric = PCCC("multiclass", 50_257, from_logits=True, ignore_index=-100)
    metric.update(logits[:1, :2].mT, target[:1, :2])
    metric.compute()  # empties the backlog and so loads the code, which is not the update's memory
    Path("/proc/self/clear_refs").write_text("5")  # Linux: restart the high-water mark
    before = _resident("VmRSS")
    metric.update(logits.mT, target)
    return _resident("VmHWM") - before


def _peak_of_weighted_ranking(numba):
    if not numba:
        sys.modules["numba"] = None
    dispatch.WORK_BEFORE_COMPILING = 0
    batches = [data.batch("binary", (50_000,), "cpu", logits=True, weighted=True) for _ in range(100)]
    functional.ranking(*batches[0][:2], sample_weight=batches[0][2])
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    epoch(Concordance(), batches)()
    return (_resident("VmHWM") - before) * MIB / 5e6


def _first_epoch():
    batches = [data.batch("multiclass", (256, 100), "cpu", logits=True) for _ in range(500)]
    return seconds(epoch(PCCC("multiclass", 100, from_logits=True), batches))


def _first_kernel():
    dispatch.WORK_BEFORE_COMPILING = 0
    return seconds(epoch(PCCC("multiclass", 10), [data.batch("multiclass", (32, 10), "cpu")]))


def _state_mib(metric):
    (state,) = metric.metric_state.values()
    return sum(tensor.untyped_storage().nbytes() for tensor in (state if isinstance(state, list) else [state])) / MIB


def footprint():
    for numba in (True, False):
        what = f"Peak of one update on 8×512×50,257 transposed bf16 logits, {'with' if numba else 'without'} Numba"
        yield what, _in_new_process(_peak_of_update, numba), "MiB", 64
        what = f"Peak of a weighted `Concordance` epoch of 5 million rows, {'with' if numba else 'without'} Numba"
        yield what, _in_new_process(_peak_of_weighted_ranking, numba), "bytes a row", 130

    metrics = {rows: PCCC("multiclass", 1000, from_logits=True) for rows in (8000, 80_000)}
    inputs = {rows: data.batch("multiclass", (rows, 1000), "cpu", logits=True) for rows in metrics}
    updates = {rows: lambda rows=rows: metrics[rows].update(*inputs[rows]) for rows in metrics}
    times = medians(updates)
    with without_kernels():
        plain = medians(updates)
    yield "Time for ten times the rows, with Numba", times[80_000] / times[8000], "×", 12
    yield "Time for ten times the rows, without Numba", plain[80_000] / plain[8000], "×", 12
    yield "State for ten times the rows", _state_mib(metrics[80_000]) / _state_mib(metrics[8000]), "×", 1

    yield "State with intervals at 1,024 classes", _state_mib(PCCC("multiclass", 1024, confidence=0.95)), "MiB", None
    yield "State with intervals at 50,000 classes", _state_mib(PCCC("multiclass", 50_000, confidence=0.95)), "MiB", 256
    yield "State of `CalibrationError` at 50,000 classes", _state_mib(CalibrationError("multiclass", 50_000)), "MiB", 1

    metric, largest = Concordance(), 0
    for _ in range(1000):
        metric.update(*data.batch("binary", (100_000,), "cpu", logits=True, dtype=torch.bfloat16))
        largest = max(largest, _state_mib(metric))
    yield "Largest ranking state while streaming 10⁸ bf16 scores", largest, "MiB", 16

    record = functional.ranking(*data.batch("binary", (10**7,), "cpu", dtype=torch.float64))
    record.plot_lift()[0].canvas.draw()
    start = time.perf_counter()
    record.plot_roc()[0].canvas.draw()
    yield "Drawing the ROC curve of 10⁷ distinct scores", time.perf_counter() - start, "s", None

    with tempfile.TemporaryDirectory() as cache:
        first = _in_new_process(_first_epoch, NUMBA_CACHE_DIR=cache)
        yield "First epoch after installing, 500 of 256×100", first, "s", 1
        for what in ("Compiling a kernel, once after installing", "Loading it in each later process"):
            yield what, _in_new_process(_first_kernel, NUMBA_CACHE_DIR=cache), "s", None
