"""A batch: a user's input as views with rows on axis 0, classes on axis 1 and positions on the rest."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._input.arrays import Data, as_array, as_tensor, check_alignment, check_column_order, column_names
from torch_pccc._input.labels import holds_numbers
from torch_pccc._input.rules import Rules
from torch_pccc._input.shapes import Arrangement, Coding, arrange, arrange_per_row, same_but_for_ones
from torch_pccc._input.tracing import needs_gradient


class Batch(NamedTuple):
    """Tensors on one device whose shapes agree. Their values have not been looked at."""

    coding: Coding
    preds: Tensor
    target: Tensor
    weight: Tensor | None = None  # axis 1 has size 1, unless each label has its own
    cluster: Tensor | None = None  # a vector with the int64 id of each row's independent unit

    @property
    def rows(self) -> int:
        """The length of axis 0."""
        return self.preds.shape[0]

    @property
    def size(self) -> int:
        """The number of positions times the number of classes, which is what the work follows."""
        return self.preds.numel() * (self.coding.classes if self.coding.preds_are_indices else 1)

    @property
    def needs_gradient(self) -> bool:
        """Whether autograd would record work on this batch."""
        return needs_gradient(self.preds) or needs_gradient(self.target) or needs_gradient(self.weight)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with each of its tensors changed."""
        coding, preds, target, weight, cluster = self
        return Batch(
            coding,
            change(preds),
            change(target),
            None if weight is None else change(weight),
            None if cluster is None else change(cluster),
        )

    def detached(self) -> "Batch":
        """Return the batch with no graph behind it."""
        if (
            self.preds.requires_grad
            or self.target.requires_grad
            or (self.weight is not None and self.weight.requires_grad)
        ):
            return self.map(Tensor.detach)
        return self

    def narrow(self, axis: int, start: int, length: int) -> "Batch":
        """Return a slice along the rows or along a position axis."""
        return self.map(lambda tensor: tensor.narrow(axis, start, length) if axis < tensor.ndim else tensor)

    def grouped(self, rows: int) -> "Batch":
        """Undo a batch-first flattening: make each of `rows` equal runs of rows into the positions of one row."""
        return self.map(lambda tensor: tensor.unflatten(0, (rows, -1)).movedim(1, 2))

    def flattened(self) -> "Batch":
        """Make each position a row of its own."""
        positions = self.preds[:1, :1].numel()
        flat = self._replace(cluster=None).map(lambda tensor: tensor.movedim(1, -1).flatten(0, -2))
        return flat if self.cluster is None else flat._replace(cluster=self.cluster.repeat_interleave(positions))

    def with_classes_last(self) -> "Batch":
        """Return the other reading of an ambiguous batch, whose last axis is as long as its class axis."""
        preds = self.preds.movedim(-1, 1)

        def follow(tensor: Tensor) -> Tensor:
            if tensor.ndim == 1:
                return tensor
            return tensor.movedim(-1, 1) if tensor.shape[1] > 1 else tensor.reshape(preds[:, :1].shape)

        return self.map(follow)


def read_batch(
    rules: Rules, preds: Data, target: Data, weight: Data | None = None, cluster: Data | None = None
) -> tuple[Batch, Arrangement]:
    """Check shapes and types, and return the batch with the arrangement that was found.

    No value is read. An ambiguous input is read with its classes on axis 1, and the arrangement says so.
    """
    if type(preds) is not Tensor or type(target) is not Tensor:
        check_alignment(preds=preds, target=target, sample_weight=weight, cluster=cluster)
    if rules.labels is None:
        p, y = as_tensor("preds", preds), as_tensor("target", target)
    else:
        p, y = _encoded(rules, preds, target)
    transposed = p.ndim > 2 and p.stride(1) == 1 and p.stride(-1) != 1
    arrangement = arrange(rules, p.shape, y.shape, not p.is_floating_point(), transposed)
    coding, preds_shape, target_shape, class_axis, _, _ = arrangement
    w = None if weight is None else as_tensor("sample_weight", weight)
    if class_axis != 1:
        if target_shape == preds_shape:
            y = y.reshape(p.shape).movedim(class_axis, 1)
            w = w.movedim(class_axis, 1) if w is not None and w.shape == p.shape else w
        p = p.movedim(class_axis, 1)
    if p.is_mps:  # it has no float64
        p = p.cpu()
    if w is not None:
        shape = arrange_per_row("sample_weight", w.shape, preds_shape, rules.task == "multilabel")
        w = w.to(p.device).reshape(*shape).expand(shape[0], shape[1], *preds_shape[2:])
    batch = Batch(
        coding,
        p if p.shape == preds_shape else p.reshape(*preds_shape),
        (y if y.device == p.device else y.to(p.device)).reshape(*target_shape),
        w,
    )
    return batch if cluster is None else _with_cluster(batch, cluster), arrangement


def _with_cluster(batch: Batch, cluster: Data) -> Batch:
    try:
        ids = as_tensor("cluster", cluster)
    except TypeError:
        ids = None
    if ids is None or (ids.is_floating_point() and ids.numel()):
        raise TypeError(
            "`cluster` must hold integer ids in `update`, with the same id for a unit on every rank. "
            "Number them in the data set. The one-call forms take ids of any type."
        )
    if arrange_per_row("cluster", ids.shape, batch.preds.shape, False)[0] != ids.numel():
        batch = batch.flattened()
    return batch._replace(cluster=ids.to(batch.preds.device, torch.int64).reshape(-1))


def _encoded(rules: Rules, preds: Data, target: Data) -> tuple[Tensor, Tensor]:
    """Turn label values into class indices: in `target`, and in `preds` if those are hard predictions."""
    assert rules.labels is not None
    for name, data in (("preds", preds), ("target", target)):
        if names := column_names(data):
            check_column_order(name, names, "labels", [str(value) for value in rules.labels.values])
    try:
        p = as_tensor("preds", preds)
    except TypeError:
        p = None
    shape = as_tensor("target", target).shape if holds_numbers(target) else as_array("target", target).shape
    one_for_each_label = p is not None and same_but_for_ones(p.shape, shape)
    if p is not None and p.is_floating_point() and one_for_each_label and rules.task == "multiclass" and p.ndim > 1:
        return p, as_tensor("target", target)  # soft labels have no values to name
    if p is None or (one_for_each_label and not p.is_floating_point() and not rules.any_scores):
        p = rules.labels.encode("preds", preds, None)
    return p, rules.labels.encode("target", target, rules.ignore_index)
