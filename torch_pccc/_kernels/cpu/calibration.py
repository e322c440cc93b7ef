"""Choosing the fused pass of calibration for a batch that makes one binary problem."""

import functools

from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cpu import team
from torch_pccc._kernels.cpu.plan import Plan, planned, readable_walk
from torch_pccc._kernels.cpu.tiles import LANES
from torch_pccc._kernels.walk import Form, forms_of
from torch_pccc._statistics.calibration.accumulator import CELLS, LOGIT_RANGE, CalibrationAccumulator
from torch_pccc._statistics.calibration.logistic import EDGE


def add_batch(accumulator: CalibrationAccumulator, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit or it has faults."""
    plan = _plan(accumulator, forms_of(batch))
    return None if plan is None else plan.run(state, batch)


@functools.lru_cache(maxsize=1024)
def _plan(accumulator: CalibrationAccumulator, forms: tuple[Form, ...]) -> Plan | None:
    walk = readable_walk(forms)
    if walk is None:
        return None
    (rows, classes, *_), multiclass = forms[0][0], accumulator.rules.task == "multiclass"
    along_classes = multiclass and walk.steps[0].of_class == 1 and classes >= LANES
    width = max(1, min(256, 2**14 // classes)) if along_classes else max(32, min(256, 2**12 // classes // 32 * 32))
    which = team.CLASS_FORECASTS if multiclass else team.LABEL_FORECASTS
    own = {"rows": rows, "bins": accumulator.options.n_bins, "cells": CELLS, "logit_range": LOGIT_RANGE, "edge": EDGE}
    plan = planned(which, accumulator.rules, accumulator.fields, forms, walk, width, along_classes, run=2**40, **own)
    return plan._replace(work=plan.work + 8 * forms[1][0].numel())  # a forecast costs as much as several elements
