"""The options of P-CCC and Brier, checked once."""

from typing import Literal, NamedTuple

from torch_pccc._faults import HIGHEST, SUM_SLACK
from torch_pccc._inputs import Task, check_choice, checked_confidence, checked_ignore_index, checked_integer

Average = Literal["micro", "macro", "none", None]
Estimator = Literal["u", "v"]


class Options(NamedTuple):
    """Everything that decides what the sums are and how they are read."""

    task: Task
    classes: int
    from_logits: bool
    ignore_index: int | None
    average: Average
    estimator: Estimator
    confidence: float | None

    @classmethod
    def checked(
        cls,
        task: Task,
        classes: int | None,
        from_logits: bool,
        ignore_index: int | None,
        average: Average,
        estimator: Estimator,
        confidence: float | None,
    ) -> "Options":
        """Build the options from a user's arguments."""
        check_choice("task", task, Task)
        check_choice("average", average, Average)
        check_choice("estimator", estimator, Estimator)
        check_choice("from_logits", from_logits, Literal[True, False])
        average = None if average == "none" else average  # TorchMetrics' other spelling
        if task == "binary":
            classes, average = 1, "micro"  # one column: every average is the same
        elif task == "multiclass":
            classes = checked_integer("num_classes", classes, least=2)
        else:
            classes = checked_integer("num_labels", classes, least=1)
        ignore_index, confidence = checked_ignore_index(ignore_index), checked_confidence(confidence)
        return cls(task, classes, bool(from_logits), ignore_index, average, estimator, confidence)

    @property
    def pooled(self) -> bool:
        """Whether the classes form one problem, rather than each a binary problem of its own."""
        return self.average == "micro" and self.task != "multilabel"

    @property
    def parts(self) -> int:
        """The number of problems that sums are kept for."""
        return 1 if self.pooled else self.classes

    @property
    def preds_rule(self) -> str:
        """What a valid prediction is."""
        sums = f" that sum to 1 (within {SUM_SLACK}) over axis 1" if self.task == "multiclass" else ""
        return (
            f"Predictions must be probabilities in [0, 1] (within {HIGHEST - 1:.3f}){sums}. "
            "For logits, pass `from_logits=True`."
        )

    @property
    def target_rule(self) -> str:
        """What a valid label is."""
        allowed = "lie in [0, 1]"
        if self.task == "multiclass":
            allowed = f"be class indices from 0 to {self.classes - 1}, or soft labels that sum to 1,"
        return f"Labels must {allowed} or equal `ignore_index` ({self.ignore_index})."
