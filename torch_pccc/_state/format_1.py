"""The migration from saved format 1, whose states were anonymous vectors.

The sizes here describe files that exist. They must not follow the rest of the code.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torch_pccc._input import faults
from torch_pccc._state import saved

HEADER = "torch_pccc_format"
_FAULTS = ("preds", "target", "sample_weight", "nan", "padding")
_MOST_CLASSES_WITH_PRODUCTS, _BAND = 1024, 256


def read(entries: Mapping[str, Any], prefix: str, name: str) -> saved.Piece:
    """Return the rows of a metric in a state dict."""
    version, rank, ranks = entries[prefix + HEADER].tolist()
    saved.check_version(version, 1)
    saved.check_name(name, [key[len(prefix) :] for key in entries if key.startswith(prefix) and key != prefix + HEADER])
    return saved.new_piece(named_fields(name, entries[prefix + name].cpu()), rank, ranks)


def named_fields(name: str, words: Tensor) -> dict[str, Tensor]:
    """Return the fields of format 2 for a vector of int64 words."""
    is_table = name.startswith("scores")
    vector = words if is_table else words.view(torch.float64)
    counts, rest = vector[: len(_FAULTS)], vector[len(_FAULTS) :]
    fields = {"faults": torch.zeros(len(faults.NAMES), dtype=torch.float64, device="cpu")}
    fields["faults"][[faults.NAMES.index(fault) for fault in _FAULTS]] = counts.double()
    if is_table:
        return fields | _tables(rest)
    if name.startswith("bins"):
        names = ("unweighted_counts", "counts", "weights", "squared_weights")
        return fields | dict(zip(names, rest.view(4, 1, 2, -1), strict=True))
    return fields | _sums(name, rest)


def _tables(words: Tensor) -> dict[str, Tensor]:
    fields = {}
    while len(words):
        real, height, width = words[:3].tolist()
        _, scores, mass, words = words.split([3, width, height * width, len(words) - 3 - (1 + height) * width])
        kind = "real" if real else "integer"
        fields[f"{kind}_scores"] = scores.view(torch.float64) if real else scores
        if height == 2:
            fields[f"{kind}_counts"] = mass.view(2, width)
        else:
            counts, weights, squares = mass.view(torch.float64).view(3, 2, width)
            fields |= {f"{kind}_counts": counts.long(), f"{kind}_weights": weights, f"{kind}_squared_weights": squares}
    return fields


def _sums(name: str, vector: Tensor) -> dict[str, Tensor]:
    _, task, size, *_ = name.split("_")
    classes = int(size)
    parts = classes if task == "multilabel" or "per_class" in name else 1
    widths = {
        "positions": 1,
        **dict.fromkeys(("count", "w", "ww", "rr", "ry", "yy"), parts),
        "r": classes,
        "y": classes,
    }
    *pieces, spread = vector.split([*widths.values(), len(vector) - sum(widths.values())])
    fields = dict(zip(widths, pieces, strict=True))
    if "spread" not in name:
        return fields

    results = classes if name.endswith("spread_none") else 1
    # Σw|y|² over Σw·y, which is 1 for hard labels. For soft ones, only the Brier skill's interval depends on it.
    hardness = (fields["yy"] / fields["y"].view(parts, -1).sum(1)).nan_to_num(1).view(results, 1, -1)
    z_widths = [width // results for width in (classes, parts, parts, parts, classes)]

    def converted(z: Tensor) -> Tensor:
        """Turn (y, w, rr, p·y, r) along the last axis into (y, w, rr, ry, yy, r)."""
        y, w, rr, py, r = z.split(z_widths, dim=-1)
        yy = hardness * y.unflatten(-1, (w.shape[-1], -1)).sum(-1)
        return torch.cat([y, w, rr, py - yy, yy, r], dim=-1)

    fields["units"], spread, length = spread[:results], spread[results:], sum(z_widths)
    if classes > _MOST_CLASSES_WITH_PRODUCTS and results == 1:
        return fields | {"group_sums": converted(spread.view(1, -1, length))}
    first_band = classes if task == "multiclass" and parts == 1 and classes >= _BAND // 4 else _BAND
    products = converted(converted(_symmetric(spread, results, length, first_band)).mT)
    upper = torch.ones_like(products[0], dtype=torch.bool).triu()
    return fields | {"unit_products": products[:, upper]}


def _symmetric(bands: Tensor, results: int, length: int, first_band: int) -> Tensor:
    """Return the matrices whose bands of rows were stored from the diagonal block rightwards."""
    matrices = bands.new_zeros(results, length, length)
    for start, end in pairwise([0, *range(first_band, length - _BAND // 4, _BAND), length]):
        size = results * (end - start) * (length - start)
        matrices[:, start:end, start:], bands = bands[:size].view(results, end - start, -1), bands[size:]
    return matrices.triu() + matrices.triu(1).mT
