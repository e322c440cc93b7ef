"""What a metric remembers of the form of its last input, so that the next of that form goes straight to the sums."""

from typing import Any

from torch_pccc._input.familiar import Familiar
from torch_pccc._state.accumulator import Accumulator, Adder
from torch_pccc._state.backlog import Shelf, Tensors

# A shelf is made for a form that has waited this often.
_WAITS_BEFORE_A_SHELF = 8
_RAREST_LOOK = 32


class Routine:
    """A familiar form, and the way in which batches of it are added: by a kernel, through the backlog, or at once."""

    def __init__(self, familiar: Familiar, waits: bool) -> None:
        self.familiar = familiar
        self.is_new = True  # until the form comes again; a loop whose shapes vary should pay for no planning
        self.waits = waits
        self.adder: Adder | None = None
        self.should_look_for_kernel = True
        self._shelf: Shelf | None = None
        self._times_waited = self._times_without = 0

    def look_for_kernel(self, accumulator: Accumulator[Any, Any], tensors: Tensors) -> None:
        """Take the accumulator's adder for this form, if it has one by now."""
        self.should_look_for_kernel = self.is_new = False
        if self.familiar.is_read_in_place:
            self.adder = accumulator.adder_for(self.familiar.batch(*tensors).detached())
        if self.adder is not None:
            self._shelf = None

    def note_work_without_kernel(self) -> None:
        """Such work may have made a kernel worth loading. Asking costs a tenth of a small sum, so it gets rarer."""
        self._times_without += 1
        self.should_look_for_kernel = self._times_without.bit_count() == 1 or not self._times_without % _RAREST_LOOK

    def shelf_for(self, tensors: Tensors) -> Shelf | None:
        """Return where an input that is about to wait should be kept, if this form has earned a place of its own."""
        if self._shelf is None and self.familiar.is_cpu:
            self._times_waited += 1
            if self._times_waited >= _WAITS_BEFORE_A_SHELF:
                self._shelf = Shelf(self.familiar, tensors)
        return self._shelf
