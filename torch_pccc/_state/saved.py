"""Saved state, format 2. docs/saving.md describes it."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pccc._input import faults

VERSION = 2
# `torch.distributed.checkpoint` keeps one rank's copy of each key, and loads only the keys that it is asked for. So
# the ranks deal out this many keys among themselves, and any number of ranks up to it asks for all that were saved.
SHARES = 64


class Piece(NamedTuple):
    """Some rows, as named tensors. Pieces with the same `identity` are copies of each other, and count once."""

    identity: str
    fields: dict[str, Tensor]
    rank: int = 0  # whose rows these are, among `ranks`; the rows of all ranks are 0 of 1
    ranks: int = 1
    finished: bool = False  # whether they belong to an epoch that will not be continued
    ids_used: int = 0  # for rows that are known by their place in the epoch


class Entry(OrderedDict[str, Any]):
    """A metric's entry in a state dict. Code that maps tensor methods over a state dict leaves it as it is."""

    def is_floating_point(self) -> bool:
        """Say that there is nothing to cast: floats are stored as their bits."""
        return False

    def _unchanged(self, *_: Any, **__: Any) -> "Entry":
        return self

    clone = contiguous = copy_ = cpu = detach = to = _unchanged

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # so that a file names no class of ours


def new_piece(
    fields: Mapping[str, Tensor], rank: int = 0, ranks: int = 1, finished: bool = False, ids_used: int = 0
) -> Piece:
    """Return a piece with its own copy of the fields on the CPU, known by their content and by whose they are."""
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in fields.items()}
    digest = hashlib.sha256(f"{rank} of {ranks}".encode())
    for tensor in copies.values():
        digest.update(tensor.reshape(-1).numpy().data)
    return Piece(digest.hexdigest()[:32], copies, rank, ranks, finished, ids_used)


def write(name: str, pieces: Iterable[Piece], rank: int, ranks: int) -> Entry:
    """Return the entry that one rank saves."""
    shares: dict[str, tuple[Any, ...]] = {str(share): () for share in range(rank, SHARES, ranks)}
    shares[str(rank)] = tuple(map(encode, pieces))
    return Entry(format=VERSION, name=name, shares=shares)


def read(entry: Mapping[str, Any], name: str) -> list[Piece]:
    """Return the pieces of an entry, if it was saved by a metric whose state has this name."""
    check_version(entry["format"], VERSION)
    check_name(name, [entry["name"]])
    return [decode(piece) for share in entry["shares"].values() for piece in share]


def check_version(found: int, expected: int) -> None:
    """Refuse a format from a later release."""
    if found != expected:
        raise ValueError(f"The saved metric has format {found}; this torch_pccc reads up to {VERSION}. Upgrade it.")


def check_name(expected: str, found: list[str]) -> None:
    """Refuse a state that means something else."""
    if expected not in found:
        raise ValueError(f"The metric was saved with other options: expected '{expected}', found {found}.")


def encode(piece: Piece) -> dict[str, Any]:
    """Return a piece as plain values and int64 tensors, which casting a checkpoint's floats cannot harm."""
    fields = dict(piece.fields)
    counts = zip(faults.NAMES, fields.pop("faults").tolist(), strict=True)
    return {
        "identity": piece.identity,
        "rank": piece.rank,
        "ranks": piece.ranks,
        "finished": piece.finished,
        "ids_used": piece.ids_used,
        "faults": {name: int(count) for name, count in counts if count},
        "reals": {name: tensor.view(torch.int64) for name, tensor in fields.items() if tensor.is_floating_point()},
        "integers": {name: tensor for name, tensor in fields.items() if not tensor.is_floating_point()},
    }


def decode(plain: Mapping[str, Any]) -> Piece:
    """Undo `encode`."""
    counts = [plain["faults"].get(name, 0) for name in faults.NAMES]
    fields = {"faults": torch.tensor(counts, dtype=torch.float64, device="cpu")}
    fields |= {name: bits.to("cpu", copy=True).view(torch.float64) for name, bits in plain["reals"].items()}
    fields |= {name: tensor.to("cpu", copy=True) for name, tensor in plain["integers"].items()}
    return Piece(plain["identity"], fields, plain["rank"], plain["ranks"], plain["finished"], plain["ids_used"])
