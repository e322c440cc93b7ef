"""What the server that forks the ranks loads once."""

import os
import sys

if os.environ.get("TORCH_PCCC_TEST_WITHOUT_NUMBA"):
    sys.modules["numba"] = None

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a plain check would spoil CUDA for forked ranks

import accelerate  # noqa: F401
import pytest  # noqa: F401
import scipy.optimize  # noqa: F401
import sklearn.metrics  # noqa: F401
import torch

import oracle  # noqa: F401
import torch_pccc.callbacks  # noqa: F401

torch.set_num_threads(1)
