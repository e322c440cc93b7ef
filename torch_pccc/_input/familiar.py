"""Input of a form that has been checked before. A loop repeats one, and the checks cost more than a small sum."""

from typing import Any

import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.shapes import Arrangement


def form_of(tensor: Any) -> tuple[Any, ...] | None:
    """Return all that reading a plain tensor depends on. Anything else has no form."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_neg()


class Familiar:
    """How tensors of one form, or several such inputs joined along their rows, become a batch."""

    def __init__(self, tensors: tuple[Tensor, Tensor, Tensor | None], batch: Batch, arrangement: Arrangement) -> None:
        preds, _, weight = tensors
        self._forms = tuple(map(form_of, tensors))
        self.rows, self.size, self.is_cpu, self.device = batch.rows, batch.size, preds.is_cpu, preds.device
        self.has_graph = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        # Whether the batch is views that start where the tensors do, so that a kernel may be given either.
        pairs = ((given, view) for given, view in zip(tensors, batch[1:4], strict=True) if view is not None)
        self.is_read_in_place = self.is_cpu and all(given.data_ptr() == view.data_ptr() for given, view in pairs)  # type: ignore[union-attr]
        self._coding, self._class_axis = batch.coding, arrangement.class_axis
        self._preds_shape = None if preds.shape == batch.preds.shape else (-1, *batch.preds.shape[1:])
        self._target_shape = (-1, *batch.target.shape[1:])
        if weight is not None and batch.weight is not None:
            per_row = weight.numel() == batch.rows
            self._weight_shape = (-1, *[1] * (batch.preds.ndim - 1)) if per_row else (-1, *batch.weight.shape[1:])
            self._spread_weight = (-1, *batch.weight.shape[1:])

    @classmethod
    def of(cls, tensors: tuple[Any, Any, Any], batch: Batch, arrangement: Arrangement) -> "Familiar | None":
        """Remember how an input was read, if that took no more than views which keep the rows on axis 0."""
        given = tensors[:2] if tensors[2] is None else tensors
        if arrangement.ambiguous or not batch.size or not all(map(form_of, given)):
            return None
        if any(tensor.shape[:1] != (batch.rows,) or tensor.device != batch.preds.device for tensor in given):
            return None
        moves_only_preds = arrangement.class_axis == -1 and batch.target.shape[1] == 1 and batch.preds.ndim > 2
        return cls(tensors, batch, arrangement) if arrangement.class_axis == 1 or moves_only_preds else None

    def fits(self, preds: Any, target: Any, weight: Any) -> bool:
        """Whether an input has this form."""
        of_preds, of_target, of_weight = self._forms
        weights_fit = weight is None if of_weight is None else form_of(weight) == of_weight
        return weights_fit and form_of(preds) == of_preds and form_of(target) == of_target

    def batch(self, preds: Tensor, target: Tensor, weight: Tensor | None = None) -> Batch:
        """Return the batch of tensors of this form, with any number of rows."""
        if self._class_axis != 1:
            preds = preds.movedim(-1, 1)
        elif self._preds_shape is not None:
            preds = preds.reshape(*self._preds_shape)
        if weight is not None:
            weight = weight.reshape(*self._weight_shape).expand(*self._spread_weight)
        return Batch(self._coding, preds, target.reshape(*self._target_shape), weight)
