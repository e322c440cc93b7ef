"""The collectives. Every rank takes part in the same ones, whatever it has seen."""

import io
import itertools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

type Gather = Callable[..., list[Tensor]]
_DTYPES = (torch.uint8, torch.int8, torch.int64, torch.float32, torch.float64)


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
        everyones = self.all_tensors([torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)], device)
        return [torch.load(io.BytesIO(data.numpy().data), "cpu", weights_only=True) for (data,) in everyones]

    def all_tensors(self, tensors: list[Tensor], device: torch.device) -> list[list[Tensor]]:
        """Do as `all_messages` for a list of tensors, which then need no copy to be read."""
        forms = [[_DTYPES.index(tensor.dtype), *tensor.shape] for tensor in tensors]
        text = torch.frombuffer(bytearray(json.dumps(forms), "ascii"), dtype=torch.uint8)
        parts = [torch.tensor([len(text)], device="cpu"), text, *(tensor.cpu().reshape(-1) for tensor in tensors)]
        return [_unpacked(piece) for piece in self._all_bytes(parts, device)]

    def _all_bytes(self, parts: list[Tensor], device: torch.device) -> list[Tensor]:
        """Return each rank's vectors as one run of bytes, in which each starts on a whole word."""
        ends = list(itertools.accumulate(_in_whole_words(part.nbytes) for part in parts))
        lengths = [ends[-1]]
        if self.gather is None:
            lengths = self.all_vectors(torch.tensor(lengths, device=self.carrier(device)))[:, 0].tolist()
        data = torch.zeros(max(lengths), dtype=torch.uint8, device="cpu")
        for part, start in zip(parts, [0, *ends], strict=False):
            data[start : start + part.nbytes].view(part.dtype).copy_(part)
        if self.gather is not None:
            return [piece.cpu() for piece in self.gather(data.to(device), group=self.group)]
        rows = self.all_vectors(data.to(self.carrier(device))).cpu()
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def carrier(self, device: torch.device) -> torch.device:
        """Return a device that the backend takes, of one type on all ranks: an idle rank's state may not have moved."""
        backends = dict(entry.split(":") for entry in dist.get_backend_config(self.group).split(","))
        # An accelerator's own backend is preferred. Gloo names accelerators too, but only copies to the CPU.
        native = [kind for kind, backend in backends.items() if backend != backends.get("cpu")]
        if not native:
            return torch.device("cpu")
        bound: torch.device | None = (self.group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
        return bound or (device if device.type == native[0] else torch.device(native[0]))


def _in_whole_words(length: int) -> int:
    return -(-length // 8) * 8


def _unpacked(data: Tensor) -> list[Tensor]:
    """Return the tensors in a run of bytes: a length, a text of that length with their forms, and then their values."""
    array = data.numpy()
    length = int(array[:8].view("i8")[0])
    start, tensors = 8 + _in_whole_words(length), []
    for kind, *shape in json.loads(array[8 : 8 + length].tobytes()):
        size = math.prod(shape) * _DTYPES[kind].itemsize
        # Through NumPy each gets a storage of its own, without which they could not be saved.
        own = torch.from_numpy(array[start : start + size]) if size else data.new_empty(0)
        tensors.append(own.view(_DTYPES[kind]).view(shape))
        start += _in_whole_words(size)
    return tensors
