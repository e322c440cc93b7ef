"""The exact state of a binary problem: tables of distinct scores, and rows that have not been sorted into them.

No tensor in it is ever written to, so states may share them. Rows wait until they have doubled, and are tabulated only
if the table is the smaller form. That keeps the total work at O(n log n).
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._state.accumulator import Accumulator, checksums, state_name
from torch_pccc._statistics.ranking import summary
from torch_pccc._statistics.ranking.options import RankingOptions
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc._statistics.ranking.rows import Rows, concatenated, mark
from torch_pccc._statistics.ranking.table import (
    Table,
    collapsed,
    column_for_each,
    merged_all,
    on_one_scale,
    table_in_one_go,
    tabulate,
)

# Bytes of rows that may always wait. Tabulating on an accelerator reads a size back, so it is rarer there.
CPU_WAITING, DEVICE_WAITING = 2**19, 2**23
MOST_PIECES = 64
_KINDS = {"real": True, "integer": False}


class Scores(NamedTuple):
    """The state of the exact ranking statistics."""

    faults: Tensor
    tables: tuple[Table, ...] = ()
    rows: tuple[Rows, ...] = ()
    fresh_bytes: int = 0  # added since the last look at whether to tabulate
    settled_bytes: int = 0  # held after that look


class RowAccumulator(Accumulator[Scores, Ranking]):
    """What the exact states of one problem and of several classes share."""

    def __init__(self, options: RankingOptions) -> None:
        self.options, self.rules, self.confidence = options, options.rules, options.confidence
        self.name = state_name("scores", **options.name_parts)

    def check(self, batch: Batch) -> None:
        self.options.check_streamed(batch)

    def empty(self, device: torch.device) -> Scores:
        return Scores(torch.zeros(len(faults.NAMES), dtype=torch.float64, device=device))

    def add(self, state: Scores, batch: Batch) -> Scores:
        if not batch.size:
            return state
        rows, counts = mark(batch, self.options)
        rows = rows.apart_from(batch)
        state = state if counts is None else self.add_faults(state, counts)
        return self.tidied(state._replace(rows=(*state.rows, rows), fresh_bytes=state.fresh_bytes + rows.nbytes))

    def merge(self, state: Scores, other: Scores) -> Scores:
        smaller, larger = sorted((state.settled_bytes, other.settled_bytes))
        fresh = state.fresh_bytes + other.fresh_bytes + smaller
        return self.tidied(
            Scores(state.faults + other.faults, state.tables + other.tables, state.rows + other.rows, fresh, larger)
        )

    def tidied(self, state: Scores) -> Scores:
        """Keep the chunks few, by joining the small ones."""
        if len(state.rows) < MOST_PIECES:
            return state
        large = 2 * sum(rows.nbytes for rows in state.rows) / MOST_PIECES
        small = _joined(rows for rows in state.rows if rows.nbytes <= large)
        return state._replace(rows=(*(rows for rows in state.rows if rows.nbytes > large), *small))

    def add_faults(self, state: Scores, counts: Tensor) -> Scores:
        return state._replace(faults=state.faults + counts)

    def copy(self, state: Scores, device: torch.device) -> Scores:
        if state.faults.device == device:
            return state
        return self.from_tensors([tensor.to(device) for tensor in self.to_tensors(state)])

    def to_tensors(self, state: Scores) -> list[Tensor]:
        tables = (tensor for table in state.tables for tensor in (table.scores, *table.sums))
        return [state.faults, *tables, *(tensor for rows in state.rows for tensor in rows)]

    def from_tensors(self, tensors: Any) -> Scores:
        counts, *rest = tensors
        tables, rows = [], []
        while rest:
            # The marks of rows are shaped like their scores, whereas each sum of a table has one axis more.
            sums = next((i for i, tensor in enumerate(rest[1:]) if tensor.ndim == rest[0].ndim), len(rest) - 1)
            if sums:
                tables.append(Table(*rest[: 1 + sums]))
            else:
                rows.append(Rows(*rest[:2]))
            rest = rest[1 + max(1, sums) :]
        fresh, settled = (sum(chunk.nbytes for chunk in chunks) for chunks in (rows, tables))
        return Scores(counts, tuple(tables), tuple(rows), fresh, settled)

    def details(self, state: Scores) -> dict[str, Tensor]:
        if self.confidence is None:
            return {}
        record = self.record(state, diverged=bool(state.faults.any()))
        return {name: getattr(record, name).to(state.faults.device) for name in summary.LOGGED_LIMITS}

    def summary(self, state: Scores) -> Ranking:
        return self.record(state, faults.report(state.faults, self.rules, hard_labels=True))

    @abstractmethod
    def record(self, state: Scores, diverged: bool) -> Ranking:
        """Return the record of a state whose faults have been dealt with."""


class ExactScores(RowAccumulator):
    """One binary problem. Memory follows the number of distinct scores."""

    def tidied(self, state: Scores) -> Scores:
        always_waiting = CPU_WAITING if state.faults.is_cpu else DEVICE_WAITING
        if state.fresh_bytes <= max(always_waiting, state.settled_bytes) and len(state.tables) < MOST_PIECES // 4:
            return super().tidied(state)
        joined = _joined(state.rows)
        repetitive = [_is_smaller_as_table(rows) for rows in joined]
        tables = _tables(state.tables, [rows for rows, shrinks in zip(joined, repetitive, strict=True) if shrinks])
        waiting = tuple(rows for rows, shrinks in zip(joined, repetitive, strict=True) if not shrinks)
        return Scores(
            state.faults,
            tables,
            waiting,
            0,
            sum(table.nbytes for table in tables) + sum(rows.nbytes for rows in waiting),
        )

    def compact(self, state: Scores) -> Scores:
        tables = _tables(state.tables, _joined(state.rows))
        return Scores(state.faults, tables, (), 0, sum(table.nbytes for table in tables))

    def to_fields(self, state: Scores) -> dict[str, Tensor]:
        fields = {"faults": state.faults}
        for table in self.compact(state).tables:
            real = table.scores.is_floating_point()
            named = table._replace(scores=table.scores.double() if real else table.scores)._asdict()
            kind = "real" if real else "integer"
            fields |= {f"{kind}_{name}": tensor for name, tensor in named.items() if tensor is not None}
        return fields

    def from_fields(self, fields: Mapping[str, Tensor]) -> Scores:
        names = (f"{kind}_{name}" for kind in _KINDS for name in Table._fields)
        return self.from_tensors([fields["faults"], *(fields[name] for name in names if name in fields)])

    def signature(self, state: Scores) -> NDArray[np.float64]:
        total = np.zeros((2, 3))
        for table in self.compact(state).tables:
            stride = len(table.scores) // 1024 + 1
            columns = [tensor[..., ::stride].double().cpu().numpy().ravel() for tensor in (table.scores, table.mass)]
            lengths = np.cumsum([len(column) for column in columns])
            if lengths[0]:
                total += checksums(np.concatenate([*columns, table.mass.sum(1).tolist()]), [0, *lengths])
        return total

    def headline_of_batch(self, batch: Batch) -> dict[str, Tensor] | None:
        table = table_in_one_go(batch, self.options)
        return None if table is None else summary.step_values(table, None, self.options)

    def headline(self, state: Scores) -> dict[str, Tensor]:
        if len(state.rows) == 1 and not state.tables and not state.faults.is_cpu:
            return summary.step_values(collapsed(column_for_each(state.rows[0])), state.faults, self.options)
        return summary.step_values(self._table(state), state.faults, self.options)

    def record(self, state: Scores, diverged: bool) -> Ranking:
        return summary.of_table(self._table(state), self.options, diverged)

    def _table(self, state: Scores) -> Table:
        tables = _tables(state.tables, _joined(state.rows))
        if not tables:
            return Table(state.faults[:0], state.faults.new_zeros(2, 0, dtype=torch.int64))
        return tables[0] if len(tables) == 1 else on_one_scale(*tables)


def _joined(chunks: Iterable[Rows]) -> list[Rows]:
    """Concatenate the rows of each type."""
    alike: dict[tuple[torch.dtype, torch.dtype], list[Rows]] = {}
    for rows in chunks:
        alike.setdefault((rows.scores.dtype, rows.marks.dtype), []).append(rows)
    return [concatenated(same) for same in alike.values()]


def _tables(tables: Sequence[Table], chunks: Sequence[Rows]) -> tuple[Table, ...]:
    """Return one table of real scores and one of integers, where there are any. Neither type holds the other."""
    every = [*tables, *map(tabulate, chunks)]
    if len(every) == 1:
        return (every[0],)
    kinds = ([table for table in every if table.scores.is_floating_point() == real] for real in _KINDS.values())
    return tuple(merged_all(kind) for kind in kinds if kind)


def _is_smaller_as_table(rows: Rows) -> bool:
    """Whether scores repeat enough for that: a column takes about four times the memory of a row."""
    scores: Any = np.sort(rows.scores.numpy()) if rows.scores.is_cpu else rows.scores.sort().values
    return bool(4 * (scores[1:] != scores[:-1]).sum() < len(scores))
