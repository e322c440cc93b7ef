"""Text ids as 64-bit words: each id's first eight bytes, its next eight and so on. Equal ids have equal words.

Words are hashed and compared a whole column at a time, where Python strings would go through a dictionary one by one.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_pccc._input.arrays import as_tensor
from torch_pccc._shortcut import Replaceable

type Words = NDArray[np.uint64]

# Every id takes as many words as the longest. Beyond these bytes, which hold a UUID, a dictionary is cheaper.
LONGEST = 40
# So many strings and their bytes stay in the cache.
_STRINGS_AT_ONCE = 2**14
_SAMPLE_STEP = 2**10


def of_column(column: Any) -> list[Words] | None:
    """Return words for a list, or for a column in Arrow's memory. Return None unless it is text with no null."""
    if isinstance(column, list | tuple):
        return of_objects(column)
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow and getattr(getattr(column, "dtype", None), "storage", None) == "pyarrow":
        column = pyarrow.array(column)
    if not (pyarrow and isinstance(column, pyarrow.Array | pyarrow.ChunkedArray)):
        return None
    if column.type not in (pyarrow.string(), pyarrow.large_string()) or column.null_count:
        return None
    column = column.cast(pyarrow.large_string())
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    _, offsets, text = column.buffers()
    edges = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    words = _of_pieces(memoryview(text)[edges[0] : edges[-1]], edges[:-1] - edges[0], np.diff(edges))
    return words or [column.dictionary_encode().indices.to_numpy().astype(np.uint64)]


def of_objects(objects: Sequence[Any]) -> list[Words] | None:
    """Return the words of some Python objects, or None unless they are all short strings without a NUL character."""
    # Rows may share one long string, which joining would copy for each.
    if not all(isinstance(one, str) and len(one) <= LONGEST for one in objects[::_SAMPLE_STEP]):
        return None
    parts = []
    for start in range(0, len(objects), _STRINGS_AT_ONCE):
        if (words := _by_joining(objects[start : start + _STRINGS_AT_ONCE])) is None:
            return None
        parts.append(words)
    most = max(map(len, parts))
    padded = [words + [np.zeros_like(words[0])] * (most - len(words)) for words in parts]
    return list(map(np.concatenate, zip(*padded, strict=True)))


def of_fixed_width(text: NDArray[Any]) -> list[Words]:
    """Return the words of a vector of NumPy's text or bytes, with one byte to a character where that will do."""
    characters = text.view(np.uint8 if text.dtype.kind == "S" else np.int32).reshape(len(text), -1)
    # Reducing long rows is far quicker than reducing short ones.
    whole = len(text) - len(text) % 64
    long_rows = characters[:whole].reshape(-1, 64 * characters.shape[1])
    used = np.bitwise_or.reduce(np.vstack([np.bitwise_or.reduce(long_rows).reshape(64, -1), characters[whole:]]))
    narrowest = np.dtype(np.uint8 if 0 <= used.min() <= used.max() < 256 else np.int32)
    words = -(-(np.flatnonzero(used).max(initial=0) + 1) * narrowest.itemsize // 8)
    packed = np.zeros((len(text), words), np.uint64)
    width = min(characters.shape[1], 8 * words // narrowest.itemsize)
    torch.from_numpy(packed.view(narrowest)[:, :width]).copy_(as_tensor("ids", characters[:, :width]))  # on threads
    return list(packed.T)


def _by_joining(objects: Sequence[Any]) -> list[Words] | None:
    try:
        text = "\0".join(objects).encode(errors="surrogatepass")
    except TypeError:
        return None
    return of_separated(text, len(objects)) or None


@Replaceable
def of_separated(text: bytes, ids: int) -> list[Words]:
    """Return the words of ids with a NUL between them. There are none if an id is long, or has a NUL of its own."""
    separators = np.flatnonzero(np.frombuffer(b"".join([b"\0", text, b"\0"]), np.uint8) == 0)
    if len(separators) != ids + 1:
        return []
    lengths = np.diff(separators)
    lengths -= 1
    return _of_pieces(text, separators[:-1], lengths) or []


def _of_pieces(text: bytes | memoryview, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> list[Words] | None:
    longest = max(1, int(lengths.max()))
    if longest > LONGEST:
        return None
    # Each entry of this view is the eight bytes from one place on. NumPy gathers text quicker than unaligned numbers.
    padded = b"".join([text, bytes(longest + 8)])
    from_each_byte: NDArray[np.bytes_] = np.ndarray(len(text) + longest, "S8", padded, strides=(1,))
    words = []
    for skipped in range(0, longest, 8):
        word = from_each_byte[skipped:][starts].view("<u8")
        # The bytes past an id's end are shifted out. The rest are inverted first, so that none is 0: UTF-8 has no 0xFF.
        spare_bits = lengths * -8
        spare_bits += 8 * (skipped + 8)
        if longest > skipped + 8:
            np.maximum(spare_bits, 0, out=spare_bits)
        words.append(np.left_shift(np.invert(word, out=word), spare_bits.view(np.uint64), out=word))
    return words
