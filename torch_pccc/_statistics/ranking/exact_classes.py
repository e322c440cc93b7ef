"""The exact state of each class against the rest: every row's scores, which is smaller than a table for each class."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.tracing import only_operations_count
from torch_pccc._statistics.ranking import summary
from torch_pccc._statistics.ranking.exact import RowAccumulator, Scores
from torch_pccc._statistics.ranking.one_against_rest import pairs_by_class
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc._statistics.ranking.rows import Rows, concatenated
from torch_pccc._statistics.ranking.table import collapsed, column_for_each

MOST_SCORES = 2**28


def check_number_of_scores(scores: int) -> None:
    """Refuse more than is kept exactly."""
    if scores > MOST_SCORES:
        raise ValueError(
            f"Exact ranking of several classes keeps every score, and takes at most {MOST_SCORES:,} (rows times "
            f"classes); this would make {scores:,}. Pass `bin_width`, such as 0.001, for a state of fixed size."
        )


class ExactClassScores(RowAccumulator):
    """Multiclass or multilabel scores. Memory follows the rows times the classes."""

    def check_total(self, elements: int) -> None:
        check_number_of_scores(elements)

    def tidied(self, state: Scores) -> Scores:
        check_number_of_scores(sum(rows.scores.numel() for rows in state.rows))
        return super().tidied(state)

    def compact(self, state: Scores) -> Scores:
        return state._replace(rows=(self._rows(state),))

    def to_fields(self, state: Scores) -> dict[str, Tensor]:
        scores, marks = rows = self._rows(state)
        return {"faults": state.faults, "scores": scores.double(), "marks": marks if rows.weighted else marks.long()}

    def from_fields(self, fields: Mapping[str, Tensor]) -> Scores:
        marks = fields["marks"]
        return self.from_tensors(
            [fields["faults"], fields["scores"], marks if marks.is_floating_point() else marks.char()]
        )

    def signature(self, state: Scores) -> NDArray[np.float64]:
        scores, marks = (tensor[:8].double() for tensor in self._rows(state))
        bounded = scores.nan_to_num().atan()
        terms = torch.stack([marks, marks * bounded, marks.abs() * bounded**2])
        return torch.stack([terms.sum(2), terms.abs().sum(2)]).flatten(1).cpu().numpy()

    def headline(self, state: Scores) -> dict[str, Tensor]:
        if state.faults.is_cpu and not only_operations_count():
            return summary.step_values_of_pairs(pairs_by_class(self._rows(state))[0], state.faults, self.options)
        return summary.step_values(collapsed(column_for_each(self._rows(state))), state.faults, self.options)

    @np.errstate(all="ignore")  # weights that overflow are refused below
    def checked_headline(self, state: Scores) -> tuple[dict[str, Tensor], int]:
        diverged = faults.report(state.faults, self.rules, hard_labels=True)
        rows = Rows(*(tensor.cpu() for tensor in self._rows(state)))
        pairs, _ = pairs_by_class(rows)
        count, squares = summary.count_and_squares(rows, pairs, self.options)
        if count and not diverged:
            faults.check_weight_scale(float(squares.max()))
        return summary.step_values_of_pairs(pairs, state.faults.cpu() if diverged else None, self.options), count

    def record(self, state: Scores, diverged: bool) -> Ranking:
        return summary.of_class_rows(self._rows(state), self.options, diverged)

    def _rows(self, state: Scores) -> Rows:
        if state.rows:
            return concatenated(state.rows)
        none = state.faults.new_empty(self.rules.classes or 0, 0)
        return Rows(none, none.char())
