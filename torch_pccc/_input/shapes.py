"""Working out from shapes alone where an input's rows, classes and positions are."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch_pccc._input.rules import Rules

type Shape = tuple[int, ...]


class Coding(NamedTuple):
    """What axis 1 of a batch's tensors stands for. Unless a flag says otherwise, it is a value for each class."""

    classes: int
    preds_are_indices: bool = False
    preds_are_two_columns: bool = False  # of a binary task: the non-event's, then the event's
    target_is_indices: bool = False


class Arrangement(NamedTuple):
    """How to view an input as (rows, classes, positions...)."""

    coding: Coding
    preds_shape: Shape
    target_shape: Shape
    class_axis: int = 1  # of the input; it is moved to axis 1 before the reshaping
    shown_axis: int | None = None  # 1 or −1, if the shapes ruled out the other one
    ambiguous: bool = False  # the last axis fits as well as axis 1


AMBIGUOUS_AXIS = (
    "Both axis 1 and the last axis of `preds` could hold the classes. Say which with `class_dim=1` or `class_dim=-1`. "
    "A list of batches must be concatenated first."
)


def same_but_for_ones(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes differ only in axes of size 1, so that a view turns one into the other."""
    return a == b or [size for size in a if size != 1] == [size for size in b if size != 1]


@functools.lru_cache(maxsize=1024)
def arrange(rules: Rules, preds: Shape, target: Shape, integer_preds: bool, transposed: bool) -> Arrangement:
    """Return the arrangement of two shapes. `transposed` says that axis 1 of the predictions is last in memory."""
    preds, target = tuple(preds), tuple(target)
    if rules.task == "binary" and same_but_for_ones(preds, target):
        shape = _one_value_per_position(preds, target)
        return Arrangement(Coding(1), shape, shape)
    if rules.task == "binary":
        return _by_class_axis(rules, preds, target, transposed)
    if preds == (0,) and rules.classes is not None:  # an empty list
        preds = (0, rules.classes)
        target = preds if target == (0,) else target
    if rules.task == "multiclass" and integer_preds and _are_class_indices(rules, preds, target):
        if rules.classes is None or rules.from_logits:
            raise ValueError("Class indices as `preds` need `num_classes=` or `labels=`, and cannot be `from_logits`.")
        shape = _one_value_per_position(preds, target)
        return Arrangement(Coding(rules.classes, preds_are_indices=True, target_is_indices=True), shape, shape)
    return _by_class_axis(rules, preds, target, transposed)


def _are_class_indices(rules: Rules, preds: Shape, target: Shape) -> bool:
    """Whether integer predictions are class indices. With a class axis, they and the labels are one-hot vectors."""
    if not same_but_for_ones(preds, target):
        return False
    if len(preds) < 2:
        return True
    if rules.classes is None:
        return preds[1] == 1
    axis = 1 if rules.class_dim is None else rules.class_dim
    return not (-len(preds) <= axis < len(preds) and preds[axis] == rules.classes and len(preds) == len(target))


def _one_value_per_position(preds: Shape, target: Shape) -> Shape:
    if preds == target and preds:
        return (preds[0], 1, *preds[1:])
    # The two differ in their first axis only if `squeeze()` took it from a batch of one row.
    rows, *positions = preds if preds and preds[:1] == target[:1] else (1, *preds)
    return (rows, 1, *(size for size in positions if size != 1))


def _by_class_axis(rules: Rules, preds: Shape, target: Shape, transposed: bool) -> Arrangement:
    if rules.class_dim is not None and not -len(preds) <= rules.class_dim < len(preds):
        raise ValueError(f"`class_dim={rules.class_dim}` is no axis of `preds`, whose shape is {preds}.")
    if rules.class_dim is not None or len(preds) <= 2:
        found = _with_axis(rules, preds, target, 1 if rules.class_dim is None else rules.class_dim)
    else:
        first, last = _with_axis(rules, preds, target, 1), _with_axis(rules, preds, target, -1)
        nothing_to_go_by = rules.classes is None and first is not None and not first.coding.target_is_indices
        if first is not None and last is not None and not transposed and not nothing_to_go_by:
            found = first._replace(ambiguous=True)
        elif first is not None:
            found = first._replace(shown_axis=1)
        else:
            found = None if last is None else last._replace(shown_axis=-1)
    if found is None:
        raise ValueError(_mismatch(rules, preds, target))
    return found


def _with_axis(rules: Rules, preds: Shape, target: Shape, axis: int) -> Arrangement | None:
    """Return the arrangement with the classes on `axis`, or None if the shapes do not fit it."""
    if len(preds) < 2:
        return None
    others = list(preds)
    size = others.pop(axis)
    per_class, per_position = (others[0], size, *others[1:]), (others[0], 1, *others[1:])
    one_label_each = same_but_for_ones(target, per_position)
    if rules.task == "binary":
        fits = size == 2 and one_label_each
        return Arrangement(Coding(1, preds_are_two_columns=True), per_class, per_position, axis) if fits else None
    if rules.classes not in (None, size) or size < (2 if rules.task == "multiclass" else 1):
        return None
    if rules.task == "multiclass" and one_label_each:
        return Arrangement(Coding(size, target_is_indices=True), per_class, per_position, axis)
    return Arrangement(Coding(size), per_class, per_class, axis) if same_but_for_ones(target, preds) else None


def _mismatch(rules: Rules, preds: Shape, target: Shape) -> str:
    if rules.task == "binary":
        return (
            f"Binary `preds` and `target` must have the same shape, got {preds} and {target}. "
            "`preds` may also have two columns for each label."
        )
    axis = 1 if rules.class_dim is None else rules.class_dim
    least = 2 if rules.task == "multiclass" else 1
    if len(preds) < 2 or rules.classes not in (None, preds[axis]) or preds[axis] < least:
        where = "Name another class axis with `class_dim=`." if rules.class_dim is None else f"`class_dim` is {axis}."
        indices = " Class indices must have an integer dtype." if same_but_for_ones(preds, target) else ""
        order = " Predictions come first, then labels." if len(preds) < len(target) else ""
        return (
            f"`preds` must have shape (N, {rules.classes or 'C'}, ...) for task '{rules.task}', got {preds}. "
            f"{where}{indices}{order}"
        )
    positions = tuple(size for index, size in enumerate(preds) if index != axis % len(preds))
    allowed = f"{positions} for class indices or " if rules.task == "multiclass" else ""
    return f"`target` must have shape {allowed}{preds} to match {rules.task} `preds`, got {target}."


@functools.lru_cache(maxsize=1024)
def arrange_per_row(name: str, given: Shape, preds: Shape, per_label: bool) -> Shape:
    """Return the shape as which weights or ids broadcast against arranged predictions."""
    rows, classes, *positions = preds
    shapes = [(rows, 1, *[1] * len(positions)), (rows, 1, *positions), *[(rows, classes, *positions)] * per_label]
    # A weight for each label, shaped (1, L), would pass for one per row in a batch of L rows.
    is_one_row_of_labels = per_label and len(given) == len(preds) and given[0] != rows
    for shape in shapes:
        if same_but_for_ones(given, shape) and not is_one_row_of_labels:
            return shape
    raise ValueError(
        f"`{name}` must have one value per row, shape {(rows,)}, or per position, shape "
        f"{tuple(preds) if per_label else (rows, *positions)}, got {tuple(given)}."
    )
