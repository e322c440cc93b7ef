"""Input of a form that has been checked before. A loop repeats one, and the checks cost more than a small sum."""

from typing import Any

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.shapes import Arrangement


def form_of(preds: Any, target: Any, weight: Any) -> tuple[Any, ...] | None:
    """Return all that reading an input depends on, or None unless it is plain tensors with no graph behind them."""
    if type(preds) is not Tensor or type(target) is not Tensor or preds.requires_grad or target.requires_grad:
        return None
    if preds.layout is not torch.strided or target.layout is not torch.strided:
        return None
    form = preds.shape, preds.stride(), preds.dtype, preds.device, target.shape, target.dtype, target.device
    if weight is None:
        return form
    if type(weight) is not Tensor or weight.requires_grad or weight.layout is not torch.strided:
        return None
    return *form, weight.shape, weight.dtype, weight.device


class Familiar:
    """How tensors of one form, or several such inputs joined along their rows, become a batch."""

    def __init__(self, form: tuple[Any, ...], batch: Batch, arrangement: Arrangement, weight: Tensor | None) -> None:
        self.form, self.size, self.is_cpu, self.device = form, batch.size, batch.preds.is_cpu, batch.preds.device
        self._coding, self._class_axis = batch.coding, arrangement.class_axis
        self._preds_shape = None if form[0] == batch.preds.shape else (-1, *batch.preds.shape[1:])
        self._target_shape = (-1, *batch.target.shape[1:])
        if weight is not None and batch.weight is not None:
            per_row = weight.numel() == batch.rows
            self._weight_shape = (-1, *[1] * (batch.preds.ndim - 1)) if per_row else (-1, *batch.weight.shape[1:])
            self._spread_weight = (-1, *batch.weight.shape[1:])

    @classmethod
    def of(cls, tensors: tuple[Any, Any, Any], batch: Batch, arrangement: Arrangement) -> "Familiar | None":
        """Remember how an input was read, if that took no more than views which keep the rows on axis 0."""
        form, given = form_of(*tensors), [tensor for tensor in tensors if tensor is not None]
        if form is None or arrangement.ambiguous or not batch.size:
            return None
        if any(tensor.shape[:1] != (batch.rows,) or tensor.device != batch.preds.device for tensor in given):
            return None
        moves_only_preds = arrangement.class_axis == -1 and batch.target.shape[1] == 1 and batch.preds.ndim > 2
        return cls(form, batch, arrangement, tensors[2]) if arrangement.class_axis == 1 or moves_only_preds else None

    def batch(self, preds: Tensor, target: Tensor, weight: Tensor | None = None) -> Batch:
        """Return the batch of tensors of this form, with any number of rows."""
        if self._class_axis != 1:
            preds = preds.movedim(-1, 1)
        elif self._preds_shape is not None:
            preds = preds.reshape(*self._preds_shape)
        if weight is not None:
            weight = weight.reshape(*self._weight_shape).expand(*self._spread_weight)
        return Batch(self._coding, preds, target.reshape(*self._target_shape), weight)
