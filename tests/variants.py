"""Every metric and task, each with data and the value that the definition gives."""

import dataclasses

import numpy as np
import torch

import oracle
from samples import draw, make
from torch_pccc import PCCC, BrierScore, CalibrationError, Concordance

CLASSES = {"pccc": PCCC, "brier": BrierScore, "concordance": Concordance, "ece": CalibrationError}


@dataclasses.dataclass
class Variant:
    kind: str
    task: str = "binary"
    options: dict = dataclasses.field(default_factory=dict)

    def new(self, **extra):
        return make(self.task, cls=CLASSES[self.kind], **self.options | extra)

    def data(self, rows=24, seed=0):
        return draw(self.task, rows, seed=seed, logits=self.options.get("from_logits", False))

    def expected(self, *batches):
        p, y = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
        options = {key: value for key, value in self.options.items() if key not in ("confidence", "keep_units")}
        if self.kind == "concordance":
            return oracle.concordance(p, y, self.task, **options)
        if self.kind == "ece":
            return oracle.ece(p, y, self.task, **options)
        return np.asarray(oracle.agreement(p, y, self.task, **options)[self.kind == "brier"])


VARIANTS = {
    "pccc-binary": Variant("pccc"),
    "pccc-multiclass-logits": Variant("pccc", "multiclass", {"from_logits": True}),
    "pccc-multiclass-interval": Variant("pccc", "multiclass", {"confidence": 0.95}),
    "pccc-kept-units": Variant("pccc", "multiclass", {"confidence": 0.95, "keep_units": True}),
    "pccc-ordered": Variant("pccc", "multiclass", {"weights": "linear"}),
    "pccc-per-class": Variant("pccc", "multiclass", {"average": None}),
    "pccc-multilabel": Variant("pccc", "multilabel", {"ignore_index": -100}),
    "brier-binary-interval": Variant("brier", "binary", {"confidence": 0.9}),
    "brier-multiclass": Variant("brier", "multiclass"),
    "brier-multilabel-macro": Variant("brier", "multilabel", {"average": "macro"}),
    "concordance": Variant("concordance"),
    "concordance-interval": Variant("concordance", options={"confidence": 0.95}),
    "concordance-binned": Variant("concordance", options={"bin_width": 0.05}),
    "concordance-multiclass": Variant("concordance", "multiclass", {"from_logits": True}),
    "concordance-multilabel-binned": Variant("concordance", "multilabel", {"bin_width": 0.05, "average": None}),
    "calibration-binary": Variant("ece", options={"confidence": 0.95}),
    "calibration-multiclass": Variant("ece", "multiclass", {"from_logits": True}),
    "calibration-per-class": Variant("ece", "multiclass", {"average": None}),
}
