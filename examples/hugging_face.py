"""Keep the best checkpoint of a Hugging Face `Trainer` by the Brier score, and read P-CCC with its interval.

python examples/hugging_face.py

The model is tiny and the texts are made up, so nothing is downloaded.
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from torch_pccc.integrations.transformers import compute_metrics


def texts(count):
    """Return texts of eight tokens. Each token hints at the text's class half of the time."""
    labels = torch.randint(3, (count,))
    tokens = 1 + torch.where(torch.rand(count, 8) < 0.5, labels[:, None], torch.randint(20, (count, 8)))
    return [{"input_ids": ids, "label": int(label)} for ids, label in zip(tokens, labels, strict=True)]


def main():
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=21, num_labels=3, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=0.01,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            metric_for_best_model="brier_loss",
            batch_eval_metrics=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=texts(160),
            eval_dataset=texts(101),
            compute_metrics=compute_metrics("multiclass", confidence=0.95),
        )
        trainer.train()
        best = trainer.evaluate()
    print(
        f"On {best['eval_count']} texts, the best checkpoint has Brier {best['eval_brier_loss']:.4f} and "
        f"P-CCC {best['eval_pccc']:.4f}, from {best['eval_pccc_low']:.4f} to {best['eval_pccc_high']:.4f}."
    )
    return trainer


if __name__ == "__main__":
    main()
