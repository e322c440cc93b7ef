"""Drawn batches of any layout, and the check that holds a quick way to the definition."""

import math
import random

import torch

from samples import close, draw, weights, with_ignored
from torch_pccc._inference.statistic import Statistic
from torch_pccc._input.one_call import read_input
from torch_pccc._input.rules import checked_rules
from torch_pccc._statistics.agreement.options import checked_options
from torch_pccc._statistics.agreement.statistic import AgreementStatistic

CLASSES = 2, 3, 7, 12, 16, 17, 40, 130


def drawn(seed, tasks=("binary", "multiclass", "multiclass", "multilabel"), faults=True, sizes=CLASSES):
    """Return a batch and its rules. A third of the batches have one wrong entry."""
    rng = random.Random(seed)
    task, logits = rng.choice(tasks), rng.random() < 0.5
    classes, positions = rng.choice(sizes), rng.choice([(), (), (3,), (5, 7), (40,)])
    rows = rng.choice([1, 2, 15, 33] if positions else [2, 15, 16, 200, 700])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
    p, y = draw(task, rows, classes, positions, seed, logits, dtype=dtype)
    ignore_index, w = rng.choice([None, -100]), rng.choice([None, None, weights(rows), weights(rows).float()])
    if w is not None and rng.random() < 0.3:
        w = weights(y.shape)
    y = with_ignored(y) if ignore_index else y.to(rng.choice([torch.int64, torch.int32, torch.uint8, torch.float32]))
    if faults and rng.random() < 1 / 3:
        wrong = rng.choice(["preds", "target"] if w is None else ["preds", "target", "weight"])
        tensor, value = {"preds": (p, rng.choice([math.nan, 1.5, -0.5])), "target": (y, 200), "weight": (w, -1)}[wrong]
        tensor.view(-1)[rng.randrange(tensor.numel())] = value
    if task != "binary" and rng.random() < 0.4:
        p = p.movedim(1, -1).contiguous().movedim(-1, 1)
    elif rng.random() < 0.2:
        p = p.repeat_interleave(2, 0)[::2]
    return read_input(checked_rules(task, classes, logits, ignore_index, None if task == "binary" else 1), p, y, w)


def statistic_of(rules, average="micro", costs=None):
    return AgreementStatistic(rules, checked_options(rules, average, "u", costs))


def defined(statistic, batch):
    return statistic.fields.pack(Statistic.block_sums(statistic, batch, by_row=False))


def check(found, expected, batch, rules, may_hand_back=True):
    """A quick way gives the definition's sums, or leaves a faulty batch to the definition."""
    if expected[:4].any():
        assert found is None if may_hand_back else found[:4].tolist() == expected[:4].tolist()
    else:
        is_narrow = rules.from_logits and batch.preds.itemsize <= 4
        close(found, expected, (1e-6 if is_narrow else 1e-13) * batch.target.numel())
