"""Planning the Triton passes of P-CCC and Brier for a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cuda import agreement_passes as passes
from torch_pccc._kernels.walk import Form, Steps, Walk, forms_of, walk_of
from torch_pccc._statistics.agreement.statistic import AgreementStatistic

_REALS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_TYPES = (*_REALS, torch.int64, torch.int32, torch.uint8, torch.bool)
_FAULTS = {"AT_PREDS": "preds", "AT_TARGET": "target", "AT_WEIGHT": "sample_weight", "AT_NAN": "nan"}
_SUMS = ("positions", "count", "w", "ww", "rr", "ry", "yy", "r", "y")
_MOST_LABELS = 2048
# Five float64 notes for each of this many positions stay under 256 MiB.
_MOST_POSITIONS = 6 * 2**20
_PROGRAMS_PER_PROCESSOR = 8

Launch = Callable[[Tensor, Batch], None]


class Tiling(NamedTuple):
    """A program works on `tile` positions by `width` classes at a time."""

    tile: int
    width: int
    warps: int

    @property
    def settings(self) -> dict[str, int]:
        """The same, as a pass takes it."""
        return {"TILE": self.tile, "WIDTH": self.width, "num_warps": self.warps}


def tilings(classes: int, along_classes: bool) -> tuple[Tiling, Tiling]:
    """Return how to scan the positions and how to sum the classes, so that neighbouring threads read neighbours."""
    padded = triton.next_power_of_2(classes)
    if along_classes:
        scan, total = min(padded, 4096), min(padded, 256)
        return Tiling(max(1, 2048 // scan), scan, 4), Tiling(max(16, 1024 // total), total, 4)
    return Tiling(256, min(padded, 4), 2), Tiling(512, min(padded, 4), 2)


def add_totals(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit. The order of atomic additions varies."""
    if torch.are_deterministic_algorithms_enabled() or state.device.index != torch.cuda.current_device():
        return None
    launch = _plan(statistic, forms_of(batch), state.device)
    if launch is None:
        return None
    launch(state, batch)
    return state


@functools.lru_cache(maxsize=1024)
def _plan(statistic: AgreementStatistic, forms: tuple[Form, ...], device: torch.device) -> Launch | None:
    walk = walk_of(forms)
    if walk is None or torch.version.hip or any(dtype not in _TYPES for _, _, dtype in forms):
        return None
    programs = torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_PROCESSOR
    planner = _plan_classes if statistic.rules.task == "multiclass" else _plan_labels
    return planner(statistic, forms, walk, programs)


def _plan_classes(statistic: AgreementStatistic, forms: tuple[Form, ...], walk: Walk, programs: int) -> Launch | None:
    positions, classes, rows = walk.outers * walk.inners, statistic.classes, forms[0][0][0]
    if positions > _MOST_POSITIONS:
        return None if positions // rows > _MOST_POSITIONS else functools.partial(_in_halves, statistic)
    preds, target, weight = (*walk.steps, Steps(0, 0, 0))[:3]
    scan, total = tilings(classes, preds.of_class == 1)
    common = _common_settings(statistic, forms[0][2])
    scanning = common | scan.settings | _checks(statistic) | {"SLACK": faults.SUM_SLACK}
    product = tl.float64 if len(forms) > 2 else common["REAL"]  # weights may have any size
    summing = common | total.settings | _offsets(statistic) | {"POOLED": statistic.options.pooled, "PRODUCT": product}
    all_tiles, columns = walk.outers * triton.cdiv(walk.inners, total.tile), triton.cdiv(classes, total.width)
    scan_positions = passes.scan_positions[(walk.outers * triton.cdiv(walk.inners, scan.tile),)]
    sum_classes = passes.sum_classes[(columns, min(all_tiles, triton.cdiv(programs, columns)))]
    steps = preds.outer, preds.inner, target.outer, target.inner, weight.outer, weight.inner, preds.of_class

    def launch(state: Tensor, batch: Batch) -> None:
        notes = state.new_empty(5 * positions)
        scan_positions(
            state, notes, batch.preds, batch.target, batch.weight, positions, walk.inners, *steps, **scanning
        )
        sum_classes(state, notes, batch.preds, positions, all_tiles, walk.inners, *steps[:2], steps[-1], **summing)

    return launch


def _in_halves(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> None:
    """Sum a batch of very many positions apart, and add it only when all of it has gone well."""
    total, half = torch.zeros_like(state), batch.rows // 2
    for part in (batch.narrow(0, 0, half), batch.narrow(0, half, batch.rows - half)):
        add_totals(statistic, total, part)
    state += total


def _plan_labels(statistic: AgreementStatistic, forms: tuple[Form, ...], walk: Walk, programs: int) -> Launch | None:
    if statistic.classes > _MOST_LABELS:
        return None
    preds, target, weight = (*walk.steps, Steps(0, 0, 0))[:3]
    width = triton.next_power_of_2(statistic.classes)
    tiling = Tiling(max(1, 512 // width), width, max(4, width // 128))
    shared = len(forms) > 2 and forms[2][0][1] == 1 and statistic.rules.ignore_index is None
    settings = _common_settings(statistic, forms[0][2]) | tiling.settings | _checks(statistic) | _offsets(statistic)
    all_tiles = walk.outers * triton.cdiv(walk.inners, tiling.tile)
    sum_labels = passes.sum_labels[(min(all_tiles, programs // 2),)]
    steps = [step for tensor in (preds, target, weight) for step in (tensor.outer, tensor.inner)]
    steps += [preds.of_class, target.of_class, weight.of_class]

    def launch(state: Tensor, batch: Batch) -> None:
        tensors = batch.preds, batch.target, batch.weight
        sum_labels(state, *tensors, all_tiles, walk.inners, *steps, SHARED_WEIGHTS=shared, **settings)

    return launch


def _common_settings(statistic: AgreementStatistic, dtype: torch.dtype) -> dict[str, Any]:
    logits = statistic.rules.from_logits
    real = tl.float32 if logits and dtype != torch.float64 else tl.float64
    return {"CLASSES": statistic.classes, "LOGITS": logits, "REAL": real}


def _checks(statistic: AgreementStatistic) -> dict[str, Any]:
    first = statistic.fields.spans["faults"].start
    offsets = {setting: first + faults.NAMES.index(name) for setting, name in _FAULTS.items()}
    return offsets | {"IGNORE": statistic.rules.ignored_code, "LOWEST": faults.LOWEST, "HIGHEST": faults.HIGHEST}


def _offsets(statistic: AgreementStatistic) -> dict[str, Any]:
    return {f"AT_{name.upper()}": statistic.fields.spans[name].start for name in _SUMS}
