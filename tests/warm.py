"""What the server that forks the ranks loads once."""

import os
import sys

if os.environ.get("TORCH_PCCC_TEST_WITHOUT_NUMBA"):
    sys.modules["numba"] = None

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a plain check would spoil CUDA for forked ranks

import accelerate  # noqa: F401
import pytest  # noqa: F401
import torch

import oracle  # noqa: F401
import samples
import torch_pccc.callbacks
from torch_pccc import functional

torch.set_num_threads(1)
for task in samples.TASKS:
    for dtype in (torch.float32, torch.float64):
        functional.pccc(*samples.draw(task, dtype=dtype), task)
        torch_pccc.functional.ranking(*samples.draw("binary", dtype=dtype))
