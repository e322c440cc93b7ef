"""Ids of any type, such as those of patients or sites, numbered from 0."""

import sys
from collections import defaultdict
from itertools import count
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_pccc._input import text_words
from torch_pccc._input.arrays import as_array, as_tensor
from torch_pccc._input.labels import holds_numbers
from torch_pccc._input.text_words import Words
from torch_pccc._shortcut import Replaceable

type Codes = NDArray[np.int64]

# Odd numbers whose products spread any pattern of bits over the highest ones.
_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)
# Fewer ids than this are quickest to sort.
_LEAST_HASHED = 2**12


def numbered(name: str, data: Any) -> Codes:
    """Number the distinct values of `data` from 0, in no particular order. Return each entry's number."""
    codes = _of_column(data) if length_hint(data) >= _LEAST_HASHED else None
    return _numbered(name, _as_ids(name, data)) if codes is None else codes


def factorise(name: str, data: Any) -> tuple[Codes, NDArray[Any]]:
    """Do as `numbered`, and also return the value of each number."""
    array = _as_ids(name, data)
    codes = _numbered(name, array)
    return codes, array.ravel().take(_an_entry_of_each(codes.ravel()))


def _of_column(column: Any) -> Codes | None:
    """Number a table's column of categories or text, if none is missing, without making an object of each entry."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(getattr(column, "dtype", None), pandas.CategoricalDtype) and not column.isna().any():
        return _of_words(pandas.Categorical(column).codes.astype(np.uint64))
    if polars and isinstance(column, polars.Series) and not column.null_count():
        if column.dtype in (polars.Categorical, polars.Enum):
            return _of_words(column.to_physical().to_numpy().astype(np.uint64))
        if column.dtype == polars.String:
            codes = _of_words(column.hash().to_numpy())
            return codes if column.gather(_an_entry_of_each(codes)).gather(codes).equals(column) else None
    return _of_several_words(text_words.of_column(column))


def _as_ids(name: str, data: Any) -> NDArray[Any]:
    if isinstance(data, list | tuple) and not holds_numbers(data):
        return np.fromiter(data, object, len(data))  # NumPy would turn 1 and "1" into one value, and tuples into rows
    if holds_numbers(data):
        tensor = as_tensor(name, data).detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return as_array(name, data)


def _numbered(name: str, array: NDArray[Any]) -> Codes:
    flat = array.ravel()
    codes = _of_several_words(_words_of(flat)) if flat.size >= _LEAST_HASHED else None
    if codes is None:
        values, codes = _by_dictionary(flat) if flat.dtype.kind in "OT" else np.unique(flat, return_inverse=True)
        if _has_missing(values):
            raise ValueError(f"`{name}` has missing values. Give every row one, or leave those rows out.")
    return codes.reshape(array.shape)


def _has_missing(values: NDArray[Any]) -> bool:
    try:
        return bool((values != values).any() or (values.dtype == object and np.equal(values, np.array(None)).any()))
    except TypeError:  # pandas' marker is neither equal nor unequal to anything
        return True


def _words_of(ids: NDArray[Any]) -> list[Words] | None:
    """Return words that are equal exactly where the ids are, if there are such words and no id is missing."""
    kind = ids.dtype.kind
    if kind in "USO":
        return text_words.of_objects(ids.tolist()) if kind == "O" else text_words.of_fixed_width(ids)
    if kind in "biu":
        return [ids.astype(np.int64, copy=False).view(np.uint64)]
    if kind in "fmM" and ids.itemsize == 8 and not np.isnan(ids).any():
        return [(ids + 0.0 if kind == "f" else ids).view(np.uint64)]  # adding 0 turns −0 into 0
    return None


def _an_entry_of_each(codes: Codes) -> Codes:
    entries = np.empty(codes.max(initial=-1) + 1, np.int64)
    entries[codes] = np.arange(len(codes))
    return entries


def _by_dictionary(objects: NDArray[Any]) -> tuple[NDArray[Any], Codes]:
    numbering: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(numbering.__getitem__, objects.tolist()), np.int64, objects.size)
    return np.fromiter(numbering, object, len(numbering)), codes


def _of_several_words(words: list[Words] | None) -> Codes | None:
    """Number ids by a hash of their words. Return None if there are no words, or two ids shared a hash."""
    if words is None:
        return None
    hashes, *others = words
    for word in others:
        hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(_MULTIPLIERS[1]) + word
    codes = _of_words(hashes)
    slots = int(codes.max()) + 1
    # With equal hashes and equal other words, the first words are equal too.
    return None if any(_differs_from_its_slot(word, codes, slots).any() for word in others) else codes


def _of_words(words: Words) -> Codes:
    signed = words.view(np.int64)
    least, most = int(signed.min()), int(signed.max())
    if most - least < 2 * len(words):
        return _of_slots(signed - least, most - least + 1)
    return of_scattered_words(words)


@Replaceable
def of_scattered_words(words: Words) -> Codes:
    """Number words that lie too far apart to serve as indices."""
    return _of_slots(*_hashed(words))


def _of_slots(slots: Codes, size: int) -> Codes:
    """Number the slots that are taken. `slots` is overwritten."""
    is_taken = np.zeros(size, bool)
    is_taken[slots] = True
    taken = np.flatnonzero(is_taken)
    if len(taken) == size:
        return slots
    numbers = np.empty(size, np.int32 if size < 2**31 else np.int64)
    numbers[taken] = np.arange(len(taken))
    slots[:] = numbers.take(slots, mode="clip")  # which is quicker than the default, that checks each index
    return slots


def _hashed(words: Words) -> tuple[Codes, int]:
    """Return a slot for each word that no other word shares, and the number of slots."""
    bits = (len(words) - 1).bit_length()
    mixed = words * np.uint64(_MULTIPLIERS[0])
    mixed >>= np.uint64(64 - bits)
    slots = mixed.view(np.int64)
    # Words that found their slot taken by another get further slots, in a round of their own.
    left = np.flatnonzero(_differs_from_its_slot(words, slots, 2**bits))
    if len(left) < _LEAST_HASHED or 2 * len(left) > len(words):
        further, size = np.unique(words.take(left), return_inverse=True)[1], len(left)
    else:
        further, size = _hashed(words.take(left) * np.uint64(_MULTIPLIERS[2]))
    slots[left] = further + 2**bits
    return slots, 2**bits + size


def _differs_from_its_slot(words: Words, slots: Codes, size: int) -> NDArray[np.bool_]:
    """Let each slot keep one of the words that are sent to it, and mark the entries with another."""
    kept = np.empty(size, np.uint64)
    kept[slots] = words
    return kept.take(slots, mode="clip") != words  # type: ignore[no-any-return]
