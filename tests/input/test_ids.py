"""Numbering many ids, against NumPy's sort."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torch_pccc._input import ids, text_words
from torch_pccc._kernels import dispatch

pytestmark = pytest.mark.usefixtures("backend")
KINDS = {
    "dense": lambda numbers: numbers - 77,
    "small type": lambda numbers: (numbers % 200 - 100).astype(np.int8),
    "sparse": lambda numbers: (numbers - 500) * 982_451_653_117,
    "unsigned": lambda numbers: numbers.astype(np.uint64) << np.uint64(47),
    "real": lambda numbers: np.append(numbers / 3, [0.0, -0.0, np.inf]),
    "dates": lambda numbers: numbers.astype("datetime64[D]").astype("datetime64[ns]"),
    "short text": lambda numbers: numbers.astype(str),
    "long text": lambda numbers: np.char.add("site 14, patient ", numbers.astype(str)),
    "one wide character": lambda numbers: np.append(numbers.astype(str), ["Ł", "ł", "A", "😀"]),
    "bytes": lambda numbers: np.char.add(numbers.astype("S9"), b"-abcdefg"),
    "empty text": lambda numbers: np.where(numbers > -1, "", "x"),
    "every other": lambda numbers: numbers.astype(str)[::2],
    "other byte order": lambda numbers: np.append(numbers.astype(str), ["é", "i"]).astype(">U7"),
}
COLUMNS = {
    "list": list,
    "objects": lambda text: np.array(text, object),
    "pandas objects": lambda text: pd.Series(text, dtype=object),
    "pandas text": lambda text: pd.Series(["cut off", *text], dtype="string[pyarrow]").iloc[1:],
    "pandas categories": lambda text: pd.Series(["cut off", *text], dtype="category").iloc[1:],
    "Arrow": lambda text: pa.array(["cut off", *text])[1:],
    "Arrow chunks": lambda text: pa.chunked_array([text[:77], text[77:]]),
    "Polars text": pl.Series,
    "Polars categories": lambda text: pl.Series(text, dtype=pl.Categorical),
}
FURTHER_TEXTS = {
    "prefixes": [
        "",
        "a",
        "abcdefgh",
        "abcdefghi",
        "abcdefghabcdefgh",
        "abcdefgh ",
        "patient 12",
        "patient 12 and more",
    ],
    "beyond ASCII": ["ÿ", "ÿÿÿÿ", "Ł", "😀", "é", "e\u0301"],
    "one very long": ["x" * 100_000, "x" * 100_001],
}


def check(values):
    codes, distinct = ids.factorise("cluster", values)
    np.testing.assert_array_equal(distinct[codes], values)
    np.testing.assert_array_equal(np.sort(distinct), np.unique(values))


def check_text(column, text):
    codes = ids.numbered("cluster", column).tolist()
    assert set(codes) == set(range(len(set(text))))
    assert len(set(zip(codes, text, strict=True))) == len(set(text))


def many_texts():
    return [f"patient {number}" for number in np.random.default_rng(0).integers(3000, size=20_000)]


@pytest.mark.parametrize("distinct", [3, 5000, 100_000])
@pytest.mark.parametrize("kind", KINDS)
def test_each_distinct_id_gets_one_number(kind, distinct):
    check(KINDS[kind](np.random.default_rng(0).integers(distinct, size=60_001)))


@pytest.mark.parametrize("further", FURTHER_TEXTS)
@pytest.mark.parametrize("column", COLUMNS)
def test_each_distinct_text_of_a_column_gets_one_number(column, further):
    text = many_texts() + FURTHER_TEXTS[further] * 2
    check_text(COLUMNS[column](text), text)


@pytest.mark.parametrize("column", ["list", "pandas text", "Polars text"])
def test_a_nul_character_is_part_of_an_id(column):
    text = [*many_texts(), "a", "a\0", "a\0b", "\0", ""]
    check_text(COLUMNS[column](text), text)


@pytest.mark.parametrize("column", COLUMNS)
def test_one_missing_text_among_many_is_refused(column):
    with pytest.raises(ValueError, match="`cluster` has missing values"):
        ids.numbered("cluster", COLUMNS[column]([*many_texts(), None]))


@pytest.mark.parametrize("dtype", [float, "datetime64[s]"])
def test_one_missing_number_among_many_is_refused(dtype):
    with pytest.raises(ValueError, match="`cluster` has missing values"):
        ids.numbered("cluster", np.array([*range(9000), None], dtype))


@pytest.mark.parametrize("kind", ["sparse", "long text"])
def test_ids_whose_hashes_collide_stay_apart(kind, monkeypatch):
    monkeypatch.setattr(ids, "_MULTIPLIERS", (0, 0, 1))
    check(KINDS[kind](np.random.default_rng(0).integers(100_000, size=9000)))


def test_polars_ids_whose_hashes_collide_stay_apart(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda column: column.str.len_bytes().cast(pl.UInt64))
    check_text(pl.Series(many_texts()), many_texts())


def test_rows_that_share_long_strings_take_no_copy_of_them():
    prompts = [f"{number} {'x' * 4000}" for number in range(50)] * 400
    tracemalloc.start()
    try:
        check_text(prompts, prompts)
        assert tracemalloc.get_traced_memory()[1] < 200 * len(prompts)
    finally:
        tracemalloc.stop()


def test_the_kernels_may_take_over_in_the_middle_of_a_column(monkeypatch):
    monkeypatch.setattr(text_words, "_STRINGS_AT_ONCE", 1000)
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", dispatch.FAMILIES["cpu.clusters"].work + 200_000)
    text = ([*FURTHER_TEXTS["prefixes"], *FURTHER_TEXTS["beyond ASCII"], "x" * 40, *many_texts()[:1500]]) * 12
    check_text(text, text)


def test_words_that_crowd_into_one_slot_are_numbered_too():
    """These undo the kernel's mixing, which then sends them all to its first slot."""
    mixed = np.arange(50_000, dtype=np.uint64) * np.uint64(pow(0x9E3779B97F4A7C15, -1, 2**64))
    check(np.tile(mixed ^ (mixed >> np.uint64(32)), 2))


def test_a_multi_index_gives_ids_and_a_list_with_a_missing_one_is_refused():
    codes, values = ids.factorise("by", pd.MultiIndex.from_arrays([list("aaba"), [1, 2, 1, 1]]))
    assert [values[code] for code in codes] == [("a", 1), ("a", 2), ("b", 1), ("a", 1)]
    for missing in (pd.NA, pd.NaT, None, float("nan")):
        with pytest.raises(ValueError, match="missing values"):
            ids.factorise("by", ["a", False, missing])
