"""A gradient that costs nothing unless it is asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, definition: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.definition = definition
        ctx.save_for_backward(*tensors)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            value = ctx.definition(*tensors)
        if not value.requires_grad:  # an empty batch
            return (None,) * len(ctx.needs_input_grad)
        found = iter(torch.autograd.grad(value, wanted, grads, create_graph=higher_order, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)


def attach(value: Tensor, definition: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Return `value`, which equals `definition(batch)`, with that expression's gradient.

    Training steps log a metric far more often than they differentiate it. This way they keep the fused
    pass and hold no float64 copy of the batch.
    """
    coding, *tensors, _ = batch.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
    attached: Tensor = _Recompute.apply(value, lambda *saved: definition(Batch(coding, *saved)), *tensors)  # type: ignore[no-untyped-call, unused-ignore]
    return attached
