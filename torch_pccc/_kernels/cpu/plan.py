"""Planning a fused pass once for each form of batch, and running it."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._input.rules import Rules
from torch_pccc._kernels.cpu import team
from torch_pccc._kernels.cpu.memory import KINDS, Array
from torch_pccc._kernels.cpu.openmp import PARALLEL
from torch_pccc._kernels.walk import Form, Walk, walk_of
from torch_pccc._state.fields import Fields
from torch_pccc._state.threads import threads_for

# Elements per thread below which starting a thread costs more than it saves.
THREAD_WORK = 2**13
# Bytes of scratch for all threads together, which limits their number where the classes are many.
SCRATCH = 2**25


class Plan(NamedTuple):
    """A job that lacks only the addresses of its tensors."""

    job: Array
    address: int
    work: int
    most_threads: int

    def run(self, state: Tensor, batch: Batch) -> Tensor | None:
        """Add a batch to a state in place, unless it has faults."""
        weight = 0 if batch.weight is None else batch.weight.data_ptr()
        threads = min(threads_for(self.work, THREAD_WORK), self.most_threads)
        done = team.run(
            self.address, batch.preds.data_ptr(), batch.target.data_ptr(), weight, state.data_ptr(), threads, PARALLEL
        )
        return state if done else None


def readable_walk(forms: tuple[Form, ...]) -> Walk | None:
    """Return the loops over a batch, if the passes can read its layout and dtypes."""
    return walk_of(forms) if all(dtype in KINDS for _, _, dtype in forms) else None


def planned(
    which: int,
    rules: Rules,
    fields: Fields,
    forms: tuple[Form, ...],
    walk: Walk,
    width: int,
    along_classes: bool,
    **own: Any,
) -> Plan:
    """Return the plan of one of the team's passes. `own` are the settings that only this pass reads."""
    classes, width = forms[0][0][1], min(width, walk.inners)
    job = np.zeros(1, team.JOB)
    for name, (_, _, dtype), steps in zip(("preds", "target", "weight"), forms, walk.steps, strict=False):
        job[name] = KINDS[dtype], 0, *steps
    settings = {
        "classes": classes,
        "logits": rules.from_logits,
        "along_classes": along_classes,
        "length": fields.size,
        "worker": team.worker(which, forms[0][2].itemsize <= 4).address,
        "inners": walk.inners,
        "width": width,
        "tiles": walk.outers * -(-walk.inners // width),
        "ignore": math.nan if rules.ignored_code is None else rules.ignored_code,
        "lowest": LOWEST,
        "highest": HIGHEST,
        "slack": SUM_SLACK,
    }
    offsets = {f"at_{name}": fields.spans[name].start if name in fields.spans else -1 for name in team.SUMS}
    for name, value in (settings | offsets | own).items():
        job[name] = value
    scratch = 8 * (2 * fields.size + classes * (1 if along_classes else width))
    positions = walk.outers * walk.inners
    # Each thread's sums are added up at the end, which needs several times as many elements to pay off.
    worthwhile = min(SCRATCH // scratch, 2 * positions * max(classes, 8) // fields.size // 4)
    return Plan(job, job.ctypes.data, positions * classes, max(1, worthwhile))
