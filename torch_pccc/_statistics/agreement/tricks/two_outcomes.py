"""The sums of each cluster of binary rows with hard labels.

Adding by index is most of the cost of many clusters. With a cluster's events and non-events kept apart, three sums
give all six.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import row_blocks
from torch_pccc._input.rules import Rules
from torch_pccc._input.values import activated, screen
from torch_pccc._shortcut import Replaceable

# The terms of more rows than this would push the table out of the cache.
_ROWS = 2**16


def fits(batch: Batch, rules: Rules) -> bool:
    """Whether a batch is one binary prediction and one integer label in each row, on the CPU."""
    is_binary = rules.task == "binary" and batch.target.numel() == batch.rows
    return is_binary and batch.preds.is_cpu and not batch.target.is_floating_point()


def sums_by_cluster(batch: Batch, rules: Rules, clusters: int) -> dict[str, Tensor]:
    """Return a column for each sum. Wrong values give wrong sums here, and are reported by the totals."""
    of_others, of_events = sums_by_outcome(batch, rules, clusters)[..., None].unbind(1)
    (w, r, rr), (y, ry, _) = of_others + of_events, of_events
    return {"positions": w, "w": w, "r": r, "rr": rr, "y": y, "ry": ry, "yy": y}


@Replaceable
def sums_by_outcome(batch: Batch, rules: Rules, clusters: int) -> Tensor:
    """Return Σw, Σwr and Σwr², each with a row for the non-events of the clusters and one for their events."""
    table = torch.from_numpy(np.zeros((3, 2 * clusters)))  # NumPy asks for huge pages, and PyTorch does not
    for cluster, p, y, weight in runs(batch, rules):
        terms = table.new_empty(3, len(y))
        w, wr, wrr = terms
        r = wrr.copy_(p).sub_(y)
        torch.mul(r, w.fill_(1) if weight is None else w.copy_(weight), out=wr)
        r.mul_(wr)
        table.scatter_add_(1, cluster.add(y == 1, alpha=clusters).expand_as(terms), terms)
    return table.view(3, 2, clusters)


def runs(
    batch: Batch, rules: Rules, rows_at_once: int = _ROWS
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Yield vectors of the cluster, probability, label and any weight of some rows."""
    for rows in row_blocks(batch, rows_at_once):
        assert rows.cluster is not None
        preds, y, _, weight, _, _ = screen(rows, rules, torch.float32 if rows.weight is None else torch.float64)
        yield (
            rows.cluster,
            activated(preds, rules).reshape(-1),
            y.reshape(-1),
            None if weight is None else weight.reshape(-1),
        )
