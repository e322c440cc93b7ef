"""The migration of metrics that were pickled whole in format 1, as in a checkpoint's hyperparameters.

Those pickles name private modules, which therefore exist as stubs that lead to today's classes.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_pccc._state import format_1, saved

_OPTIONS = ("task", "classes", "from_logits", "ignore_index", "average", "estimator", "confidence")
_SETTINGS = ("dist_sync_on_step", "process_group", "dist_sync_fn", "sync_on_compute", "compute_with_cache")


class _Options(tuple[Any, ...]):
    def __new__(cls, *values: Any) -> "_Options":
        return super().__new__(cls, values)


def register(**metrics: type) -> None:
    """Let `pickle` find the classes that format 1 named."""
    stubs: dict[str, dict[str, type]] = {
        "_agreement.metric": {name: metrics[name] for name in ("PCCC", "BrierScore")},
        "_agreement.accumulator": {"AgreementSums": SimpleNamespace},
        "_agreement.options": {"Options": _Options},
        "_ranking.metric": {"Concordance": metrics["Concordance"]},
        "_ranking.exact": {"ExactScores": SimpleNamespace},
        "_ranking.binned": {"BinnedScores": SimpleNamespace},
        "_streaming": {"_Scalar": SimpleNamespace},
    }
    for name, classes in stubs.items():
        module = sys.modules[f"torch_pccc.{name}"] = ModuleType(f"torch_pccc.{name}")
        vars(module).update(classes)


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Turn the attributes of a pickled metric into today's pickled form."""
    accumulator, state = old["_accumulator"], old[old["_name"]]
    if hasattr(accumulator, "options"):
        arguments = dict(zip(_OPTIONS, accumulator.options, strict=True))
        del arguments["classes"]
        arguments |= {name: old[name] for name in ("num_classes", "num_labels")}
    else:
        arguments = dict(vars(accumulator))
    name = old["_name"].removesuffix("_with_padding")
    if isinstance(state, Tensor):
        pieces = [saved.new_piece(format_1.named_fields(name, state.cpu().view(torch.int64)))]
    else:
        pieces = _score_pieces(name, [tensor.cpu() for tensor in state])
    return {
        "arguments": arguments | {key: old[key] for key in (*_SETTINGS, "drop_padding")},
        "persistent": old["_persistent"][old["_name"]],
        "members": {},
        "attributes": {},
        "saved": saved.write(name, pieces, 0, 1),
        "updates": old["_update_count"],
    }


def _score_pieces(name: str, state: list[Tensor]) -> list[saved.Piece]:
    """The fault counts were followed by pairs: scores, and either a table's mass or the marks of unsorted rows."""
    counts, *rest = state
    pieces = [saved.new_piece(format_1.named_fields(name, counts.long()))]
    for number, (scores, mass) in enumerate(zip(rest[::2], rest[1::2], strict=True)):
        if mass.ndim == 1:
            scores, marks = scores[mass != 0], mass[mass != 0]
            sides = torch.stack([marks < 0, marks > 0])
            by_row = (
                torch.cat([sides, sides * marks.abs(), sides * marks**2]) if marks.is_floating_point() else sides.long()
            )
            scores, column = scores.unique(return_inverse=True)
            mass = by_row.new_zeros(len(by_row), len(scores)).index_add_(1, column, by_row)
        real = scores.is_floating_point()
        table = [torch.tensor([real, *mass.shape], device="cpu"), (scores.double() if real else scores), mass.flatten()]
        words = torch.cat([counts.long() * 0, *(tensor.view(torch.int64) for tensor in table)])
        piece = saved.new_piece(format_1.named_fields(name, words))
        pieces.append(piece._replace(identity=f"{piece.identity}-{number}"))  # two batches may have been alike
    return pieces
