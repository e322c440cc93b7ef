"""Choosing the fused pass of P-CCC and Brier for a batch."""

import functools

from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cpu import team
from torch_pccc._kernels.cpu.plan import Plan, planned, readable_walk
from torch_pccc._kernels.cpu.tiles import LANES
from torch_pccc._kernels.walk import Form, forms_of
from torch_pccc._statistics.agreement.statistic import AgreementStatistic


def add_totals(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit or it has faults."""
    plan = _plan(statistic, forms_of(batch))
    return None if plan is None else plan.run(state, batch)


@functools.lru_cache(maxsize=1024)
def _plan(statistic: AgreementStatistic, forms: tuple[Form, ...]) -> Plan | None:
    walk = readable_walk(forms)
    if walk is None:
        return None
    classes, multiclass = statistic.classes, statistic.rules.task == "multiclass"
    along_classes = walk.steps[0].of_class == 1 and classes >= (LANES if multiclass else LANES // 2)
    # A tile should stay in the first-level cache.
    if along_classes:
        width = max(1, min(256, 2**12 // classes))
    else:
        width = max(32, min(512, 2**13 // classes // 32 * 32)) if multiclass else 256
    which = team.CLASS_SUMS if multiclass else team.LABEL_ROW_SUMS if along_classes else team.LABEL_SUMS
    run = 2048 // min(width, walk.inners) if multiclass or along_classes else 256
    fields = statistic.fields
    return planned(which, statistic.rules, fields, forms, walk, width, along_classes, parts=fields.width("w"), run=run)
