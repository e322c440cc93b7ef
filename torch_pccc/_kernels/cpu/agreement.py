"""Choosing the fused pass of P-CCC and Brier for a batch."""

import functools
import math

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cpu import class_sums, label_sums, team
from torch_pccc._kernels.cpu.compiler import LANES
from torch_pccc._kernels.cpu.plan import Plan, Tiling, has_rows_of_classes, readable_walk, width_by_class
from torch_pccc._kernels.cpu.tiles import in_whole_vectors
from torch_pccc._kernels.walk import Form, Walk, forms_of
from torch_pccc._state.accumulator import Adder
from torch_pccc._statistics.agreement.statistic import AgreementStatistic

# The map of ordered classes costs their number squared, which a matrix product does better beyond this.
_MOST_ORDERED_CLASSES = 64


def add_totals(statistic: AgreementStatistic, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit or it has faults."""
    adder = totals_adder(statistic, batch)
    return state if adder is not None and adder(state, batch.preds, batch.target, batch.weight) else None


def has_kernel(statistic: AgreementStatistic, batch: Batch) -> bool:
    """Whether a pass fits a batch's layout."""
    return _plan(statistic, forms_of(batch)) is not None


def totals_adder(statistic: AgreementStatistic, batch: Batch) -> Adder | None:
    """Return the pass for batches of this one's form, unless its layout does not fit."""
    plan = _plan(statistic, forms_of(batch))
    return None if plan is None else plan.add


@functools.lru_cache(maxsize=1024)
def _plan(statistic: AgreementStatistic, forms: tuple[Form, ...]) -> Plan | None:
    walk, classes, costs = readable_walk(forms), statistic.classes, statistic.options.costs
    if walk is None or (costs is not None and classes > _MOST_ORDERED_CLASSES):
        return None
    own = {"parts": statistic.fields.width("w"), "per_class": not statistic.options.pooled}
    if statistic.rules.task == "multiclass":
        least = LANES * 7 // 4 if statistic.rules.from_logits else LANES  # an idle lane costs an exponential too
        tiling = _class_tiling(walk, classes, costs is None and has_rows_of_classes(walk, classes, least))
    elif classes > 1 and walk.steps[0].of_class == walk.steps[1].of_class == 1:
        own["fold"] = _fold(walk, classes)
        tiling = _label_row_tiling(walk, classes, own["fold"])
    else:
        tiling = Tiling(team.LABEL_SUMS, min(walk.inners, 1024), False, line_room=1024, tile_entries=1024)
    # Rounding grows with the number of additions to one sum, which are a row each or else a tile each.
    own["tiles_per_subtotal"] = max(1, 2048 // tiling.width) if tiling.along_classes else 256
    cost_map = None if costs is None else np.ascontiguousarray(costs.mapped(np.eye(classes)))
    ordered = {} if cost_map is None else {"cost_map": cost_map, "cost_columns": cost_map.shape[1]}
    return Plan(tiling, statistic.rules, statistic.fields, forms, walk, **own, **ordered)


def _class_tiling(walk: Walk, classes: int, along_classes: bool) -> Tiling:
    if along_classes:
        width = min(walk.inners, max(1, min(128, 2**12 // classes)))
        entries = width * in_whole_vectors(classes)
    else:
        width = width_by_class(walk, classes)
        entries = in_whole_vectors(width) * classes
    return Tiling(team.CLASS_SUMS, width, along_classes, class_sums.LINES * in_whole_vectors(width), entries, 8)


def _fold(walk: Walk, labels: int) -> int:
    """Return how many positions fill whole vectors, if they lie end to end and one would leave many lanes idle."""
    fold = LANES // math.gcd(labels, LANES)
    lie_end_to_end = walk.steps[0].inner == walk.steps[1].inner == labels
    return fold if lie_end_to_end and labels < 4 * LANES and walk.inners >= 8 * fold else 1


def _label_row_tiling(walk: Walk, labels: int, fold: int) -> Tiling:
    columns = in_whole_vectors(fold * labels)
    rows = max(8, 2**11 // columns)
    room = (label_sums.FIELDS + rows + 1) * columns + in_whole_vectors(rows * fold) + LANES
    return Tiling(team.LABEL_ROW_SUMS, min(walk.inners, rows * fold), False, room, tile_entries=rows * columns)
