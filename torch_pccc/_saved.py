"""The format of a metric in a `state_dict`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

VERSION = 1
HEADER = "torch_pccc_format"


class Saved(NamedTuple):
    """A packed state that holds the rows of one `rank` among `ranks`. A whole state is 0 of 1."""

    packed: Tensor
    rank: int
    ranks: int


def write(saved: Saved, prefix: str, name: str) -> dict[str, Tensor]:
    """Return the entries for a state. Both are int64, so casting a checkpoint's floats cannot harm them."""
    header = torch.tensor([VERSION, saved.rank, saved.ranks], device="cpu")
    return {prefix + HEADER: header, prefix + name: saved.packed.view(torch.int64)}


def read(entries: Mapping[str, Any], prefix: str, name: str, dtype: torch.dtype) -> Saved:
    """Undo `write`."""
    version, *place = entries[prefix + HEADER].tolist()
    if version != VERSION:
        raise ValueError(f"The saved metric has format {version}; this torch_pccc reads {VERSION}. Upgrade it.")
    if prefix + name not in entries:
        found = [key[len(prefix) :] for key in entries if key.startswith(prefix) and key != prefix + HEADER]
        raise ValueError(f"The metric was saved with other options: expected '{name}', found {found}.")
    return Saved(entries[prefix + name].clone().view(dtype), *place)
