"""Quiet Lightning Trainers on as many ranks as there are."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


def trainer(package=pl, **options):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    defaults = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "max_epochs": 2}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    return package.Trainer(**defaults | quiet | {"enable_checkpointing": checkpoints} | options)


def loader(*tensors, size=2, **options):
    return DataLoader(TensorDataset(*(torch.as_tensor(tensor) for tensor in tensors)), size, **options)


def logged(runner, *names):
    return [runner.callback_metrics[name].cpu() for name in names]


class Trainable(pl.LightningModule):
    """A module with nothing to learn, and whatever submodules it is given."""

    def __init__(self, **modules):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        for name, module in modules.items():
            self.add_module(name, module)

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0.1)

    def training_step(self, batch):
        return self.weight**2
