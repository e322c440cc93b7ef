"""Choosing the fused passes of calibration, for a batch that makes one binary problem and for its table."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._kernels.cpu import fit_passes, forecast_sums, team
from torch_pccc._kernels.cpu.plan import Plan, Tiling, has_rows_of_classes, readable_walk, width_by_class
from torch_pccc._kernels.cpu.tiles import in_whole_vectors
from torch_pccc._kernels.walk import Form, forms_of
from torch_pccc._state.accumulator import Adder
from torch_pccc._statistics.calibration.histogram_state import (
    CELL_ORIGIN,
    CELLS,
    LOGIT_RANGE,
    CalibrationAccumulator,
    bin_scale,
)
from torch_pccc._statistics.calibration.logistic import EDGE, Fit, Vector

# A forecast costs as much as this many elements of a plain sum.
_WORK_OF_A_FORECAST = 16
# Up to this many forecasts, adding them on one thread costs less than a copy of the histogram for each thread.
_FEW_FORECASTS = 5000
# Shorter rows are quicker to read a class at a time, with either width of vector.
_LEAST_ROW_OF_PROBABILITIES, _LEAST_ROW_OF_LOGITS = 16, 26


def add_batch(accumulator: CalibrationAccumulator, state: Tensor, batch: Batch) -> Tensor | None:
    """Add a batch to a state in place, unless its layout does not fit or it has faults."""
    adder = forecasts_adder(accumulator, batch)
    return state if adder is not None and adder(state, batch.preds, batch.target, batch.weight) else None


def forecasts_adder(accumulator: CalibrationAccumulator, batch: Batch) -> Adder | None:
    """Return the pass for batches of this one's form, unless its layout does not fit."""
    plan = _plan(accumulator, forms_of(batch))
    return None if plan is None else plan.add


def score_and_information(logits: Vector, w: Vector, wy: Vector, fit: Fit, free_slope: bool) -> tuple[Vector, Vector]:
    """Return the gradient and curvature of a logistic regression."""
    arguments: list[Any] = [*map(np.ascontiguousarray, (logits, w, wy)), *map(float, fit[:3])]
    residuals, residual_moments, variances, moments, squares = fit_passes.logistic_sums(*arguments)
    if not free_slope:
        residual_moments = moments = squares = 0
    return np.array([residuals, residual_moments]), np.array([[variances, moments], [moments, squares]])


def isotonic_blocks(w: Vector, wy: Vector) -> Any:
    """Return the first column of each block of the isotonic fit."""
    return fit_passes.isotonic_blocks(np.ascontiguousarray(w), np.ascontiguousarray(wy))


@functools.lru_cache(maxsize=1024)
def _plan(accumulator: CalibrationAccumulator, forms: tuple[Form, ...]) -> Plan | None:
    walk = readable_walk(forms)
    if walk is None:
        return None
    (rows, classes, *_), multiclass = forms[0].shape, accumulator.rules.task == "multiclass"
    least = _LEAST_ROW_OF_LOGITS if accumulator.rules.from_logits else _LEAST_ROW_OF_PROBABILITIES
    along_classes, forecasts = (multiclass and has_rows_of_classes(walk, classes, least), 1 if multiclass else classes)
    # Short tiles share few long rows evenly among the threads.
    width = min(walk.inners, max(1, min(240, 2**13 // classes))) if along_classes else width_by_class(walk, classes)
    entries = walk.outers * -(-walk.inners // width) * forecasts * in_whole_vectors(width)
    is_few = walk.outers * walk.inners * forecasts <= _FEW_FORECASTS
    tiling = Tiling(
        team.CLASS_FORECASTS if multiclass else team.LABEL_FORECASTS,
        width,
        along_classes,
        line_room=(forecast_sums.LINES + 1) * in_whole_vectors(width),
        tile_entries=classes * in_whole_vectors(width) if multiclass and not along_classes else 0,
        work_of_a_position=forecasts * _WORK_OF_A_FORECAST,
        kept_room=forecast_sums.LINES * entries if is_few else 0,
        # Lines that one thread fills and another adds cost more to hand over than a few classes do to read.
        may_use_threads=not is_few
        or (multiclass and classes >= (1 if accumulator.rules.from_logits else 2) * _WORK_OF_A_FORECAST),
    )
    own = {"rows": rows, "bins": accumulator.options.n_bins, "cells": CELLS, "edge": EDGE}
    own |= {"cell_origin": CELL_ORIGIN, "cells_per_logit": CELLS / 2 / LOGIT_RANGE}
    own |= {"bin_scale": bin_scale(accumulator.options.n_bins)}
    return Plan(tiling, accumulator.rules, accumulator.fields, forms, walk, **own)
