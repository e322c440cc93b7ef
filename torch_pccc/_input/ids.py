"""Ids of any type, such as those of patients or sites, numbered from 0."""

from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_pccc._input.arrays import as_array, as_tensor
from torch_pccc._input.labels import holds_numbers

Codes = NDArray[np.int64]
Words = NDArray[np.uint64]

# Odd numbers whose products spread any pattern of bits over the highest ones.
_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)
# Fewer ids than this are quickest to sort.
_LEAST_HASHED = 2**12


def numbered(name: str, data: Any) -> Codes:
    """Number the distinct values of `data` from 0, in no particular order. Return each entry's number."""
    return _numbered(name, _as_ids(name, data))


def factorise(name: str, data: Any) -> tuple[Codes, NDArray[Any]]:
    """Do as `numbered`, and also return the value of each number."""
    array = _as_ids(name, data)
    codes = _numbered(name, array)
    return codes, array.ravel().take(_an_entry_of_each(codes.ravel()))


def _as_ids(name: str, data: Any) -> NDArray[Any]:
    if isinstance(data, list | tuple) and not holds_numbers(data):
        return np.fromiter(data, object, len(data))  # NumPy would turn 1 and "1" into one value, and tuples into rows
    if holds_numbers(data):
        tensor = as_tensor(name, data).detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return as_array(name, data)


def _numbered(name: str, array: NDArray[Any]) -> Codes:
    flat, kind = array.ravel(), array.dtype.kind
    if kind in "iuUS" and flat.size >= _LEAST_HASHED:  # none of these can be missing
        codes = _of_text(flat) if kind in "US" else _of_words(flat.astype(np.int64, copy=False).view(np.uint64))[0]
        return codes.reshape(array.shape)
    values, codes = _by_dictionary(flat) if kind in "OT" else np.unique(flat, return_inverse=True)
    if (values != values).any() or (values.dtype == object and np.equal(values, np.array(None)).any()):
        raise ValueError(f"`{name}` has missing values. Give every row one, or leave those rows out.")
    return codes.reshape(array.shape)


def _an_entry_of_each(codes: Codes) -> Codes:
    entries = np.empty(codes.max(initial=-1) + 1, np.int64)
    entries[codes] = np.arange(len(codes))
    return entries


def _by_dictionary(objects: NDArray[Any]) -> tuple[NDArray[Any], Codes]:
    numbering: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(numbering.__getitem__, objects.tolist()), np.int64, objects.size)
    return np.fromiter(numbering, object, len(numbering)), codes


def _of_text(text: NDArray[Any]) -> Codes:
    """Number text of a fixed width by a hash of its bytes, and make sure that no two ids shared one."""
    hashes, *others = _words_of(text)
    for word in others:
        hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(_MULTIPLIERS[1]) + word
    codes, entries = _of_words(hashes)
    # With equal hashes and equal other words, the first words are equal too.
    collides = any((word.take(entries).take(codes) != word).any() for word in others)
    return _by_dictionary(text)[1] if collides else codes


def _words_of(text: NDArray[Any]) -> list[Words]:
    """Return each id's first eight bytes, its next eight and so on, with one byte to a character where that will do."""
    characters = text.view(np.uint8 if text.dtype.kind == "S" else np.uint32).reshape(len(text), -1)
    # Reducing long rows is far quicker than reducing short ones.
    whole = len(text) - len(text) % 64
    long_rows = characters[:whole].reshape(-1, 64 * characters.shape[1])
    used = np.vstack([np.bitwise_or.reduce(long_rows, 0).reshape(64, -1), characters[whole:]]).max(0)
    width, narrowest = np.flatnonzero(used).max(initial=0) + 1, np.min_scalar_type(used.max())
    packed = np.zeros((len(text), -(-width * narrowest.itemsize // 8)), np.uint64)
    packed.view(narrowest)[:, :width] = characters[:, :width]
    return list(packed.T)


def _of_words(words: Words) -> tuple[Codes, Codes]:
    """Return each entry's number, and for each number the index of an entry that has it."""
    least = words.view(np.int64).min()
    size = int(words.view(np.int64).max()) - int(least) + 1
    is_dense = size <= 2 * len(words)
    if is_dense:
        slots = words.view(np.int64) - least
    else:
        bits = (len(words) - 1).bit_length()
        mixed = words * np.uint64(_MULTIPLIERS[0])
        mixed >>= np.uint64(64 - bits)
        slots, size = mixed.view(np.int64), 2**bits
    owners: NDArray[Any] = np.full(size, -1, np.int32 if len(words) < 2**31 else np.int64)
    owners[slots] = np.arange(len(words), dtype=owners.dtype)
    taken = np.flatnonzero(owners >= 0)
    rows = owners.take(taken).astype(np.int64)
    owners[taken] = np.arange(len(taken), dtype=owners.dtype)
    codes = owners.take(slots).astype(np.int64)
    if is_dense:
        return codes, rows

    # Ids that found their slot taken by another are numbered in a round of their own.
    left = np.flatnonzero(words.take(rows).take(codes) != words)
    if len(left) < _LEAST_HASHED or 2 * len(left) > len(words):
        _, more_rows, more_codes = np.unique(words.take(left), return_index=True, return_inverse=True)
    else:
        more_codes, more_rows = _of_words(words.take(left) * np.uint64(_MULTIPLIERS[2]))
    codes[left] = more_codes + len(rows)
    return codes, np.concatenate([rows, left.take(more_rows)])
