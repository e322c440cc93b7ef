"""A batch's positions as two nested loops, so that a kernel can read any strides without a copy."""

from typing import NamedTuple

import torch

from torch_pccc._input.batch import Batch

# With fewer positions than this in a row, the rows make the better inner loop.
_FEW_POSITIONS = 16


class Form(NamedTuple):
    """How a tensor lies in memory."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Steps(NamedTuple):
    """The distances in a tensor between neighbours, in elements."""

    outer: int
    of_class: int
    inner: int


class Walk(NamedTuple):
    """Kernels work on many neighbours of the inner loop at once."""

    outers: int
    inners: int
    steps: tuple[Steps, ...]  # of the predictions, the labels and any weights


def forms_of(batch: Batch) -> tuple[Form, ...]:
    """Return all that a plan for a batch can depend on. A loop repeats a few forms, so plans are cached by them."""
    tensors = batch.preds, batch.target, batch.weight
    return tuple([Form(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors if tensor is not None])


def walk_of(forms: tuple[Form, ...]) -> Walk | None:
    """Return the loops, or None if some tensor's positions are not evenly spaced, as in a cropped image."""
    rows, per_row = forms[0].shape[0], forms[0].shape[2:].numel()
    rows_inside = per_row < _FEW_POSITIONS and rows > per_row
    steps = []
    for shape, strides, _ in forms:
        step = _position_step(shape, strides)
        if step is None:
            return None
        outer, inner = (step, strides[0]) if rows_inside else (strides[0], step)
        steps.append(Steps(outer, strides[1] if shape[1] > 1 else 0, inner))
    return Walk(per_row, rows, tuple(steps)) if rows_inside else Walk(rows, per_row, tuple(steps))


def _position_step(shape: torch.Size, strides: tuple[int, ...]) -> int | None:
    step, span = 0, 1
    for length, stride in zip(shape[:1:-1], strides[:1:-1], strict=True):
        if span == 1:
            step = stride
        elif length > 1 and stride != step * span:
            return None
        span *= length
    return step
