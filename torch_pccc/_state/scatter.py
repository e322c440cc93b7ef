"""Summing values by index, in the way that suits the device."""

import torch
from torch import Tensor

# An accelerator adds atomically, and additions to one address wait for each other. So each sum is spread over copies,
# up to about this many addresses in all.
_ADDRESSES = 2**16
_VALUES_PER_ADDRESS = 64
# `index_add_` has a fixed cost for each row, so rows that are shorter than this are added a column at a time.
SHORT_ROW = 16


def sums_by_index(index: Tensor, values: Tensor, length: int) -> Tensor:
    """Sum each row of `values`, shaped (fields, n), by the n indices. Return (fields, length)."""
    copies = 1 if index.is_cpu else min(_ADDRESSES, len(index) // _VALUES_PER_ADDRESS) // length
    if copies <= 1:
        return values.new_zeros(len(values), length).scatter_add_(1, index.expand_as(values), values)
    spread = torch.arange(len(index), device=index.device).remainder_(copies).add_(index, alpha=copies)
    sums = values.new_zeros(len(values), length * copies).scatter_add_(1, spread.expand_as(values), values)
    return sums.view(len(values), length, copies).sum(2)


def add_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """Add `rows`, shaped (results, n, length), to the n indexed rows of a table with the same outer axes."""
    if rows.shape[2] < SHORT_ROW:
        table.mT.scatter_add_(2, index.expand_as(rows.mT), rows.mT)  # it is quick only along the last axis
    elif len(table) == 1:
        table[0].index_add_(0, index, rows[0])
    else:
        table.index_add_(1, index, rows)


def add_by_index(table: Tensor, index: Tensor, values: Tensor) -> None:
    """Add each row of `values`, shaped (fields, n), to the indexed entries of that row of a table."""
    if index.is_cpu or table.shape[1] > _ADDRESSES:
        table.scatter_add_(1, index.expand_as(values), values)
    else:
        table += sums_by_index(index, values, table.shape[1])
