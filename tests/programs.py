"""Running whole programs, and reading the code in the manual."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, python=sys.executable, timeout=200, **options):
    """Return what a Python program prints on both streams."""
    done = subprocess.run(
        [python, *map(str, command)], capture_output=True, text=True, timeout=timeout, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def check_readme_program(**options):
    """Run the README's program as it stands, then hold its result against the definition."""
    Path("train.py").write_text("".join(blocks(ROOT / "README.md")) + _CHECK)
    assert "exact on 2 ranks" in run("train.py", **options)


_CHECK = """
if trainer.is_global_zero:
    p, hot = model.net(x[-101:]).detach().double().softmax(1), torch.eye(10, dtype=torch.float64)[y[-101:]]
    distance = torch.cdist(p, hot) ** 2
    brier, chance = distance.diag().mean(), distance[~torch.eye(101, dtype=torch.bool)].mean()
    assert abs(trainer.callback_metrics["val/pccc"] - (1 - brier / chance)) < 1e-6
    assert abs(trainer.callback_metrics["val/brier"] - brier) < 1e-6
    print(f"exact on {trainer.world_size} ranks")
"""

UNAWARE = """
import sys, lightning, pytorch_lightning
for package in (lightning, pytorch_lightning):
    print([type(callback).__name__ for callback in package.Trainer(accelerator="cpu", logger=False).callbacks])
assert "torch_pccc" not in sys.modules
"""
