"""Numbering many ids, against NumPy's sort."""

import numpy as np
import pytest

from torch_pccc._input import ids

KINDS = {
    "dense": lambda numbers: numbers - 77,
    "small type": lambda numbers: (numbers % 200 - 100).astype(np.int8),
    "sparse": lambda numbers: (numbers - 500) * 982_451_653_117,
    "unsigned": lambda numbers: numbers.astype(np.uint64) << np.uint64(47),
    "short text": lambda numbers: numbers.astype(str),
    "long text": lambda numbers: np.char.add("site 14, patient ", numbers.astype(str)),
    "one wide character": lambda numbers: np.append(numbers.astype(str), ["Ł", "ł", "A", "😀"]),
    "bytes": lambda numbers: np.char.add(numbers.astype("S9"), b"-abcdefg"),
    "empty text": lambda numbers: np.where(numbers > -1, "", "x"),
    "every other": lambda numbers: numbers.astype(str)[::2],
    "other byte order": lambda numbers: numbers.astype(">U7"),
}


def check(values):
    codes, distinct = ids.factorise("cluster", values)
    np.testing.assert_array_equal(distinct[codes], values)
    np.testing.assert_array_equal(np.sort(distinct), np.unique(values))


@pytest.mark.parametrize("distinct", [3, 5000, 100_000])
@pytest.mark.parametrize("kind", KINDS)
def test_each_distinct_id_gets_one_number(kind, distinct):
    check(KINDS[kind](np.random.default_rng(0).integers(distinct, size=60_001)))


@pytest.mark.parametrize("kind", ["sparse", "long text"])
def test_ids_whose_hashes_collide_stay_apart(kind, monkeypatch):
    monkeypatch.setattr(ids, "_MULTIPLIERS", (0, 0, 1))
    check(KINDS[kind](np.random.default_rng(0).integers(100_000, size=9000)))
