"""The score table: the events and non-events at each distinct score."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _fast
from torch_pccc._arrays import Array
from torch_pccc._threads import threads_for

# Rows per thread below which the two classes are sorted one after the other.
THREAD_WORK = 2**16


class Table(NamedTuple):
    """Ascending distinct scores, and a column of `mass` for each.

    The mass holds the numbers of non-events and events as int64. With weights it is float64, and two
    more pairs of rows follow: Σw and Σw². A `Part` may instead hold unsorted rows and their marks.
    """

    scores: Tensor
    mass: Tensor


Part = Table


def mass_of(marks: Tensor) -> Tensor:
    """Spread marks into the rows of a mass."""
    counts = torch.stack([marks < 0, marks > 0])
    if not marks.is_floating_point():
        return counts.long()
    weights = counts * marks.abs()
    return torch.cat([counts, weights, weights * weights])


def as_weighted(mass: Tensor) -> Tensor:
    """Return the mass with rows for weights, which are 1 if it had none."""
    return mass if len(mass) == 6 else mass.double().repeat(3, 1)


def padded(part: Part, runs: bool = False) -> Table:
    """Tabulate without reading from the device: the table keeps the part's length, and has empty columns.

    `runs` says that the scores are a few sorted runs, which a stable sort merges in linear time.
    """
    scores, mass = part
    if scores.is_cpu:
        order = torch.from_numpy(np.argsort(scores.numpy(), kind="stable" if runs else None))
    else:
        order = scores.argsort()
    scores = scores[order] + 0  # turns −0.0 into 0.0
    mass = mass_of(mass[order]) if mass.ndim == 1 else mass.gather(1, order.expand_as(mass))
    column = (scores != scores.roll(1)).cumsum(0)
    column = column - column[:1]
    distinct = torch.zeros_like(scores).scatter_(0, column, scores)
    return Table(distinct, torch.zeros_like(mass).scatter_add_(1, column.expand_as(mass), mass))


def trimmed(table: Table) -> Table:
    """Drop the empty columns. This reads their number from the device."""
    used = (table.mass[0] + table.mass[1]).nonzero()[:, 0]
    return Table(table.scores[used], table.mass.gather(1, used.expand(len(table.mass), -1)))


def joined(parts: Sequence[Part]) -> list[Part]:
    """Concatenate the unsorted parts of each type. Tables pass through."""
    alike: dict[tuple[torch.dtype, torch.dtype], list[Part]] = {}
    for part in parts:
        if part.mass.ndim == 1:
            alike.setdefault((part.scores.dtype, part.mass.dtype), []).append(part)
    rows = [same[0] if len(same) == 1 else Part(*map(torch.cat, zip(*same, strict=True))) for same in alike.values()]
    return [part for part in parts if part.mass.ndim == 2] + rows


def tabulate(parts: Sequence[Part]) -> Table:
    """Return one table of parts whose scores are all real or all integer."""
    tables = [part if part.mass.ndim == 2 else of_rows(part) for part in joined(parts)]
    while len(tables) > 1:  # in pairs, so that many ranks cost log(ranks) passes
        tables = [*tables[2:], _merged(tables[0], tables[1])]
    return tables[0]


def of_rows(part: Part) -> Table:
    """Return the table of unsorted rows."""
    scores, marks = part
    kernels = _fast.kernels("_ranking") if scores.is_cpu else None
    if not scores.is_cpu or (marks.is_floating_point() and not kernels):
        return trimmed(padded(part))
    values, signs = _fast.dense(scores), marks.numpy()
    if kernels and marks.is_floating_point():
        order = np.argsort(values)
        distinct, mass = np.empty_like(values), np.zeros((6, len(values)))
        return _fitted(distinct, mass, kernels.collapse_weighted(values.take(order), signs.take(order), distinct, mass))
    # Sorting the values of each class is several times faster than an argsort of both.
    classes = kernels.split(values, signs) if kernels else (values.compress(signs < 0), values.compress(signs > 0))
    if threads_for(2 * min(map(len, classes)), THREAD_WORK) > 1:
        with ThreadPoolExecutor(1) as helper:
            other = helper.submit(classes[0].sort)
            classes[1].sort()
            other.result()
    else:
        for one in classes:
            one.sort()
    if kernels:
        return _filled(partial(kernels.merge_classes, *classes), *classes)
    signs = np.repeat(np.array([-1, 1], np.int8), [len(one) for one in classes])
    return trimmed(padded(Part(torch.from_numpy(np.concatenate(classes)), torch.from_numpy(signs)), runs=True))


def _merged(a: Table, b: Table) -> Table:
    kernels = _fast.kernels("_ranking") if a.scores.is_cpu and len(a.mass) == len(b.mass) == 2 else None
    if kernels is not None and a.scores.dtype == b.scores.dtype:
        first, second, *masses = (_fast.dense(tensor) for tensor in (a.scores, b.scores, *a.mass, *b.mass))
        return _filled(partial(kernels.merge_tables, first, second, *masses), first, second)
    both = [a.mass, b.mass] if len(a.mass) == len(b.mass) else [as_weighted(a.mass), as_weighted(b.mass)]
    return trimmed(padded(Part(torch.cat([a.scores, b.scores]), torch.cat(both, dim=1)), runs=True))


def _filled(merge: partial[int], first: Array, second: Array) -> Table:
    """Let a kernel fill a table that has room for two sorted arrays."""
    room = len(first) + len(second)
    scores, mass = np.empty(room, first.dtype), np.empty((2, room), np.int64)
    return _fitted(scores, mass, merge(scores, mass[0], mass[1]))


def _fitted(scores: Array, mass: Array, used: int) -> Table:
    room, scores, mass = len(scores), scores[:used], mass[:, :used]
    if 2 * used < room:  # memory follows the distinct scores
        scores, mass = scores.copy(), mass.copy()
    return Table(torch.from_numpy(scores), torch.from_numpy(mass))


def on_one_scale(real: Table, whole: Table) -> Table:
    """Merge a table of real scores with one of integers, in a type that holds both exactly."""
    if ((whole.scores >= -(2**53)) & (whole.scores <= 2**53)).all():
        return tabulate([real, whole._replace(scores=whole.scores.double())])
    if ((real.scores == real.scores.round()) & (real.scores.abs() < 2.0**63)).all():
        return tabulate([whole, real._replace(scores=real.scores.long())])
    raise ValueError(
        "`preds` mixed fractional scores with integers beyond 2**53, and no type holds both exactly. "
        "Give all batches one dtype."
    )
