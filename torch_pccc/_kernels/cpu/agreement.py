"""Planning the fused passes of P-CCC and Brier for a batch."""

import functools
import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.faults import HIGHEST, LOWEST, SUM_SLACK
from torch_pccc._kernels.cpu import agreement_team as team
from torch_pccc._kernels.cpu.agreement_passes import LANES
from torch_pccc._kernels.cpu.memory import KINDS, Array
from torch_pccc._kernels.cpu.openmp import PARALLEL
from torch_pccc._kernels.walk import Form, forms_of, walk_of
from torch_pccc._state.threads import threads_for
from torch_pccc._statistics.agreement.statistic import AgreementStatistic

# Elements per thread below which starting a thread costs more than it saves.
THREAD_WORK = 2**13
# Bytes of scratch for all threads together, which limits their number where the classes are many.
SCRATCH = 2**25


class _Plan(NamedTuple):
    job: Array
    address: int
    size: int
    most_threads: int


def add_totals(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit or it has faults."""
    plan = _plan(statistic, forms_of(batch))
    if plan is None:
        return None
    weight = 0 if batch.weight is None else batch.weight.data_ptr()
    threads = min(threads_for(plan.size, THREAD_WORK), plan.most_threads)
    addresses = plan.address, batch.preds.data_ptr(), batch.target.data_ptr(), weight, state.data_ptr()
    return state if team.run(*addresses, threads, PARALLEL) else None


@functools.lru_cache(maxsize=1024)
def _plan(statistic: AgreementStatistic, forms: tuple[Form, ...]) -> _Plan | None:
    walk = walk_of(forms)
    if walk is None or any(dtype not in KINDS for _, _, dtype in forms):
        return None
    rules, classes, fields = statistic.rules, statistic.classes, statistic.fields
    multiclass = rules.task == "multiclass"
    along_classes = walk.steps[0].of_class == 1 and classes >= (LANES if multiclass else LANES // 2)
    # A tile of `width` positions should stay in the first-level cache.
    if along_classes:
        width = max(1, min(256, 2**12 // classes))
    else:
        width = max(32, min(512, 2**13 // classes // 32 * 32)) if multiclass else 256
    width = min(width, walk.inners)
    which = team.CLASS_SUMS if multiclass else team.LABEL_ROW_SUMS if along_classes else team.LABEL_SUMS

    job = np.zeros(1, team.JOB)
    for name, (_, _, dtype), steps in zip(("preds", "target", "weight"), forms, walk.steps, strict=False):
        job[name] = KINDS[dtype], 0, *steps
    settings = {
        "classes": classes,
        "parts": fields.width("w"),
        "logits": rules.from_logits,
        "along_classes": along_classes,
        "length": fields.size,
        "worker": team.worker(which, forms[0][2].itemsize <= 4).address,
        "inners": walk.inners,
        "width": width,
        "tiles": walk.outers * -(-walk.inners // width),
        "run": 2048 // width if multiclass or along_classes else 256,
        "ignore": math.nan if rules.ignored_code is None else rules.ignored_code,
        "lowest": LOWEST,
        "highest": HIGHEST,
        "slack": SUM_SLACK,
    }
    for name, value in (settings | {f"at_{name}": fields.spans[name].start for name in team.SUMS}).items():
        job[name] = value
    scratch = 8 * (2 * fields.size + classes * (1 if along_classes else width))
    positions = walk.outers * walk.inners
    # Each thread's sums are added up at the end, which needs several positions to pay off.
    return _Plan(job, job.ctypes.data, positions * classes, max(1, min(SCRATCH // scratch, positions // 4)))
