"""What a stream knows of its rows besides their sums, and must pass on to one that they are merged into."""

from typing import Any, NamedTuple

from torch_pccc._distributed.originals import Balance
from torch_pccc._distributed.replicas import Sample
from torch_pccc._state.saved import Piece


class Origin(NamedTuple):
    """Where the rows of a state came from."""

    sample: Sample | None = None
    surplus: int = 0  # rows that a sampler of an unknown kind dealt, beyond an even share
    balances: tuple[Balance, ...] = ()  # by which the ranks confirm that the dropped rows were repeats
    ids_used: int = 0  # by rows that are known by their place in the epoch
    is_on_all_ranks: bool = False
    # The state of this rank's own rows, and the pieces that other ranks may hold too, if there are any.
    parts: tuple[Any, list[Piece]] | None = None


UNKNOWN = Origin()
