"""Whether labels that a step computes are still in the order of the batch that it computed them from."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from torch_pccc._distributed.labels_in_batch import GivenLabels

_MOST_PAIRS = 256  # of one update


class DerivedLabels:
    """Some labels of several updates, each beside the entry at its place in the tensors that it may come from."""

    def __init__(self) -> None:
        self._pairs: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._ignored: int | None = None

    def note(self, labels: GivenLabels) -> None:
        """Keep a few pairs, without reading from the device."""
        given, self._ignored = labels.target.reshape(-1), labels.ignore_index
        one_hot = (tensor for tensor in labels.tensors if tensor.ndim == 2 and len(tensor) == len(given))
        indices = (tensor.double().argmax(1) for tensor in one_hot if tensor.shape[1] > 1)
        step = -(-len(given) // _MOST_PAIRS)
        for number, source in enumerate((*labels.sources(), *indices)):
            self._pairs[number].append((source.reshape(-1)[::step].detach().clone(), given[::step].detach().clone()))

    def follow_the_batch(self) -> bool:
        """Whether they are a recoding or a threshold of one of the batch's tensors, entry by entry."""
        for pairs in self._pairs.values():
            sources, given = (
                torch.cat([part.cpu().double() for part in parts]).numpy() for parts in zip(*pairs, strict=True)
            )
            sources, given = sources[given != self._ignored], given[given != self._ignored]
            order = sources.argsort()
            ties, changes = np.diff(sources[order]) == 0, np.diff(given[order])
            is_monotone = (changes >= 0).all() or (changes <= 0).all()
            # Distinct values, such as ids, can be recoded into anything, so they prove nothing.
            if not changes[ties].any() and (is_monotone or 2 * ties.sum() >= len(ties)):
                return True
        return False
