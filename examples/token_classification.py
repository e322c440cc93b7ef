"""Token classification on two CPU ranks, with a Hugging Face collator and the usual `logits[mask]`.

python examples/token_classification.py

The 101 held-out sentences do not divide between two ranks, so the sampler repeats one. Its tokens count once.
The model is tiny and the sentences are made up, so nothing is downloaded.
"""

import lightning.pytorch as pl
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForTokenClassification,
    DataCollatorForTokenClassification,
    PreTrainedTokenizerFast,
)

from torch_pccc import PCCC, functional

WORDS, TAGS = ["[PAD]", "[CLS]", *"abcdefghijkl"], 4


def sentences(count):
    """Return sentences of 2 to 11 words. A word has its usual tag four times in five, and [CLS] has none."""
    rows = []
    for length in torch.randint(2, 12, (count,)).tolist():
        ids = torch.randint(2, len(WORDS), (length,))
        tags = torch.where(torch.rand(length) < 0.8, ids % TAGS, torch.randint(TAGS, (length,)))
        rows.append({"input_ids": [1, *ids.tolist()], "labels": [-100, *tags.tolist()]})
    return rows


def collator():
    vocabulary = WordLevel({word: index for index, word in enumerate(WORDS)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), pad_token="[PAD]")
    return DataCollatorForTokenClassification(tokenizer)


class Tagger(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.net = BertForTokenClassification(BertConfig(vocab_size=len(WORDS), num_labels=TAGS, **sizes))
        self.metric = PCCC("multiclass", num_classes=TAGS, from_logits=True)

    def forward(self, batch):
        """Return the logits and tags of the words, without those of [CLS] and the padding."""
        logits, mask = self.net(batch["input_ids"], batch["attention_mask"]).logits, batch["labels"] != -100
        return logits[mask], batch["labels"][mask]

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(*self(batch))

    def validation_step(self, batch):
        self.metric.update(*self(batch))

    def on_validation_epoch_end(self):
        self.record = self.metric.summary()
        self.metric.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    torch.manual_seed(0)
    model, collate, training, held_out = Tagger(), collator(), sentences(320), sentences(101)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model, DataLoader(training, 8, collate_fn=collate), DataLoader(held_out, 8, collate_fn=collate))

    if trainer.is_global_zero:
        with torch.no_grad():
            alone = functional.agreement(*model.eval()(collate(held_out)), "multiclass", from_logits=True)
        print(f"{'':12} {'P-CCC':>8} {'Brier':>8} {'words':>6}")
        for name, record in ((f"{trainer.world_size} ranks", model.record), ("one process", alone)):
            print(f"{name:12} {record.pccc:8.6f} {record.brier:8.6f} {record.count:6}")


if __name__ == "__main__":
    main()
