"""Paired tests: the moves of two estimates are subtracted unit by unit, so the errors that they share cancel."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pccc._inference.limits import effective_units, normal_limits, standard_error
from torch_pccc._report import tables
from torch_pccc._report.convertible import Convertible


class Moves(NamedTuple):
    """How far each independent unit moves some estimates."""

    values: Tensor  # (results, estimates, units)
    counted: Tensor  # (results, units), true for the units that have any weight

    def minus(self, other: "Moves") -> "Moves":
        """Return the moves of the differences."""
        return Moves(self.values - other.values.to(self.values.device), self.counted)

    def standard_errors(self) -> Tensor:
        """Return the standard errors, shaped (results, estimates)."""
        errors: Tensor = standard_error(self.values.square().sum(2), self.counted.sum(1, keepdim=True))
        return errors


@dataclass(frozen=True, repr=False, eq=False)
class Difference(Convertible):
    """One statistic of model a minus that of model b, on the same rows.

    Attributes:
        difference: a − b.
        se: Its standard error, which allows for the pairing.
        low: The lower confidence limit.
        high: The upper confidence limit.
        p_value: Two-sided, against a difference of 0, from the normal distribution. With few events or clusters the
            limits are more cautious than it is, and more reliable.
    """

    difference: Tensor
    se: Tensor
    low: Tensor
    high: Tensor
    p_value: Tensor

    def __repr__(self) -> str:
        return _tabulated({"": self})


def tested(difference: Tensor, se: Tensor, units: Tensor, level: float) -> Difference:
    """Add the p-value, and limits by Student's quantile on the `effective_units`."""
    difference = difference.detach()
    se = torch.where(difference.isfinite(), se.to(difference.device).reshape(difference.shape), math.nan)
    z = torch.where((difference == 0) & (se == 0), 0, difference / se)
    limits = normal_limits(difference, se, level, units.to(se.device).reshape(se.shape))
    return Difference(difference, se, *limits, torch.erfc(z.abs() / math.sqrt(2)))


def differences(values: dict[str, Tensor], moves: Moves, level: float) -> dict[str, Difference]:
    """Test some differences, given their moves in the same order."""
    errors = moves.standard_errors()
    units = effective_units(moves.values, moves.counted.sum(1, keepdim=True, dtype=torch.float64))
    by_name = enumerate(values.items())
    return {name: tested(value, errors[:, column], units[:, column], level) for column, (name, value) in by_name}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Convertible):
    """Model a minus model b.

    Attributes:
        pccc: Above 0 where a is better.
        brier: Below 0 where a is better.
        auc: Above 0 where a is better. Only `functional.compare` gives it, for a binary task with hard labels.
    """

    pccc: Difference
    brier: Difference
    auc: Difference | None = None

    def __repr__(self) -> str:
        return _tabulated({name: value for name, value in vars(self).items() if value is not None})


class Differences(dict[str, Difference]):
    """Named differences, which print as a table."""

    def __repr__(self) -> str:
        single = {name: one for name, one in self.items() if not one.difference.ndim}
        by_class = {name: one for name, one in self.items() if name not in single}
        return "\n\n".join(_tabulated(group) for group in (by_class, single) if group)


def _tabulated(found: dict[str, Difference]) -> str:
    first = next(iter(found.values()))
    if first.difference.ndim:
        return "\n\n".join(f"{name}\n{tables.by_class(vars(one))}".strip() for name, one in found.items())
    return tables.table(
        ["a − b", *vars(first)], ([name or "value", *vars(one).values()] for name, one in found.items())
    )


class KeptUnits(NamedTuple):
    """What a record keeps of its units in order to be paired with another."""

    kind: tuple[Any, ...]  # records of different kinds estimate different things
    level: float
    values: dict[str, Tensor]
    moves: Moves
    labels: Tensor  # checksums of each unit's labels and weights


def paired(a: KeptUnits | None, b: KeptUnits | None) -> dict[str, Difference]:
    """Test the differences between two records, if they are of the same units."""
    if a is None or b is None:
        raise ValueError(
            "Both records must come from a metric with `confidence` and `keep_units=True`. "
            "With the predictions at hand, use `functional.compare`."
        )
    if a.kind != b.kind:
        raise ValueError(f"The records come from metrics with different options: {a.kind} and {b.kind}.")
    labels, others = a.labels, b.labels.to(a.labels.device)
    if not ((labels - others).abs() <= 1e-9 * labels.abs().amax((1, 2), keepdim=True)).all():
        raise ValueError(
            "The two records' units hold different labels or weights, so they cannot be paired. Score the same rows in "
            "both. If their order changes, as with a shuffled loader, pass each row's id as `cluster=`."
        )
    values = {name: value - b.values[name].to(value.device) for name, value in a.values.items()}
    return differences(values, a.moves.minus(b.moves), a.level)


class Estimates(Convertible):
    """The record of a statistic that has no record class of its own."""

    def __init__(self, values: dict[str, Any], kept_units: KeptUnits | None) -> None:
        vars(self).update(values, _kept_units=kept_units)

    def compare(self, other: "Estimates") -> dict[str, Difference]:
        """Return this record's estimates minus another's, with paired intervals."""
        return paired(vars(self)["_kept_units"], vars(other)["_kept_units"])
