"""Time the whole surface beside the fastest peers, worst ratio first, and check the targets."""

import argparse
import platform
import random
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import agreement
import loops
import ranking
from footprint import footprint
from timing import table

# Each suite's least ratio on every case and in geometric mean. The targets are for the CPU.
SUITES = {
    agreement.probabilities: (2, 5),
    agreement.logits: (2, 3),
    agreement.no_numba: (None, 1),
    agreement.accuracy: (2, None),
    agreement.numpy_input: (10, None),
    agreement.intervals: (20, None),
    agreement.surface: (None, None),
    ranking.ranking: (5, None),
    ranking.ranking_more: (None, None),
    loops.log_every_step: (1, None),
    loops.log_at_epoch_end: (1, None),
    loops.sync: (None, None),
}


def main():
    names = [suite.__name__ for suite in SUITES] + ["footprint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the fresh shapes")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="where the tables are written")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(names):
        parser.error(f"unknown suites {sorted(unknown)}")
    chosen, on_cpu = args.suites or names, args.device == "cpu"
    hardware = f"{platform.machine()}, {torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchmetrics", "numba", "numpy"))
    print(f"Seed {args.seed}; {hardware}; {packages}\n")

    args.out.mkdir(parents=True, exist_ok=True)

    def show(name, text):
        print(f"## {name}\n\n{text}\n", flush=True)
        (args.out / f"{name}.txt").write_text(text + "\n", encoding="utf-8")

    everything, missed = [], []
    overview = ["| Suite | Cases | Worst ratio | Target | Geometric mean | Target |", "|---|--:|--:|--:|--:|--:|"]
    for suite, targets in SUITES.items():
        if (name := suite.__name__) in chosen:
            torch.manual_seed(args.seed)
            rows = list(suite(args.device, random.Random(f"{args.seed} {name}")))
            show(name, table(rows))
            ratios = [row.ratio for row in rows]
            found = list(zip((min(ratios), statistics.geometric_mean(ratios)), targets, strict=True))
            cells = [f"{ratio:.2f}× | {f'{target}×' if target else ''}" for ratio, target in found]
            overview.append(f"| `{name}` | {len(rows)} | {' | '.join(cells)} |")
            missed += [f"{name} ({ratio:.2f}× < {target}×)" for ratio, target in found if target and ratio < target]
            everything += rows
    if "footprint" in chosen:
        lines = ["| Measure | Value | Limit |", "|---|--:|--:|"]
        for what, value, unit, most in footprint():
            lines.append(f"| {what} | {value:.3g} {unit} | {f'{most} {unit}' if most else ''} |")
            missed += [what] * bool(most and value > most)
        show("footprint", "\n".join(lines))
    if everything:
        show("worst", table(sorted(everything, key=lambda row: row.ratio)[:10]))
        show("overview", "\n".join(overview))
    if missed and on_cpu:
        sys.exit(f"\nTargets missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
