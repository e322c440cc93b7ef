"""Faults: the things that make a result wrong, and what the user is told of each.

`update` may not read from the device, so it only counts them. The counts are part of every state and merge by
addition like the rest of it, which is why all ranks come to the same verdict.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_pccc._input.rules import Rules
from torch_pccc._input.shapes import AMBIGUOUS_AXIS

# Real files and bf16 miss [0, 1] and a row sum of 1 by about this much.
LOWEST, HIGHEST = -1e-3, 1 + 1e-3
SUM_SLACK = 0.05

_SEVERAL_MODELS = "If the columns are models, score each on its own, or pass `dict(frame)` to `functional.report`."
_WRONG_VALUES = ("preds", "target", "sample_weight")
_WRONG_USE = {
    "padding": (
        "The distributed sampler repeats rows to even out the ranks, and the repeats could not be located, so they "
        "would count twice. Pass `shorten=True` to `without_padding`, or to a `DropPadding` among the Trainer's "
        "callbacks: the last batch then comes without its repeat, so its size must not matter to `all_gather`. "
        "That needs a stock batch sampler, one loader at a time, and a last batch with more in it than the repeat. "
        "A step need not gather its batch for the metric, which syncs by itself. "
        "Or pass `drop_padding=False` to the metric, to count every row given."
    ),
    "swapped": (
        "`preds` are integers while `target` has fractions, so they seem to be in scikit-learn's order. Predictions "
        "come first here. To score hard predictions against soft labels, give them a floating-point dtype."
    ),
    "probabilities_as_logits": (
        "With `from_logits=True`, `preds` are all probability vectors, so the softmax would be applied twice. "
        "Pass the logits, or drop `from_logits`."
    ),
    "one_hot_columns": (
        "Binary `preds` and `target` both look like two columns, one for each class, and would be scored as twice as "
        "many cases. Pass the event's column of each, as in `target[:, 1]`, or use the task 'multiclass'."
    ),
    "class_axis": AMBIGUOUS_AXIS,
    "units": (
        "The metric was given more rows than the loader had samples, as with filtered tokens or the nodes of graphs. "
        "Rows of one sample are not independent, so the interval would be too narrow. Keep the samples on axis 0 and "
        "mask with `ignore_index`, or name each row's sample with `cluster=`, which needs `keep_units=True` or a "
        "one-call form. If the rows are independent and unrelated to the loader, pass `drop_padding=False`."
    ),
    "mixed_epochs": (
        "The metric holds the rows of more than one epoch or stage. Give each stage its own metric, and read or "
        "`reset()` it in every epoch. Logging its `scalars()` does both."
    ),
    "mixed_loaders": (
        "The metric was reported for each loader, so it does not hold the rows of all loaders at the epoch's end. "
        "Use one metric for the loaders' own values, and another for the pooled value."
    ),
}
NAMES = (*_WRONG_VALUES, "nan", *_WRONG_USE)


def counted(found: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Turn masks of some kinds of fault into the float64 vector of all kinds."""
    return of_counts({name: mask.sum() for name, mask in found.items()}, like)


def of_counts(counts: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Do as `counted`, for faults that have been counted in int64."""
    if not counts:
        return like.new_zeros(len(NAMES), dtype=torch.float64)
    zero = like.new_zeros((), dtype=torch.int64)
    return torch.stack([counts.get(name, zero) for name in NAMES]).double()


def one(name: str, device: torch.device) -> Tensor:
    """Return the vector of a single fault."""
    return (torch.arange(len(NAMES), device=device) == NAMES.index(name)).double()


def report(counts: Any, rules: Rules, hard_labels: bool = False, preds_name: str = "preds") -> bool:
    """Raise on wrong values or wrong use. Return whether predictions were NaN, after one warning."""
    listed = counts.tolist()
    if not any(listed):
        return False
    found = dict(zip(NAMES, map(int, listed), strict=True))
    explained = {
        "preds": (preds_name, _preds_rule(rules, hard_labels)),
        "target": ("target", _target_rule(rules, hard_labels)),
        "sample_weight": ("sample_weight", "Weights must be finite and >= 0."),
    }
    problems = [
        f"`{argument}` has {found[name]} invalid {'entry' if found[name] == 1 else 'entries'}. {rule}"
        for name, (argument, rule) in explained.items()
        if found[name]
    ]
    problems += [message for name, message in _WRONG_USE.items() if found[name]]
    if problems:
        raise ValueError(" ".join(problems))
    warnings.warn(f"`{preds_name}` has {found['nan']} NaN prediction(s), so the result is NaN.", stacklevel=4)
    return True


def is_squarable(squared_weight: Any) -> Any:
    """Whether weights with this sum of squares stayed well within the range of float64."""
    return (squared_weight > 1e-290) & (squared_weight < 1e290)


def check_weight_scale(squared_weight: float) -> None:
    """Refuse weights whose squares left the range of float64."""
    if not is_squarable(squared_weight):
        raise ValueError("`sample_weight` is too large or small to square in float64. Scale it towards 1.")


def _preds_rule(rules: Rules, ranked: bool) -> str:
    if rules.any_scores:
        rule = "Scores may have any scale, but two columns must sum to 1 unless they are `from_logits`"
        return f"{rule}, and integers must be below 2**63. {_SEVERAL_MODELS}"
    if ranked and rules.task != "multiclass":
        return "With `bin_width`, scores must be probabilities in [0, 1]. Pass `from_logits=True`, or drop `bin_width`."
    ending = {
        "binary": ", and two columns must sum to 1",
        "multiclass": f" that sum to 1 (within {SUM_SLACK}) over the classes, or the labels of the predicted classes",
        "multilabel": "",
    }[rules.task]
    return (
        f"Predictions must be probabilities in [0, 1] (within {HIGHEST - 1:.3f}){ending}. "
        f"For logits, pass `from_logits=True`.{f' {_SEVERAL_MODELS}' if rules.task == 'binary' else ''}"
    )


def _target_rule(rules: Rules, hard: bool) -> str:
    ignored = f"`ignore_index` ({rules.ignore_index})"
    if rules.labels is not None:
        rule = f"Labels must be among `labels` {rules.labels}, or equal {ignored}."
    elif rules.task == "multiclass" and rules.classes is not None:
        vectors = "one-hot vectors" if hard else "soft labels that sum to 1"
        rule = f"Labels must be class indices from 0 to {rules.classes - 1}, or {vectors}, or equal {ignored}."
    elif hard:
        rule = f"Ranking needs hard labels: 0, 1 or {ignored}."
    else:
        rule = f"Labels must lie in [0, 1] or equal {ignored}."
    if rules.labels is None:
        rule += " Name other codes with `labels=`, as in `labels=(-1, 1)`."
    return f"{rule} A missing label (NaN) needs a `sample_weight` of 0, or filling with `ignore_index`."
