"""The collectives. Every rank takes part in the same ones, whatever it has seen."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Gather = Callable[..., list[Tensor]]


def place(group: Any = None) -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return 0, 1


class Channel(NamedTuple):
    """A process group, and a user's own way to gather from it if there is one."""

    group: Any = None
    gather: Gather | None = None

    def all_vectors(self, vector: Tensor) -> Tensor:
        """Return each rank's vector, all of one length, as the rows of a matrix."""
        if self.gather is not None:
            return torch.stack(self.gather(vector, group=self.group)).to(vector.device)
        sent = vector.to(self.carrier(vector.device))
        received = sent.new_empty(place(self.group)[1], len(sent))
        dist.all_gather(list(received), sent, group=self.group)
        return received.to(vector.device)

    def total(self, vector: Tensor) -> Tensor:
        """Return the sum of each rank's vector. The vector may be overwritten."""
        sent = vector.to(self.carrier(vector.device))
        dist.all_reduce(sent, group=self.group)
        return sent.to(vector.device)

    def all_messages(self, message: Any, device: torch.device) -> list[Any]:
        """Return each rank's tensors and plain values, of any size, on the CPU. This takes two collectives."""
        torch.save(message, buffer := io.BytesIO())
        data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        if self.gather is not None:
            pieces = self.gather(data.to(device), group=self.group)
        else:
            data = data.to(self.carrier(device))
            lengths = self.all_vectors(data.new_tensor([len(data)], dtype=torch.int64))[:, 0].tolist()
            rows = self.all_vectors(torch.nn.functional.pad(data, (0, max(lengths) - len(data))))
            pieces = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        return [torch.load(io.BytesIO(piece.cpu().numpy().data), "cpu", weights_only=True) for piece in pieces]

    def carrier(self, device: torch.device) -> torch.device:
        """Return a device that the backend takes, of one type on all ranks: an idle rank's state may not have moved."""
        backends = dict(entry.split(":") for entry in dist.get_backend_config(self.group).split(","))
        # An accelerator's own backend is preferred. Gloo names accelerators too, but only copies to the CPU.
        native = [kind for kind, backend in backends.items() if backend != backends.get("cpu")]
        if not native:
            return torch.device("cpu")
        bound: torch.device | None = (self.group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
        return bound or (device if device.type == native[0] else torch.device(native[0]))
