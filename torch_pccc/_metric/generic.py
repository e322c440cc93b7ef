"""Any statistic as a `Metric`."""

from typing import Any

from torch_pccc._inference.statistic import Statistic
from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._metric.saving import SavableMetric
from torch_pccc._metric.scalars import logged_fields


class StatisticMetric(SavableMetric[Any]):
    """Streams a statistic that has no metric class of its own. `compute` returns its first estimate."""

    is_differentiable = True

    def __init__(
        self,
        statistic: Statistic,
        confidence: float | None = None,
        keep_units: bool = False,
        drop_padding: bool = True,
        **metric_kwargs: Any,
    ) -> None:
        ends = () if confidence is None else ("low", "high")
        logged = (*statistic.estimates, *(f"{name}_{end}" for name in statistic.estimates for end in ends))
        accumulator = StatisticAccumulator(statistic, confidence, keep_units)
        super().__init__(accumulator, logged_fields(logged), drop_padding, **metric_kwargs)
        self._field = statistic.estimates[0]
        self._remember(statistic=statistic, confidence=confidence, keep_units=keep_units)
