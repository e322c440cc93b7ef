"""Ranking a whole input at once, where the rows of each unit are known."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._inference.paired import Difference, tested
from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._input.rules import Rules, check_state_size
from torch_pccc._input.tracing import require_values
from torch_pccc._input.values import screen
from torch_pccc._state.accumulator import Accumulator
from torch_pccc._statistics.ranking import formulas, summary
from torch_pccc._statistics.ranking.auc_interval import WeightedMoves
from torch_pccc._statistics.ranking.binned import BinnedScores
from torch_pccc._statistics.ranking.exact import ExactScores
from torch_pccc._statistics.ranking.exact_classes import ExactClassScores, check_number_of_scores
from torch_pccc._statistics.ranking.formulas import Pairs
from torch_pccc._statistics.ranking.one_against_rest import pairs_by_class
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc._statistics.ranking.rows import Rows, mark, mark_whole_input
from torch_pccc._statistics.ranking.table import table_in_one_go, tabulate


def accumulator_for(options: RankingOptions) -> Accumulator:  # type: ignore[type-arg]
    """Return the state that some options ask for."""
    if options.bin_width is None:
        return ExactScores(options) if options.binary else ExactClassScores(options)
    if options.confidence is not None and options.average is not None and not options.binary:
        raise ValueError(
            "The interval of an averaged AUC needs each row's scores, which `bin_width` does not keep. "
            "Pass `average=None`, or drop one of the two."
        )
    binned = BinnedScores(options)
    check_state_size(binned.fields.size, f"`bin_width={options.bin_width}`")
    return binned


def ranking_of(batch: Batch, options: RankingOptions) -> Ranking:
    """Return the record of a whole input."""
    require_values(batch.preds, "Ranking")
    if options.bin_width is not None and options.confidence is None:
        binned = accumulator_for(options)
        return binned.summary(binned.of(batch))  # type: ignore[no-any-return]
    independent = options.confidence is None or (batch.cluster is None and batch.preds[:1, :1].numel() <= 1)
    if independent and (table := table_in_one_go(batch, options)) is not None:
        return summary.of_table(table, options)
    rows, diverged = _checked_rows(batch, options, "preds")
    unit_of_row = None if independent else _unit_of_row(batch)
    if not options.binary:
        return summary.of_class_rows(rows.apart_from(batch), options, diverged, unit_of_row)
    if unit_of_row is None:
        return summary.of_table(tabulate(rows), options, diverged)
    return summary.of_rows_in_units(rows, options, diverged, unit_of_row)


@np.errstate(all="ignore")
def auc_difference(a: Batch, b: Batch, options: RankingOptions) -> Difference:
    """Test AUC(a) − AUC(b) on the same rows."""
    assert options.confidence is not None
    require_values(a.preds, "Ranking")
    checked = [_checked_rows(batch, options, name) for batch, name in ((a, "preds_a"), (b, "preds_b"))]
    models = [Rows(*(tensor[None] if options.binary else tensor for tensor in rows)) for rows, _ in checked]
    if options.binary:
        tables = (tabulate(rows).mass.cpu().numpy() for rows, _ in checked)
        pairs = [summary.as_reals(formulas.count_pairs(summary.with_a_column(mass[:, None] * 1.0))) for mass in tables]
    else:
        pairs = [summary.as_reals(pairs_by_class(rows)[0]) for rows in models]
    aucs = formulas.shares(pairs[0])["auc"] - formulas.shares(pairs[1])["auc"]
    if any(diverged for _, diverged in checked):
        aucs = aucs * math.nan
    units = _unit_of_row(a)

    if options.binary or options.average is not None:
        average = options.average or "macro"
        difference = formulas.averaged(aucs, formulas.class_shares(pairs[0], average))
        moves: Iterable[WeightedMoves] = [summary.moves_of_average(models, pairs, average, units)]
    else:
        difference, moves = aucs, (_moves_of_class(models, pairs, index, units) for index in range(len(aucs)))
    errors, effective_units = zip(*((one.spread(0).se, one.effective_units()) for one in moves), strict=True)
    return tested(_tensor(difference), _tensor(errors), _tensor(effective_units), options.confidence)


def _moves_of_class(models: list[Rows], pairs: list[Pairs], index: int, units: NDArray[np.int64]) -> WeightedMoves:
    alone = slice(index, index + 1)
    own_rows = [Rows(rows.scores[alone], rows.marks[alone]) for rows in models]
    return summary.moves_of_average(
        own_rows, [Pairs._make(field[alone] for field in one) for one in pairs], "macro", units
    )


def has_hard_labels(batch: Batch, rules: Rules) -> bool:
    """Whether every label that counts is 0 or 1, or a class index."""
    if batch.coding.target_is_indices or not batch.target.is_floating_point():
        return True
    labels = (screen(block, rules).target for block in blocks(batch, block_limit(batch)))
    return all(((y == 0) | (y == 1)).all() for y in labels)


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))


def _checked_rows(batch: Batch, options: RankingOptions, preds_name: str) -> tuple[Rows, bool]:
    if not options.binary:
        check_number_of_scores(batch.size)
    rows, counts = (mark if options.binary else mark_whole_input)(batch, options)
    return rows, counts is not None and faults.report(counts, options.rules, hard_labels=True, preds_name=preds_name)


def _unit_of_row(batch: Batch) -> NDArray[np.int64]:
    """Return the unit of each of the batch's positions, in the order of its `Rows`."""
    units = np.arange(batch.rows) if batch.cluster is None else batch.cluster.cpu().numpy()
    positions = batch.preds[:1, :1].numel()
    return units if positions == 1 else units.repeat(positions)
