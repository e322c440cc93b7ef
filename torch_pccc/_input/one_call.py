"""The input of the one-call forms, which take their sizes from the shapes and see all rows at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_pccc._input.arrays import Data, check_alignment
from torch_pccc._input.batch import Batch, read_batch
from torch_pccc._input.ids import numbered
from torch_pccc._input.misreading import check_whole_input
from torch_pccc._input.rules import Rules
from torch_pccc._input.shapes import AMBIGUOUS_AXIS


def read_input(
    rules: Rules, preds: Data, target: Data, weight: Data | None = None, cluster: Any = None
) -> tuple[Batch, Rules]:
    """Return the batch, and rules that know its number of classes. Cluster ids of any type are numbered from 0."""
    if cluster is not None:
        check_alignment(preds=preds, target=target, sample_weight=weight, cluster=cluster)
        cluster = numbered("cluster", cluster)
    batch, arrangement = read_batch(rules, preds, target, weight, cluster)
    if arrangement.ambiguous:
        raise ValueError(AMBIGUOUS_AXIS)
    rules = rules._replace(classes=int(batch.coding.classes))  # under `jit.trace` a size is a tensor
    check_whole_input(batch, rules)
    return batch, rules


def read_models(
    rules: Rules, models: Mapping[str, Data], target: Data, weight: Data | None, cluster: Any
) -> tuple[list[Batch], Rules]:
    """Return a batch for each of several models' predictions of the same rows, with no graph behind it."""
    check_alignment(**models, target=target, sample_weight=weight, cluster=cluster)
    cluster = None if cluster is None else numbered("cluster", cluster)
    batches: list[Batch] = []
    for name, preds in models.items():
        try:
            batch, rules = read_input(rules, preds, target, weight, cluster)
        except ValueError as error:
            if not batches:
                raise
            first = next(iter(models))
            raise ValueError(
                f"`{first}` and `{name}` must score the same rows and classes, got shapes "
                f"{tuple(np.shape(models[first]))} and {tuple(np.shape(preds))}. {error}"
            ) from None
        device = (batches[0] if batches else batch).preds.device
        batches.append(batch.detached().map(lambda tensor, device=device: tensor.to(device)))  # type: ignore[misc]
    return batches, rules
