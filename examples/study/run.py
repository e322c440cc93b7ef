"""Test the claims made for P-CCC, and write the figures and tables that the manual shows."""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from claims import noise, normality, sharpening, ties, zero_point
from class_weights import class_weights
from classifiers import classifiers, early_stopping
from intervals import coverage, paired_coverage
from report import Report

CLAIMS = [zero_point, noise, sharpening, ties, normality]
PARTS = [*CLAIMS, coverage, paired_coverage, classifiers, early_stopping, class_weights]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small to judge coverage")
    names = [part.__name__ for part in PARTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the parts to run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report = Report(args.out, args.quick)
    for index, part in (progress := tqdm([(i, part) for i, part in enumerate(PARTS) if part.__name__ in args.only])):
        progress.set_description(part.__name__)
        part(report, np.random.default_rng([args.seed, index]))
    if len(report.verdicts) == len(CLAIMS):
        report.table("claims", ["Claim", "Verdict", "Evidence"], report.verdicts)
        print((args.out / "claims.txt").read_text(encoding="utf-8"))
    print(f"Figures and tables are in {args.out}")


if __name__ == "__main__":
    main()
