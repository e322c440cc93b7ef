"""How often the 95% intervals hold the true value, and what might do better with few events."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from scipy.optimize import brentq
from scipy.special import expit, logit, softmax
from tqdm import tqdm

from torch_pccc import PCCC
from torch_pccc.functional import agreement


class Cell(NamedTuple):
    """A calibrated forecaster whose logits are normal with sd `strength`."""

    rows: int
    classes: int = 2
    prior: float | None = None  # of the event, or of class 1; None for equal classes
    strength: float = 1.5
    pixels: int = 1

    @property
    def task(self):
        return "binary" if self.classes == 2 else "multiclass"

    @property
    def size(self):
        return f"{self.rows:,}" + (f" × {self.pixels} pixels" if self.pixels > 1 else "")

    def sampler(self, rng):
        """Return a function that draws rows."""
        probe = self.strength * rng.standard_normal((200_000, self.classes))
        is_one = np.arange(self.classes) == 1

        def probabilities(x, shift):
            return expit(x[:, 0] + shift) if self.classes == 2 else softmax(x + shift * is_one, axis=1)

        def share(shift):
            p = probabilities(probe, shift)
            return (p if self.classes == 2 else p[:, 1]).mean()

        shift = brentq(lambda shift: share(shift) - self.prior, -30, 30, xtol=1e-3) if self.prior else 0

        def draw(rows):
            if self.pixels > 1:  # half the variance, of the logits and of the label noise, is shared by an image
                x, noise = (rng.standard_normal((2, rows, 1)) + rng.standard_normal((2, rows, self.pixels))) / 2**0.5
                p = expit(self.strength * x + shift)
                return p, scipy.stats.norm.cdf(noise) < p
            p = probabilities(
                self.strength * rng.standard_normal((rows, 1 if self.classes == 2 else self.classes)), shift
            )
            chance = rng.random(rows)
            return p, chance < p if self.classes == 2 else (p.cumsum(1)[:, :-1] < chance[:, None]).sum(1)

        return draw

    def truth(self, draw, elements):
        metric, rows = PCCC(self.task, self.classes), 10**6 // (self.classes * self.pixels)
        for _ in range(elements // 10**6):
            metric.update(*draw(rows))
        return metric.summary()


CELLS = [
    *(Cell(rows) for rows in (30, 100, 200, 1000, 5000)),
    *(Cell(200, strength=strength) for strength in (0.3, 3, 5, 20)),
    Cell(1000, strength=20),
    Cell(200, prior=0.25),
    *(Cell(rows, prior=0.05) for rows in (200, 500, 1000, 5000)),
    *(Cell(rows, prior=0.01) for rows in (1000, 5000, 20_000)),
    Cell(1000, prior=0.05, strength=4),
    *(Cell(200, classes, strength=strength) for classes, strength in ((3, 1.5), (10, 1.5), (10, 6), (100, 4))),
    Cell(1000, 10, prior=0.8, strength=3),
    Cell(1000, 100, strength=2),
    *(Cell(rows, pixels=64) for rows in (20, 200, 1000)),
    Cell(200, prior=0.05, pixels=64),
]


def _events_and_errors(p, y, cell):
    """Events are the rows outside the commonest class; errors those whose likeliest class is wrong."""
    return y.size - np.bincount(y.ravel()).max(), ((p > 0.5 if cell.classes == 2 else p.argmax(1)) != y).sum()


def coverage(report, rng):
    runs, rows, promised = report.size(4000, 60), [], []
    for cell in tqdm(CELLS[:: report.size(1, 12)], "coverage", leave=False):
        draw = cell.sampler(rng)
        truth, totals = cell.truth(draw, report.size(10**8, 10**6)), np.zeros(4)
        for _ in range(runs):
            p, y = draw(cell.rows)
            r = agreement(p, y, cell.task, confidence=0.95)
            hits = bool(r.pccc_low <= truth.pccc <= r.pccc_high), bool(r.brier_low <= truth.brier <= r.brier_high)
            totals += [*_events_and_errors(p, y, cell), *hits]
        events, errors, *covered = totals / runs
        enough = cell.rows >= 200 and round(events) >= 50 and round(errors) >= 20
        promised += covered * enough
        shown = [f"{share:.1%}" if 0.93 <= share <= 0.97 else f"**{share:.1%}**" for share in covered]
        prior = f"{cell.prior:.0%}" if cell.prior else "equal"
        counts = f"{events:,.0f}", f"{errors:,.0f}", "yes" if enough else "no"
        rows.append([cell.size, cell.classes, prior, cell.strength, f"{truth.pccc:.2f}", *counts, *shown])
    header = ["n", "Classes", "Prior", "Strength", "True P-CCC", "Events", "Errors", "Meets the rule", "P-CCC", "Brier"]
    report.table("coverage", header, rows)
    good = sum(0.93 <= share <= 0.97 for share in promised)
    evidence = f"{good} of {len(promised)} intervals do; the range is {min(promised):.1%} to {max(promised):.1%}"
    claim = "95% intervals cover 93% to 97% given n ≥ 200, 50 events and 20 errors"
    report.verdict(claim, good == len(promised), evidence)


def _pccc(sums):
    """The "v" form from many totals of (1, p, y, p², p·y) at once, which resampling needs for speed."""
    _, mean_p, mean_y, pp, py = (sums / sums[:, :1]).T
    return 2 * (py - mean_p * mean_y) / (pp + mean_y - 2 * mean_p * mean_y)


def _rival_intervals(p, y, truth, resampled):
    """Return whether each kind of 95% interval holds the truth."""
    record, n = agreement(p, y, "binary", confidence=0.95), len(p)
    value, se, z = record.pccc.item(), record.pccc_se.item(), scipy.stats.norm.ppf(0.975)
    units = np.stack([np.ones_like(p), p, y, p * p, p * y], axis=-1).reshape(n, -1, 5).sum(1)
    jackknife_se = _pccc(units.sum(0) - units).std() * (n - 1) ** 0.5
    t = scipy.stats.t.ppf(0.975, max(1, (units[:, 2] > 0).sum() - 1))
    low, high = np.quantile(_pccc(resampled @ units), [0.025, 0.975])
    fisher_miss = abs(np.arctanh(value) - np.arctanh(truth)) * (1 - value**2)
    return {
        "Fisher's z (ours)": fisher_miss <= z * se,
        "Plain ± z·se": abs(value - truth) <= z * se,
        "Percentile bootstrap": low <= truth <= high,
        "Jackknife, t quantile": fisher_miss <= t * jackknife_se,
        "Logit of P-CCC": 0 < value < 1 and abs(logit(value) - logit(truth)) * value * (1 - value) <= z * se,
    }


def few_events(report, rng):
    cells = [Cell(rows, prior=prior) for rows, prior in ((200, 0.05), (1000, 0.01), (500, 0.05), (5000, 0.01))]
    cells += [Cell(200, prior=0.05, strength=4), Cell(200, prior=0.05, pixels=64)]
    rows = []
    for cell in cells[: report.size(None, 1)]:
        draw, n = cell.sampler(rng), cell.rows
        truth = cell.truth(draw, report.size(10**8, 10**6)).pccc.item()
        resampled = rng.multinomial(n, np.full(n, 1 / n), 999).astype(float)
        hits = pd.DataFrame(_rival_intervals(*draw(n), truth, resampled) for _ in range(report.size(4000, 20)))
        rows.append([cell.size, f"{cell.prior:.0%}", cell.strength, *(f"{share:.1%}" for share in hits.mean())])
    report.table("few_events", ["n", "Prior", "Strength", *hits], rows)
