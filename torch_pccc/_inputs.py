"""What a batch may be: the rules of shape and type, and of the options that describe it."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor

from torch_pccc._arrays import Data, as_tensor, tracked

Task = Literal["binary", "multiclass", "multilabel"]

MAX_STATE_BYTES = 2**28


class Batch(NamedTuple):
    """Views of the input with rows on axis 0, classes on axis 1 and positions on the rest.

    Axis 1 has size 1 in binary input, in class indices, and in weights that all classes share.
    """

    preds: Tensor
    target: Tensor
    weight: Tensor | None

    @property
    def requires_grad(self) -> bool:
        """Whether autograd would record work on this batch."""
        return tracked(self.preds) or tracked(self.target) or tracked(self.weight)

    def detached(self) -> "Batch":
        """Return the batch with no graph behind it."""
        if not self.requires_grad:
            return self
        return Batch(self.preds.detach(), self.target.detach(), None if self.weight is None else self.weight.detach())

    def narrow(self, axis: int, start: int, length: int) -> "Batch":
        """Return a slice along the rows or a position axis."""
        preds, target, weight = self
        return Batch(
            preds.narrow(axis, start, length),
            target.narrow(axis, start, length),
            None if weight is None else weight.narrow(axis, start, length),
        )


def as_batch(task: Task, preds: Data, target: Data, sample_weight: Data | None, classes: int | None = None) -> Batch:
    """Check shapes and types. No value is read and nothing is copied within a device."""
    p, y = as_tensor("preds", preds), as_tensor("target", target)
    p, y = _align_binary(p, y) if task == "binary" else _align_classes(task, p, y, classes)
    w = None if sample_weight is None else _align_weight(task, as_tensor("sample_weight", sample_weight), p)
    if p.is_mps:  # it has no float64
        p = p.cpu()
    device = p.device
    return Batch(p, y if y.device == device else y.to(device), None if w is None else w.to(device))


def same_but_for_ones(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes differ only in axes of size 1, so that a view turns one into the other."""
    return a == b or [size for size in a if size != 1] == [size for size in b if size != 1]


def _align_binary(preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if preds.shape == target.shape and preds.ndim:
        return preds.unsqueeze(1), target.unsqueeze(1)
    if not same_but_for_ones(preds.shape, target.shape):
        hint = " Pass the event's column alone, as in `preds[:, 1]`." if preds.shape[1:2] == (2,) else ""
        raise ValueError(
            f"Binary `preds` and `target` must have the same shape, got {tuple(preds.shape)} "
            f"and {tuple(target.shape)}.{hint}"
        )
    # The two differ in their first axis only if `squeeze()` took it from a batch of one row.
    rows, *positions = preds.shape if preds.ndim and preds.shape[:1] == target.shape[:1] else (1, *preds.shape)
    shape = (rows, 1, *(size for size in positions if size != 1))
    return preds.reshape(shape), target.reshape(shape)


def _align_classes(task: Task, preds: Tensor, target: Tensor, classes: int | None) -> tuple[Tensor, Tensor]:
    if classes is not None and preds.shape == (0,):
        preds = preds.reshape(0, classes)
        target = target.reshape(0, classes) if target.shape == (0,) else target
    shape = preds.shape
    if len(shape) >= 2 and classes in (None, shape[1]):
        indices = (shape[0], 1, *shape[2:])
        if task == "multiclass" and same_but_for_ones(target.shape, indices):
            return preds, target.reshape(indices)
        if same_but_for_ones(target.shape, shape):
            return preds, target.reshape(shape)
        allowed = f"{(shape[0], *shape[2:])} for class indices or " if task == "multiclass" else ""
        problem = (
            f"`target` must have shape {allowed}{tuple(shape)} to match {task} `preds`, got {tuple(target.shape)}."
        )
    else:
        problem = f"`preds` must have shape (N, {classes or 'C'}, ...) for task '{task}', got {tuple(shape)}."
    if len(shape) > 2 and (shape[-1] == classes or shape[:-1] == target.shape):
        problem += " Classes go on axis 1: pass `preds.movedim(-1, 1)`, which copies nothing."
    raise ValueError(problem)


def _align_weight(task: Task, weight: Tensor, preds: Tensor) -> Tensor:
    rows, classes, *positions = preds.shape
    layouts = [(rows, 1, *[1] * len(positions)), (rows, 1, *positions)]
    if task == "multilabel":
        layouts.append((rows, classes, *positions))
    by_label = task == "multilabel" and weight.ndim == preds.ndim and weight.shape[0] != rows
    for layout in () if by_label else layouts:
        if same_but_for_ones(weight.shape, layout):
            return weight.reshape(layout).expand(rows, layout[1], *positions)
    raise ValueError(
        f"`sample_weight` must have one value per row, shape {(rows,)}, or per position, shape "
        f"{(rows, *positions) if task != 'multilabel' else tuple(preds.shape)}, got {tuple(weight.shape)}."
    )


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise ValueError(f"`{name}` must be one of {get_args(choices)}, got {value!r}.")


def checked_integer(name: str, value: Any, least: int | None = None) -> int:
    """Return a Python, NumPy or torch integer as an `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"`{name}` must be an integer, got {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    return operator.index(value)


def checked_ignore_index(value: int | None) -> int | None:
    """Return `ignore_index` as an `int`, if there is one."""
    return None if value is None else checked_integer("ignore_index", value)


def checked_confidence(value: float | None) -> float | None:
    """Return the confidence level as a `float`, if there is one."""
    if value is not None and (isinstance(value, str) or not 0 < value < 1):
        raise ValueError(f"`confidence` must lie between 0 and 1, such as 0.95, got {value!r}.")
    return None if value is None else float(value)


def check_state_size(values: float, cause: str) -> None:
    """Refuse options whose float64 state would be too large to keep and sync."""
    if 8 * values > MAX_STATE_BYTES:
        raise ValueError(
            f"{cause} needs a state of {8 * values / 2**20:,.0f} MiB; the limit is {MAX_STATE_BYTES >> 20} MiB."
        )
