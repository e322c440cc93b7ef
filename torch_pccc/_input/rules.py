"""The options that say what an input is, and the checks that options share."""

import operator
from typing import Any, Literal, NamedTuple

from torch_pccc._input.labels import IGNORED, Labels

Task = Literal["binary", "multiclass", "multilabel"]

_Switch = Literal[True, False]
MAX_STATE_BYTES = 2**28


class Rules(NamedTuple):
    """How to read predictions and labels."""

    task: Task
    classes: int | None = None  # 1 for binary; None in a one-call form until the shapes have been seen
    from_logits: bool = False
    ignore_index: int | None = None
    class_dim: int | None = None
    labels: Labels | None = None
    any_scores: bool = False  # whether predictions are only ranked, so that they may have any scale

    @property
    def ignored_code(self) -> int | None:
        """The value that marks an ignored entry in a batch, whose labels are already class indices."""
        return self.ignore_index if self.labels is None or self.ignore_index is None else IGNORED

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The user's labels as text, for tables and charts."""
        return None if self.labels is None else tuple(map(str, self.labels.values))

    @property
    def row_names(self) -> tuple[str, ...] | None:
        """The names of the entries of a result for each class. Those of multilabel input have none."""
        return self.class_names if self.task == "multiclass" else None

    @property
    def name_parts(self) -> dict[str, object]:
        """The options that change what a state means, for its name."""
        return {"logits": self.from_logits, "ignore": self.ignore_index, "labels": self.labels and self.labels.digest}


def checked_rules(
    task: Task,
    classes: int | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    class_dim: int | None = None,
    labels: Any = None,
) -> Rules:
    """Build the rules from a user's arguments."""
    check_choice("task", task, Task)
    check_choice("from_logits", from_logits, _Switch)
    ignore_index = None if ignore_index is None else checked_integer("ignore_index", ignore_index)
    class_dim = None if class_dim is None else checked_integer("class_dim", class_dim)
    named = None if labels is None else Labels(labels)
    if named is not None:
        classes = len(named.values) if classes is None and task == "multiclass" else classes
        expected = classes if task == "multiclass" else 2
        if len(named.values) != expected:
            meaning = "one for each class" if task == "multiclass" else "(non_event, event)"
            hint = " For more classes, use the task 'multiclass'." if task == "binary" else ""
            raise ValueError(f"`labels` must have {expected} values, {meaning}, got {named}.{hint}")
        if ignore_index is not None and ignore_index in named.values:
            raise ValueError(f"`ignore_index` ({ignore_index}) must not be one of `labels` {named}.")
    if task == "binary":
        classes = 1
    elif classes is not None:
        classes = checked_classes(task, classes)
    return Rules(task, classes, bool(from_logits), ignore_index, class_dim, named)


def checked_classes(task: Task, classes: int | None) -> int:
    """Return the length of the class axis, which a metric must know before it sees a batch."""
    if task == "multiclass":
        return checked_integer("num_classes", classes, least=2)
    return checked_integer("num_labels", classes, least=1)


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in choices.__args__:
        raise ValueError(f"`{name}` must be one of {choices.__args__}, got {value!r}.")


def checked_integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """Return a Python, NumPy or torch integer as an `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"`{name}` must be an integer, got {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    if most is not None and value > most:
        raise ValueError(f"`{name}` must be at most {most:,}, got {value:,}.")
    return operator.index(value)


def checked_level(value: Any) -> float:
    """Return a confidence level as a `float`."""
    if value is None or isinstance(value, str) or not 0 < value < 1:
        raise ValueError(f"`confidence` must lie between 0 and 1, such as 0.95, got {value!r}.")
    return float(value)


def checked_confidence(value: float | None) -> float | None:
    """Return the confidence level, if there is one."""
    return None if value is None else checked_level(value)


def check_state_size(values: float, cause: str) -> None:
    """Refuse options whose float64 state would be too large to keep and sync."""
    if 8 * values > MAX_STATE_BYTES:
        raise ValueError(
            f"{cause} needs a state of {8 * values / 2**20:,.0f} MiB; the limit is {MAX_STATE_BYTES >> 20} MiB."
        )
