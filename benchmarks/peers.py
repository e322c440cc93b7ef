"""What a user would run without this package."""

import functools
import importlib.metadata
import importlib.util
import warnings
from unittest import mock

import torch
from torchmetrics.classification import BinaryCalibrationError, MulticlassCalibrationError

# torcheval compiles its functions with TorchScript, which PyTorch 2.16 keeps only under a private name.
with (
    mock.patch.object(torch.jit, "script", torch.jit._script.script, create=True),
    warnings.catch_warnings(action="ignore"),
):
    torcheval = importlib.import_module("torcheval.metrics")


@functools.cache
def _uncertainty_brier():
    """Load the one module by path, since importing the package needs torchvision."""
    path = importlib.metadata.distribution("torch-uncertainty").locate_file(
        "torch_uncertainty/metrics/classification/brier_score.py"
    )
    spec = importlib.util.spec_from_file_location("peer_brier", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.BrierScore


def brier(classes):
    """torch-uncertainty's BrierScore: float32, flat probabilities, and no checks."""
    return _uncertainty_brier()(classes)


def calibration_error(classes, checks=True):
    """TorchMetrics' own."""
    if classes == 1:
        return BinaryCalibrationError(validate_args=checks)
    return MulticlassCalibrationError(classes, validate_args=checks)


class Adapted:
    """A peer with the activation, flattening and masking that it needs. It is spared any weights."""

    def __init__(self, metric, task, logits=False, ignore_index=None, widens=False):
        self.metric, self.task, self.logits, self.ignore_index = metric, task, logits, ignore_index
        self.widens = widens  # bf16 would give it wrong bins and false ties
        self.reset, self.compute = metric.reset, metric.compute

    def _prepared(self, preds, target):
        multiclass = self.task == "multiclass"
        if preds.ndim > 1 + multiclass:
            preds = preds.movedim(1, -1).flatten(0, -2) if multiclass else preds.flatten()
            target = target.flatten()
        if self.ignore_index is not None:
            kept = target != self.ignore_index
            preds, target = preds[kept], target[kept]
        preds = preds.float() if self.widens else preds
        if self.logits:
            preds = torch.softmax(preds, 1) if multiclass else torch.sigmoid(preds)
        return preds, target

    def update(self, preds, target, weight=None):
        self.metric.update(*self._prepared(preds, target))

    def __call__(self, preds, target, weight=None):
        return self.metric(*self._prepared(preds, target))
