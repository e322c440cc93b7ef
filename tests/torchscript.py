"""TorchScript under the public names that PyTorch 2.15 has, and 2.16 keeps only privately."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.jit import _script, _trace


@contextlib.contextmanager
def with_torchscript():
    """MONAI 1.6 and PyTorch Geometric 2.8 use these names while they are imported."""
    names = {"script": _script.script, "interface": _script.interface, "trace": _trace.trace}
    with mock.patch.multiple(torch.jit, create=True, **names), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit")
        yield
