"""The sums that P-CCC and Brier are made of. `terms` is their definition, for every device and option."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_pccc._inference.paired import KeptUnits
from torch_pccc._inference.statistic import Statistic, Uncertainty
from torch_pccc._input.batch import Batch
from torch_pccc._input.rules import Rules
from torch_pccc._input.tracing import only_operations_count
from torch_pccc._input.values import Values
from torch_pccc._state.accumulator import state_name
from torch_pccc._state.arithmetic import to_tensor
from torch_pccc._state.backlog import PartialSums
from torch_pccc._state.fields import Sums
from torch_pccc._statistics.agreement import estimate
from torch_pccc._statistics.agreement.limits import agreement_limits
from torch_pccc._statistics.agreement.options import Options
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.agreement.tricks import (
    in_place,
    narrow_images,
    narrow_logits,
    one_step,
    sound_rows,
    two_outcomes,
)


class AgreementStatistic(Statistic):
    """P-CCC and Brier, with the Brier skill and the factors of P-CCC."""

    estimates = ("pccc", "brier", "brier_skill")
    smooth_sums = ("y", "w", "rr", "ry", "yy", "r")
    crossed = (("r", "r"), ("r", "w"), ("w", "w"))
    label_only_sums = ("w", "y")

    def __init__(self, rules: Rules, options: Options) -> None:
        super().__init__(rules)
        assert rules.classes is not None
        self.options, self.classes = options, rules.classes
        # The last axis of r and y runs over the classes of one part.
        scalar, vector = ((), (self.classes,)) if options.pooled else ((self.classes,), (self.classes, 1))
        self.shapes = dict.fromkeys(("count", "w", "ww", "rr", "ry", "yy"), scalar) | {"r": vector, "y": vector}
        self.results = self.classes if options.average is None else 1
        self.pooling = str(options.average).lower()
        self.starts_with_one_hot = options.pooled and rules.task == "multiclass"
        self.name = state_name(
            f"sums_{rules.task}_{self.classes}",
            **rules.name_parts,
            per_class=rules.task == "multiclass" and not options.pooled,
            costs=options.costs and options.costs.name,
        )

    def __eq__(self, other: Any) -> bool:
        """Equal statistics share their kernels' plans, which each call of a one-call form would otherwise make anew."""
        return type(other) is type(self) and (self.name, self.kind) == (other.name, other.kind)

    def __hash__(self) -> int:
        return hash(self.name)

    def terms(self, values: Values) -> dict[str, Tensor]:
        """These are sums of the residual r = p − y and not of p, because raw moments cancel on a confident model."""
        p, y, w, counted, _ = values
        r = p - y
        terms = {"count": counted, "w": w, "ww": w * w, "r": w * r, "y": w * y}
        if self.options.costs is not None:
            r, y = self.options.costs.mapped(r, axis=1), self.options.costs.mapped(y, axis=1)
        return terms | {"rr": w * r * r, "ry": w * r * y, "yy": w * y * y}

    @property
    def kind(self) -> tuple[Any, ...]:
        costs = self.options.costs
        return self.rules.task, self.classes, self.options.average, self.options.estimator, costs and costs.name

    def headline(self, sums: Sums) -> dict[str, Any]:
        return estimate.scores(estimate.moments(sums, self.options), self.options)

    def formula(self, sums: Sums) -> dict[str, Any]:
        return estimate.everything(sums, self.options)

    def smooth_formula(self, sums: Sums) -> dict[str, Any]:
        options = self.options._replace(estimator="v")
        moments = estimate.moments(sums, options)
        return estimate.scores(moments, options) | {"brier_skill": estimate.skill(moments, options)}

    def limits(
        self, sums: Sums, values: dict[str, Any], spread: Uncertainty, level: float
    ) -> dict[str, tuple[Any, Any]]:
        return agreement_limits(sums, values, spread, level, self.options)

    def record(self, sums: Sums, values: dict[str, Any], kept_units: KeptUnits | None) -> Agreement:
        if self.rules.task == "multilabel" and self.options.average is None:
            values["count"] = to_tensor(sums.count).to(values["pccc"].device, torch.int64)
        if self.rules.task == "binary":
            values |= {name: values[name].reshape(()) for name in ("prediction_mean", "label_mean")}
        return Agreement(**values, _kept_units=kept_units, _names=self.rules.row_names)

    # The rest only chooses among quicker ways to the same sums.

    def totals(self, batch: Batch) -> Tensor:
        if self._takes_pooled_tricks(batch) and sound_rows.fits(batch, self.rules):
            found = sound_rows.totals(batch, self.rules, self.fields)
            if found is not None:
                return found
        return super().totals(batch)

    def block_limit(self, batch: Batch) -> int:
        if (way := self._narrow_way(batch)) is not None:
            return way.block_limit(batch)  # type: ignore[no-any-return]
        return in_place.block_limit(batch, self.rules) if self._takes_tricks(batch) else super().block_limit(batch)

    def block_sums(self, block: Batch, by_row: bool) -> dict[str, Tensor]:
        if not by_row and (way := self._narrow_way(block)) is not None:
            return way.block_sums(block, self.rules)  # type: ignore[no-any-return]
        if self._takes_tricks(block):
            return in_place.block_sums(block, self.rules, self.options.pooled, by_row)
        return super().block_sums(block, by_row)

    def headline_of_batch(self, batch: Batch) -> dict[str, Tensor] | None:
        fits = _is_only_for_its_value(batch) and one_step.fits(batch, self.options)
        return one_step.scores(batch, self.rules, self.options) if fits else None

    def way_to_partial_sums(self, batch: Batch) -> Callable[[Batch], PartialSums] | None:
        fits = self._narrow_way(batch) is narrow_images and batch.size <= narrow_images.block_limit(batch)
        return self._line_sums if fits else None

    def _line_sums(self, images: Batch) -> PartialSums:
        def finish(*lines: Tensor) -> Tensor:
            return self.fields.pack(narrow_images.sums_of_lines(narrow_images.Lines(*lines), self.rules))

        return PartialSums(images.preds.shape[1:], narrow_images.lines_of(images, self.rules), finish)

    def sums_by_cluster(self, batch: Batch, clusters: int) -> dict[str, Tensor] | None:
        return (
            two_outcomes.sums_by_cluster(batch, self.rules, clusters) if two_outcomes.fits(batch, self.rules) else None
        )

    def _narrow_way(self, batch: Batch) -> ModuleType | None:
        if not (narrow_logits.fits(batch, self.rules) and self._takes_pooled_tricks(batch)):
            return None
        return narrow_images if narrow_images.fits(batch) else narrow_logits

    def _takes_tricks(self, batch: Batch) -> bool:
        return self.options.costs is None and _is_only_for_its_value(batch)

    def _takes_pooled_tricks(self, batch: Batch) -> bool:
        return self.options.pooled and self._takes_tricks(batch)


def _is_only_for_its_value(batch: Batch) -> bool:
    return not batch.needs_gradient and not only_operations_count()
