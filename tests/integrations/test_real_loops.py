"""Real models whose steps do not pass their batches as loaded, on three ranks and uneven splits.

The other libraries are imported inside the functions, so that collecting this file does not pay for them.
"""

import functools
import itertools
import re
import runpy

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, DistributedSampler

import oracle
import ranks
from programs import ROOT, run
from samples import close
from torch_pccc import PCCC, without_padding
from torchscript import with_torchscript
from trainers import Trainable, trainer

WORLD, BATCH, CLASSES = 3, 3, 4
# Two ranks or one have a repeat, which ends a full batch, ends a short one, or is alone in its batch.
SIZES = [16, 23, 19]
LOOPS = ["fit", "validate", "plain", "shuffled"]
EXAMPLE = ROOT / "examples/token_classification.py"


def tagged_sentences():
    """Return a model from a batch to its logits and labels, rows for it, and a function that makes a loader."""
    example = runpy.run_path(str(EXAMPLE))
    model, collate = example["Tagger"]().double().eval(), example["collator"]()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)  # an untrained BERT gives all words nearly the same logits
    return model, example["sentences"](max(SIZES)), functools.partial(DataLoader, collate_fn=collate)


def longest_first(rows):
    sequences, labels = zip(*sorted(rows, key=lambda row: -len(row[0])), strict=True)
    return pack_sequence(sequences), torch.tensor(labels)


def sorted_sequences():
    recurrent = torch.nn.GRU(3, CLASSES).double()
    lengths, labels = torch.randint(1, 12, (max(SIZES),)).tolist(), torch.randint(CLASSES, (max(SIZES),)).tolist()
    rows = [(torch.randn(length, 3).double(), label) for length, label in zip(lengths, labels, strict=True)]
    return (
        lambda batch: (3 * recurrent(batch[0])[1][0], batch[1]),
        rows,
        functools.partial(DataLoader, collate_fn=longest_first),
    )


def graphs():
    with with_torchscript():
        import torch_geometric as pyg

    linear = torch.nn.Linear(3, CLASSES).double()

    def convolution(x, edges):  # the layers of PyTorch Geometric 2.8 cannot be made on Python 3.15
        return linear(x.index_add(0, edges[1], x[edges[0]]))

    rows = [
        pyg.data.Data(torch.randn(n, 3).double(), torch.randint(n, (2, 2 * n)), y=torch.randint(CLASSES, (n,)))
        for n in torch.randint(2, 9, (max(SIZES),)).tolist()
    ]
    return lambda batch: (convolution(batch.x, batch.edge_index), batch.y), rows, pyg.loader.DataLoader


PROGRAMS = {"tokens": tagged_sentences, "recurrent": sorted_sequences, "graphs": graphs}


class Evaluated(Trainable):
    def __init__(self, model, metric):
        super().__init__(metric=metric)
        self.step, self.records = lambda batch: model(batch), []  # a function keeps the model from being a submodule

    def validation_step(self, batch):
        self.metric.update(*self.step(batch))

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.records.append(self.metric.summary())
        self.metric.reset()


def records_of(loop, model, rows, loader):
    metric = PCCC("multiclass", num_classes=CLASSES, from_logits=True)
    if loop in ("plain", "shuffled"):
        for batch in without_padding(loader(rows, BATCH, sampler=DistributedSampler(rows, shuffle=loop == "shuffled"))):
            metric.update(*model(batch))
        return [metric.summary()]
    module = Evaluated(model, metric)
    if loop == "fit":
        trainer().fit(module, DataLoader(range(WORLD)), loader(rows, BATCH))
    else:
        trainer().validate(module, loader(rows, BATCH), verbose=False)
    return module.records


def every_case(rank):
    found = {}
    for name, program in PROGRAMS.items():
        torch.manual_seed(0)
        model, rows, loader = program()
        model = torch.no_grad()(model.__call__)
        for size, loop in itertools.product(SIZES, LOOPS):
            # Each row goes through the model alone, so the expected value owes nothing to batches or ranks.
            logits, labels = map(torch.cat, zip(*map(model, loader(rows[:size], 1)), strict=True))
            expected = *oracle.agreement(logits, labels, "multiclass", from_logits=True), len(labels)
            records = records_of(loop, model, rows[:size], loader)
            found[name, size, loop] = [(float(r.pccc), float(r.brier), r.count) for r in records], expected
    return found


@pytest.fixture(scope="module")
def launched(request):
    ranks.FILTERS[:] = request.config.getini("filterwarnings")
    return ranks.on_ranks(WORLD, every_case)


@pytest.mark.heavy
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_rank_has_the_one_process_value(launched, name, size, loop):
    for found in launched:
        epochs, expected = found[name, size, loop]
        close(epochs, [expected] * (2 if loop == "fit" else 1))


@pytest.mark.heavy
@pytest.mark.program
def test_the_example_ends_with_two_equal_rows():
    output = run(EXAMPLE)
    together, alone = (
        [*map(float, re.search(rf"^{name} +(\S+) +(\S+) +(\d+)$", output, re.M).groups())]
        for name in ("2 ranks", "one process")
    )
    close(together, alone, 2e-6)  # the logits are float32, and six decimals are printed
    assert alone[0] > 0.3
