"""The collectives. Every rank takes part in the same ones, whatever it has seen."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_pccc._accumulator import Accumulator, Additive, State

Gather = Callable[..., list[Tensor]]


def place(group: Any) -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return 0, 1


def merged(accumulator: Accumulator[State, Any], state: State, group: Any, gather: Gather | None) -> State:
    """Return the merge of all ranks' states, as a new state: one collective for sums, two for tables."""
    packed = accumulator.pack(state)
    home = packed.device
    if gather is not None:  # a user's `dist_sync_fn`
        pieces = gather(packed, group=group)
    else:
        packed = packed.to(_carrier(home, group))
        if isinstance(accumulator, Additive):
            dist.all_reduce(packed, group=group)
            return accumulator.unpack(packed.to(home))  # type: ignore[return-value]
        pieces = _gather_uneven(packed, group)
    total = accumulator.empty(home)
    for piece in pieces:
        total = accumulator.merge(total, accumulator.unpack(piece.to(home)))
    return total


def _carrier(device: torch.device, group: Any) -> torch.device:
    """Return a device that the backend takes, of one type on all ranks: an idle rank's state may not have moved."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    kind = "cpu" if "cpu" in kinds else kinds[0]  # NCCL cannot reduce CPU tensors
    return device if device.type == kind else torch.device(kind)


def _gather_uneven(vector: Tensor, group: Any) -> list[Tensor]:
    length = vector.new_tensor([len(vector)], dtype=torch.int64)
    lengths = [torch.empty_like(length) for _ in range(dist.get_world_size(group))]
    dist.all_gather(lengths, length, group=group)
    sizes = torch.cat(lengths).tolist()
    pieces = [vector.new_empty(max(sizes)) for _ in sizes]
    dist.all_gather(pieces, torch.nn.functional.pad(vector, (0, max(sizes) - len(vector))), group=group)
    return [piece[:size] for piece, size in zip(pieces, sizes, strict=True)]
