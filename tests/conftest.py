import os
import sys
from pathlib import Path

if os.environ.get("TORCH_PCCC_TEST_WITHOUT_NUMBA"):
    sys.modules["numba"] = None  # importing it now fails, as where it is not installed

import hypothesis
import matplotlib.pyplot as plt
import pytest
import torch

import ranks
from torch_pccc import _fast

plt.switch_backend("agg")
torch.set_num_threads(1)  # tests run side by side; those of threading ask for more
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    ranks.FILTERS[:] = request.config.getini("filterwarnings")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(params=["numba", "torch"])
def backend(request, monkeypatch):
    """Run a test with the fused kernels and with the plain definition."""
    if request.param == "torch":
        monkeypatch.setattr(_fast, "kernels", lambda package: None)
    else:
        pytest.importorskip("numba", exc_type=ImportError)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)  # this also fills `empty` tensors with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def reference():
    """The folder of published data, which is not part of the project."""
    folder = os.environ.get("TORCH_PCCC_REFERENCE_DATA")
    if not folder:
        pytest.skip("TORCH_PCCC_REFERENCE_DATA is not set")
    return Path(folder)
