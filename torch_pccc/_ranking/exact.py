"""The exact state: the fault counts, then the scores and mass of each part, in one flat list.

Tensors in the list are never written to, so states may share them. New rows wait unsorted until they
take as much memory as the table, which keeps the total work at O(n log n).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pccc._accumulator import Accumulator, state_name
from torch_pccc._arrays import Data
from torch_pccc._faults import FAULTS
from torch_pccc._inputs import Batch
from torch_pccc._ranking import rows, summary
from torch_pccc._ranking.options import RankingOptions
from torch_pccc._ranking.record import Ranking
from torch_pccc._ranking.table import Part, Table, joined, mass_of, of_rows, on_one_scale, padded, tabulate

# Bytes of unsorted rows that may always wait. Compacting on an accelerator reads a size back, so it is rarer.
CPU_BACKLOG, DEVICE_BACKLOG = 2**19, 2**23
MOST_PARTS = 64


@dataclass(frozen=True, repr=False)
class ExactScores(RankingOptions, Accumulator[list[Tensor], Ranking]):
    """Memory follows the number of distinct scores."""

    @property
    def name(self) -> str:
        return state_name("scores", ignore=self.ignore_index, independent=self.confidence is not None)

    def empty(self, device: torch.device) -> list[Tensor]:
        return [torch.zeros(FAULTS, dtype=torch.float64, device=device)]

    def tally(self, state: list[Tensor]) -> Tensor:
        return state[0]

    def add_directly(self, state: list[Tensor], preds: Data, target: Data, sample_weight: Data | None) -> bool:
        found = rows.fused_rows(preds, target, self.ignore_index) if sample_weight is None and state[0].is_cpu else None
        if found is not None:
            state[:] = _with_rows(state, found)
        return found is not None

    def add(self, state: list[Tensor], batch: Batch, serial: int = 0) -> list[Tensor]:
        return _with_rows(state, rows.rows_of(batch, self.ignore_index))

    def merge(self, state: list[Tensor], other: list[Tensor]) -> list[Tensor]:
        added = sum(tensor.nbytes for tensor in min(state, other, key=len)[1:])
        return [state[0] + other[0], *_tidied([*other[1:], *state[1:]], added)]

    def pack(self, state: list[Tensor]) -> Tensor:
        """Return int64 words: the faults, then for each table its kind, rows and columns, scores and mass."""
        words = [state[0].long()]
        for scores, mass in _tables(_parts(state[1:])):
            real = scores.is_floating_point()
            header = words[0].new_tensor([real, *mass.shape])
            words += [header, (scores.double() if real else scores).view(torch.int64), mass.flatten().view(torch.int64)]
        return torch.cat(words)

    def unpack(self, packed: Tensor) -> list[Tensor]:
        state, rest = [packed[:FAULTS].double()], packed[FAULTS:]
        while len(rest):
            real, height, width = rest[:3].tolist()
            _, scores, mass, rest = rest.split([3, width, height * width, len(rest) - 3 - (1 + height) * width])
            mass = mass.view(torch.int64 if height == 2 else torch.float64).view(height, width)
            state += [scores.view(torch.float64 if real else torch.int64), mass]
        return state

    def values(self, state: list[Tensor]) -> dict[str, Tensor]:
        lone_batch = len(state) == 3 and state[2].ndim == 1 and not state[0].is_cpu
        return summary.step_values(padded(Part(*state[1:])) if lone_batch else table_of(state), state[0])

    def summary(self, state: list[Tensor]) -> Ranking:
        diverged = rows.report(state[0], self.ignore_index, probabilities=False)
        return summary.summarise(table_of(state), diverged, self.confidence)

    def summary_of(self, preds: Data, target: Data, sample_weight: Data | None) -> Ranking:
        found = rows.fused_rows(preds, target, self.ignore_index) if sample_weight is None else None
        if found is None:
            return super().summary_of(preds, target, sample_weight)
        return summary.summarise(of_rows(Part(found.scores, found.marks)), False, self.confidence)


def table_of(state: list[Tensor]) -> Table:
    """Return the one table of a state."""
    tables = _tables(_parts(state[1:]))
    if not tables:
        return Table(state[0][:0], mass_of(state[0][:0].long()))
    return tables[0] if len(tables) == 1 else on_one_scale(*tables)


def _with_rows(state: list[Tensor], new: rows.Rows) -> list[Tensor]:
    scores, marks, faults = new
    if not marks.numel():
        return state
    tensors = _tidied([*state[1:], scores, marks], scores.nbytes + marks.nbytes)
    for index in range(0, len(tensors), 2):
        if tensors[index] is scores:  # the caller may reuse its buffer
            tensors[index] = scores.clone()
    return [state[0] if faults is None else state[0] + faults, *tensors]


def _parts(tensors: list[Tensor]) -> list[Part]:
    return list(map(Part, tensors[::2], tensors[1::2]))


def _tables(parts: list[Part]) -> list[Table]:
    """Tabulate real and integer scores apart, since neither type holds all values of the other."""
    kinds = ([part for part in parts if part.scores.is_floating_point() == real] for real in (True, False))
    return [tabulate(kind) for kind in kinds if kind]


def _tidied(tensors: list[Tensor], added: int) -> list[Tensor]:
    """Compact the parts if `added` bytes may have made it due, and keep them few."""
    backlog = CPU_BACKLOG if not tensors or tensors[0].is_cpu else DEVICE_BACKLOG
    if len(tensors) < 2 * MOST_PARTS and added * MOST_PARTS < backlog:
        return tensors
    parts = _parts(tensors)
    sizes = [part.scores.nbytes + part.mass.nbytes for part in parts]
    settled = max((size for part, size in zip(parts, sizes, strict=True) if part.mass.ndim == 2), default=0)
    limit = max(backlog, settled)
    if sum(sizes) - settled > limit or sum(part.mass.ndim == 2 for part in parts) > MOST_PARTS // 4:
        parts = _tables(parts)
    elif len(parts) >= MOST_PARTS:
        large = [size * MOST_PARTS > 2 * limit for size in sizes]
        small = [part for part, is_large in zip(parts, large, strict=True) if not is_large]
        parts = [part for part, is_large in zip(parts, large, strict=True) if is_large] + joined(small)
    return [tensor for part in parts for tensor in part]
