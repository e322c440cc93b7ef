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

import oracle
from programs import ROOT, UNAWARE, check_readme_program, run
from samples import A, B, close
from torch_pccc import PCCC, Concordance
from torch_pccc.functional import agreement


@pytest.mark.program
def test_importing_loads_neither_numba_nor_lightning():
    assert (
        run("-c", "import sys, torch_pccc; print({'numba', 'lightning', 'pytorch_lightning'} & set(sys.modules))")
        == "set()\n"
    )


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


def test_there_is_no_import_cycle():
    graph = {}
    for path in (ROOT / "torch_pccc").rglob("*.py"):
        if path.stem != "__init__":
            imports = [
                node
                for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
                if isinstance(node, ast.ImportFrom)
            ]
            names = {
                name
                for node in imports
                for alias in node.names
                for name in (node.module, f"{node.module}.{alias.name}")
            }
            graph[".".join(path.relative_to(ROOT).with_suffix("").parts)] = names
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("torch_pccc._agreement.sums") < order.index("torch_pccc._agreement.estimate")


def test_state_saved_in_format_1_opens_whole():
    """Each metric of the file was given A, or B. It must never be regenerated."""
    metrics = torch.nn.ModuleDict(
        {
            "binary": PCCC("binary"),
            "classes": PCCC("multiclass", 3, confidence=0.95),
            "macro": PCCC("multiclass", 3, average="macro", confidence=0.95, ignore_index=-100),
            "exact": Concordance(),
            "weighted": Concordance(confidence=0.95),
            "binned": Concordance(bin_width=0.25),
        }
    )
    metrics.load_state_dict(torch.load(ROOT / "tests/saved/format_1.pt", weights_only=True))
    records = {name: metric.summary() for name, metric in metrics.items()}
    close(
        [records["binary"].pccc, records["classes"].pccc, records["classes"].pccc_se],
        [0.502325581, 0.547785548, 0.199606935],
        1e-9,
    )
    close(records["macro"].pccc, oracle.agreement(*B, "multiclass", average="macro")[0])
    close(records["macro"].pccc_se, agreement(*B, "multiclass", average="macro", confidence=0.95).pccc_se)
    for name, scores, w in (
        ("exact", A[0], None),
        ("weighted", A[0], [2, 1, 1, 0, 1, 3]),
        ("binned", [p // 0.25 for p in A[0]], None),
    ):
        assert (records[name].concordant, records[name].discordant, records[name].tied) == oracle.pairs(scores, A[1], w)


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
