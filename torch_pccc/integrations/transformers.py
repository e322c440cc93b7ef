"""`compute_metrics` for Hugging Face's `Trainer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_pccc._input.arrays import as_tensor
from torch_pccc._input.rules import Task, check_choice
from torch_pccc._metric.scalars import MOST_LOGGED_CLASSES
from torch_pccc.integrations._evaluation_loop import EvaluationLoop, calling_loop
from torch_pccc.metrics import PCCC

__all__ = ["compute_metrics"]

# That Trainer maximises any key that does not end in "loss".
_KEYS = {"pccc": "pccc", "brier": "brier_loss"}


def compute_metrics(task: Task, *, causal: bool = False, **options: Any) -> Callable[..., dict[str, float]]:
    """Return the function to pass to `Trainer(compute_metrics=...)`.

    It reports `pccc`, `brier_loss` and `count`, and with `confidence` also `pccc_se`, `pccc_low`, `pccc_high` and the
    same for `brier_loss`. With `batch_eval_metrics=True` it streams, so that the logits are never all in memory.

    Args:
        task: "multiclass" for sequence, token and language models. "binary" takes one logit or two for each label,
            and "multilabel" one for each.
        causal: Whether each position predicts the next label, as in a causal language model.
        **options: Options of `PCCC`. Here the defaults are `from_logits=True`, `ignore_index=-100` and classes on
            the last axis, and the number of classes is that of the logits.

    Example:
        >>> logits, labels = [[2.0, 0.0], [0.0, 2.0], [9.0, 0.0]], [0, 1, -100]
        >>> compute_metrics("multiclass")((logits, labels))["count"]
        2
    """
    return _Evaluation(task, causal, {"from_logits": True, "ignore_index": -100, "class_dim": -1} | options)


class _Evaluation:
    def __init__(self, task: Task, causal: bool, options: dict[str, Any]) -> None:
        check_choice("task", task, Task)
        self._task, self._causal, self._options = task, causal, options
        self._metric: PCCC | None = None
        self._texts = 0
        self._loop_identity: object = None
        self._new_metric(
            len(options["labels"]) if options.get("labels") is not None else _size_of(options.get("weights"))
        )

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        loop = calling_loop()
        # An error in the model may have broken off the last evaluation.
        if self._metric is None or loop.identity is not self._loop_identity:
            self._metric, self._texts, self._loop_identity = None, 0, loop.identity
        try:
            batches = _batches(prediction[0], prediction[1], loop)
            for number, batch in enumerate(batches, 1):
                logits, labels = _as_tensors(*batch)
                self._texts += labels.shape[:1].numel()
                if compute_result and number == len(batches) and (repeats := loop.repeats_among(self._texts)):
                    logits, labels = logits[:-repeats], labels[:-repeats]
                self._add(logits, labels)
        except BaseException:
            self._metric = None  # a broken-off evaluation must not reach into the next
            raise
        if not compute_result or self._metric is None:
            return {}
        metric, self._metric = self._metric, None
        return _logged(metric.summary().to_dict())

    def _add(self, logits: Tensor, labels: Tensor) -> None:
        if self._causal:
            if labels.ndim < 2 or labels.shape != logits.shape[:-1]:
                raise ValueError(
                    f"`causal=True` needs logits shaped (batch, tokens, classes) and a label for each token, got "
                    f"{tuple(logits.shape)} and {tuple(labels.shape)}."
                )
            logits, labels = logits[:, :-1], labels[:, 1:]
        self._metric = self._metric or self._new_metric(logits.shape[self._options["class_dim"] or -1])
        self._metric.update(logits, labels)

    def _new_metric(self, classes: int) -> PCCC:
        # The Trainer has gathered the rows of all ranks, so each rank sees every row once.
        fixed = {"sync_on_compute": False, "drop_padding": False}
        options: dict[str, Any] = {"num_classes": classes, "num_labels": classes} | self._options | fixed
        return PCCC(self._task, **options)


def _size_of(weights: Any) -> int:
    """Return a number of classes with which the options can be checked before any logits have been seen."""
    return 2 if weights is None or isinstance(weights, str) else len(weights)


def _batches(logits: Any, labels: Any, loop: EvaluationLoop) -> list[tuple[Any, Any]]:
    """Return the batches of a prediction. With `eval_do_concat_batches=False`, the Trainer keeps them in lists."""
    if loop.gathers_objects and not loop.streams:
        raise ValueError(
            "With `eval_use_gather_object=True` on several processes, the Trainer loses texts before it hands them "
            "over. Turn that off, or turn on `batch_eval_metrics`."
        )
    are_lists = isinstance(logits, list) and isinstance(labels, list) and labels and _holds_arrays(labels)
    if are_lists and not loop.gathers_objects:
        return list(zip(logits, labels, strict=True))
    return [(logits, labels)]


def _holds_arrays(items: Sequence[Any]) -> bool:
    first = items[0]
    return _holds_arrays(first) if isinstance(first, tuple) else getattr(first, "ndim", 0) > 0


def _as_tensors(logits: Any, labels: Any) -> tuple[Tensor, Tensor]:
    if isinstance(logits, Mapping):
        logits = logits["logits"]
    if isinstance(labels, tuple) and labels and _holds_arrays(labels):
        raise ValueError(
            "The model has several kinds of label. Name the one to score in `TrainingArguments(label_names=...)`."
        )
    labels = as_tensor("label_ids", labels)
    if isinstance(logits, tuple):  # models put their logits after any further losses, and before caches and states
        logits = next((output for output in logits if _covers(output, labels)), logits[0])
    return as_tensor("predictions", logits), labels


def _covers(output: Any, labels: Tensor) -> bool:
    shape = getattr(output, "shape", ())
    return len(shape) >= min(2, labels.squeeze(-1).ndim) and shape[:1] == labels.shape[:1]


def _logged(record: dict[str, Any]) -> dict[str, float]:
    """Return plain numbers, and few enough for a logger however many classes there are."""
    logged: dict[str, float] = {}
    for field, key in _KEYS.items():
        for suffix in ("", "_se", "_low", "_high"):
            value = record.get(field + suffix)
            if isinstance(value, list):
                if len(value) > MOST_LOGGED_CLASSES:
                    raise ValueError(f"{len(value):,} classes are too many to log each. Pass `average='macro'`.")
                logged |= {f"class_{index}_{key}{suffix}": one for index, one in enumerate(value)}
            elif value is not None:
                logged[key + suffix] = value
    count = record["count"]
    return logged | {"count": max(count) if isinstance(count, list) else count}
