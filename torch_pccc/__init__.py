"""P-CCC, Brier and binary ranking statistics: one right number on any ranks, batches and precision."""

from importlib.metadata import version

from torch_pccc import _early_trainers, functional
from torch_pccc._agreement.metric import PCCC, BrierScore
from torch_pccc._agreement.record import Agreement
from torch_pccc._comparison import Comparison, Difference
from torch_pccc._padding import without_padding
from torch_pccc._ranking.metric import Concordance
from torch_pccc._ranking.record import Ranking

__all__ = [
    "PCCC",
    "Agreement",
    "BrierScore",
    "Comparison",
    "Concordance",
    "Difference",
    "Ranking",
    "functional",
    "without_padding",
]
__version__ = version("torch-pccc")

_early_trainers.adopt()
