"""A LightningCLI classifier on scikit-learn's handwritten digits, scored by P-CCC and Brier.

    python examples/digits.py fit --config configs/ddp_cpu.yaml --config configs/early_stopping.yaml

After fitting, the best checkpoint is scored on all ranks and again in one process.
"""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from torch_pccc import PCCC, functional


class Digits(lightning.LightningDataModule):
    """1,797 images of 8×8 pixels. The 359 held out are a prime number, so any count of ranks pads them."""

    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size
        pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self.held_out, self.train = (
            TensorDataset(pixels[i].float() / 16, labels[i]) for i in (order[:359], order[359:])
        )

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.held_out, self.batch_size)


class Classifier(lightning.LightningModule):
    def __init__(self, metric: PCCC | None = None, hidden: int = 64, learning_rate: float = 0.01):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 10))
        self.learning_rate = learning_rate
        self.val_pccc = PCCC("multiclass", num_classes=10, from_logits=True) if metric is None else metric

    def training_step(self, batch):
        pixels, labels = batch
        return torch.nn.functional.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch):
        pixels, labels = batch
        self.val_pccc.update(self.net(pixels), labels)
        self.log_dict(self.val_pccc.scalars("val/"), prog_bar=True)

    def on_validation_epoch_end(self):
        self.record = self.val_pccc.summary()  # Lightning resets the metric next

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Demo(LightningCLI):
    def after_fit(self):
        trainer, model = self.trainer, self.model
        trainer.validate(model, datamodule=self.datamodule, ckpt_path="best", verbose=False)
        if not trainer.is_global_zero:
            return
        pixels, labels = self.datamodule.held_out.tensors
        with torch.no_grad():
            alone = functional.agreement(model.net.cpu()(pixels), labels, "multiclass", from_logits=True)
        print(f"\nBest checkpoint: {trainer.checkpoint_callback.best_model_path}")
        print(f"{'':14}{'P-CCC':>10}{'Brier':>10}{'count':>7}")
        for name, record in ((f"{trainer.world_size} rank(s)", model.record), ("one process", alone)):
            print(f"{name:14}{record.pccc:10.6f}{record.brier:10.6f}{record.count:7}")


if __name__ == "__main__":
    Demo(
        Classifier,
        Digits,
        seed_everything_default=0,
        save_config_callback=None,
        trainer_defaults={"default_root_dir": "runs"},
    )
