import math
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
from torch_pccc._distributed import running
from torch_pccc._kernels import dispatch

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
    marked = (line for mark in request.node.iter_markers("filterwarnings") for line in mark.args)
    ranks.FILTERS[:] = [*request.config.getini("filterwarnings"), *marked]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", math.inf)  # tests of the kernels ask for them
    yield
    running.loops.clear()
    for module, plans in (("agreement", "_plan"), ("ranking", "_plan_of_marks")):  # they depend on patched constants
        if (family := sys.modules.get(f"torch_pccc._kernels.cpu.{module}")) is not None:
            getattr(family, plans).cache_clear()
    plt.close("all")


@pytest.fixture(params=["numba", "torch"])
def backend(request, monkeypatch):
    """Run a test with the fused kernels and with the plain definition."""
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", math.inf)
        yield
    else:
        pytest.importorskip("numba", exc_type=ImportError)
        monkeypatch.setattr(dispatch, "WORK_BEFORE_COMPILING", 0)
        # Each specialised pass takes seconds to compile. The heavy tests run them on small batches too.
        monkeypatch.setattr("torch_pccc._kernels.cpu.plan.LEAST_SPECIALISED", 2**14)
        monkeypatch.setattr("torch_pccc._kernels.requests.LEAST_FITTED_COLUMNS", 1)
        yield
        assert not [name for name, family in dispatch.FAMILIES.items() if family.broken]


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
