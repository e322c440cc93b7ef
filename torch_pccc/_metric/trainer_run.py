"""One run of a Trainer, as the metrics need to know it. The callback reports each hook here."""

import inspect
import itertools
import re
from typing import Any

from torch_pccc._distributed.trainer_loops import TrainerLoops, has_length, start_from_the_first_batch
from torch_pccc._metric import trainer_checks
from torch_pccc._metric.life import Phase, Progress, broken_epochs, progress
from torch_pccc._metric.saving import ENTRY, SavableMetric

_next_epoch = itertools.count(1).__next__
# Wrappers put these into the names of submodules, and some take them out of a state dict's keys again.
_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")


class TrainerRun:
    """One call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, module: Any, shorten: bool) -> None:
        self._trainer, self._module = trainer, module
        self._metrics = self._find_metrics()
        holders = (module, trainer.datamodule)
        self._allows_empty = any(
            getattr(h, "allow_zero_length_dataloader_with_multiple_devices", False) for h in holders
        )
        self._loops = TrainerLoops(trainer, shorten, self._allows_empty and self._metrics_sync)
        self._roll_call = trainer_checks.RollCall(trainer, 0)
        self._training: Phase | None = None
        self._evaluation = Phase(0, None)
        self._has_warned = False
        self._outer = vars(progress).copy()  # a hook of another Trainer may have started this one
        vars(progress).update(vars(Progress(hooks=progress.hooks + 1)))
        progress.lightning_is_reading = lambda: progress.phase is not None and module._current_fx_name is None

    def close(self, failed: bool) -> None:
        """End the run."""
        self._loops.close()
        if failed:  # a checkpoint that is saved now must still know which epoch was broken off
            progress.phase, progress.lightning_is_reading = None, bool
            broken_epochs.update((progress.open_training_epoch, progress.open_evaluation))
        else:
            vars(progress).update(self._outer, hooks=progress.hooks + 1)
            self._warn_of_unread()

    @property
    def is_in_training_epoch(self) -> bool:
        """Whether a training epoch has begun and not yet ended."""
        return progress.open_training_epoch is not None

    def start_training_epoch(self, loaders: list[Any]) -> None:
        """Begin a training epoch, or continue one from a checkpoint."""
        is_resumed = self._trainer.fit_loop.epoch_loop.batch_progress.current.completed > 0
        self._training = Phase(_next_epoch(), 0, is_resumed=is_resumed)
        progress.open_training_epoch = self._training.epoch
        self._loops.start_training(loaders)
        self._move_to(self._training._replace(loader=None))
        trainer_checks.check_monitors(self._trainer)

    def start_training_batch(self, index: int, batch: Any) -> None:
        """Take a training batch in hand."""
        if index == 0 and self._training is not None:
            self._training = self._training._replace(is_resumed=False)
            self._drop_finished_rows()
        self._loops.enter_training(index, batch)
        self._move_to(self._training)

    def end_training_batch(self, index: int) -> None:
        """Put a training batch down."""
        progress.hooks += 1
        if index == 0:
            trainer_checks.check_monitors(self._trainer)

    def end_training_epoch(self) -> None:
        """Note that no more batches of this epoch will come."""
        self._loops.leave()
        progress.open_training_epoch = None
        self._move_to(self._training and self._training._replace(loader=None))
        trainer_checks.check_monitors(self._trainer)

    def start_evaluation(self, loaders: list[Any], step: Any) -> None:
        """Begin a validation, a test or a prediction."""
        self._warn_of_unread()
        self._metrics = self._find_metrics()
        self._drop_finished_rows()
        if self._metrics and self._trainer.validating:
            start_from_the_first_batch(self._trainer._active_loop)
        self._evaluation = Phase(_next_epoch(), None, self._trainer.sanity_checking)
        progress.open_evaluation = self._evaluation.epoch
        serials = {metric._pipeline.info.serial for metric in self._metrics}
        self._loops.start_evaluation(loaders, "dataloader_iter" in inspect.signature(step).parameters, serials)
        may_be_idle = self._allows_empty or not all(map(has_length, loaders))
        takes_roll = may_be_idle and self._metrics_sync and not self._trainer.predicting
        self._roll_call = trainer_checks.RollCall(self._trainer, len(loaders) if takes_roll else 0)
        self._move_to(self._evaluation)

    def start_evaluation_batch(self, index: int, batch: Any, loader: int | None) -> None:
        """Take an evaluation batch in hand."""
        self._roll_call.skip_to(loader or 0)
        self._loops.enter_evaluation(index, batch, loader)
        self._move_to(self._evaluation._replace(loader=loader or 0))

    def end_evaluation_batch(self, loader: int | None) -> None:
        """Put an evaluation batch down."""
        progress.hooks += 1
        self._roll_call.after_batch(loader or 0)

    def end_evaluation_batches(self) -> None:
        """Note that no more batches will come. The hooks at the epoch's end follow."""
        self._roll_call.skip_to(None)
        self._loops.end_evaluation()
        self._move_to(self._evaluation)

    def end_evaluation(self) -> None:
        """End an evaluation. Its values have been read, and any checkpoint is about to be saved."""
        self._loops.leave()
        progress.open_evaluation = None
        progress.hooks += 1
        if self._trainer.sanity_checking:  # whose values many programs do not read
            for metric in self._metrics:
                metric._pipeline.was_called_in = None
        if self._trainer.state.fn == "fit":
            trainer_checks.check_monitors(self._trainer)

    def end_training(self) -> None:
        """Leave the last epoch, so that a value which is read from here on may pool several."""
        self._move_to(None)

    @property
    def _metrics_sync(self) -> bool:
        return self._trainer.world_size > 1 and any(metric.sync_on_compute for metric in self._metrics)

    def _find_metrics(self) -> list[SavableMetric[Any]]:
        return [module for module in self._module.modules() if isinstance(module, SavableMetric)]

    def _move_to(self, phase: Phase | None) -> None:
        progress.phase = phase
        progress.hooks += 1

    def _drop_finished_rows(self) -> None:
        for metric in self._metrics:
            metric._drop_finished_rows()

    def _warn_of_unread(self) -> None:
        self._has_warned = self._has_warned or trainer_checks.warn_of_unread(self._metrics, self._module)
        for metric in self._metrics:
            metric._pipeline.was_called_in = None


def make_entries_whole(module: Any, state_dict: dict[str, Any]) -> None:
    """Replace this rank's share of each persistent metric with the rows of all ranks. Every rank must call this."""
    keys = {_WRAPPERS.sub("", key): key for key in state_dict if key.endswith(ENTRY)}
    for name, metric in module.named_modules(remove_duplicate=False):
        if isinstance(metric, SavableMetric):
            for key, entry in metric.whole_state_dict(_WRAPPERS.sub("", f"{name}.")).items():
                if key in keys:  # under FSDP, only rank 0 may hold the state dict
                    state_dict[keys[key]] = entry
