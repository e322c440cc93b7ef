"""P-CCC and Brier from end to end: batch → sums → record."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from torch_pccc import _faults, _normal
from torch_pccc._accumulator import Additive, state_name
from torch_pccc._agreement import influence, spread, sums
from torch_pccc._agreement.estimate import estimate, means
from torch_pccc._agreement.fused import add_fused
from torch_pccc._agreement.options import Options
from torch_pccc._agreement.record import Agreement
from torch_pccc._arrays import Data, quick, result
from torch_pccc._blocks import blocks
from torch_pccc._inputs import Batch, as_batch


@dataclass(frozen=True, repr=False)
class AgreementSums(Additive[Agreement]):
    """The state is the flat vector of sums, followed with `confidence` by the spread of the units."""

    options: Options

    def __repr__(self) -> str:
        names = {"classes": {"multiclass": "num_classes", "multilabel": "num_labels"}.get(self.options.task)}
        shown = ((names.get(key, key), value) for key, value in self.options._asdict().items())
        return ", ".join(f"{key}={value!r}" for key, value in shown if key)

    @property
    def name(self) -> str:
        o = self.options
        spread_kind = None if o.confidence is None else str(o.average).lower()
        per_class = o.task == "multiclass" and not o.pooled
        return state_name(
            f"sums_{o.task}_{o.classes}",
            logits=o.from_logits,
            ignore=o.ignore_index,
            per_class=per_class,
            spread=spread_kind,
        )

    @cached_property
    def length(self) -> int:
        return sums.size(self.options) + (0 if self.options.confidence is None else spread.size(self.options))

    @property
    def without_spread(self) -> "AgreementSums":
        """The same, keeping the sums alone."""
        return self if self.options.confidence is None else AgreementSums(self.options._replace(confidence=None))

    def batch(self, preds: Data, target: Data, sample_weight: Data | None) -> Batch:
        return as_batch(self.options.task, preds, target, sample_weight, self.options.classes)

    def add_directly(self, state: Tensor, preds: Data, target: Data, sample_weight: Data | None) -> bool:
        return self.options.confidence is None and add_fused(state, self.options, preds, target, sample_weight)

    def add(self, state: Tensor, batch: Batch, serial: int = 0) -> Tensor:
        options = self.options
        if options.confidence is not None:
            split = sums.size(options)
            for index, run in enumerate(influence.units(batch, options)):
                spread.add(state[split:], run, options, (serial << 24) + index)
                state[:split] += sums.pack(run.sums, by_row=True)
        elif batch.preds.numel() and (batch.requires_grad or not add_fused(state, options, *batch)):
            # Added last, so that running out of memory halfway leaves the state as it was.
            state += reduce(torch.add, (sums.pack(sums.block_sums(b, options)) for b in blocks(batch)))
        return state

    def plain_values(self, batch: Batch) -> dict[str, Tensor]:
        return Additive.plain_values(self.without_spread, batch)

    def values(self, state: Tensor) -> dict[str, Tensor]:
        with np.errstate(all="ignore"):
            value = estimate(sums.unpack(quick(state), self.options), self.options, self.options.estimator)
        pccc, brier = result(value.pccc), result(value.brier)
        return {"pccc": pccc, "brier": brier, **self._intervals(pccc, brier, self._streamed_errors(state))}

    def summary(self, state: Tensor) -> Agreement:
        return self.record(state, self._streamed_errors(state))

    def record(self, state: Tensor, errors: Tensor | None, preds_name: str = "preds") -> Agreement:
        """Return the record of sums, with the intervals for standard errors of shape (results, 2)."""
        options = self.options
        totals = sums.unpack(quick(state), options)
        _faults.report(totals.faults, options.preds_rule, options.target_rule, preds_name)
        if positions := int(totals.positions.item()):
            _faults.check_weight_scale(totals.ww.max().item())
        with np.errstate(all="ignore"):
            pccc, brier, chance_error, skill = map(result, estimate(totals, options, options.estimator))
            prediction_mean, label_mean = map(result, means(totals, options))
        by_label = options.task == "multilabel" and options.average is None
        count = result(totals.count).long() if by_label else positions
        intervals = self._intervals(pccc, brier, errors)
        return Agreement(pccc, brier, chance_error, skill, count, prediction_mean, label_mean, **intervals)

    def _streamed_errors(self, state: Tensor) -> Tensor | None:
        options = self.options
        if options.confidence is None:
            return None
        return spread.standard_errors(state[sums.size(options) :], influence.gradient(state, options), options)

    def _intervals(self, pccc: Tensor, brier: Tensor, errors: Tensor | None) -> dict[str, Tensor]:
        options = self.options
        fields: dict[str, Tensor] = {}
        if errors is None or options.confidence is None:
            return {}
        worst = 2 if options.task == "multiclass" and options.pooled else 1
        for column, (name, value, low, high) in enumerate([("pccc", pccc, -1, 1), ("brier", brier, 0, worst)]):
            se = torch.where(value.isnan(), math.nan, errors[:, column].reshape(value.shape))
            limits = _normal.bounded_limits(value.detach(), se, options.confidence, low, high)
            fields |= {f"{name}_se": se, f"{name}_low": limits[0], f"{name}_high": limits[1]}
        return fields
