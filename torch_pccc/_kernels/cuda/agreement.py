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
from torch_pccc._state.accumulator import writable
from torch_pccc._statistics.agreement.statistic import AgreementStatistic

_REALS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_TYPES = (*_REALS, torch.int64, torch.int32, torch.uint8, torch.bool)
_MOST_LABELS = 2048
# From this many classes side by side in memory, threads are spread over the classes and not over the positions.
_MANY_CLASSES = 64
# The notes on this many positions stay under 256 MiB.
_MOST_SCANNED = 6 * 2**20
# With sums for each class, every row is an atomic addition of its own, and their rounding piles up.
_MOST_SCANNED_BY_CLASS = 2**12
# Many GPUs are slow in float64. PyTorch's float32 softmax takes larger batches, which make up for its launches.
_MOST_WIDENED_LOGITS = 2**22

# These were tuned on an H100.
POSITIONS_TILE, POSITIONS_WARPS = 512, 4
COLUMNS_TILE, COLUMNS_WIDTH, COLUMNS_WARPS = 8, 1024, 4
LABELS_TILE, LABELS_WARPS = 512, 4
PROGRAMS_PER_PROCESSOR = 32

type Launch = Callable[[Tensor, Batch], None]


class Bounds(NamedTuple):
    """What a pass holds predictions and labels to."""

    lowest: float = faults.LOWEST
    highest: float = faults.HIGHEST
    slack: float = faults.SUM_SLACK


class Offsets(NamedTuple):
    """Where a pass finds four kinds of fault, and then the sums, in the state."""

    preds: int
    target: int
    sample_weight: int
    nan: int
    positions: int
    counted: int  # the field `count`, whose name a tuple has taken
    w: int
    ww: int
    rr: int
    ry: int
    yy: int
    r: int
    y: int


def add_totals(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit. The order of atomic additions varies."""
    if torch.are_deterministic_algorithms_enabled() or state.device.index != torch.cuda.current_device():
        return None
    launch = _plan(statistic, forms_of(batch), state.device)
    if launch is None:
        return None
    return add_apart(launch, state, batch)


def add_apart(launch: Launch, state: Tensor, batch: Batch) -> Tensor:
    """Round the state once for a batch. Over an epoch, the rounding of every atomic addition could pass 1e-12."""
    launch(sums := torch.zeros_like(state), batch)
    return writable(state).add_(sums)


def has_kernel(statistic: AgreementStatistic, batch: Batch) -> bool:
    """Whether `add_totals` would take a batch."""
    device = batch.preds.device
    if torch.are_deterministic_algorithms_enabled() or device.index != torch.cuda.current_device():
        return False
    return _plan(statistic, forms_of(batch), device) is not None


@functools.lru_cache(maxsize=1024)
def _plan(statistic: AgreementStatistic, forms: tuple[Form, ...], device: torch.device) -> Launch | None:
    walk = walk_of(forms)
    if walk is None or torch.version.hip or any(dtype not in _TYPES for _, _, dtype in forms):
        return None
    programs = torch.cuda.get_device_properties(device).multi_processor_count * PROGRAMS_PER_PROCESSOR
    if statistic.rules.task != "multiclass":
        return _plan_labels(statistic, forms, walk, programs)
    shape, _, dtype = forms[0]
    if statistic.rules.from_logits and dtype != torch.float64 and shape.numel() > _MOST_WIDENED_LOGITS:
        return None
    if walk.steps[0].of_class == 1 and statistic.classes >= _MANY_CLASSES:
        return _plan_rows(statistic, walk, programs)
    return _plan_positions(statistic, walk)


def _plan_positions(statistic: AgreementStatistic, walk: Walk) -> Launch:
    settings = _settings(passes.sum_positions, statistic, TILE=POSITIONS_TILE, num_warps=POSITIONS_WARPS)
    sum_positions = passes.sum_positions[(walk.outers * triton.cdiv(walk.inners, POSITIONS_TILE),)]
    steps = (*_position_steps(walk), walk.steps[0].of_class)
    return lambda state, batch: sum_positions(
        state, batch.preds, batch.target, batch.weight, walk.inners, *steps, **settings
    )


def _plan_rows(statistic: AgreementStatistic, walk: Walk, programs: int) -> Launch | None:
    positions, padded = walk.outers * walk.inners, triton.next_power_of_2(statistic.classes)
    if positions > (_MOST_SCANNED if statistic.options.pooled else _MOST_SCANNED_BY_CLASS):
        return None
    scanning = _settings(passes.scan_rows, statistic, WIDTH=min(padded, 2048), num_warps=1 + (padded > 1024))
    width = min(padded, COLUMNS_WIDTH)
    warps = max(1, COLUMNS_WARPS * width // COLUMNS_WIDTH)
    summing = _settings(passes.sum_columns, statistic, TILE=COLUMNS_TILE, WIDTH=width, num_warps=warps)
    columns, tiles = triton.cdiv(statistic.classes, width), walk.outers * triton.cdiv(walk.inners, COLUMNS_TILE)
    # Each program ends with an atomic addition for each of its classes, which several tiles must pay for.
    shares = min(triton.cdiv(tiles, 4), triton.cdiv(programs, columns))
    scan_rows, sum_columns = passes.scan_rows[(positions,)], passes.sum_columns[(columns + 1, shares)]
    steps = _position_steps(walk)

    def launch(state: Tensor, batch: Batch) -> None:
        notes = state.new_empty(passes.NOTES.value * positions)
        scan_rows(state, notes, batch.preds, batch.target, batch.weight, walk.inners, *steps, **scanning)
        sum_columns(state, notes, batch.preds, walk.outers, walk.inners, *steps[:2], **summing)

    return launch


def _plan_labels(statistic: AgreementStatistic, forms: tuple[Form, ...], walk: Walk, programs: int) -> Launch | None:
    if statistic.classes > _MOST_LABELS:
        return None
    width = triton.next_power_of_2(statistic.classes)
    tile, warps = max(1, LABELS_TILE // width), max(LABELS_WARPS, width // 128)
    shared = len(forms) > 2 and forms[2][0][1] == 1 and statistic.rules.ignore_index is None
    settings = _settings(passes.sum_labels, statistic, TILE=tile, WIDTH=width, SHARED_WEIGHTS=shared, num_warps=warps)
    tiles = walk.outers * triton.cdiv(walk.inners, tile)
    sum_labels = passes.sum_labels[(min(tiles, programs // 4),)]
    steps = (*_position_steps(walk), *(steps.of_class for steps in _all_steps(walk)))
    return lambda state, batch: sum_labels(
        state, batch.preds, batch.target, batch.weight, tiles, walk.inners, *steps, **settings
    )


def _all_steps(walk: Walk) -> tuple[Steps, ...]:
    return (*walk.steps, Steps(0, 0, 0))[:3]


def _position_steps(walk: Walk) -> tuple[int, ...]:
    return tuple(step for steps in _all_steps(walk) for step in (steps.outer, steps.inner))


def _settings(function: Any, statistic: AgreementStatistic, **own: Any) -> dict[str, Any]:
    """Return the constants that a pass is compiled for."""
    rules, spans = statistic.rules, statistic.fields.spans
    starts = {name: span.start for name, span in spans.items()} | {"counted": spans["count"].start}
    starts |= {name: spans["faults"].start + index for index, name in enumerate(faults.NAMES)}
    shared = {
        "CLASSES": statistic.classes,
        "PARTS": statistic.fields.width("w"),
        "IGNORE": rules.ignored_code,
        "LOGITS": rules.from_logits,
        # In float32 the passes would lose a confident model's small probabilities, and with them the sixth digit.
        "REAL": tl.float64,
        "PRODUCT": tl.float64,
        "BOUNDS": Bounds(),
        "AT": Offsets._make(starts[name] for name in Offsets._fields),
    }
    return {name: value for name, value in shared.items() if name in function.arg_names} | own
