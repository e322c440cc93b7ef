"""The fields of a metric's record, as the metrics with one number each that Lightning can log."""

from collections.abc import ItemsView, Iterator, ValuesView
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torch_pccc._metric.base import BareMetric

MOST_LOGGED_CLASSES = 256
_HAS_NO_STATE = "An entry of `scalars()` has no state. Update the metric that it came from."


class Logged(NamedTuple):
    """A field of a record, or one class's entry in it."""

    field: str
    index_of_class: int | None = None


def logged_fields(
    fields: tuple[str, ...], classes: int | None = None, shared: tuple[str, ...] = ()
) -> dict[str, Logged]:
    """Return the keys of `scalars()`. With `classes`, a field that is not `shared` has one for each class."""
    if classes is not None and classes > MOST_LOGGED_CLASSES:
        return {}
    keys = {}
    for field in fields:
        if classes is None or field in shared:
            keys[field] = Logged(field)
        else:
            keys |= {f"{field}_{index}": Logged(field, index) for index in range(classes)}
    return keys


def higher_is_better(field: str) -> bool | None:
    """Return which way a field or one of its limits is better, or None if neither is."""
    name = field.removesuffix("_low").removesuffix("_high")
    if name in ("pccc", "brier_skill", "concordance", "auc", "gini", "ks", "average_precision"):
        return True
    return False if name in ("brier", "log_loss", "ece", "miscalibration") else None


class Parent(Protocol):
    """What an entry needs of the metric that it reads."""

    @property
    def device(self) -> torch.device: ...
    def _step_value(self, logged: Logged) -> Tensor | None: ...
    def _epoch_value(self, logged: Logged) -> Tensor: ...
    def _sharing_one_sync(self) -> AbstractContextManager[None]: ...
    def _reset_once(self) -> None: ...


class Scalar(BareMetric):
    """One number of a metric's record."""

    __jit_ignored_attributes__: ClassVar = ["device", "_source"]
    __jit_unused_properties__: ClassVar = [*Metric.__jit_unused_properties__, "_forward_cache", "device"]

    def __init__(self, parent: Parent, attribute: str, logged: Logged) -> None:
        super().__init__()
        self._source = (parent, attribute, logged)  # inside a tuple, the parent is not made a submodule
        vars(self)["higher_is_better"] = higher_is_better(logged.field)

    @property  # type: ignore[override]
    def _forward_cache(self) -> Tensor | None:
        parent, _, logged = self._source
        return parent._step_value(logged)

    @_forward_cache.setter
    def _forward_cache(self, value: None) -> None:
        """The parent holds it."""

    @property
    def device(self) -> torch.device:
        return self._source[0].device

    def update(self, *_: Any, **__: Any) -> None:
        raise TorchMetricsUserError(_HAS_NO_STATE)

    @torch.jit.unused
    def forward(self, preds: Any = None, target: Any = None, sample_weight: Any = None) -> Tensor:
        raise TorchMetricsUserError(_HAS_NO_STATE)

    def compute(self) -> Tensor:
        parent, _, logged = self._source
        return parent._epoch_value(logged)

    def reset(self) -> None:
        self._source[0]._reset_once()

    def to(self, *_: Any, **__: Any) -> "Scalar":
        return self  # `self.log` calls this on every step

    def _apply(self, *_: Any, **__: Any) -> "Scalar":
        return self

    def __reduce__(self) -> Any:
        return getattr, self._source[:2]  # a copy is the entry of the parent's copy

    def __repr__(self) -> str:
        return f"<{self._source[2].field} for Lightning's log_dict; outside it, use summary()>"


class Scalars(dict[str, Metric]):
    """Entries that share one sync while they are iterated.

    An entry that is read on its own syncs on its own: a rank cannot know whether another has had rows in between.
    """

    def __init__(self, parent: Parent, entries: dict[str, Metric], prefix: str) -> None:
        super().__init__({prefix + key: entry for key, entry in entries.items()})
        self.parent, self.prefix = parent, prefix

    def __iter__(self) -> Iterator[str]:
        with self.parent._sharing_one_sync():
            yield from super().__iter__()

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
