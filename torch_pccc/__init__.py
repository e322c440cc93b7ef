"""P-CCC, Brier, calibration and ranking statistics: one right number on any ranks, batches and precision."""

from importlib.metadata import version

from torch_pccc import functional, integrations
from torch_pccc._distributed.without_padding import without_padding
from torch_pccc._inference.paired import Comparison, Difference
from torch_pccc._kernels import dispatch as _dispatch
from torch_pccc._metric import early_trainers as _early_trainers
from torch_pccc._report.record import Report
from torch_pccc._statistics.agreement.record import Agreement
from torch_pccc._statistics.calibration.record import Calibration
from torch_pccc._statistics.confusion.record import Confusion
from torch_pccc._statistics.ranking.record import Ranking
from torch_pccc.metrics import PCCC, BrierScore, CalibrationError, Concordance

__all__ = [
    "PCCC",
    "Agreement",
    "BrierScore",
    "Calibration",
    "CalibrationError",
    "Comparison",
    "Concordance",
    "Confusion",
    "Difference",
    "Ranking",
    "Report",
    "functional",
    "integrations",
    "without_padding",
]
__version__ = version("torch-pccc")

_dispatch.offer_kernels()
_early_trainers.adopt()
