"""The merge of all ranks' states, in which every row counts once.

Each rank sends a header beside its state. All ranks read the same headers, so all leave out the same states.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._distributed.collectives import Channel, place
from torch_pccc._distributed.originals import Balance, checksums_disagree
from torch_pccc._distributed.replicas import Fingerprint, Sample, are_copies
from torch_pccc._input import faults
from torch_pccc._state import saved
from torch_pccc._state.accumulator import Accumulator, Additive

# Up to this many bytes from all ranks together, sums are gathered, so that copies can be left out afterwards.
_MOST_GATHERED = 2**24


class Age(NamedTuple):
    """Where in a Trainer's run a rank's rows are from, in numbers that grow as the run goes on."""

    began: int = 0  # the start of the first epoch that it has rows of
    newest: int = 0  # the latest phase that it has rows of
    restarted: int = 0  # the phase at which it last dropped rows that had been reported
    may_be_dropped: bool = False  # whether rows of a later epoch would replace them
    is_spent: bool = False  # whether its next update will drop them, since a member of its collection was reset
    is_current: bool = False  # whether it has been updated, and is not spent


NO_AGE = Age()


class Remarks(NamedTuple):
    """What a rank knows of its rows, besides their sums."""

    sample: Sample = Sample()
    surplus: int = 0  # rows that a sampler of an unknown kind dealt it, beyond an even share
    age: Age = NO_AGE
    balance: Balance = Balance()


class _Header(NamedTuple):
    rank: float
    distinct: float
    distinct_percents: float
    order: float
    surplus: float
    began: float
    newest: float
    restarted: float
    may_be_dropped: float
    is_spent: float
    is_current: float
    pieces: float
    unproven: float
    unmatched_samples: float
    checksum: float
    slack: float


def with_pieces[State](
    accumulator: Accumulator[State, Any], state: State, pieces: Iterable[saved.Piece], device: torch.device
) -> State:
    """Return a state with some saved rows added to it. `state` may be reused."""
    for piece in {piece.identity: piece for piece in pieces}.values():
        state = accumulator.merge(state, accumulator.copy(accumulator.from_fields(piece.fields), device))
    return state


def across_ranks[State](
    accumulator: Accumulator[State, Any],
    state: State,
    remarks: Remarks,
    loaded: list[saved.Piece],
    channel: Channel,
    device: torch.device,
) -> State:
    """Return the rows of all ranks as a new state: in one collective for sums, and in two for tables.

    Rows that were loaded from files travel apart, in a few more, since several ranks may have loaded the same file.
    """
    (sample, surplus, age, balance), (rank, ranks) = remarks, place(channel.group)
    header = _Header(rank, *sample.description(), surplus, *age, len(loaded), *balance)
    columns, total = _own_rows_of_all_ranks(accumulator, state, header, channel, device)
    if np.any(columns.pieces):
        everyones = channel.all_messages([saved.encode(piece) for piece in loaded], device)
        pieces = [saved.decode(piece) for own in everyones for piece in own]
        if ranks > 1 and any(piece.ranks == ranks for piece in pieces):
            # The ranks may have exchanged their metrics, so that another holds this one's own rows as a piece.
            held_elsewhere = {piece.identity for piece in pieces} - {piece.identity for piece in loaded}
            if saved.new_piece(accumulator.to_fields(state), rank, ranks).identity in held_elsewhere:
                state = accumulator.empty(device)
            _, total = _own_rows_of_all_ranks(accumulator, state, header, channel, device)
        total = with_pieces(accumulator, total, pieces, device)
    balances = Balance(*(getattr(columns, name) for name in Balance._fields))
    if np.sum(columns.surplus) > 0 or checksums_disagree(balances):
        total = accumulator.add_faults(total, faults.one("padding", device))
    return cast(State, total)


def _own_rows_of_all_ranks(
    accumulator: Accumulator[Any, Any], state: Any, header: _Header, channel: Channel, device: torch.device
) -> tuple[_Header, Any]:
    """Return a column of each field of the headers, and the merge of the states that count."""
    own = np.concatenate([header, accumulator.signature(state).ravel()])
    if isinstance(accumulator, Additive):
        headers, total = _sums_across_ranks(own, state, channel)
    else:
        messages = channel.all_tensors([torch.from_numpy(own), *accumulator.to_tensors(state)], device)
        headers = np.array([header.numpy() for header, *_ in messages])
        counting = zip(messages, _counting(headers), strict=True)
        states = (accumulator.from_tensors(message[1:]) for message, counts in counting if counts)
        total = accumulator.copy(reduce(accumulator.merge, states), device)
    return _Header._make(headers.T[: len(header)]), total


def _sums_across_ranks(header: NDArray[np.float64], state: Tensor, channel: Channel) -> tuple[NDArray[Any], Tensor]:
    rank, ranks = place(channel.group)
    if channel.gather is not None or ranks * state.nbytes <= _MOST_GATHERED:
        rows = channel.all_vectors(torch.cat([torch.from_numpy(header).to(state.device), state]))
        headers = rows[:, : len(header)].cpu().numpy()
        return headers, reduce(
            torch.add, (row[len(header) :] for row, counts in zip(rows, _counting(headers), strict=True) if counts)
        )
    # Each rank writes its header where the others have zeros, so that the sum holds them all.
    headers = np.zeros((ranks, len(header)))
    headers[rank] = header
    total = channel.total(torch.cat([torch.from_numpy(headers).flatten().to(state.device), state]))
    headers = total[: headers.size].view(ranks, -1).cpu().numpy()
    counting = _counting(headers)
    if all(counting):
        return headers, total[headers.size :]
    return headers, channel.total(state.clone() if counting[rank] else torch.zeros_like(state))


def _counting(rows: NDArray[Any]) -> list[bool]:
    """Return, for each rank, whether its state counts."""
    width = len(_Header._fields)
    headers = [_Header._make(row) for row in rows[:, :width].tolist()]
    copies = are_copies(
        [Fingerprint(*header[:4], row[width:].reshape(2, -1)) for header, row in zip(headers, rows, strict=True)]
    )
    # A rank with no rows in this epoch has not yet dropped those of the last one.
    restart, began = max(header.restarted for header in headers), max(header.began for header in headers)
    any_is_current = any(header.is_current for header in headers)
    outdated = [
        0 < header.newest < max(restart, began * header.may_be_dropped) or (any_is_current and header.is_spent)
        for header in headers
    ]
    return [not (is_copy or is_outdated) for is_copy, is_outdated in zip(copies, outdated, strict=True)]
