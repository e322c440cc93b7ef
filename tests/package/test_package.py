"""Importing, the entry points, the distributions and saved files."""

import ast
import graphlib
import os
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from programs import ROOT, UNAWARE, check_readme_program, run


@pytest.mark.program
def test_importing_loads_no_optional_library_and_scans_no_heap():
    program = """
import gc, sys, torchmetrics
before = set(sys.modules)
gc.get_objects = gc.get_referrers = None
import torch_pccc
print({"numba", "lightning", "pytorch_lightning", "sklearn", "transformers"} & set(sys.modules) - before)
"""
    assert run("-c", program) == "set()\n"


@pytest.mark.program
def test_a_trainer_is_untouched_until_the_package_is_imported():
    late = """
early = [package.Trainer(accelerator="cpu", logger=False) for package in (lightning, pytorch_lightning)]
print("IMPORTING", file=sys.stderr)
import torch_pccc
assert [type(trainer.callbacks[0]).__name__ for trainer in early] == ["DropPadding"] * 2
"""
    before = run("-c", UNAWARE + late).split("IMPORTING")[0]
    assert "pccc" not in before
    assert "DropPadding" not in before


def imports_of_each_module():
    graph = {}
    for path in (ROOT / "torch_pccc").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        if path.stem != "__init__":
            graph[".".join(path.relative_to(ROOT).with_suffix("").parts)] = names
    return graph


def test_there_is_no_import_cycle():
    graph = imports_of_each_module()
    del graph["torch_pccc._metric.early_trainers"]  # it imports the callback late, so that Lightning is not loaded
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("torch_pccc._input.batch") < order.index("torch_pccc._statistics.agreement.statistic")


UPPER_LAYERS = ("torch_pccc._metric", "torch_pccc._distributed", "torch_pccc._kernels", "torch_pccc.metrics")
FRAMEWORKS = ("lightning.", "pytorch_lightning", "torchmetrics", "torch.distributed", "numba", "triton")


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        (
            "_input",
            (*UPPER_LAYERS, *FRAMEWORKS, "torch_pccc._state", "torch_pccc._inference", "torch_pccc._statistics"),
        ),
        ("_state", (*UPPER_LAYERS, *FRAMEWORKS, "torch_pccc._inference", "torch_pccc._statistics")),
        ("_inference", (*UPPER_LAYERS, *FRAMEWORKS, "torch_pccc._statistics")),
        ("_statistics", (*UPPER_LAYERS, *FRAMEWORKS)),
        ("_metric.stream", ("lightning.", "pytorch_lightning", "torchmetrics", "torch_pccc._statistics")),
    ],
)
def test_a_layer_imports_none_above_it_however_indirectly(layer, forbidden):
    graph = imports_of_each_module()
    reached, waiting = set(), {module for module in graph if module.startswith(f"torch_pccc.{layer}")}
    assert waiting
    while waiting:
        reached.add(module := waiting.pop())
        waiting |= graph.get(module, set()) - reached
    assert not [module for module in reached if f"{module}.".startswith(forbidden)]


def build():
    run("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)  # the wheel is made from the sdist
    return next(Path("dist").glob("*.whl")).resolve(), next(Path("dist").glob("*.tar.gz"))


@pytest.mark.program
def test_the_distributions_are_complete():
    wheel, sdist = build()
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as source:
        names = set(archive.namelist())
        entry_points = archive.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
        assert any(name.endswith("tests/oracle.py") for name in source.getnames())
    expected = {str(path.relative_to(ROOT)) for path in (ROOT / "torch_pccc").rglob("*.py")}
    assert {name for name in names if ".dist-info" not in name} == expected | {
        "torch_pccc/py.typed",
        "_torch_pccc_plugin.py",
    }
    assert entry_points.count("callbacks_factory]") == 2


@pytest.mark.install
@pytest.mark.timeout(1800)
def test_a_new_environment_from_the_wheel_and_from_git():
    venv.create("new", with_pip=True)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    there = {"python": Path("new/bin/python").absolute(), "env": environment, "timeout": 1200}
    pin = f"torch=={torch.__version__.split('+')[0]}"
    for source in (build()[0], f"git+{ROOT.as_uri()}"):
        run("-m", "pip", "install", "--quiet", pin, source, **there)
        check_readme_program(**there)
        installed = run("-c", UNAWARE, **there)
        run("-m", "pip", "uninstall", "--yes", "torch-pccc", **there)
        assert run("-c", UNAWARE, **there) == installed
