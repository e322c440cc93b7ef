"""Log, at each epoch on two CPU processes, the difference from the best epoch so far, with its interval.

    python examples/best_epoch.py

Each simulated patient has several rows, which the sampler deals to both ranks. No predictions are kept.
"""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from torch_pccc import PCCC

FEATURES = 20


def patients(count, seed):
    """Return the features, label and patient of each row. A patient's rows share features and a hidden risk."""
    generator = torch.Generator().manual_seed(seed)
    patient = torch.repeat_interleave(torch.randint(1, 10, (count,), generator=generator))
    shared, own = (torch.randn(rows, FEATURES + 1, generator=generator) for rows in (count, len(patient)))
    x = (shared[patient] + own) / 2**0.5
    risk = torch.sigmoid(x[:, :3].sum(1) + x[:, -1])
    return TensorDataset(x[:, :-1], torch.bernoulli(risk, generator=generator), patient)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.val_pccc = PCCC("binary", from_logits=True, confidence=0.95, keep_units=True)
        self.best, self.best_epoch = None, None

    def forward(self, x):
        return self.net(x).squeeze(1)

    def training_step(self, batch):
        x, y, _ = batch
        return torch.nn.functional.binary_cross_entropy_with_logits(self(x), y)

    def validation_step(self, batch):
        x, y, patient = batch
        self.val_pccc.update(self(x), y, cluster=patient)
        self.log_dict(self.val_pccc.scalars("val/"))

    def on_validation_epoch_end(self):
        if self.trainer.sanity_checking:  # it scores only a few batches, so it cannot be paired with an epoch
            return
        record = self.val_pccc.summary()  # the same on every rank
        if self.best is not None:
            gap = record.compare(self.best).brier
            logged = {"val/gap": gap.difference, "val/gap_low": gap.low, "val/gap_high": gap.high}
            self.log_dict(logged, sync_dist=True)  # the ranks agree, but Lightning would warn without it
            self.print(
                f"Epoch {self.current_epoch}: Brier {record.brier:.4f}, minus that of epoch {self.best_epoch}: "
                f"{gap.difference:+.4f} ({gap.low:+.4f} to {gap.high:+.4f})"
            )
        if self.best is None or record.brier < self.best.brier:
            self.best, self.best_epoch = record, self.current_epoch

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--out", default="runs/best_epoch", help="the folder for the log and the checkpoints")
    args = parser.parse_args()
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=args.epochs,
        logger=CSVLogger(args.out, name=""),
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(patients(200, 0), 32, shuffle=True), DataLoader(patients(301, 1), 128))


if __name__ == "__main__":
    main()
