"""The options of the ranking statistics, checked once."""

import math
from dataclasses import dataclass

from torch_pccc._arrays import Data
from torch_pccc._inputs import Batch, as_batch


@dataclass(frozen=True)
class RankingOptions:
    """What the exact and the binned state share."""

    ignore_index: int | None
    confidence: float | None

    def __repr__(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in vars(self).items())

    def batch(self, preds: Data, target: Data, sample_weight: Data | None) -> Batch:
        """Check a binary batch, and that its interval would be right."""
        batch = as_batch("binary", preds, target, sample_weight)
        if self.confidence is not None and math.prod(batch.preds.shape[2:]) > 1:
            raise ValueError(
                f"DeLong's interval needs one independent score per row, but `preds` has "
                f"{math.prod(batch.preds.shape[2:])} per row. Pixels or tokens of one row are correlated, so it "
                "would be too narrow. Drop `confidence`, or flatten the input if they are independent."
            )
        return batch
