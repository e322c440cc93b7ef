"""Which calls a kernel may take. Each function has the arguments of a definition, and returns a `Request` or None."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.ranking.rows import Rows
from torch_pccc._statistics.ranking.table import Table

_WORK_OF_A_SORTED_ROW = 8
# On a GPU the formula is some 60 launches, which take as long as this many elements do on the CPU.
_WORK_OF_A_FORMULA = 2**19
_MOST_REPLAYED_CLASSES = 2**11
LEAST_FITTED_COLUMNS = 2**13


class Request(NamedTuple):
    """What a call would hand to a kernel, and its work, in elements of a plain sum."""

    arrays: Iterable[Any]
    work: int


def for_totals(statistic: Any, state: Tensor | None, batch: Batch) -> Request | None:
    """Only the CPU has a pass for ordered classes."""
    if type(statistic) is not AgreementStatistic or not _has_a_real_for_each_class(batch, statistic.rules):
        return None
    if statistic.options.costs is not None and not batch.preds.is_cpu:
        return None
    return Request((state, batch.preds, batch.target, batch.weight), batch.preds.numel())


def for_other_ways_to_totals(statistic: Any, batch: Batch) -> Request | None:
    """A loop that takes another way until there is a kernel must still earn one."""
    return for_totals(statistic, None, batch)


def for_headline(statistic: Any, totals: Tensor) -> Request | None:
    """With very many classes, the CPU's time goes to their arithmetic and not to the number of operations."""
    if type(statistic) is not AgreementStatistic or statistic.options.costs is not None:
        return None
    if not totals.is_cpu:
        return Request((totals,), _WORK_OF_A_FORMULA)
    return Request((totals,), 0) if statistic.classes <= _MOST_REPLAYED_CLASSES and totals.is_contiguous() else None


def for_forecasts(accumulator: Any, state: Tensor | None, batch: Batch) -> Request | None:
    """The pass fills one histogram."""
    if accumulator.options.problems > 1 or not _has_a_real_for_each_class(batch, accumulator.rules):
        return None
    work = batch.size + batch.target.numel() * 4 * _WORK_OF_A_SORTED_ROW
    return Request((state, batch.preds, batch.target, batch.weight), work)


def for_regression(column: Any, *_: Any) -> Request | None:
    """A stream's table is shorter than this, so its fits have the same last digits on every rank."""
    return Request((), column.size * _WORK_OF_A_SORTED_ROW) if column.size >= LEAST_FITTED_COLUMNS else None


def for_streamed_marks(batch: Batch, options: Any) -> Request | None:
    """`rows.mark_whole_input` says why streamed multiclass logits are left to the definition."""
    if options.binary:
        return for_binary_marks(batch, options)
    return None if options.rules.from_logits else for_class_marks(batch, options)


def for_binary_marks(batch: Batch, options: Any) -> Request | None:
    """The scores must be ranked as they are given."""
    fits = options.binary and options.bin_width is None and not batch.coding.preds_are_two_columns
    return _to_sort(batch) if fits else None


def for_class_marks(batch: Batch, options: Any) -> Request | None:
    """The scores must be multiclass and not binned."""
    fits = options.rules.task == "multiclass" and options.bin_width is None and batch.size
    return _to_sort(batch) if fits and _has_a_real_for_each_class(batch, options.rules) else None


def for_class_pairs(scores: Any, marks: Any, places: Any) -> Request:
    """These are NumPy arrays, which always fit."""
    return Request((), scores.size * _WORK_OF_A_SORTED_ROW)


def for_table(rows: Rows) -> Request:
    """Any rows fit."""
    return Request(rows, rows.scores.numel() * _WORK_OF_A_SORTED_ROW)


def for_merge(a: Table, b: Table) -> Request:
    """The kernel itself declines the tables that it cannot merge."""
    return Request((*a, *b), (len(a.scores) + len(b.scores)) * _WORK_OF_A_SORTED_ROW)


def for_pairs(mass: Any) -> Request | None:
    """The pass takes a single table, as a NumPy array."""
    return Request((), mass.size * _WORK_OF_A_SORTED_ROW) if isinstance(mass, np.ndarray) and mass.ndim == 2 else None


def for_text(text: bytes, ids: int) -> Request:
    """The kernel itself declines the ids that have no words."""
    return Request((), ids * _WORK_OF_A_SORTED_ROW)


def for_words(words: Any) -> Request:
    """This is a NumPy array, which always fits."""
    return Request((), words.size * _WORK_OF_A_SORTED_ROW)


def for_outcomes(batch: Batch, rules: Rules, clusters: int) -> Request:
    """Any batch that the definition takes fits."""
    return Request(batch[1:], batch.size * _WORK_OF_A_SORTED_ROW)


def without_adding(for_adding: Callable[..., Request | None]) -> Callable[..., Request | None]:
    """Return the request of a question about a kernel that adds. It counts as one call, and may compile the kernel."""

    def for_question(owner: Any, batch: Batch) -> Request | None:
        request = for_adding(owner, None, batch)
        return None if request is None else Request(request.arrays, 0)

    return for_question


def _to_sort(batch: Batch) -> Request:
    return Request((batch.preds, batch.target, batch.weight), batch.size * _WORK_OF_A_SORTED_ROW)


def _has_a_real_for_each_class(batch: Batch, rules: Rules) -> bool:
    """The labels must also be class indices exactly if the task is multiclass."""
    coding, multiclass = batch.coding, rules.task == "multiclass"
    return (
        batch.preds.is_floating_point() and not coding.preds_are_two_columns and coding.target_is_indices == multiclass
    )
