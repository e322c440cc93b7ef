"""The claims about what P-CCC measures."""

import numpy as np
import scipy.stats
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_calibration_error

from report import BLUE, GREY, ORANGE
from torch_pccc.functional import agreement, compare


def calibrated(rng, rows, strength=1.5):
    p = expit(strength * rng.standard_normal(rows))
    return p, rng.random(rows) < p


def scores(p, y):
    record = agreement(p, y, "binary")
    return record.pccc.item(), record.brier.item()


def ece(p, y):
    return binary_calibration_error(torch.as_tensor(p), torch.as_tensor(y).long(), n_bins=15).item()


def draw_both(ax, x, values, label, title):
    ax.plot(x, values[:, 0], "o-", color=BLUE, ms=3, label="P-CCC")
    ax.plot(x, values[:, 1], "s-", color=ORANGE, ms=3, label="Brier")
    ax.set(xlabel=label, title=title)


def zero_point(report, rng):
    rows, priors = report.size(400_000, 100_000), np.linspace(0.02, 0.98, 17)
    values = np.array([scores(expit(logit(q) + rng.standard_normal(rows)), rng.random(rows) < q) for q in priors])
    figure, ax = report.axes()
    draw_both(ax, priors, values, "Share of events", "A forecast that is independent of the labels")
    report.figure("zero_point", figure)
    worst, (low, high) = abs(values[:, 0]).max(), (values[:, 1].min(), values[:, 1].max())
    evidence = f"P-CCC stays within {worst:.3f} of 0 while Brier runs from {low:.2f} to {high:.2f}"
    report.verdict("Chance is 0 under any class prior", worst < 4 / rows**0.5 and high > 5 * low, evidence)


def noise(report, rng):
    rows, widths = report.size(400_000, 100_000), np.linspace(0, 0.25, 11)
    p = rng.choice([0.25, 0.75], rows)  # far enough from 0 and 1 that the noise needs no clipping
    y, jitter = rng.random(rows) < p, rng.choice([-1, 1], rows)
    values = np.array([scores(p + width * jitter, y) for width in widths])
    figure, ax = report.axes()
    draw_both(ax, widths, values, "Size of the noise added to each prediction", "Noise that says nothing of the label")
    report.figure("noise", figure)
    evidence = f"Noise of ±0.25 takes P-CCC from {values[0, 0]:.3f} to {values[-1, 0]:.3f}"
    report.verdict("Uninformative noise lowers P-CCC", (np.diff(values[:, 0]) < 0).all(), evidence)


def sharpening(report, rng):
    p, y = calibrated(rng, report.size(400_000, 100_000))
    factors = 2.0 ** np.arange(-1.5, 4.1, 0.25)
    values = np.array([scores(expit(factor * logit(p)), y) for factor in factors])
    figure, ax = report.axes()
    draw_both(ax, factors, values, "Factor on the logits", "Sharpening a calibrated forecast")
    ax.axvline(1, color=GREY, linestyle="--", label="Calibrated")
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    report.figure("sharpening", figure)
    honest, best = np.flatnonzero(factors == 1)[0], values[:, 0].argmax()
    evidence = (
        f"Logits times {factors[best]:.1f} raise P-CCC from {values[honest, 0]:.3f} to {values[best, 0]:.3f} "
        f"and worsen Brier from {values[honest, 1]:.3f} to {values[best, 1]:.3f}"
    )
    report.verdict("P-CCC is not a proper score", best > honest == values[:, 1].argmin(), evidence)


def ties(report, rng):
    p, y = calibrated(rng, report.size(100_000, 20_000))

    def scaled(factor):
        return expit(factor * logit(p))

    def matching(measure):
        """The factor above 1 that does as badly on `measure` as halving the logits."""
        return brentq(lambda factor: measure(scaled(factor), y) - measure(scaled(0.5), y), 1.05, 5)

    pairs = {"AUC": 1.0, "ECE": matching(ece), "Brier": matching(lambda p, y: scores(p, y)[1])}
    rows, gaps = [], []
    for tie, factor in pairs.items():
        for one in (0.5, factor):
            pccc, brier = scores(scaled(one), y)
            values = (roc_auc_score(y, scaled(one)), ece(scaled(one), y), brier, pccc)
            rows.append([tie, f"{one:.2f}", *(f"{value:.4f}" for value in values)])
        gaps.append(compare(scaled(factor), scaled(0.5), y, "binary").pccc)
    report.table("ties", ["Tied on", "Factor on the logits", "AUC", "ECE", "Brier", "P-CCC"], rows)
    evidence = "P-CCC differs by " + ", ".join(f"{gap.difference:.2f}" for gap in gaps) + " in the three tied pairs"
    report.verdict("Ties on AUC, ECE or Brier can differ in P-CCC", all(gap.p_value < 1e-6 for gap in gaps), evidence)


def normality(report, rng):
    truth, runs = scores(*calibrated(rng, report.size(20_000_000, 2_000_000)))[0], report.size(2000, 100)
    figure, axes = report.axes(3)
    for ax, rows in zip(axes, (30, 200, 2000), strict=True):
        records = (agreement(*calibrated(rng, rows), "binary", confidence=0.95) for _ in range(runs))
        z = np.sort([((record.pccc - truth) / record.pccc_se).item() for record in records])
        ax.plot(scipy.stats.norm.ppf((np.arange(runs) + 0.5) / runs), z, ".", color=BLUE, ms=3)
        ax.axline((0, 0), slope=1, color=GREY, linestyle="--")
        ax.set(title=f"n = {rows:,}", xlabel="Normal quantile", ylabel="(estimate − truth) / se", ylim=(-5, 5))
    report.figure("normality", figure)
    p_value = scipy.stats.kstest(z, "norm").pvalue
    evidence = (
        f"At n = 2,000 the studentised error has mean {z.mean():.2f} and sd {z.std():.2f} (KS test p = {p_value:.2f})"
    )
    report.verdict("The estimate is asymptotically normal", p_value > 0.01, evidence)
