"""The formula of a step as one launch: a CUDA graph of the definition itself, recorded once and replayed."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from torch_pccc._inference import statistic_state
from torch_pccc._inference.statistic import Statistic


class _Recording:
    def __init__(self, statistic: Statistic, like: Tensor) -> None:
        self._lock, self._graph = threading.Lock(), torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            self._totals = torch.zeros_like(like)
            with torch.cuda.stream(torch.cuda.Stream(like.device)):  # the default stream cannot be recorded
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    values = statistic_state.headline_of.definition(statistic, self._totals)
                    self._names, self._values = list(values), torch.stack(list(values.values()))
                finally:
                    self._graph.capture_end()

    def __call__(self, totals: Tensor) -> dict[str, Tensor]:
        with self._lock:
            self._totals.copy_(totals)
            self._graph.replay()
            # Views that were made together could not be changed in place by a caller who tracks gradients.
            return dict(zip(self._names, map(Tensor.detach, self._values.clone()), strict=True))


# Each stream has its own recording, since replays on two streams would share one input.
_recordings: weakref.WeakKeyDictionary[Statistic, dict[Any, _Recording]] = weakref.WeakKeyDictionary()


def headline_of(statistic: Statistic, totals: Tensor) -> dict[str, Tensor] | None:
    """Return the estimates of a step, unless the program is recording a graph of its own."""
    if torch.cuda.is_current_stream_capturing() or totals.device.index != torch.cuda.current_device():
        return None
    by_stream, stream = _recordings.setdefault(statistic, {}), torch.cuda.current_stream()
    if stream not in by_stream:
        by_stream[stream] = _Recording(statistic, totals)
    return by_stream[stream](totals)
