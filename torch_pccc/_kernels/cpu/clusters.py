"""Numbering the ids of clusters, and summing their binary rows.

Each is one loop here, where NumPy needs several passes that jump about in a large table.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.text_words import LONGEST, Words
from torch_pccc._kernels.cpu.compiler import inlined, kernel
from torch_pccc._kernels.cpu.memory import pointer, prefetch
from torch_pccc._statistics.agreement.tricks import two_outcomes

type Bytes = NDArray[np.uint8]
type Reals = NDArray[np.float64]

# PyTorch prepares so few rows on the calling thread, in whose cache the loop then finds them.
_ROWS = 2**15
# An entry is asked of memory this many rows before it is needed.
_AHEAD = 24
# Words that crowd into few slots would take quadratic time, so the definition takes over after this many steps each.
_MOST_STEPS = 8


def of_separated(text: bytes, ids: int) -> list[Words] | None:
    """Return the words of ids with a NUL between them."""
    padded = np.frombuffer(text + bytes(LONGEST + 8), np.uint8)
    starts = np.empty(len(text) + 2, np.int64)
    found, longest = _find_starts(padded[: len(text) + 1], starts)
    if found != ids or longest > LONGEST:
        return None
    words = np.empty((-(-max(1, longest) // 8), ids), np.uint64)
    _cut_words(padded, starts, words)
    return list(words)


def of_scattered_words(words: Words) -> NDArray[np.int64] | None:
    """Number the words in the order in which they first occur."""
    if len(words) >= 2**31:
        return None
    slots, codes = np.zeros(len(words) * 3 // 2 + 1, np.uint32), np.empty(len(words), np.int64)
    distinct = np.empty(len(words) + 1, np.uint64)
    return codes if _number(np.ascontiguousarray(words), slots, distinct, codes) else None


def sums_by_outcome(batch: Batch, rules: Rules, clusters: int) -> Tensor:
    """A cluster's sums lie side by side in memory, so a row touches one place."""
    table = np.zeros((clusters, 2, 3))
    for cluster, p, y, w in two_outcomes.runs(batch, rules, _ROWS):
        _add_rows(table, cluster.numpy(), y.numpy() == 1, p.double().numpy(), None if w is None else w.double().numpy())
    return torch.from_numpy(table).permute(2, 1, 0)


@kernel
def _add_rows(table: Reals, cluster: NDArray[np.int64], is_event: NDArray[np.bool_], p: Reals, w: Reals | None) -> None:
    for row in range(len(p)):
        prefetch(table.ctypes.data + np.uint64(table.strides[0] * cluster[min(row + _AHEAD, len(p) - 1)]))
        index, outcome = np.uint64(cluster[row]), np.uint64(is_event[row])
        r, weight = p[row] - outcome, 1.0 if w is None else w[row]
        table[index, outcome, 0] += weight
        table[index, outcome, 1] += weight * r
        table[index, outcome, 2] += weight * r * r


@kernel
def _find_starts(text: Bytes, starts: NDArray[np.int64]) -> tuple[int, int]:
    """Note where each id starts, and where one more would. Return their number, and the length of the longest."""
    starts[0], found, longest = 0, np.uint64(1), 0
    for place, byte in enumerate(text):
        starts[found] = place + 1  # writing always is quicker than a branch that cannot be foreseen
        found += np.uint64(byte == 0)
    for index in range(int(found) - 1):
        longest = max(longest, starts[index + 1] - starts[index] - 1)
    return int(found) - 1, longest


@kernel
def _cut_words(text: Bytes, starts: NDArray[np.int64], words: Words) -> None:
    for word in range(words.shape[0]):
        for index in range(words.shape[1]):
            start = starts[index] + 8 * word
            used = min(starts[index + 1] - 1 - start, 8)
            eight = pointer(text.ctypes.data + np.uint64(start), np.uint64)[0]
            words[word, index] = ~eight << np.uint64(64 - 8 * used) if used > 0 else np.uint64(0)


@inlined
def _first_slot(word: np.uint64, slots: int) -> np.uint64:
    mixed = (word ^ (word >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32)


@kernel
def _number(words: Words, slots: NDArray[np.uint32], distinct: Words, codes: NDArray[np.int64]) -> bool:
    """A slot holds 0, or the place of its word among the `distinct` ones, which start at 1."""
    found, steps_left = 0, _MOST_STEPS * len(words)
    for index, word in enumerate(words):
        later = words[min(index + _AHEAD, len(words) - 1)]
        prefetch(slots.ctypes.data + np.uint64(slots.itemsize) * _first_slot(later, len(slots)))
        slot = _first_slot(word, len(slots))
        while slots[slot] and distinct[slots[slot]] != word:
            slot = slot + np.uint64(1) if slot < np.uint64(len(slots) - 1) else np.uint64(0)
            steps_left -= 1
        if steps_left < 0:
            return False
        if not slots[slot]:
            found += 1
            slots[slot], distinct[found] = found, word
        codes[index] = slots[slot] - 1
    return True
