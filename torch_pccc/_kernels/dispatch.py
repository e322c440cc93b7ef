"""The one place that decides between a kernel and the definition.

A kernel runs only on real memory, outside transforms, and once enough work has gone by to be worth compiling it.
Whatever goes wrong in loading or compiling it, the definition does the job.
"""

import importlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from torch_pccc._inference import statistic_state
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import is_real_memory, needs_gradient, only_operations_count
from torch_pccc._state.shortcut import Replaceable
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.calibration import histogram_state
from torch_pccc._statistics.ranking import formulas, one_against_rest, rows, table

# Work is counted in elements of a plain sum, of which the definition does about 10⁹ a second. Counting work and not
# time makes a program switch at the same batch in every run.
WORK_BEFORE_COMPILING: float = 2**27
_WORK_OF_A_CALL, _WORK_OF_A_SORTED_ROW = 2**14, 8

Demand = tuple[Iterable[Any], int] | None
"""The arrays that a call would hand to a kernel and the work that it is, or None if no kernel fits."""


class Family:
    """The kernels of one module, which are loaded together."""

    def __init__(self, name: str) -> None:
        self.name, self.work, self.broken = f"torch_pccc._kernels.{name}", 0, False
        self._module: Any = None

    def run(self, kernel: str, work: int, arguments: tuple[Any, ...]) -> Any:
        """Return a kernel's result, or None. A kernel changes nothing unless it returns one."""
        self.work += work + _WORK_OF_A_CALL
        if self.broken or self.work < WORK_BEFORE_COMPILING:
            return None
        try:
            self._module = self._module or importlib.import_module(self.name)
            return getattr(self._module, kernel)(*arguments)
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                return None  # the definition works in smaller pieces, and the kernel may fit next time
            self.broken = True
            logging.getLogger("torch_pccc").info(
                "%s is unavailable, so PyTorch does its work.", self.name, exc_info=True
            )
            return None


FAMILIES = {
    name: Family(name) for name in ("cpu.agreement", "cpu.ranking", "cpu.calibration", "cuda.agreement", "cuda.replay")
}


def _offer(definition: Replaceable[Any, Any], demand: Callable[..., Demand], **families: str) -> None:
    """Give a definition the kernel of the same name in the family for each kind of device."""
    kernel = definition.definition.__name__

    def shortcut(*arguments: Any) -> Any:
        found = demand(*arguments)
        if found is None or only_operations_count():
            return None
        arrays, work = found
        kind = "cpu"
        for array in arrays:
            if isinstance(array, Tensor):
                if not is_real_memory(array) or needs_gradient(array):
                    return None
                kind = "cpu" if array.is_cpu else array.device.type
        return FAMILIES[families[kind]].run(kernel, work, arguments) if kind in families else None

    definition.shortcut = shortcut


def _is_plain_agreement(statistic: Any) -> bool:
    return type(statistic) is AgreementStatistic and statistic.options.costs is None


def _has_plain_coding(batch: Batch, rules: Rules) -> bool:
    """Whether there is a real prediction for each class, and class indices exactly if the task is multiclass."""
    coding, multiclass = batch.coding, rules.task == "multiclass"
    return (
        batch.preds.is_floating_point() and not coding.preds_are_two_columns and coding.target_is_indices == multiclass
    )


def _totals(statistic: Any, state: Tensor | None, batch: Batch) -> Demand:
    if type(statistic) is not AgreementStatistic or not _has_plain_coding(batch, statistic.rules):
        return None
    if statistic.options.costs is not None and not batch.preds.is_cpu:
        return None
    return (state, batch.preds, batch.target, batch.weight), batch.preds.numel()


def _headline(statistic: Any, totals: Tensor) -> Demand:
    # On a GPU the formula is some 60 launches, which take as long as this many elements do on the CPU.
    return ((totals,), 2**19) if not totals.is_cpu and _is_plain_agreement(statistic) else None


def _marking(batch: Batch, options: Any) -> Demand:
    if options.binary:
        return _marking_events(batch, options)
    return None if options.rules.from_logits else _marking_classes(batch, options)


def _marking_events(batch: Batch, options: Any) -> Demand:
    is_plain = options.binary and options.bin_width is None and not batch.coding.preds_are_two_columns
    return ((batch.preds, batch.target, batch.weight), batch.size * _WORK_OF_A_SORTED_ROW) if is_plain else None


def _marking_classes(batch: Batch, options: Any) -> Demand:
    is_plain = (
        options.rules.task == "multiclass" and options.bin_width is None and _has_plain_coding(batch, options.rules)
    )
    return (
        ((batch.preds, batch.target, batch.weight), batch.size * _WORK_OF_A_SORTED_ROW)
        if is_plain and batch.size
        else None
    )


def _pairing_classes(scores: Any, marks: Any, places: Any) -> Demand:
    return (), scores.size * _WORK_OF_A_SORTED_ROW


def _tabulating(unsorted: rows.Rows) -> Demand:
    return unsorted, unsorted.scores.numel() * _WORK_OF_A_SORTED_ROW


def _merging(a: table.Table, b: table.Table) -> Demand:
    return (*a, *b), (len(a.scores) + len(b.scores)) * _WORK_OF_A_SORTED_ROW


def _pairing(mass: Any) -> Demand:
    return ((), mass.size * _WORK_OF_A_SORTED_ROW) if isinstance(mass, np.ndarray) and mass.ndim == 2 else None


def _calibrating(state_kind: Any, state: Tensor | None, batch: Batch) -> Demand:
    if state_kind.options.problems > 1 or not _has_plain_coding(batch, state_kind.rules):
        return None
    work = batch.size + batch.target.numel() * 4 * _WORK_OF_A_SORTED_ROW
    return (state, batch.preds, batch.target, batch.weight), work


def _asking(demand: Callable[..., Demand]) -> Callable[..., Demand]:
    """Return the demand of asking about a kernel, which is that of adding but has no state and does no work."""
    return lambda owner, batch: (found := demand(owner, None, batch)) and (found[0], 0)


def offer_kernels() -> None:
    """Give each replaceable definition its kernels. This is the whole list."""
    _offer(statistic_state.add_totals, _totals, cpu="cpu.agreement", cuda="cuda.agreement")
    _offer(statistic_state.totals_adder, _asking(_totals), cpu="cpu.agreement")
    _offer(statistic_state.has_kernel, _asking(_totals), cpu="cpu.agreement", cuda="cuda.agreement")
    _offer(statistic_state.headline_of, _headline, cuda="cuda.replay")
    _offer(histogram_state.add_batch, _calibrating, cpu="cpu.calibration")
    _offer(histogram_state.forecasts_adder, _asking(_calibrating), cpu="cpu.calibration")
    _offer(rows.mark, _marking, cpu="cpu.ranking")
    _offer(rows.mark_whole_input, _marking_classes, cpu="cpu.ranking")
    _offer(one_against_rest.pairs_between_events, _pairing_classes, cpu="cpu.ranking")
    _offer(table.table_in_one_go, _marking_events, cpu="cpu.ranking")
    _offer(table.tabulate, _tabulating, cpu="cpu.ranking")
    _offer(table.merged, _merging, cpu="cpu.ranking")
    _offer(formulas.count_pairs, _pairing, cpu="cpu.ranking")
