"""Test the claims made for P-CCC, and write the figures and tables that the manual shows."""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from claims import noise, normality, sharpening, ties, zero_point
from classifiers import classifiers, early_stopping
from intervals import coverage, few_events
from report import Report

PARTS = [zero_point, noise, sharpening, ties, normality, coverage, few_events, classifiers, early_stopping]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small to judge coverage")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report = Report(args.out, args.quick)
    for index, part in enumerate(progress := tqdm(PARTS)):
        progress.set_description(part.__name__)
        part(report, np.random.default_rng([args.seed, index]))
    report.table("claims", ["Claim", "Verdict", "Evidence"], report.verdicts)
    print((args.out / "claims.txt").read_text(), f"Figures and tables are in {args.out}", sep="\n")


if __name__ == "__main__":
    main()
