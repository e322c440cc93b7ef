"""Mistakes in how a Trainer's program uses the metrics, found from what it logs."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torchmetrics import MetricCollection

from torch_pccc._metric.adapter import StreamingMetric
from torch_pccc._metric.scalars import Scalar


def logged_metrics(trainer: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each of our metrics that the running loop has logged, after Lightning's record of how it was logged."""
    for result in (trainer._results or {}).values():
        if isinstance(value := getattr(result, "value", None), StreamingMetric | Scalar):
            yield result.meta, value


def check_monitors(trainer: Any) -> None:
    """Refuse a callback that would keep the worst model, or stop one that is improving."""
    for meta, metric in logged_metrics(trainer):
        if metric.higher_is_better is None:
            continue
        right = "max" if metric.higher_is_better else "min"
        suffix = (
            f"/dataloader_idx_{meta.dataloader_idx}"
            if meta.add_dataloader_idx and meta.dataloader_idx is not None
            else ""
        )
        keys = [f"{meta.name}{level}{suffix}" for level in ("", "_step", "_epoch")]
        for callback in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
            if getattr(callback, "monitor", None) in keys and getattr(callback, "mode", right) != right:
                raise ValueError(
                    f"`{type(callback).__name__}` monitors '{callback.monitor}' with mode='{callback.mode}', but "
                    f'{"higher" if metric.higher_is_better else "lower"} is better there. Pass `mode="{right}"`.'
                )


def warn_of_unread(metrics: Sequence[StreamingMetric[Any]], module: torch.nn.Module) -> bool:
    """Warn if an evaluation called a metric and nothing has read its epoch value since. Return whether one did."""
    unread = [metric for metric in metrics if metric._pipeline.was_called_in is not None]
    # A collection calls all of its members, and reading one of them is enough.
    for collection in (part for part in module.modules() if unread and isinstance(part, MetricCollection)):
        members = {id(member) for member in collection.modules() if isinstance(member, StreamingMetric)}
        if members - set(map(id, unread)):
            unread = [metric for metric in unread if id(metric) not in members]
    if unread:
        warnings.warn(
            f"An evaluation loop called {unread[0]!r} on its batches, but never read its epoch value. If the batch "
            "values are logged, Lightning reports their mean, which is not the value of the epoch. "
            "Log `metric.scalars()`, or the metric itself.",
            stacklevel=2,
        )
    return bool(unread)


class RollCall:
    """Finds a rank that has no batches while the others log a metric in their step, and would wait for it for ever.

    Each rank answers once for each loader: after its first batch, or else as soon as it knows that none will come.
    """

    def __init__(self, trainer: Any, loaders: int) -> None:
        self._trainer, self._loaders, self._answered = trainer, loaders, 0

    def skip_to(self, loader: int | None) -> None:
        """Answer for the loaders before this one, or for all, that gave no batch."""
        while self._answered < (self._loaders if loader is None else min(loader, self._loaders)):
            self._answer(idle=True, logs=False)

    def after_batch(self, loader: int) -> None:
        """Answer for a loader, if this was its first batch."""
        if self._answered == loader < self._loaders:
            logs = any(
                meta.on_epoch and meta.dataloader_idx in (None, loader) for meta, _ in logged_metrics(self._trainer)
            )
            self._answer(idle=False, logs=logs)

    def _answer(self, idle: bool, logs: bool) -> None:
        self._answered += 1
        strategy = self._trainer.strategy
        answers = strategy.reduce(
            torch.tensor([idle, logs], dtype=torch.float32, device=strategy.root_device), reduce_op="sum"
        )
        if answers.all():
            raise ValueError(
                f"{int(answers[0])} rank(s) have no batches to evaluate, so they never log the metric that the others "
                "log in their step, and its sync would wait for them for ever. Log it in `on_validation_epoch_end` or "
                "`on_test_epoch_end`, which every rank reaches."
            )
