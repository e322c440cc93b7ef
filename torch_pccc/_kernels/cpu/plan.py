"""Planning a fused pass once for each form of batch, and running it."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._input.rules import Rules
from torch_pccc._kernels.cpu import team
from torch_pccc._kernels.cpu.compiler import LANES
from torch_pccc._kernels.cpu.job import JOB, SUMS, SWITCHES, UNKNOWN, Job, Known
from torch_pccc._kernels.cpu.memory import KINDS, LABEL_KINDS
from torch_pccc._kernels.cpu.openmp import PARALLEL
from torch_pccc._kernels.cpu.tiles import in_whole_vectors
from torch_pccc._kernels.walk import Form, Walk, walk_of
from torch_pccc._state.fields import Fields
from torch_pccc._state.threads import usable_threads

# Elements per thread below which starting a thread costs more than it saves.
THREAD_WORK = 2**13
# Bytes of scratch for all threads together, which limits their number where the classes are many.
SCRATCH = 2**25
# From this much work in a batch, its dtypes and options get a compilation of their own.
LEAST_SPECIALISED = 2**11
# A pass may sum a row in float32. So a row that is this near the limit is left to the definition.
_ROUNDING = 1e-3
_NOTHING_KNOWN = (*[(UNKNOWN,) * 3] * 3, (UNKNOWN,) * len(SWITCHES))


class Tiling(NamedTuple):
    """How a pass cuts up a batch, and the scratch that it needs for that."""

    which: int  # of the team's passes
    width: int  # the positions in a tile
    along_classes: bool  # whether a vector runs over the classes of one position
    line_room: int  # in float64
    tile_entries: int  # in the precision of the predictions
    work_of_a_position: int = 0  # beyond its predictions, and in the same unit
    kept_room: int = 0  # in float64, for a pass that runs in two stages
    may_use_threads: bool = True


class Plan:
    """A job that lacks only the addresses of its tensors."""

    def __init__(
        self, tiling: Tiling, rules: Rules, fields: Fields, forms: tuple[Form, ...], walk: Walk, **own: Any
    ) -> None:
        """`own` are the settings that only this pass reads. An array among them is passed by its address."""
        classes, is_single = forms[0].shape[1], forms[0].dtype.itemsize <= 4
        self._job, self._own = np.zeros(1, JOB), own
        for name, (_, _, dtype), steps in zip(("preds", "target", "weight"), forms, walk.steps, strict=False):
            self._job[name] = (LABEL_KINDS if name == "target" else KINDS)[dtype], 0, dtype.itemsize, *steps
        settings = {
            "classes": classes,
            "logits": rules.from_logits,
            "along_classes": tiling.along_classes,
            "ignores": rules.ignored_code is not None,
            "ignore": math.nan if rules.ignored_code is None else rules.ignored_code,
            "lowest": LOWEST,
            "highest": HIGHEST,
            "slack": SUM_SLACK - _ROUNDING,
            "length": fields.size,
            "inners": walk.inners,
            "width": tiling.width,
            "tiles": walk.outers * -(-walk.inners // tiling.width),
            "tiles_per_subtotal": 2**40,
            "kept_room": tiling.kept_room,
            "line_room": in_whole_vectors(tiling.line_room),
            "tile_room": in_whole_vectors(tiling.tile_entries // (2 if is_single else 1)),
        }
        offsets = {f"at_{name}": fields.spans[name].start if name in fields.spans else -1 for name in SUMS}
        for name, value in (settings | offsets | own).items():
            self._job[name] = value.ctypes.data if isinstance(value, np.ndarray) else value

        work = walk.outers * walk.inners * (classes + tiling.work_of_a_position)
        known = _known(self._job[0]) if work >= LEAST_SPECIALISED else _NOTHING_KNOWN
        self._job["worker"], self._address = team.worker(tiling.which, is_single, known).address, self._job.ctypes.data
        copied = 0 if tiling.kept_room else fields.size
        scratch = 8 * (2 * copied + tiling.line_room + tiling.tile_entries)
        # Each thread clears its lines and sums, and those are added up at the end. That needs more work to pay off.
        worthwhile = min(work // max(THREAD_WORK, 2 * copied + tiling.line_room), SCRATCH // scratch)
        self._most_threads = max(1, worthwhile) if tiling.may_use_threads else 1
        # With no addresses this only compiles, which must happen while the dispatcher can catch a failure.
        team.run(self._address, 0, 0, 0, 0, 1, PARALLEL)

    def add(self, state: Tensor, preds: Tensor, target: Tensor, weight: Tensor | None) -> bool:
        """Add tensors of the planned forms to a state in place. Return False, and add nothing, if they have faults."""
        threads = self._most_threads if self._most_threads == 1 else min(self._most_threads, usable_threads())
        weight_address = 0 if weight is None else weight.data_ptr()
        return team.run(
            self._address, preds.data_ptr(), target.data_ptr(), weight_address, state.data_ptr(), threads, PARALLEL
        )


def _known(job: Job) -> Known:
    """Return what a job shares with those of the same loop, whatever their sizes."""
    tensors = (job[name].tolist() for name in ("preds", "target", "weight"))
    forms = ((kind, itemsize, step if step in (0, 1) else UNKNOWN) for kind, _, itemsize, _, _, step in tensors)
    return *forms, tuple(int(job[name]) for name in SWITCHES)


def readable_walk(forms: tuple[Form, ...]) -> Walk | None:
    """Return the loops over a batch, if the passes can read its layout and dtypes."""
    return walk_of(forms) if all(dtype in KINDS for _, _, dtype in forms) else None


def has_rows_of_classes(walk: Walk, classes: int, least: int) -> bool:
    """Whether each position's predictions are adjacent in memory, and enough to make up for the idle lanes."""
    return walk.steps[0].of_class == 1 and classes >= least


def width_by_class(walk: Walk, classes: int) -> int:
    """Return the width of a tile that is copied class by class, so that the copy stays in the first-level cache."""
    return min(walk.inners, max(2 * LANES, min(512, 2**13 // classes // LANES * LANES)))
