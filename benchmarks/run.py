"""Time the whole surface beside the fastest peers, worst ratio first, and check the targets."""

import argparse
import platform
import random
import statistics
import sys
from importlib.metadata import version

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
    loops.lightning_epoch: (1, None),
    loops.sync: (None, None),
}


def main():
    names = [suite.__name__ for suite in SUITES] + ["footprint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the fresh shapes")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(names):
        parser.error(f"unknown suites {sorted(unknown)}")
    chosen, on_cpu = args.suites or names, args.device == "cpu"
    hardware = f"{platform.machine()}, {torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchmetrics", "numba", "numpy"))
    print(f"Seed {args.seed}; {hardware}; {packages}\n")

    everything, missed = [], []
    for suite, targets in SUITES.items():
        if suite.__name__ in chosen:
            torch.manual_seed(args.seed)
            rows = list(suite(args.device, random.Random(f"{args.seed} {suite.__name__}")))
            ratios = [row.ratio for row in rows]
            found = min(ratios), statistics.geometric_mean(ratios)
            print(
                f"## {suite.__name__}: worst {found[0]:.2f}×, geometric mean {found[1]:.2f}×\n\n{table(rows)}\n",
                flush=True,
            )
            missed += [
                f"{suite.__name__} ({f:.2f}× < {t}×)" for f, t in zip(found, targets, strict=True) if t and f < t
            ]
            everything += rows
    if "footprint" in chosen:
        print("## footprint\n\n| Measure | Value | Limit |\n|---|--:|--:|")
        for what, value, unit, most in footprint():
            print(f"| {what} | {value:.3g} {unit} | {f'{most} {unit}' if most else ''} |", flush=True)
            missed += [what] * bool(most and value > most)
    if everything:
        print(f"\n## The worst of all\n\n{table(sorted(everything, key=lambda row: row.ratio)[:10])}")
    if missed and on_cpu:
        sys.exit(f"\nTargets missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
