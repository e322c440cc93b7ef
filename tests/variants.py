"""Every metric and task, each with data and the value that the definition gives."""

import dataclasses

import numpy as np
import torch

import oracle
from samples import draw, make
from torch_pccc import BrierScore, Concordance


@dataclasses.dataclass
class Variant:
    kind: str
    task: str = "binary"
    options: dict = dataclasses.field(default_factory=dict)

    def new(self, **extra):
        if self.kind == "concordance":
            return Concordance(**self.options | extra)
        return make(self.task, **self.options | extra, **{"cls": BrierScore} if self.kind == "brier" else {})

    def data(self, rows=24, seed=0):
        return draw(self.task, rows, seed=seed, logits=self.options.get("from_logits", False))

    def expected(self, *batches):
        p, y = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
        if self.kind == "concordance":
            width = self.options.get("bin_width")
            sums = oracle.pairs((p if width is None else (p / width).floor()).tolist(), y.tolist())
            return sums[0] / sum(sums)
        options = {key: value for key, value in self.options.items() if key != "confidence"}
        return np.asarray(oracle.agreement(p, y, self.task, **options)[self.kind == "brier"])


VARIANTS = {
    "pccc-binary": Variant("pccc"),
    "pccc-multiclass-logits": Variant("pccc", "multiclass", {"from_logits": True}),
    "pccc-multiclass-interval": Variant("pccc", "multiclass", {"confidence": 0.95}),
    "pccc-per-class": Variant("pccc", "multiclass", {"average": None}),
    "pccc-multilabel": Variant("pccc", "multilabel", {"ignore_index": -100}),
    "brier-binary-interval": Variant("brier", "binary", {"confidence": 0.9}),
    "brier-multiclass": Variant("brier", "multiclass"),
    "brier-multilabel-macro": Variant("brier", "multilabel", {"average": "macro"}),
    "concordance": Variant("concordance"),
    "concordance-interval": Variant("concordance", options={"confidence": 0.95}),
    "concordance-binned": Variant("concordance", options={"bin_width": 0.05}),
}
