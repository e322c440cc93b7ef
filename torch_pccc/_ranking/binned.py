"""The state of fixed size: the fault counts, then a mass for unweighted rows and one for weighted rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pccc._accumulator import Additive, state_name
from torch_pccc._blocks import blocks
from torch_pccc._faults import FAULTS
from torch_pccc._inputs import Batch
from torch_pccc._ranking import rows, summary
from torch_pccc._ranking.options import RankingOptions
from torch_pccc._ranking.record import Ranking
from torch_pccc._ranking.table import Table, as_weighted, mass_of, trimmed


@dataclass(frozen=True, repr=False)
class BinnedScores(RankingOptions, Additive[Ranking]):
    """A probability p goes to bin floor(p / `bin_width`), and is known by that bin's lower edge."""

    bin_width: float

    @property
    def name(self) -> str:
        independent = self.confidence is not None
        return state_name("bins", width=self.bin_width, ignore=self.ignore_index, independent=independent)

    @property
    def length(self) -> int:
        return FAULTS + 8 * (math.floor(1 / self.bin_width) + 1)

    def _masses(self, state: Tensor) -> tuple[Tensor, Tensor]:
        both = state[FAULTS:].view(8, -1)
        return both[:2], both[2:]

    def add(self, state: Tensor, batch: Batch, serial: int = 0) -> Tensor:
        total = self._masses(state)[batch.weight is not None]
        for block in blocks(batch):
            scores, marks, faults = rows.rows_of(block, self.ignore_index, probabilities=True)
            # CUDA would multiply by the reciprocal of a Python number, and round some scores to another bin.
            bins = (scores.double().nan_to_num().clamp_(0, 1) / state.new_full((), self.bin_width)).long()
            total.scatter_add_(1, bins.expand(len(total), -1), mass_of(marks).double())
            if faults is not None:
                state[:FAULTS] += faults
        return state

    def _table(self, state: Tensor, weighted: bool) -> Table:
        plain, with_weights = self._masses(state)
        edges = torch.arange(plain.shape[1], dtype=torch.float64, device=state.device) * self.bin_width
        return Table(edges, with_weights + as_weighted(plain) if weighted else plain.long())

    def values(self, state: Tensor) -> dict[str, Tensor]:
        return summary.step_values(self._table(state, weighted=True), state[:FAULTS])

    def summary(self, state: Tensor) -> Ranking:
        diverged = rows.report(state[:FAULTS], self.ignore_index, probabilities=True)
        table = self._table(state, weighted=bool(self._masses(state)[1].any()))
        return summary.summarise(trimmed(table), diverged, self.confidence, self.bin_width)
