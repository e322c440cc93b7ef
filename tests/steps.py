"""The steps that people write, each with its data. Every sample is a sentence, whose tokens carry their predictions."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.utils.rnn import pad_sequence

from samples import draw

CLASSES, LONGEST = 3, 5


def sentences(number, seed=0):
    """Return (predictions, labels) for each sentence, shaped (tokens, classes) and (tokens,)."""
    p, y = draw("multiclass", number, CLASSES, (LONGEST,), seed=seed)
    lengths = torch.randint(2, LONGEST + 1, (number,), generator=torch.Generator().manual_seed(seed))
    return [(preds.T[:length], labels[:length]) for preds, labels, length in zip(p, y, lengths, strict=True)]


def padded(samples, batch_first=True):
    preds, labels = zip(*samples, strict=True)
    return pad_sequence(preds, batch_first, 1 / CLASSES), pad_sequence(labels, batch_first, -100)


def by_length(samples):
    samples.sort(key=lambda sample: -len(sample[1]))
    return padded(samples)


def time_first(samples):
    return padded(samples, batch_first=False)


def as_one_graph(samples):
    return tuple(map(torch.cat, zip(*samples, strict=True)))


def plain(metric, preds, labels):
    metric.update(preds, labels)


def copied(metric, preds, labels):
    metric.update(preds.clone(), labels.int())


def flattened(metric, preds, labels):
    metric.update(preds.flatten(0, 1), labels.flatten())


def shifted(metric, preds, labels):
    metric.update(preds[:, 1:].flatten(0, 1), labels[:, 1:].flatten())


def filtered(metric, preds, labels):
    metric.update(preds[labels >= 0], labels[labels >= 0])


def each_sentence(metric, preds, labels):
    for one, its_labels in zip(preds, labels, strict=True):
        metric.update(one[its_labels >= 0], its_labels[its_labels >= 0])


def in_chunks(metric, preds, labels):
    for chunk in zip(preds.split(2), labels.split(2), strict=True):
        metric.update(*chunk)


def backwards(metric, preds, labels):
    metric.update(preds.flip(0), labels.flip(0))


def two_views(metric, preds, labels):
    metric.update(torch.cat([preds, preds]), torch.cat([labels, labels]))


def flattened_time_first(metric, preds, labels):
    metric.update(preds.transpose(0, 1).flatten(0, 1), labels.T.flatten())


def from_a_thread(metric, preds, labels):
    with ThreadPoolExecutor(1) as worker:
        worker.submit(metric.update, preds, labels).result()


@dataclasses.dataclass
class Step:
    feed: Callable
    collate: Callable = padded
    keeps_its_batches: bool = False

    def rows(self, samples):
        """Return the predictions and labels that one process would score."""
        if self.feed is shifted:
            samples = [(preds[1:], labels[1:]) for preds, labels in samples]
        return as_one_graph(samples * (2 if self.feed is two_views else 1))


STEPS = {
    "plain": Step(plain, keeps_its_batches=True),
    "copied": Step(copied, keeps_its_batches=True),
    "flattened": Step(flattened, keeps_its_batches=True),
    "shifted": Step(shifted, keeps_its_batches=True),
    "filtered": Step(filtered),
    "each sentence": Step(each_sentence),
    "chunks": Step(in_chunks),
    "backwards": Step(backwards),
    "two views": Step(two_views),
    "flattened time first": Step(flattened_time_first),
    "thread": Step(from_a_thread),
    "graph": Step(plain, as_one_graph),
    "collate sorts": Step(plain, by_length),
    "collate puts time first": Step(plain, time_first),
}
