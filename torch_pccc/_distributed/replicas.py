"""Telling ranks that hold the very same rows from ranks whose different rows happen to give the same sums."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import activated

_MOST_VALUES = 64
# With this many distinct predictions, equal sums cannot be chance. With fewer, their order must be equal too. With
# only one or two, as from a constant or a hard forecast, even that proves nothing.
_VARIED, _TELLING = 8, 3
# Sums of the same rows differ by their rounding, if the ranks took them in different orders. Narrow logits round as
# float32 does. That much is allowed only if the predictions vary widely, or different rows could agree as closely.
_ROUNDING, _SINGLE_ROUNDING = 1e-11, 1e-7


class Sample(NamedTuple):
    """A few of the first predictions that a stream was given."""

    values: tuple[Tensor, ...] = ()  # each row is one prediction as it was given, and then as a probability
    full: bool = False

    def extended(self, batch: Batch, rules: Rules) -> "Sample":
        """Return the sample with some of a batch's predictions, without reading from the device."""
        if batch.coding.preds_are_indices or not batch.size:
            return self
        rows, _, *positions = batch.preds.shape
        wanted = 4 if positions else _MOST_VALUES
        spaced = [slice(None, None, -(-length // wanted)) for length in (rows, *positions)]
        picked = batch.preds[(spaced[0], slice(None), *spaced[1:])].double()
        p = torch.zeros_like(picked) if rules.any_scores else activated(picked, rules)
        return self.joined(Sample((torch.stack([picked.amax(1), p.amax(1)], -1).reshape(-1, 2)[:_MOST_VALUES],)))

    def joined(self, later: "Sample") -> "Sample":
        """Return the sample of these rows and some later ones."""
        values = (*self.values, *later.values)
        return self if self.full else Sample(values, sum(map(len, values)) >= _MOST_VALUES)

    def description(self) -> tuple[int, int, int]:
        """Return the numbers of distinct values and of distinct whole percents, and a checksum of all in order."""
        if not self.values:
            return 0, 0, 0
        values, p = torch.cat([tensor.cpu() for tensor in self.values]).numpy().T.copy()
        return len(np.unique(values)), len(np.unique(p.clip(0, 1).round(2))), zlib.crc32(values.data)


class Fingerprint(NamedTuple):
    """What a rank says of its rows."""

    rank: float
    distinct: float
    distinct_percents: float
    order: float
    signature: NDArray[Any]  # checksums, then their magnitudes


def are_copies(prints: list[Fingerprint]) -> list[bool]:
    """Return, for each rank, whether an earlier one holds the same rows."""
    ranks, distinct, percents, orders, signatures = map(np.array, zip(*prints, strict=True))
    checksums, magnitudes = signatures[:, 0], signatures[:, 1]
    # Comparing one number first keeps the work linear in the ranks, where they all differ.
    keys, slack = checksums.sum(1), _SINGLE_ROUNDING * magnitudes.sum(1)
    ascending = keys.argsort()
    has_neighbour = np.diff(keys[ascending]) <= slack[ascending][1:]
    suspects = np.unique(np.concatenate([ascending[:-1][has_neighbour], ascending[1:][has_neighbour]]))
    copies = [False] * len(prints)
    for count, later in enumerate(suspects):
        earlier = suspects[:count]
        rounding = np.where(np.minimum(percents[earlier], percents[later]) >= _VARIED, _SINGLE_ROUNDING, _ROUNDING)
        same_sums = (abs(checksums[earlier] - checksums[later]) <= rounding[:, None] * magnitudes[later]).all(1)
        fewest = np.minimum(distinct[earlier], distinct[later])
        telling = (fewest >= _VARIED) | ((fewest >= _TELLING) & (orders[earlier] == orders[later]))
        copies[later] = bool((same_sums & telling & (ranks[earlier] != ranks[later])).any())
    return copies
