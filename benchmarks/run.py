"""Time the whole surface beside the fastest peers, worst ratio first, and check the targets."""

import argparse
import platform
import random
import statistics
import sys
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

import agreement
import calibration
import cost_model
import gpu
import inputs
import intervals
import loops
import ranking
from crossings import crossings
from footprint import footprint
from timing import table
from torch_pccc._kernels import dispatch


class Suite(NamedTuple):
    """Races against peers, with the least ratio on every case and in geometric mean."""

    cases: Callable
    worst: float | None = None
    mean: float | None = None
    or_reads: float | None = None  # a case that takes at most this many reads of its input passes anyway


SUITES = {
    "cpu": [
        Suite(agreement.probabilities, 2, 5),
        Suite(agreement.logits, 2, 3),
        Suite(agreement.plain_probabilities, 0.8, 2),
        Suite(agreement.plain_logits, 1, 2),
        Suite(agreement.accuracy, 2),
        Suite(inputs.numpy_input, 10),
        Suite(inputs.text_labels, 3),
        Suite(inputs.classes_last, 0.95),  # the same work, to within the noise of a run
        Suite(intervals.intervals, 20),
        Suite(intervals.kept_units, 20),
        Suite(intervals.clusters, 0.33),
        Suite(intervals.plain_clusters, 0.33),
        Suite(calibration.calibration, 3, 5),
        Suite(calibration.calibration_unchecked),
        Suite(calibration.isotonic, 2),
        Suite(ranking.ranking, 5),
        Suite(ranking.ranking_more),
        Suite(ranking.class_ranking, 3),
        Suite(ranking.class_ranking_1000, 8),
        Suite(crossings, 2, or_reads=1.5),
        Suite(loops.log_every_step, 1),
        Suite(loops.log_at_epoch_end, 1),
        Suite(loops.padded_loop),
        Suite(loops.sync),
        Suite(cost_model.cost_model, 2),
    ],
    "cuda": [Suite(gpu.gpu_update, 2, 5), Suite(gpu.gpu_forward), Suite(gpu.gpu_plain)],
}
MEASURES = {"cpu": [cost_model.forward_launches, footprint], "cuda": [gpu.gpu_measures]}


def _judged(suite, rows):
    """Return a suite's line of the overview, and the targets that it misses."""
    name, ratios = suite.cases.__name__, [row.ratio for row in rows]
    mean = statistics.geometric_mean(ratios)
    excused = [row for row in rows if suite.or_reads and row.ours <= suite.or_reads * row.floor]
    below = [row for row in rows if suite.worst and row.ratio < suite.worst and row not in excused]
    missed = [f"{name} ({len(below)} of {len(rows)} cases below {suite.worst}×)"] * bool(below)
    missed += [f"{name} (mean {mean:.2f}× < {suite.mean}×)"] * bool(suite.mean and mean < suite.mean)
    worst_target, mean_target = (f"{target}×" if target else "" for target in (suite.worst, suite.mean))
    cells = [len(rows), f"{min(ratios):.2f}×", worst_target, len(below) or "", f"{mean:.2f}×", mean_target]
    return f"| `{name}` | {' | '.join(map(str, cells))} |", missed


def main():
    suites = {suite.cases.__name__: suite for listed in SUITES.values() for suite in listed}
    measures = {measure.__name__: measure for listed in MEASURES.values() for measure in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join([*suites, *measures])}; default all for the device"
    )
    parser.add_argument("--device", default="cpu", choices=list(SUITES))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the fresh shapes")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="where the tables are written")
    args = parser.parse_args()
    if unknown := set(args.names) - {*suites, *measures}:
        parser.error(f"unknown suites {sorted(unknown)}")
    own = [suite.cases.__name__ for suite in SUITES[args.device]] + [one.__name__ for one in MEASURES[args.device]]
    on_cpu = args.device == "cpu"
    hardware = f"{platform.machine()}, {torch.get_num_threads()} threads" if on_cpu else torch.cuda.get_device_name()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchmetrics", "numba", "numpy"))
    print(f"Seed {args.seed}; {hardware}; {packages}\n")
    dispatch.WORK_BEFORE_COMPILING = 0  # time a long job, in which the kernels have taken over
    warnings.filterwarnings("ignore", module="torchmetrics")
    args.out.mkdir(parents=True, exist_ok=True)

    def show(name, text):
        name = name if on_cpu or name.startswith("gpu_") else f"gpu_{name}"
        print(f"## {name}\n\n{text}\n", flush=True)
        (args.out / f"{name}.txt").write_text(text + "\n", encoding="utf-8")

    missed = []
    overview = [
        "| Suite | Cases | Worst ratio | Target | Cases below it | Geometric mean | Target |",
        "|---" + "|--:" * 6 + "|",
    ]
    for name in args.names or own:
        torch.manual_seed(args.seed)
        if name in suites:
            rows = list(suites[name].cases(args.device, random.Random(f"{args.seed} {name}")))
            show(name, table(rows))
            # A suite's targets are for its own kind of device.
            line, misses = _judged(suites[name] if name in own else Suite(suites[name].cases), rows)
            overview.append(line)
            missed += misses
        else:
            lines = ["| Measure | Value | Limit |", "|---|--:|--:|"]
            for what, value, unit, most in measures[name]():
                lines.append(f"| {what} | {value:.3g} {unit} | {f'{most} {unit}' if most else ''} |")
                missed += [what] * bool(most and value > most)
            show(name, "\n".join(lines))
    if len(overview) > 2:
        show("overview", "\n".join(overview))
    missed += [f"{family.name} failed to load" for family in dispatch.FAMILIES.values() if family.broken]
    if missed:
        sys.exit(f"\nTargets missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
