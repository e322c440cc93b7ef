"""The one place that decides between a kernel and the definition.

A kernel runs only on real memory, outside transforms, and once enough work has gone by to be worth compiling it.
Whatever goes wrong in loading or compiling it, the definition does the job.
"""

import importlib
import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_pccc._inference import statistic_state
from torch_pccc._input import ids, text_words
from torch_pccc._input.tracing import is_real_memory, needs_gradient, only_operations_count
from torch_pccc._kernels import requests
from torch_pccc._shortcut import Replaceable
from torch_pccc._statistics.agreement.tricks import two_outcomes
from torch_pccc._statistics.calibration import histogram_state, logistic
from torch_pccc._statistics.calibration.formulas import isotonic_blocks
from torch_pccc._statistics.ranking import formulas, one_against_rest, rows, table

# Work is counted in elements of a plain sum, of which the definition does about 10⁹ a second. Counting work and not
# time makes a program switch at the same batch in every run.
WORK_BEFORE_COMPILING: float = 2**27
_WORK_OF_A_CALL = 2**14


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
    name: Family(name)
    for name in (
        "cpu.agreement",
        "cpu.ranking",
        "cpu.calibration",
        "cpu.replay",
        "cpu.clusters",
        "cuda.agreement",
        "cuda.replay",
    )
}


def _offer(
    definition: Replaceable[Any, Any], request_for: Callable[..., requests.Request | None], **families: str
) -> None:
    """Give a definition the kernel of the same name in the family for each kind of device."""
    kernel = definition.definition.__name__

    def shortcut(*arguments: Any) -> Any:
        request = request_for(*arguments)
        if request is None or only_operations_count():
            return None
        arrays, work = request
        kind = "cpu"
        for array in arrays:
            if isinstance(array, Tensor):
                if not is_real_memory(array) or needs_gradient(array):
                    return None
                kind = "cpu" if array.is_cpu else array.device.type
        return FAMILIES[families[kind]].run(kernel, work, arguments) if kind in families else None

    definition.shortcut = shortcut


def offer_kernels() -> None:
    """Give each replaceable definition its kernels. This is the whole list."""
    _offer(statistic_state.add_totals, requests.for_totals, cpu="cpu.agreement", cuda="cuda.agreement")
    _offer(statistic_state.totals_adder, requests.without_adding(requests.for_totals), cpu="cpu.agreement")
    _offer(statistic_state.has_kernel, requests.for_other_ways_to_totals, cpu="cpu.agreement", cuda="cuda.agreement")
    _offer(statistic_state.headline_of, requests.for_headline, cpu="cpu.replay", cuda="cuda.replay")
    _offer(histogram_state.add_batch, requests.for_forecasts, cpu="cpu.calibration")
    _offer(histogram_state.forecasts_adder, requests.without_adding(requests.for_forecasts), cpu="cpu.calibration")
    _offer(logistic.score_and_information, requests.for_regression, cpu="cpu.calibration")
    _offer(isotonic_blocks, requests.for_regression, cpu="cpu.calibration")
    _offer(rows.mark, requests.for_streamed_marks, cpu="cpu.ranking")
    _offer(rows.mark_whole_input, requests.for_class_marks, cpu="cpu.ranking")
    _offer(one_against_rest.pairs_between_events, requests.for_class_pairs, cpu="cpu.ranking")
    _offer(table.table_in_one_go, requests.for_binary_marks, cpu="cpu.ranking")
    _offer(table.tabulate, requests.for_table, cpu="cpu.ranking")
    _offer(table.merged, requests.for_merge, cpu="cpu.ranking")
    _offer(text_words.of_separated, requests.for_text, cpu="cpu.clusters")
    _offer(ids.of_scattered_words, requests.for_words, cpu="cpu.clusters")
    _offer(two_outcomes.sums_by_outcome, requests.for_outcomes, cpu="cpu.clusters")
    _offer(formulas.count_pairs, requests.for_pairs, cpu="cpu.ranking")
