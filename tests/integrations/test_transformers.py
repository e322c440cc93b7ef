"""`compute_metrics`, on arrays and under a real Hugging Face `Trainer`.

Transformers is imported inside the functions, so that collecting this file does not pay for it.
"""

import contextlib
import copy
import io
import json
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import oracle
import ranks
from programs import ROOT, blocks
from samples import close, draw, with_ignored
from torch_pccc.integrations.transformers import compute_metrics

ROWS, VOCABULARY = 23, 7  # two ranks with batches of 4 must repeat a row
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
# The task, and the number of logits for each label.
KINDS = {
    "sequence": ("multiclass", 3),
    "two_logits": ("binary", 2),
    "multilabel": ("multilabel", 3),
    "token": ("multiclass", 4),
    "causal": ("multiclass", VOCABULARY),
}
MODES = {"at_once": {}, "streamed": {"batch_eval_metrics": True}, "listed": {"eval_do_concat_batches": False}}
FIELDS = ("pccc", "brier_loss", "pccc_se", "brier_loss_se")


def by_definition(logits, labels, task):
    """Return `FIELDS` for logits with the classes last."""
    logits = torch.as_tensor(logits).double()
    logits = logits[..., 1] - logits[..., 0] if task == "binary" else logits.movedim(-1, 1)
    given = {"preds": logits, "target": labels, "task": task, "from_logits": True, "ignore_index": -100}
    return [*oracle.agreement(**given), *oracle.jackknife_of_weights(**given)]


def tokens(classes=4, length=4):
    """Return logits and labels as the Trainer gives them. By default the shapes do not show the class axis."""
    logits, labels = draw("multiclass", classes=classes, positions=(length,), logits=True)
    return logits.movedim(1, -1).contiguous().numpy(), with_ignored(labels).numpy()


@pytest.mark.parametrize("causal", [False, True])
def test_the_classes_are_last_and_a_causal_model_predicts_the_next_label(causal):
    logits, labels = tokens()
    found = compute_metrics("multiclass", causal=causal, confidence=0.95)((logits, labels))
    logits, labels = (logits[:, :-1], labels[:, 1:]) if causal else (logits, labels)
    close([found[field] for field in FIELDS], by_definition(logits, labels, "multiclass"), 1e-8)
    assert found["count"] == (labels != -100).sum()
    assert {type(value) for value in found.values()} == {int, float}


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, np.zeros(3)), lambda x: (np.zeros(4), x), lambda x: {"cache": None, "logits": x}]
)
def test_the_logits_are_found_among_a_models_outputs(wrap):
    logits, labels = tokens()
    close(compute_metrics("multiclass")((wrap(logits), labels))["pccc"], by_definition(logits, labels, "multiclass")[0])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_for_a_binary_label(shape):
    logits, labels = draw("binary", logits=True)
    found = compute_metrics("binary")((logits.reshape(shape), labels))
    close([found["pccc"], found["brier_loss"]], oracle.agreement(logits, labels, "binary", from_logits=True))


def test_each_class_has_a_key_until_there_are_too_many():
    logits, labels = draw("multiclass", logits=True)
    found = compute_metrics("multiclass", average=None)((logits, labels))
    close(
        [[found[f"class_{k}_{key}"] for k in range(4)] for key in FIELDS[:2]],
        oracle.agreement(logits, labels, "multiclass", None, from_logits=True),
    )
    wide = draw("multiclass", rows=3, classes=50_000, logits=True)
    assert len(json.dumps(compute_metrics("multiclass", confidence=0.95)(wide))) < 500
    with pytest.raises(ValueError, match="too many to log"):
        compute_metrics("multiclass", average=None)(wide)


def test_a_refused_batch_leaves_no_rows_for_the_next_evaluation():
    (logits, labels), evaluate = tokens(), compute_metrics("multiclass")
    assert evaluate((logits, labels), compute_result=False) == {}
    with pytest.raises(ValueError, match="shape"):
        evaluate((logits, labels[:5]), compute_result=False)
    assert evaluate((logits, labels))["count"] == (labels != -100).sum()


def test_mistakes_are_named():
    logits, labels = tokens()
    with pytest.raises(ValueError, match="`task`"):
        compute_metrics("causal")
    with pytest.raises(ValueError, match="`confidence`"):
        compute_metrics("multiclass", confidence=95)
    with pytest.raises(ValueError, match="`causal=True` needs"):
        compute_metrics("multiclass", causal=True)((logits[:, 0], labels[:, 0]))
    for several in (((logits, logits), (labels, labels)), ([(logits, logits)], [(labels, labels)])):
        with pytest.raises(ValueError, match="label_names"):
            compute_metrics("multiclass")(several)


def model_of(kind):
    import transformers

    torch.manual_seed(0)
    options = SIZES | {"vocab_size": VOCABULARY, "initializer_range": 0.5}
    if kind == "causal":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options))
    else:
        cls = transformers.BertForTokenClassification if kind == "token" else transformers.BertForSequenceClassification
        model = cls(transformers.BertConfig(num_labels=KINDS[kind][1], **options))
    return model.double()  # so that the size of a batch does not show in the logits


def texts(kind):
    """Return texts of unequal lengths, so that the Trainer has to pad across batches and ranks."""
    generator, classes, rows = torch.Generator().manual_seed(1), KINDS[kind][1], []
    for length in torch.randint(3, 9, (ROWS,), generator=generator).tolist():
        ids = torch.randint(1, VOCABULARY, (length,), generator=generator)
        if kind in ("token", "causal"):
            labels = ids.clone() if kind == "causal" else ids % classes
            labels[1] = -100
        else:
            labels = (ids[:3] % 2).double() if kind == "multilabel" else ids[0] % classes
        rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return rows


def padded(tensors, value):
    if not tensors[0].ndim:
        return torch.stack(tensors)
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)


def collate(rows):
    return {key: padded([row[key] for row in rows], -100 if key == "labels" else 0) for key in rows[0]}


def one_process(model, kind):
    """Return `FIELDS` and the count, from one forward pass that no Trainer has a part in."""
    batch = collate(texts(kind))
    labels = batch.pop("labels")
    with torch.no_grad():
        logits = model.eval()(**batch).logits
    logits, labels = (logits[:, :-1], labels[:, 1:]) if kind == "causal" else (logits, labels)
    return by_definition(logits, labels, KINDS[kind][0]), ROWS if kind == "multilabel" else int((labels != -100).sum())


def trainer_of(kind, folder, callbacks=None, **options):
    from transformers import Trainer, TrainingArguments

    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "logging_strategy": "no"}
    return Trainer(
        model_of(kind),
        TrainingArguments(folder, per_device_eval_batch_size=4, **quiet, **options),
        data_collator=collate,
        train_dataset=texts(kind),
        eval_dataset=texts(kind),
        compute_metrics=compute_metrics(KINDS[kind][0], causal=kind == "causal", confidence=0.95),
        callbacks=callbacks,
    )


def best_checkpoint(key, mode):
    """Return the definition's values for each epoch and for the model that is kept, and that model's epoch."""
    from transformers import TrainerCallback

    epochs = []

    class Spoil(TrainerCallback):
        """Turns the logits round after the first epoch and the last, so that neither end is best."""

        def on_epoch_end(self, args, state, control, model, **_):
            if len(epochs) in (0, 3):
                turn(model)
            epochs.append(one_process(model, "token")[0][:2])

        def on_epoch_begin(self, args, state, control, model, **_):
            if len(epochs) == 1:
                turn(model)

    def turn(model):
        for parameter in model.classifier.parameters():
            parameter.data.neg_()

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 4, "learning_rate": 0.1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": key, "save_total_limit": 1}
    trainer = trainer_of("token", f"{key}_{mode}", [Spoil()], **options, **MODES[mode])
    trainer.train()
    step = int(Path(trainer.state.best_model_checkpoint).name.removeprefix("checkpoint-"))
    return epochs, one_process(trainer.model, "token")[0][:2], 4 * step // trainer.state.global_step - 1


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def unusual_loops(rank):
    """Return the metrics of evaluations that need more than the arrays that the Trainer hands over."""
    runs = []
    for options in MODES.values():
        trainer = trainer_of("token", "unused", accelerator_config={"dispatch_batches": False}, **options)
        runs.append(trainer.evaluate(Streamed(texts("token"))))
    runs.append(trainer_of("token", "unused", eval_use_gather_object=True, **MODES["streamed"]).evaluate())
    with pytest.raises(ValueError, match="loses texts"):
        trainer_of("token", "unused", eval_use_gather_object=True).evaluate()
    trainer, broken = trainer_of("token", "unused", **MODES["streamed"]), texts("token")
    for row in broken[16:]:
        row["input_ids"] = row["input_ids"] + VOCABULARY
    with pytest.raises(IndexError):
        trainer.evaluate(broken)
    return [*runs, trainer.evaluate()], one_process(trainer.model, "token")


@pytest.mark.heavy
def test_iterable_data_gathered_objects_and_a_rerun_after_an_error_give_the_one_process_values(request):
    ranks.FILTERS[:] = request.config.getini("filterwarnings")
    for runs, (expected, count) in ranks.on_ranks(2, unusual_loops):
        for logged in runs:
            close([logged[f"eval_{field}"] for field in FIELDS], expected, 1e-8)
            assert logged["eval_count"] == count


def every_case(rank):
    found = {}
    for kind in KINDS:
        for mode, options in MODES.items():
            trainer = trainer_of(kind, "unused", **options)
            runs = [trainer.evaluate(), trainer.predict(texts(kind), metric_key_prefix="eval").metrics]
            found[kind, mode] = runs, one_process(trainer.model, kind), trainer.accelerator.num_processes
    return found | {(key, mode): best_checkpoint(key, mode) for key in FIELDS[:2] for mode in ("at_once", "streamed")}


@pytest.fixture(scope="module", params=[1, 2])
def launched(request):
    """What each rank found. All cases share one launch, since importing Transformers takes most of the time."""
    ranks.FILTERS[:] = request.config.getini("filterwarnings")
    return ranks.on_ranks(request.param, every_case)


@pytest.mark.heavy
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_gives_the_one_process_value_count_and_standard_error(launched, kind, mode):
    for found in launched:
        runs, (expected, count), processes = found[kind, mode]
        assert processes == len(launched)
        for logged in runs:
            close([logged[f"eval_{field}"] for field in FIELDS], expected, 1e-8)
            assert logged["eval_count"] == count


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["at_once", "streamed"])
@pytest.mark.parametrize("key", FIELDS[:2])
def test_the_best_checkpoint_is_kept(launched, key, mode):
    for found in launched:
        epochs, kept, kept_epoch = found[key, mode]
        pccc, brier = np.transpose(epochs)
        best = pccc.argmax() if key == "pccc" else brier.argmin()
        assert kept_epoch == best
        assert best in (1, 2)
        close(kept, epochs[best])


def run_example_and_manual(rank):
    """Return the definition's values and the logged Brier scores of both programs, and what the example prints."""
    example, found = runpy.run_path(str(ROOT / "examples/hugging_face.py")), []
    warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # the manual's program may find no GPU
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        first = example["main"]()
    names = {"model": copy.deepcopy(first.model), "training": example["texts"](16), "held_out": example["texts"](11)}
    type(first.accelerator.state)._reset_state(reset_partial_state=True)  # the example asked for the CPU
    exec(*blocks(ROOT / "docs/transformers.md", "py"), names)
    for trainer in (first, names["trainer"]):
        rows = trainer.eval_dataset
        logits = trainer.model.cpu().eval()(torch.stack([row["input_ids"] for row in rows])).logits
        expected = oracle.agreement(logits, [row["label"] for row in rows], "multiclass", from_logits=True)
        found.append(
            (expected, [entry["eval_brier_loss"] for entry in trainer.state.log_history if "eval_count" in entry])
        )
    return found, printed.getvalue()


@pytest.mark.heavy
def test_the_example_and_the_manual_keep_their_best_checkpoint():
    [(found, printed)] = ranks.on_ranks(1, run_example_and_manual)  # a Trainer changes the state of its process
    for (_, brier), logged in found:
        close(min(logged), brier, 1e-6)
    pattern = r"On 101 texts, the best checkpoint has Brier (\S+) and P-CCC (\S+), from (\S+) to (\S+)\.\n"
    brier, pccc, low, high = map(float, re.search(pattern, printed).groups())
    close([pccc, brier], found[0][0], 1e-4)  # four decimals are printed
    assert 0.5 < low < pccc < high
