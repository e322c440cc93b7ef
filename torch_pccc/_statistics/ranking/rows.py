"""A batch as rows, each with a score and a mark.

A mark is +weight for an event, −weight for a non-event and 0 for a row that does not count, so no step needs to know
how many rows count. Without weights the marks are int8.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, row_blocks
from torch_pccc._input.extremes import known_within
from torch_pccc._input.tracing import materialised
from torch_pccc._input.values import FaultMasks, as_real, improbable_preds, joined, one_hot, screen
from torch_pccc._shortcut import Replaceable
from torch_pccc._statistics.ranking.options import RankingOptions


class Rows(NamedTuple):
    """Unsorted scores and their marks, along the last axis. Other than for a binary task, axis 0 is the class."""

    scores: Tensor
    marks: Tensor

    @property
    def weighted(self) -> bool:
        """Whether the marks carry weights."""
        return self.marks.is_floating_point()

    @property
    def nbytes(self) -> int:
        """The memory that these take."""
        return self.scores.nbytes + self.marks.nbytes

    def apart_from(self, batch: Batch) -> "Rows":
        """Return rows that share no memory with their batch, whose buffers the caller may reuse."""
        shares_memory = self.scores.untyped_storage() is batch.preds.untyped_storage()
        return self._replace(scores=self.scores.clone()) if shares_memory else self

    def of_class(self, index: int) -> "Rows":
        """Return one class against the rest."""
        return Rows(self.scores[index], self.marks[index])


class Marked(NamedTuple):
    """The rows of a batch, whose scores may share its memory, and its fault counts if it may have any."""

    rows: Rows
    faults: Tensor | None


@Replaceable
def mark(batch: Batch, options: RankingOptions) -> Marked:
    """Flatten and check a batch. With `bin_width`, each score is the number of its bin."""
    batch = batch.map(materialised)
    if not batch.size:
        shape = (0,) if options.binary else (batch.coding.classes, 0)
        return Marked(Rows(*(batch.preds.new_empty(shape, dtype=kind) for kind in (torch.float32, torch.int8))), None)
    chunks = [_marked_block(block, options) for block in row_blocks(batch, block_limit(batch))]
    counts = [chunk.faults for chunk in chunks if chunk.faults is not None]
    return Marked(concatenated([chunk.rows for chunk in chunks]), sum(counts[1:], counts[0]) if counts else None)


@Replaceable
def mark_whole_input(batch: Batch, options: RankingOptions) -> Marked:
    """Do as `mark`, for rows that no others will join.

    Only here may a kernel work out log-odds. Its last bit can differ, which would part equal rows of two batches.
    """
    return mark(batch, options)


def concatenated(parts: Sequence[Rows]) -> Rows:
    """Join rows. Narrower scores and marks are widened, which is exact."""
    if len(parts) == 1:
        return parts[0]
    return Rows(*(torch.cat(tensors, dim=-1) for tensors in zip(*parts, strict=True)))


def _marked_block(block: Batch, options: RankingOptions) -> Marked:
    preds, target, kept, weight, unit_weights, found = screen(block, options.rules)
    if block.coding.target_is_indices:
        events = one_hot(target, block.coding.classes)
    else:
        events = target == 1
        if block.target.is_floating_point() or "target" in found:
            soft = ~events & (target != 0)
            soft = soft.any(1, keepdim=True) if options.rules.task == "multiclass" else soft
            found = joined(found, {"target": soft if kept is None else soft & kept})
    scores, wrong = _scores(preds, options)
    if block.preds.dtype == torch.uint64 and options.binary:  # from 2**63 up they have wrapped round
        wrong["preds"] = scores < 0
    found = joined(found, wrong)

    marks = events.to(torch.int8).mul_(2).sub_(1)
    if "nan" in found:
        marks = marks * ~found["nan"]
    if weight is not None and not unit_weights:
        marks = marks * weight
    elif kept is not None:
        marks = marks * kept
    rows = Rows(*(t.reshape(-1) if options.binary else t.movedim(1, 0).flatten(1) for t in (scores, marks)))
    return Marked(rows, faults.counted(found, scores) if found else None)


def _scores(preds: Tensor, options: RankingOptions) -> tuple[Tensor, FaultMasks]:
    rules = options.rules
    # Widening is exact, and NumPy sorts float32 fastest.
    scores = preds.long() if options.binary and not preds.is_floating_point() else as_real(preds)
    if rules.task == "multiclass" and rules.from_logits:
        scores, top = log_odds(scores)
        found = {} if known_within(top, -sys.float_info.max, sys.float_info.max) else {"nan": ~top.isfinite()}
    elif rules.any_scores or rules.from_logits:
        found = {} if known_within(scores, -math.inf, math.inf) else {"nan": scores.isnan()}
        if not options.binary and not preds.is_floating_point():
            found["preds"] = scores.abs() >= 2**53
    else:
        found = improbable_preds(scores, rules)
    if options.bin_width is not None:
        scores = bin_of(scores.double().sigmoid() if rules.from_logits else scores, options.bin_width)
    return scores, found


def bin_of(probabilities: Tensor, width: float) -> Tensor:
    """Return floor(p / width), as integers."""
    p = probabilities.double().nan_to_num().clamp_(0, 1)
    # CUDA would multiply by the reciprocal of a Python number, and round some scores to another bin.
    return (p / p.new_full((), width)).long()


def log_odds(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's log-odds against the rest, and each position's largest logit.

    They rank the rows as the softmax does, but cannot round to 0 or 1 and so gain no ties. They mean nothing where the
    largest logit is not finite.
    """
    # With the classes first, each step runs along memory however few they are, and the state keeps that order anyway.
    x = logits.movedim(1, 0).to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    top, likeliest = logits.max(1)
    top, likeliest = top.double(), likeliest[None]
    second = x.scatter_(0, likeliest, -math.inf).amax(0).clamp_(min=-1e300)
    powers, lead = (x - second).exp_(), top - second
    # A sum of integers is the same in any order, so equal rows tie wherever they stand in a batch.
    scale = integer_scale(len(x))
    rest = (powers * scale).long().sum(0).double().div_(scale)
    odds = x.sub_(top).sub_(powers.sub_(rest).mul_(lead.neg().exp_().neg_()).log1p_())
    return odds.scatter_(0, likeliest, lead.sub_(rest.log_())[None]).movedim(0, 1), top[:, None]


def integer_scale(classes: int) -> float:
    """Return the largest factor at which a number up to 1 for each class still sums within int64."""
    return 2.0 ** (62 - classes.bit_length())
