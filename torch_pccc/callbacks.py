"""The Lightning callback. It installs itself, so most programs never import this module."""

from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.utilities import CombinedLoader

from torch_pccc._metric.trainer_run import TrainerRun, make_entries_whole

__all__ = ["DropPadding"]


class DropPadding(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Give every torch_pccc metric its one-process value under a `Trainer`.

    It keeps the rows that `DistributedSampler` repeats out of validation, test and prediction; training batches count
    as they were trained on. It also keeps epochs and loaders apart, refuses a monitor in the wrong direction, and
    writes the rows of all ranks into checkpoints for metrics that are `persistent(True)`.

    Every `Trainer` of `lightning` or `pytorch_lightning` gets one once `torch_pccc` is imported. Add your own only to
    set `shorten`.

    Args:
        shorten: Always take the repeat out of the last batch, rather than only for a step that was seen to need it.
    """

    def __init__(self, shorten: bool = False) -> None:
        self.shorten = shorten
        self._run: TrainerRun | None = None
        self._place = 0  # among the Trainer's callbacks, outside a run

    @property
    def state_key(self) -> str:
        """Differ between instances: Lightning refuses two callbacks with one key."""
        return f"DropPadding-{id(self)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Run before all other callbacks, which may update a metric. Of several instances, the first does the work."""
        self._place = next(place for place, callback in enumerate(trainer.callbacks) if callback is self)
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: not isinstance(callback, DropPadding))
        if self is trainer.callbacks[0]:
            shorten = any(callback.shorten for callback in trainer.callbacks if isinstance(callback, DropPadding))
            self._run = TrainerRun(trainer, pl_module, shorten)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer, failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, failed=True)

    def _close(self, trainer: Any, failed: bool) -> None:
        run, self._run = self._run, None
        if run is not None:
            others = [callback for callback in trainer.callbacks if callback is not self]
            trainer.callbacks = [*others[: self._place], self, *others[self._place :]]
            run.close(failed)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # After an exception, this rank may be the only one that saves.
        if not trainer.interrupted and self is next(one for one in trainer.callbacks if isinstance(one, DropPadding)):
            make_entries_whole(pl_module, checkpoint["state_dict"])

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_training_epoch(_listed(trainer.train_dataloader))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            if not self._run.is_in_training_epoch:  # Lightning skips the epoch's first hook after some checkpoints
                self.on_train_epoch_start(trainer, pl_module)
            self._run.start_training_batch(batch_idx, batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.end_training_batch(batch_idx)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_training_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_training()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_evaluation(_listed(trainer.val_dataloaders), pl_module.validation_step)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_evaluation(_listed(trainer.test_dataloaders), pl_module.test_step)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_evaluation(_listed(trainer.predict_dataloaders), pl_module.predict_step)

    def _start_batch(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        if self._run:
            self._run.start_evaluation_batch(batch_idx, batch, dataloader_idx)

    def _end_batch(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        if self._run:
            self._run.end_evaluation_batch(dataloader_idx)

    def _end_batches(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_evaluation_batches()

    def _end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_evaluation()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_batches
    on_validation_end = on_test_end = on_predict_end = _end


def _listed(loaders: Any) -> list[Any]:
    return list(CombinedLoader(loaders).flattened)
