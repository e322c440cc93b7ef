"""The state of fixed size. A probability p goes to bin floor(p / `bin_width`), and is known by its lower edge."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._state.accumulator import Additive, state_name, with_faults, writable
from torch_pccc._state.scatter import add_by_index
from torch_pccc._statistics.ranking import summary
from torch_pccc._statistics.ranking.exact import ExactScores, RowAccumulator
from torch_pccc._statistics.ranking.exact_classes import ExactClassScores
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc._statistics.ranking.rows import mark
from torch_pccc._statistics.ranking.table import Table

# Rows without weights are counted apart, so that a metric which never saw a weight reports whole numbers of pairs.
_WEIGHTED = ("counts", "weights", "squared_weights")


class BinnedScores(Additive[Ranking]):
    """Each class has a table with a column for every bin."""

    def __init__(self, options: RankingOptions) -> None:
        assert options.bin_width is not None
        self.options, self.rules, self.confidence = options, options.rules, options.confidence
        self.name = state_name("bins", width=options.bin_width, **options.name_parts)
        self._bins = math.floor(1 / options.bin_width) + 1
        shape = (self.rules.classes or 1, 2, self._bins)
        positions = {} if options.binary else {"positions": ()}
        self.fields = with_faults(dict.fromkeys(("unweighted_counts", *_WEIGHTED), shape) | positions)

    @cached_property
    def for_headline(self) -> RowAccumulator:
        """A batch touches few of the bins, so it is quicker to sort its own."""
        return (ExactScores if self.options.binary else ExactClassScores)(self.options)

    def check(self, batch: Batch) -> None:
        self.options.check_streamed(batch)

    def add(self, state: Tensor, batch: Batch) -> Tensor:
        state = writable(state)
        sums, spans = self.fields.view(state), self.fields.spans
        for block in blocks(batch, block_limit(batch)):
            (bins, marks), counts = mark(block, self.options)
            cells = bins.add(marks > 0, alpha=self._bins)
            if not self.options.binary:
                cells = cells + torch.arange(len(bins), device=bins.device)[:, None] * (2 * self._bins)
                sums.positions += marks.any(0).sum()
            marks = marks.reshape(1, -1)
            if block.weight is None:
                add_by_index(sums.unweighted_counts.view(1, -1), cells.reshape(-1), marks.abs().double())
            else:
                table = state[spans[_WEIGHTED[0]].start : spans[_WEIGHTED[-1]].stop].view(len(_WEIGHTED), -1)
                add_by_index(table, cells.reshape(-1), torch.cat([marks != 0, marks.abs(), marks * marks]))
            if counts is not None:
                sums.faults += counts
        return state

    def headline(self, state: Tensor) -> dict[str, Tensor]:
        return summary.step_values(self._tables(state, weighted=True), self.fields.view(state).faults, self.options)

    def details(self, state: Tensor) -> dict[str, Tensor]:
        if self.confidence is None:
            return {}
        record = self._record(state, diverged=bool(self.fields.view(state).faults.any()))
        return {name: getattr(record, name).to(state.device) for name in summary.LOGGED_LIMITS}

    def summary(self, state: Tensor) -> Ranking:
        return self._record(state, faults.report(self.fields.view(state).faults, self.rules, hard_labels=True))

    def _record(self, state: Tensor, diverged: bool) -> Ranking:
        state = state.to("cpu", copy=True)
        sums = self.fields.view(state)
        tables = self._tables(state, weighted=bool(sums.counts.any()))
        if self.options.binary:
            return summary.of_table(tables.without_empty_columns(), self.options, diverged)
        return summary.of_class_tables(tables, int(sums.positions), self.options, diverged)

    def _tables(self, state: Tensor, weighted: bool) -> Table:
        sums = self.fields.view(state)
        counts, *weights = (getattr(sums, name) + sums.unweighted_counts for name in _WEIGHTED[: 3 if weighted else 1])
        by_class = (
            tensor[0] if self.options.binary else tensor.transpose(0, 1) for tensor in (counts.long(), *weights)
        )
        return Table(torch.arange(self._bins, device=state.device), *by_class)
