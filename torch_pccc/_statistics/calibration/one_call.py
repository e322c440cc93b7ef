"""The calibration of a whole input, from its distinct forecasts and with the rows of each unit known."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torch_pccc._inference.paired import Moves
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import blocks
from torch_pccc._input.extremes import known_within
from torch_pccc._input.rules import check_state_size
from torch_pccc._input.tracing import materialised, require_values
from torch_pccc._input.values import screen
from torch_pccc._state.arithmetic import ratio
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.calibration import formulas, summary
from torch_pccc._statistics.calibration.forecasts import forecasts_of, weighted_loss
from torch_pccc._statistics.calibration.formulas import Judged, Outcomes
from torch_pccc._statistics.calibration.histogram_state import CalibrationAccumulator, bin_scale
from torch_pccc._statistics.calibration.logistic import Vector, logit
from torch_pccc._statistics.calibration.options import CalibrationOptions
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.ranking.rows import Rows, log_odds
from torch_pccc._statistics.ranking.table import tabulate


class _Rows(NamedTuple):
    """Every forecast of an input, shaped (problems, n)."""

    p: Vector  # these two are float64, unless they are `_as_given`
    y: Vector
    w: Vector | None
    unit: NDArray[np.int64] | None  # (n,), if units matter
    unit_losses: Vector  # each unit's Σw·loss and Σw, as two rows
    fit_float32: bool  # whether it holds each forecast exactly, which halves the time of a sort
    log_odds: Vector | None = None  # if some forecasts have rounded to 0 or 1, or nearly, and so lost their order


@np.errstate(all="ignore")
def calibration_of(batch: Batch, options: CalibrationOptions) -> tuple[Calibration, dict[str, Moves]]:
    """Return the record and, with `confidence`, the moves of its units for paired tests."""
    require_values(batch.preds, "Calibration")
    accumulator = CalibrationAccumulator(options, histogram=False)
    check_state_size(accumulator.fields.size, f"`n_bins={options.n_bins}` for each class")
    batch = batch.map(materialised)
    sums = accumulator.fields.view(accumulator.of(batch).cpu().numpy())
    diverged, rows = accumulator.diverged(sums), _as_given(batch, options) or _every_forecast(batch, accumulator)
    problems = [formulas.judged(_table(rows, k, sums, diverged)) for k in range(options.problems)]
    values = accumulator.exact_values(sums)
    moves = {} if options.confidence is None else _moves(rows, problems, sums, values["log_loss"], options)
    errors = {name: one.standard_errors()[:, 0].numpy() for name, one in moves.items()}
    units, sizes = (rows.unit_losses[1] > 0).sum(), _bin_sizes(rows, sums)
    squares = _squared_weights(rows) if errors else None
    return summary.record(sums, values, problems, errors or None, units, squares, sizes, options, diverged), moves


def _as_given(batch: Batch, options: CalibrationOptions) -> _Rows | None:
    """Return views of the usual binary input, whose predictions are its forecasts and whose units do not matter."""
    _, preds, target, weight, cluster = batch
    rules, is_column = options.rules, preds.shape[1:] == (1,) and preds.dtype in (torch.float32, torch.float64)
    if rules.from_logits or any(one is not None for one in (weight, cluster, rules.ignore_index, options.confidence)):
        return None
    if not (is_column and batch.size and not target.is_floating_point() and known_within(preds, 0, 1)):
        return None
    return _Rows(preds.detach().numpy().T, target.numpy().T, None, None, np.zeros((2, 0)), fit_float32=False)


def _every_forecast(batch: Batch, accumulator: CalibrationAccumulator) -> _Rows:
    options, device = accumulator.options, batch.preds.device
    problems = options.problems
    pooled_labels = options.rules.task == "multilabel" and problems < batch.coding.classes
    per_row = batch.preds[:1, :1].numel() * (batch.coding.classes if pooled_labels else 1)
    if batch.cluster is None and (options.confidence is not None or per_row > 1):
        batch = batch._replace(cluster=torch.arange(batch.rows, device=device))
    units = 0 if batch.cluster is None or not batch.rows else int(batch.cluster.max()) + 1
    unit_losses = torch.zeros(2, units, dtype=torch.float64, device=device)
    weighted = batch.weight is not None or options.rules.ignore_index is not None
    columns, unit = np.ones((2 + weighted, problems, batch.rows * per_row)), np.zeros(batch.rows * per_row, np.int64)
    start = 0
    for block in blocks(batch, accumulator.block_limit(batch)):
        forecasts = forecasts_of(block, options, with_loss=block.cluster is not None)
        p, end = forecasts.p, start + forecasts.p.numel() // problems
        for column, values in zip(columns, forecasts[:3], strict=False):
            if values is not None:
                column[:, start:end] = values.expand_as(p).movedim(1, 0).reshape(problems, -1).cpu().numpy()
        if block.cluster is not None:
            ids = block.cluster.view(-1, *[1] * (p.ndim - 1)).expand_as(p).movedim(1, 0)
            unit[start:end] = (ids if pooled_labels else ids[0]).reshape(-1).cpu().numpy()
            loss = weighted_loss(forecasts)
            w = torch.ones_like(loss) if forecasts.w is None else forecasts.w.expand_as(loss)
            unit_losses.scatter_add_(1, block.cluster.expand(2, -1), torch.stack([loss, w]).flatten(2).sum(2))
        start = end
    weights, units_of_rows = columns[2] if weighted else None, None if batch.cluster is None else unit
    fit_float32 = batch.preds.itemsize <= 4 and not options.rules.from_logits
    rows = _Rows(columns[0], columns[1], weights, units_of_rows, unit_losses.cpu().numpy(), fit_float32)
    if options.rules.from_logits and (rows.p.max(initial=0) > 1 - 1e-9 or rows.p.min(initial=1) == 0):
        parts = [_log_odds(block, options) for block in blocks(batch, accumulator.block_limit(batch))]
        rows = rows._replace(log_odds=torch.cat(parts, dim=1).cpu().numpy())
    return rows


def _log_odds(block: Batch, options: CalibrationOptions) -> torch.Tensor:
    """Return those of a block's forecasts, shaped (problems, n)."""
    odds = screen(block.detached(), options.rules).preds.double()
    if options.rules.task == "multiclass":
        odds = log_odds(odds)[0]
    odds = odds.amax(1, keepdim=True) if options.judges_likeliest_class else odds
    return odds.movedim(1, 0).reshape(options.problems, -1)


def _table(rows: _Rows, problem: int, sums: Sums, diverged: bool) -> Outcomes:
    """Pool the equal forecasts of one problem."""
    p = (rows.p if rows.log_odds is None else rows.log_odds)[problem]
    y, w = rows.y[problem], None if rows.w is None else rows.w[problem]
    if w is not None or diverged:
        kept = np.zeros(len(p), bool) if w is None or diverged else w > 0
        p, y, w = p[kept], y[kept], None if w is None or (w[kept] == 1).all() else w[kept]
    is_event = y == 1
    if w is None and len(p) and (is_event | (y == 0)).all():
        p, w, wy = _counted(p.astype(np.float32) if rows.fit_float32 else p, is_event)
    else:
        p, w, wy = _weighed(p, y, w)
    p = p if rows.log_odds is None else torch.from_numpy(p).sigmoid().numpy()
    return Outcomes(p, logit(p), w, wy, *summary.totals(sums, problem))


def _counted(p: NDArray[Any], is_event: NDArray[np.bool_]) -> tuple[Vector, Vector, Vector]:
    """Return the distinct forecasts with their rows and events, from the table that ranking makes of hard labels."""
    table = tabulate(Rows(torch.from_numpy(p), torch.from_numpy(2 * is_event.view(np.int8) - 1)))
    w, wy = table.counts.numpy().astype(np.float64)
    w += wy
    return table.scores.numpy().astype(np.float64, copy=False), w, wy


def _weighed(p: Vector, y: Vector, w: Vector | None) -> tuple[Vector, Vector, Vector]:
    """Return the distinct forecasts with their Σw and Σw·y."""
    order = p.argsort()
    w = np.ones(len(p)) if w is None else w.take(order)
    p, wy = p.take(order), w * y.take(order)
    is_new = p[1:] != p[:-1]
    if not is_new.all():
        is_first = np.append(True, is_new)
        column = is_first.cumsum() - 1
        p = p.compress(is_first)
        w, wy = (np.asarray(np.bincount(column, values), np.float64) for values in (w, wy))
    return p, w, wy


def _moves(
    rows: _Rows, problems: list[Judged], sums: Sums, log_loss: Any, options: CalibrationOptions
) -> dict[str, Moves]:
    assert rows.unit is not None
    (losses, weights), occurs = rows.unit_losses, summary.occurring(sums)
    units, results = len(weights), len(problems) if options.average is None else 1
    by_name = {name: np.zeros((results, units)) for name in formulas.WITH_LIMITS}
    counted = np.tile(weights > 0, (results, 1))
    for k, problem in enumerate(problems):
        if options.average == "macro" and not occurs[k]:
            continue
        w, logits = 1 if rows.w is None else rows.w[k], logit(rows.p[k])
        result, share = (0, 1 / occurs.sum()) if options.average == "macro" else (k, 1)
        for name, moves in by_name.items():
            a, b = problem.moves(name, rows.p[k], logits)
            moves[result] += share * np.bincount(rows.unit, w * (a * rows.y[k] - b), units)
        if options.average is None and rows.w is not None:
            counted[k] = np.bincount(rows.unit, rows.w[k], units) > 0
    found = {"log_loss": (((losses - log_loss * weights) / weights.sum())[None], weights[None] > 0)}
    found |= {name: (moves, counted) for name, moves in by_name.items()}
    return {name: Moves(torch.from_numpy(m)[:, None], torch.from_numpy(c)) for name, (m, c) in found.items()}


def _squared_weights(rows: _Rows) -> Vector:
    """Return each problem's Σw² over its non-events, and then over its events."""
    squares = 1 if rows.w is None else rows.w**2
    return np.stack([(squares * outcomes).sum(1) for outcomes in (1 - rows.y, rows.y)])


def _bin_sizes(rows: _Rows, sums: Sums) -> Vector:
    """Return how many independent rows would know each bin's frequency as well as its own rows do."""
    sizes: Vector = sums.bin_w**2 / sums.bin_ww
    bins, units = sizes.shape[1], rows.unit_losses.shape[1]
    if rows.unit is None or units == len(rows.unit):
        return sizes
    frequencies = sums.bin_wy / sums.bin_w
    for k, frequency in enumerate(frequencies):
        bin_of_row = np.minimum(rows.p[k] * bin_scale(bins), bins - 1).astype(np.int64)
        cells, size = bin_of_row * units + rows.unit, bins * units
        owner = np.arange(bins).repeat(units) if size <= 4 * len(cells) else None
        if owner is None:  # most units are in few of the bins
            distinct, cells = np.unique(cells, return_inverse=True)
            owner, size = distinct // units, len(distinct)
        w = np.ones(len(cells)) if rows.w is None else rows.w[k]
        residuals = np.bincount(cells, w * (rows.y[k] - np.nan_to_num(frequency)[bin_of_row]), size)
        unit_weights = np.bincount(cells, w, size)
        squares, squared_weights = (np.bincount(owner, values**2, bins) for values in (residuals, unit_weights))
        # Where a bin's outcomes do not vary, or come from one unit, only its units can be counted on.
        as_units = sums.bin_w[k] ** 2 / squared_weights
        known = (squares > 0) & (as_units >= 2)
        by_variance = ratio(frequency * (1 - frequency) * sums.bin_w[k] ** 2, squares, known, math.nan)
        sizes[k] = np.where(known, np.minimum(sizes[k], by_variance * (1 - 1 / as_units)), as_units)
    return sizes
