"""From tables or rows to the record, and to the values of one step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._state.arithmetic import any_of, for_formulas, nan_if, to_tensor, to_tensors, where
from torch_pccc._statistics.ranking import auc_interval, formulas
from torch_pccc._statistics.ranking.auc_interval import AucSpread, WeightedMoves
from torch_pccc._statistics.ranking.formulas import Pairs
from torch_pccc._statistics.ranking.one_against_rest import pairs_by_class
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc._statistics.ranking.rows import Rows
from torch_pccc._statistics.ranking.table import Table, placed, tabulate
from torch_pccc._statistics.ranking.thresholds import Thresholds, exported

LOGGED = ("concordance", "auc", "gini", "ks", "average_precision")
LOGGED_LIMITS = ("auc_low", "auc_high", "gini_low", "gini_high")

_quietly = np.errstate(all="ignore")  # a missing class gives NaN
_NAN = torch.full((2, 1), math.nan, dtype=torch.float64, device="cpu")
_DIVERGED = Table(_NAN[0], torch.zeros_like(_NAN, dtype=torch.int64), _NAN, _NAN)


def step_values(table: Table, counts: Tensor | None, options: RankingOptions) -> dict[str, Tensor]:
    """Return the loggable statistics, or NaN if there are `counts` of faults.

    The table may have empty columns, and nothing is read back.
    """
    with np.errstate(all="ignore"):
        pairs = formulas.count_pairs(with_a_column(for_formulas(table.mass)))
    return step_values_of_pairs(pairs, counts, options)


@_quietly
def step_values_of_pairs(pairs: Pairs, counts: Tensor | None, options: RankingOptions) -> dict[str, Tensor]:
    """Do as `step_values`, for pairs that have been counted."""
    pairs = as_reals(pairs)
    values = formulas.shares(pairs)
    if not options.binary and options.average is not None:
        weights = formulas.class_shares(pairs, options.average)
        values = formulas.each_averaged({name: values[name] for name in LOGGED}, weights)
    logged = nan_if(counts is not None and any_of(for_formulas(counts)), {name: values[name] for name in LOGGED})
    return to_tensors(logged)


@_quietly
def of_table(table: Table, options: RankingOptions, diverged: bool = False, spread: AucSpread | None = None) -> Ranking:
    """Return the record of one binary problem. After NaN scores, all of it but the count is NaN."""
    counted = table
    table = _DIVERGED if diverged else table
    scores, mass = _as_reported(table.scores.cpu().numpy(), options), table.mass.cpu().numpy()
    pairs = formulas.count_pairs(with_a_column(mass))
    count = int(pairs.events + pairs.non_events) if table.weights is None else int(counted.counts.sum())
    squares = count if table.squared_weights is None else table.squared_weights.sum().item()
    if count and not diverged:
        faults.check_weight_scale(squares)
    values = _values(as_reals(pairs), squares)
    if options.confidence is not None:
        spread = spread or auc_interval.spread_of_rows(table)
        values |= auc_interval.interval(values["auc"], values["tie_rate"], spread, options.confidence)
    ranked = not np.isnan(values["auc"])
    values["ks_threshold"] = exported(scores[pairs.column : pairs.column + 1])[0] if ranked else np.float64(np.nan)
    concordant, discordant, tied = map(int if table.weights is None else float, pairs[:3])
    return Ranking(
        concordant,
        discordant,
        tied,
        concordant + discordant + tied,
        count,
        **to_tensors(values),  # type: ignore[arg-type]
        _thresholds=Thresholds(scores, mass, options.bin_width, options.rules.from_logits and not options.bin_width),
    )


@_quietly
def of_class_rows(
    rows: Rows, options: RankingOptions, diverged: bool = False, unit_of_row: NDArray[np.int64] | None = None
) -> Ranking:
    """Return the record of each class against the rest. Rows are independent, unless their units are given."""
    rows = Rows(rows.scores.cpu(), rows.marks.cpu())
    pairs, thresholds = pairs_by_class(rows)
    count, squares = count_and_squares(rows, pairs, options)
    spread = None if options.confidence is None else _spread_of_classes(rows, as_reals(pairs), options, unit_of_row)
    for_class = partial(_one_class_of_rows, rows, options, diverged, unit_of_row)
    return _of_classes(pairs, thresholds, squares, count, spread, options, diverged, for_class)


def count_and_squares(rows: Rows, pairs: Pairs, options: RankingOptions) -> tuple[int, NDArray[Any]]:
    """Return how many CPU rows count for any class, and each class's sum of squared weights."""
    squares = rows.marks.square().sum(1).numpy() if rows.weighted else pairs.events + pairs.non_events
    marks = rows.marks.numpy()
    return int(np.count_nonzero(marks[0] if options.rules.task == "multiclass" else marks.any(0))), squares


@_quietly
def of_class_tables(tables: Table, count: int, options: RankingOptions, diverged: bool) -> Ranking:
    """Return the record of each class against the rest, from tables that share their scores."""
    pairs = formulas.count_pairs(tables.mass.numpy())
    squares = (tables.counts if tables.squared_weights is None else tables.squared_weights).sum((0, 2)).numpy()
    spread = None
    if options.confidence is not None:
        each = (auc_interval.spread_of_rows(_table_of_class(tables, k)) for k in range(len(squares)))
        spread = AucSpread(*map(np.array, zip(*each, strict=True)))
    for_class = partial(_one_class_of_tables, tables, options, diverged)
    return _of_classes(pairs, tables.scores.numpy()[pairs.column], squares, count, spread, options, diverged, for_class)


@_quietly
def of_rows_in_units(rows: Rows, options: RankingOptions, diverged: bool, unit_of_row: NDArray[np.int64]) -> Ranking:
    """Return the record of one binary problem whose rows are not independent."""
    found = placed(rows)
    moves = auc_interval.moves_of(found, unit_of_row, number_of_units(unit_of_row))
    return of_table(found.table, options, diverged, WeightedMoves().add(moves).spread(len(found.order)))


def number_of_units(unit_of_row: NDArray[np.int64]) -> int:
    """Return how many units there are, given that they are numbered from 0."""
    return int(unit_of_row.max(initial=-1)) + 1


def moves_of_average(
    models: list[Rows], pairs: list[Pairs], average: str, unit_of_row: NDArray[np.int64]
) -> WeightedMoves:
    """Return the moves of one model's average AUC, or of the first model's minus the second's."""
    weights, total, units = formulas.class_shares(pairs[0], average), WeightedMoves(), number_of_units(unit_of_row)
    aucs = formulas.shares(pairs[0])["auc"] - (formulas.shares(pairs[1])["auc"] if len(pairs) > 1 else 0)
    mean = formulas.averaged(aucs, weights)
    for k in np.flatnonzero(weights > 0).tolist():
        moves, *others = (auc_interval.moves_of(placed(rows.of_class(k)), unit_of_row, units) for rows in models)
        total.add(moves.minus(others[0]) if others else moves, weights[k])
        if average == "weighted":
            total.add_moves_of_shares(moves.weights[1] * (aucs[k] - mean) * weights[k] / pairs[0].events[k])
    return total


def _spread_of_classes(
    rows: Rows, pairs: Pairs, options: RankingOptions, unit_of_row: NDArray[np.int64] | None
) -> AucSpread:
    counted = int(rows.marks.any(0).sum())
    if options.average is not None:
        units = np.arange(rows.marks.shape[1]) if unit_of_row is None else unit_of_row
        return moves_of_average([rows], [pairs], options.average, units).spread(counted)

    def of_class(one: Rows) -> AucSpread:
        if unit_of_row is None:
            return auc_interval.spread_of_rows(tabulate(one))
        moves = auc_interval.moves_of(placed(one), unit_of_row, number_of_units(unit_of_row))
        return WeightedMoves().add(moves).spread(counted)

    each = (of_class(rows.of_class(k)) for k in range(len(rows.marks)))
    return AucSpread(*map(np.array, zip(*each, strict=True)))


def _of_classes(
    pairs: Pairs,
    thresholds: NDArray[Any],
    squares: NDArray[Any],
    count: int,
    spread: AucSpread | None,
    options: RankingOptions,
    diverged: bool,
    for_class: Callable[[int], Ranking],
) -> Ranking:
    if count and not diverged:
        faults.check_weight_scale(float(squares.max()))
    if diverged:
        pairs = Pairs._make(field * math.nan for field in pairs)
    reals = as_reals(pairs)
    values = _values(reals, squares)
    values["ks_threshold"] = np.where(np.isnan(values["auc"]), np.nan, _as_reported(thresholds, options)).astype(
        np.float64
    )
    sums: list[Any] = [*pairs[:3], pairs.concordant + pairs.discordant + pairs.tied]
    if options.average is None:
        sums = list(map(to_tensor, sums))
    else:
        weights = formulas.class_shares(reals, options.average)
        values = formulas.each_averaged(values, weights)
        values["ks_threshold"] = np.float64(np.nan)
        sums = [sum(field.tolist()) for field in sums]
    if options.confidence is not None and spread is not None:
        values |= auc_interval.interval(values["auc"], values["tie_rate"], spread, options.confidence)
    fields = to_tensors(values)
    private = {"_for_class": for_class, "_names": options.rules.row_names}
    return Ranking(*sums, count, **fields, **private)  # type: ignore[arg-type, call-arg, misc, unused-ignore]


def _one_class_of_rows(
    rows: Rows, options: RankingOptions, diverged: bool, unit_of_row: NDArray[np.int64] | None, index: int
) -> Ranking:
    if unit_of_row is None:
        return of_table(tabulate(rows.of_class(index)), options, diverged)
    return of_rows_in_units(rows.of_class(index), options, diverged, unit_of_row)


def _one_class_of_tables(tables: Table, options: RankingOptions, diverged: bool, index: int) -> Ranking:
    return of_table(_table_of_class(tables, index), options, diverged)


def _table_of_class(tables: Table, index: int) -> Table:
    return Table(tables.scores, *(tensor[:, index] for tensor in tables.sums)).without_empty_columns()


def _values(pairs: Pairs, squared_weights: Any) -> dict[str, Any]:
    values = formulas.shares(pairs)
    weight = pairs.events + pairs.non_events
    pairs_of_rows = (weight * weight - squared_weights) / 2
    values["tau_a"] = where(
        values["auc"] == values["auc"], (pairs.concordant - pairs.discordant) / pairs_of_rows, np.nan
    )
    return values


def _as_reported(scores: NDArray[Any], options: RankingOptions) -> NDArray[Any]:
    """Return the scores, or for the numbers of bins their lower edges."""
    return scores if options.bin_width is None else scores * options.bin_width


def as_reals(pairs: Pairs) -> Pairs:
    """Return the sums in float64, ready to be divided."""
    if isinstance(pairs.concordant, Tensor):
        return Pairs._make(field.double() for field in pairs)
    return Pairs._make(np.array(pairs, np.float64))


def with_a_column(mass: Any) -> Any:
    """Give the table of no rows one empty column, so that it has a widest gap."""
    return mass if mass.shape[-1] else mass.sum(-1)[..., None]
