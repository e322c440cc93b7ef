"""Simulated forecasts and their labels, for the study of the intervals."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr, ndtri, softmax

CLASSES, PIXELS, MEAN_CLUSTER = 5, 64, 8
FACTORS = {"overconfident": 2, "underconfident": 0.5}
TASKS = {
    "binary": {"task": "binary"},
    "pooled": {"task": "multiclass"},
    "macro": {"task": "multiclass", "average": "macro"},
    "ordered": {"task": "multiclass", "weights": "quadratic"},
    "multilabel": {"task": "multilabel"},
    "multilabel macro": {"task": "multilabel", "average": "macro"},
}


class Sample(NamedTuple):
    preds: np.ndarray
    rival: np.ndarray  # a second model's predictions, from the same signal with noise added
    target: np.ndarray
    options: dict  # `sample_weight` or `cluster`


class Cell(NamedTuple):
    """A population whose true logits are a normal signal plus a shift, and the size of a sample from it."""

    size: int
    prior: float = 0.5  # of the event, or of the first class or label
    forecast: str = "calibrated"
    units: str = "rows"
    task: str = "binary"

    @property
    def strength(self):
        return 20 if self.forecast == "near-perfect" else 1.5

    def describe(self):
        return [self.task, self.forecast, f"{self.size:,} {self.units}", f"{self.prior:.0%}"]

    def events(self, target):
        """Return the count of the class, or the label, that has the prior."""
        if self.task == "binary":
            return target.sum()
        return (target[:, 0] if target.ndim == 2 else target == 0).sum()

    def sampler(self, rng):
        """Return a function that draws a `Sample` of some number of units."""
        probe = self.strength * rng.standard_normal((100_000, *self._signal_shape()))

        def excess(shift):
            p = self._probabilities(probe, shift)
            return (p if p.ndim == 1 else p[:, 0]).mean() - self.prior

        shift = brentq(excess, -60, 60, xtol=1e-3)

        def draw(size):
            normal, options = self._normals(size, rng)
            signal = self.strength * normal()
            target = self._labels(self._probabilities(signal, shift), normal, rng)
            seen = self.strength * normal() if self.forecast == "uninformative" else signal
            blurred = seen + self.strength / 2 * normal()
            return Sample(self._forecast(seen, shift), self._forecast(blurred, shift), target, options)

        return draw

    def _signal_shape(self):
        return () if self.task in ("binary", "ordered") else (CLASSES,)

    def _normals(self, size, rng):
        """Return a source of standard normals that share half their variance within a unit, and the call's options."""
        if self.units == "images":
            return lambda: (rng.standard_normal((size, 1)) + rng.standard_normal((size, PIXELS))) / 2**0.5, {}
        shape = self._signal_shape()
        if self.units == "clusters":
            ids = np.repeat(np.arange(size), rng.geometric(1 / MEAN_CLUSTER, size))

            def normal():
                return (rng.standard_normal((size, *shape))[ids] + rng.standard_normal((len(ids), *shape))) / 2**0.5

            return normal, {"cluster": ids}
        options = {"sample_weight": rng.lognormal(0, 1, size)} if self.units == "weighted rows" else {}
        return lambda: rng.standard_normal((size, *shape)), options

    def _probabilities(self, signal, shift):
        if self.task == "ordered":  # proportional odds
            up_to = expit(signal[:, None] + shift + 1.2 * np.arange(CLASSES - 1))
            return np.diff(up_to, prepend=0, append=1)
        if self.task in ("pooled", "macro"):
            return softmax(signal + shift * (np.arange(CLASSES) == 0), axis=1)
        return expit(signal + shift if self.task == "binary" else signal + shift * np.linspace(1, 0, CLASSES))

    def _labels(self, p, normal, rng):
        if TASKS[self.task]["task"] == "multiclass":
            return (p.cumsum(1)[:, :-1] < rng.random((len(p), 1))).sum(1)
        return ndtr(normal()) < p

    def _forecast(self, signal, shift):
        if self.forecast == "hard":  # it names as many events as occur
            return (signal > self.strength * ndtri(1 - self.prior)).astype(float)
        return self._probabilities(FACTORS.get(self.forecast, 1) * signal, shift)
