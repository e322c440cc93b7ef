"""The examples and configs."""

import importlib.util
import re
import runpy
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import oracle
from programs import ROOT, run
from ranks import on_ranks
from samples import close
from torch_pccc import functional

CONFIGS = {path.stem: path for path in (ROOT / "configs").glob("*.yaml")}
RUNS = [("one_process", "stop_on_brier", 1), ("ddp_cpu", "early_stopping", 2)]


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fit(rank, names, *extra):
    digits, sys.argv = load_example("digits"), ["digits.py"]
    arguments = [f"--config={CONFIGS[name]}" for name in names]
    warnings.filterwarnings("ignore", "The number of training batches")
    warnings.filterwarnings("ignore", module="jsonargparse|lightning.pytorch.cli")
    warnings.filterwarnings("ignore", ".*deprecated in v4")  # Lightning's use of jsonargparse
    cli = LightningCLI(
        digits.Classifier, digits.Digits, args=[*arguments, *extra], run=False, seed_everything_default=0
    )
    cli.trainer.fit(cli.model, cli.datamodule)
    pixels, labels = cli.datamodule.held_out.tensors
    return (
        dict(cli.trainer.callback_metrics),
        cli.model.net(pixels).detach(),
        labels,
        cli.trainer.early_stopping_callback.stopped_epoch,
    )


@pytest.mark.parametrize(("hardware", "stopping", "world"), RUNS)
def test_the_cpu_configs_train_and_stop_early(hardware, stopping, world):
    for logged, logits, labels, stopped in on_ranks(world, fit, [hardware, stopping]):
        close(
            [logged["val/pccc"], logged["val/brier"]],
            oracle.agreement(logits, labels, "multiclass", from_logits=True),
            1e-6,
        )
        assert ("val/pccc_low" in logged) == (hardware == "one_process")
        assert 3 <= stopped < 39


def test_the_gpu_config_trains_when_pointed_at_the_cpu():
    assert {name for case in RUNS for name in case[:2]} | {"multi_gpu_bf16"} == set(CONFIGS)
    extra = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_epochs=1"]
    extra.append("--trainer.enable_model_summary=false")
    for logged, logits, labels, _ in on_ranks(2, fit, ["multi_gpu_bf16", "early_stopping"], *extra):
        expected = oracle.agreement(logits, labels, "multiclass", from_logits=True)[0]
        close(logged["val/pccc"], expected, 0.01)  # the run's logits were bf16, and these are float32


@pytest.mark.program
def test_the_demo_ends_with_two_equal_rows():
    configs = (f"--config={CONFIGS[name]}" for name in ("ddp_cpu", "early_stopping"))
    output = run(ROOT / "examples/digits.py", "fit", *configs)
    ranks, alone = (
        re.search(rf"{name} +(\S+) +(\S+) +(\d+)", output).groups() for name in (r"2 rank\(s\)", "one process")
    )
    close(torch.tensor([*map(float, ranks)]), torch.tensor([*map(float, alone)]), 2e-6)
    assert ranks[2] == "359"


@pytest.mark.program
def test_the_torchrun_loop():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    ranks, alone = re.findall(r"^Agreement.*?count +797", run(*launch, ROOT / "examples/torchrun_loop.py"), re.M | re.S)
    assert ranks == alone


@pytest.mark.program
def test_the_gaps_from_the_best_epoch_are_those_of_the_checkpoints_in_one_process():
    output, example = run(ROOT / "examples/best_epoch.py", "--epochs=5", "--out=out"), load_example("best_epoch")
    (x, y, patient), model, logits = example.patients(301, 1).tensors, example.Classifier(), []
    assert len(y) % 2, "the sampler should have a row to repeat"
    for path in sorted(Path("out").rglob("*.ckpt")):
        model.load_state_dict(torch.load(path)["state_dict"])
        logits.append(model(x).detach())
    briers = torch.stack([functional.brier_score(one, y, "binary", from_logits=True) for one in logits])
    logged = pd.read_csv(next(Path("out").rglob("metrics.csv"))).set_index("epoch")
    for epoch in range(1, 5):
        best = int(briers[:epoch].argmin())
        gap = functional.compare(logits[epoch], logits[best], y, "binary", from_logits=True, cluster=patient).brier
        found = logged.loc[epoch, ["val/gap", "val/gap_low", "val/gap_high"]].tolist()
        close(found, [gap.difference, gap.low, gap.high], 1e-6)
        assert re.search(rf"Epoch {epoch}: .* epoch {best}: ", output)


def run_here(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.syspath_prepend((ROOT / script).parent)
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_the_breast_cancer_report(monkeypatch, capsys):
    run_here("examples/breast_cancer.py", monkeypatch, "--out", "charts")
    assert re.search(rf"pairs +{212 * 357:,}", capsys.readouterr().out)
    assert {path.stem for path in Path("charts").iterdir()} == {"roc", "gains", "lift", "ks", "confusion"}
