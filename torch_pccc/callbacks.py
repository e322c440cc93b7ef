"""The Lightning callback. It installs itself, so most programs never import this module."""

import inspect
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.utilities import CombinedLoader

from torch_pccc import _padding
from torch_pccc._loaders import UNKNOWN, Layout, layout_of
from torch_pccc._streaming import Streaming

__all__ = ["DropPadding"]


class DropPadding(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Keep the rows that `DistributedSampler` repeats out of every torch_pccc metric.

    It acts on validation and test batches; training batches count as they were trained on. It also
    writes the rows of all ranks into checkpoints, for metrics that are `persistent(True)`.

    Every `Trainer` of `lightning` or `pytorch_lightning` gets one once `torch_pccc` is imported.
    Adding another does no harm.
    """

    def __init__(self) -> None:
        self._layouts: list[Layout | None] = []

    @property
    def state_key(self) -> str:
        """Differ between instances: Lightning refuses two callbacks with one key."""
        return f"DropPadding-{id(self)}"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Run first, so that other callbacks which update a metric find the right record."""
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: not isinstance(callback, DropPadding))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Read the layout of each loader."""
        self._read(trainer.val_dataloaders, trainer.num_val_batches, pl_module.validation_step)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """Read the layout of each loader."""
        self._read(trainer.test_dataloaders, trainer.num_test_batches, pl_module.test_step)

    def _read(self, loaders: Any, limits: list[float], step: Any) -> None:
        fetches_itself = "dataloader_iter" in inspect.signature(step).parameters
        self._layouts = []
        for loader, limit in zip(CombinedLoader(loaders).flattened, limits, strict=False):
            layout = layout_of(loader)
            if layout is not None and fetches_itself:
                layout = UNKNOWN
            # `limit_val_batches` may end the loop before the repeat.
            self._layouts.append(None if layout is None or limit < layout.batches else layout)

    def _enter_batch(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        if dataloader_idx is None and len(self._layouts) != 1:  # a CombinedLoader's batch mixes its loaders
            self._enter_unknown()
        else:
            _padding.enter(self._layouts[dataloader_idx or 0], batch_idx)

    def _enter_unknown(self, *_: Any, **__: Any) -> None:
        _padding.enter(UNKNOWN if any(self._layouts) else None)

    def _leave(self, *_: Any, **__: Any) -> None:
        _padding.enter(None)

    on_validation_batch_start = on_test_batch_start = _enter_batch
    on_validation_epoch_end = on_test_epoch_end = _enter_unknown
    on_validation_end = on_test_end = on_exception = _leave

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Replace rank 0's share of each persistent metric with the whole. All ranks come here."""
        saved = checkpoint["state_dict"]
        for name, module in pl_module.named_modules(remove_duplicate=False):
            if isinstance(module, Streaming):
                saved.update(module.whole_state_dict(f"{name}."))
