"""Scorers for scikit-learn's `cross_val_score`, `cross_validate` and `GridSearchCV`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse

from torch_pccc import functional
from torch_pccc._input.arrays import as_array
from torch_pccc._metric.scalars import higher_is_better
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.ranking.record import Ranking

__all__ = ["Scorer", "scorer"]

# A field that several records have is taken from the first.
_RECORDS: dict[type, Callable[..., Any]] = {
    Agreement: functional.agreement,
    Ranking: functional.ranking,
    Calibration: functional.calibration,
}
_FROM_THE_ESTIMATOR = ("preds", "target", "task", "sample_weight", "cluster", "from_logits", "class_dim", "num_classes")


def scorer(name: str = "pccc", *, pos_label: Any = None, **options: Any) -> "Scorer":
    """Return a scorer to pass as `scoring=`.

    It reads the estimator's `classes_` and `predict_proba`. Two classes make a binary task, more a multiclass one, and
    a matrix of labels a multilabel one. A class that the estimator never saw gets a probability of 0.

    Args:
        name: A field of `Agreement`, `Ranking` or `Calibration`, such as "pccc" or "auc". scikit-learn maximises, so a
            field where lower is better takes the prefix "neg_", as in "neg_brier".
        pos_label: The event of a binary task. By default it is the last of `classes_`.
        **options: Options of the field's one-call form, such as `average`. `labels` gives the order of ordered classes.

    Example:
        >>> from sklearn.dummy import DummyClassifier
        >>> x, y = [[0]] * 4, ["no", "no", "no", "yes"]
        >>> scorer("neg_brier")(DummyClassifier().fit(x, y), x, y)  # −0.25 · 0.75
        -0.1875
    """
    return Scorer(name, pos_label, options)


class Scorer:
    """A picklable scorer that takes routed sample weights. `scorer` makes one."""

    def __init__(self, name: str, pos_label: Any, options: dict[str, Any]) -> None:
        self._name, self._pos_label, self._options = name, pos_label, options
        self._field = name.removeprefix("neg_")
        self._weight_request: bool | str | None = None
        fields = {field.name: record for record in reversed(_RECORDS) for field in dataclasses.fields(record)}
        if self._field not in fields or self._field.startswith("_"):
            known = sorted(field for field in fields if higher_is_better(field) is not None)
            raise ValueError(f"`name` must be a field of a record, such as one of {known}, got {name!r}.")
        if higher_is_better(self._field) is False and name == self._field:
            raise ValueError(f"scikit-learn maximises a score, and a lower '{name}' is better. Use 'neg_{name}'.")
        if higher_is_better(self._field) and name != self._field:
            raise ValueError(f"scikit-learn maximises, so '{name}' would choose the worst model. Use '{self._field}'.")
        self._record = fields[self._field]
        allowed = set(inspect.signature(_RECORDS[self._record]).parameters) - set(_FROM_THE_ESTIMATOR)
        if unknown := set(options) - allowed:
            raise TypeError(
                f"The scorer of '{self._field}' takes the options {sorted(allowed)}, got {sorted(unknown)}."
            )
        if options.get("average", "") in (None, "none"):
            raise ValueError("A score is one number, so `average` cannot be None.")
        if self._field.endswith(("_se", "_low", "_high")):
            self._options = {"confidence": 0.95} | options

    def __call__(self, estimator: Any, x: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the score of a fitted classifier on some rows."""
        if not hasattr(estimator, "predict_proba"):
            raise TypeError(
                f"{type(estimator).__name__} has no `predict_proba`, and the scorer needs probabilities. "
                "Wrap it in `CalibratedClassifierCV`."
            )
        target = as_array("y", y.toarray() if issparse(y) else y)
        if target.ndim == 2 and target.shape[1] > 1:
            inputs = self._label_columns(estimator, x)
        else:
            target = target.ravel()
            inputs = self._class_columns(estimator, x, target)
        record = _RECORDS[self._record](target=target, sample_weight=sample_weight, **self._options | inputs)
        value = float(getattr(record, self._field))
        return value if self._name == self._field else -value

    def _class_columns(self, estimator: Any, x: Any, target: Any) -> dict[str, Any]:
        known = np.asarray(estimator.classes_).tolist()
        if self._options.get("labels") is not None:
            labels = list(self._options["labels"])
        else:
            present = set((target if target.dtype == object else np.unique(target)).tolist()) - {
                self._options.get("ignore_index")
            }
            labels = sorted({*known, *present}) if present - set(known) else known
        if missing := [label for label in known if label not in labels]:
            raise ValueError(f"`labels` lacks the estimator's classes {missing}.")
        preds = estimator.predict_proba(x)
        if labels != known:
            widened = np.zeros((len(preds), max(2, len(labels))))
            widened[:, [labels.index(label) for label in known]] = preds
            preds = widened
        if len(labels) > 2 or (len(labels) == 2 and self._options.get("weights") is not None):
            return {"preds": preds, "task": "multiclass", "labels": labels}
        event = labels[-1] if self._pos_label is None else self._pos_label
        if len(labels) == 2 and event not in labels:
            raise ValueError(f"`pos_label` must be one of the classes {labels}, got {event!r}.")
        # With one class in sight, the other needs some name that no row has.
        other = next((label for label in labels if label != event), f"not {event}")
        column = preds[:, labels.index(event)] if event in labels else np.zeros(len(preds))
        return {"preds": column, "task": "binary", "labels": (other, event)}

    def _label_columns(self, estimator: Any, x: Any) -> dict[str, Any]:
        preds, labels = estimator.predict_proba(x), self._options.get("labels")
        if isinstance(preds, list):  # a matrix for each label, with the classes that it saw
            event, seen = 1 if labels is None else list(labels)[-1], estimator.classes_
            preds = np.stack([one[:, own == event].sum(1) for one, own in zip(preds, seen, strict=True)], axis=1)
        elif labels is not None and list(labels) != sorted(labels):  # the estimator's event is the larger code
            preds = 1 - preds
        return {"preds": preds, "task": "multilabel"}

    def set_score_request(self, *, sample_weight: bool | str | None) -> "Scorer":
        """Ask scikit-learn's metadata routing for sample weights, or for those under another name, and return self."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """Return what this scorer asks of scikit-learn's metadata routing."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """Without metadata routing, a search asks this before it passes on the weights that it was fitted with."""
        return True

    def __repr__(self) -> str:
        given = self._options if self._pos_label is None else {"pos_label": self._pos_label, **self._options}
        return f"scorer({', '.join([repr(self._name), *(f'{key}={value!r}' for key, value in given.items())])})"
