"""The confusion matrix and rates of a whole input."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pccc._inference.paired import KeptUnits
from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._input.rules import Rules, check_state_size
from torch_pccc._input.values import values_of
from torch_pccc._statistics.confusion.record import Confusion
from torch_pccc._statistics.confusion.statistic import RATES, Rates, matrix_of


def confusion_of(batch: Batch, rules: Rules, threshold: Any, confidence: float | None) -> Confusion:
    """Return the record. Multiclass input has no threshold: its decision is the likeliest class."""
    classes, threshold = batch.coding.classes, _checked_threshold(threshold, rules)
    if threshold is None:
        check_state_size(classes**2, f"The confusion matrix of {classes:,} classes")
    groups = [tuple(RATES)] if threshold is not None else [tuple(RATES)[:-1], ("accuracy",)]
    statistics = [Rates(rules, threshold, estimates) for estimates in groups]

    fields: dict[str, Any] = {}
    kept = []
    for statistic in statistics:
        if fields and fields["flagged_share"].isnan().all() and fields["count"]:  # NaN has had its one warning
            nothing = fields["flagged_share"].sum()
            fields |= {name.replace("npv", "accuracy"): nothing for name in fields if name.startswith("npv")}
            continue
        accumulator = StatisticAccumulator(statistic, confidence)
        if accumulator.confidence is None:
            fields |= accumulator.one_call(batch)
        else:
            values, moves = accumulator.judged(batch)
            estimates = {name: values[name] for name in statistic.estimates}
            kept.append(KeptUnits(statistic.kind, accumulator.confidence, estimates, moves, _checksums(batch)))
            fields |= values

    matrix = _matrix(batch, statistics[0])
    if fields["count"] and fields["flagged_share"].isnan().all():
        matrix = matrix * math.nan
    elif batch.weight is None and (matrix == matrix.round()).all():
        matrix = matrix.long()
    names = rules.class_names or (("Non-event", "Event") if rules.task == "binary" else None)
    return Confusion(matrix, threshold, **fields, _names=names, _kept_units=tuple(kept))


def _checked_threshold(threshold: Any, rules: Rules) -> float | None:
    if rules.task == "multiclass":
        if threshold is not None:
            raise ValueError(
                "Multiclass input has no `threshold`: its decision is the likeliest class. "
                "For a cut in ordered classes, sum the probabilities above it and use the task 'binary'."
            )
        return None
    if threshold is not None and (isinstance(threshold, str) or not 0 <= threshold <= 1):
        raise ValueError(f"`threshold` must be a probability, also with `from_logits=True`, got {threshold!r}.")
    return 0.5 if threshold is None else float(threshold)


def _matrix(batch: Batch, rates: Rates) -> Tensor:
    classes = batch.coding.classes
    matrix = batch.preds.new_zeros(
        (classes, classes) if rates.threshold is None else (classes, 2, 2), dtype=torch.float64
    )
    for block in blocks(batch, block_limit(batch)):
        matrix += matrix_of(rates, values_of(block, rates.rules))
    return matrix[0] if rates.rules.task == "binary" else matrix


def _checksums(batch: Batch) -> Tensor:
    """Return numbers that two models share if they were scored on the same labels, weights and clusters, in order."""
    by_row = torch.arange(1, batch.rows + 1, dtype=torch.float64, device=batch.preds.device).sqrt()
    tensors = (batch.target.new_ones(batch.rows) if tensor is None else tensor for tensor in batch[2:])
    rows = [tensor.double().nan_to_num(0, 0, 0).reshape(batch.rows, tensor[:1].numel()) for tensor in tensors]
    # Each column has a factor of its own, since every one-hot row has the same sum.
    sums = [by_row @ row @ (torch.arange(row.shape[1], device=row.device).double() + 1) ** (1 / 3) for row in rows]
    return torch.stack([by_row.sum(), *sums]).view(-1, 1, 1)
