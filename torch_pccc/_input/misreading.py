"""Input that is valid as the options describe it, but plainly means something else.

One batch can look that way by chance, so a stream refuses only if no batch has shown otherwise.
"""

from typing import Any

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import has_values

_SUM_SLACK = 0.01
# Fewer rows than this can be two complementary pixels by chance.
_LEAST_ONE_HOT_ROWS = 4
# Elements of a batch that are looked at on an accelerator.
_GLANCE = 2**16


class Suspicion:
    """Whether every batch so far has looked like the same mistake."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.cleared = rules.task == "multilabel" or (rules.task == "multiclass" and not rules.from_logits)
        self._fault = ""
        self._batches = self._rows = 0
        # Copies of some vectors from an accelerator. Judging them takes ten launches, so it is done once for all.
        self._glances: tuple[Tensor, ...] = ()

    def watch(self, batch: Batch) -> None:
        """Take a batch as evidence. On the CPU the first row of real input settles the matter."""
        if self.cleared or not batch.size:
            return
        self._fault = self._fault_that_fits(batch)
        self._batches, self._rows = self._batches + 1, self._rows + batch.rows
        if not self._fault:
            self.cleared = True
        elif batch.preds.is_cpu and has_values(batch.preds):
            self.cleared = self._shows_logits(batch.preds) or not all(
                _are_probability_vectors(vectors)
                for block in blocks(batch, block_limit(batch))
                for vectors in self._suspected_vectors(block)
            )
        elif _is_glanced_at(self._batches):
            self._glances += tuple(map(_copied_as_rows, self._suspected_vectors(next(blocks(batch, _GLANCE)))))

    def read_back(self) -> None:
        """Let the first glance settle the matter if it can. This waits for the device, and spares many launches."""
        if self._glances and not self.cleared and has_values(self._glances[0]):
            self.cleared = self._shows_logits(self._glances[0])

    def passes_over(self, rows: int) -> bool:
        """Count a batch on an accelerator in place of `watch`, unless it is one of those that are glanced at."""
        if not self._glances or _is_glanced_at(self._batches + 1):
            return False
        self._batches, self._rows = self._batches + 1, self._rows + rows
        return True

    def faults(self, device: torch.device) -> Tensor | None:
        """Return the fault counts, or None if the input is known to be sound."""
        if self.cleared or not self._fault or (self._fault == "one_hot_columns" and self._rows < _LEAST_ONE_HOT_ROWS):
            return None
        counts = faults.one(self._fault, device)
        if not self._glances:
            return counts
        return counts * _are_probability_vectors(torch.cat([glance.to(device) for glance in self._glances]))

    def _fault_that_fits(self, batch: Batch) -> str:
        if self._rules.task == "multiclass" or batch.coding.preds_are_two_columns:
            return "probabilities_as_logits" if self._rules.from_logits else ""
        return "one_hot_columns" if batch.preds.shape[2:] == (2,) else ""

    def _shows_logits(self, preds: Tensor) -> bool:
        first_position: tuple[Any, ...] = (0, slice(None, 16), *[0] * (preds.ndim - 2))
        return self._fault == "probabilities_as_logits" and not all(
            0 <= x <= 1.001 for x in preds[first_position].tolist()
        )

    def _suspected_vectors(self, block: Batch) -> list[Tensor]:
        """Return what would be probability vectors along axis 1, if the input had the mistake."""
        if self._fault == "probabilities_as_logits":
            return [block.preds]
        scores = self._rules.from_logits or self._rules.any_scores
        return [columns[:, 0] for columns in ([block.target] if scores else [block.target, block.preds])]


def _is_glanced_at(batch_number: int) -> bool:
    """The second batch and the powers of four make a few glances, however long the epoch."""
    return batch_number == 2 or (batch_number.bit_count() == 1 and batch_number.bit_length() % 2 == 1)


def _copied_as_rows(vectors: Tensor) -> Tensor:
    by_position = vectors.detach().movedim(1, -1)
    return by_position.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(0, -2)


def _are_probability_vectors(values: Tensor) -> Tensor:
    values = values.detach().float()
    return (values.amin() >= faults.LOWEST) & ((values.sum(1) - 1).abs().amax() <= _SUM_SLACK)


def check_whole_input(batch: Batch, rules: Rules) -> None:
    """Refuse the input of a one-call form if it plainly means something else."""
    suspicion = Suspicion(rules)
    if not suspicion.cleared and has_values(batch.preds):
        suspicion.watch(batch)
        suspicion.read_back()
        if (counts := suspicion.faults(batch.preds.device)) is not None:
            faults.report(counts, rules)
