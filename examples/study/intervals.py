"""How often the 95% intervals hold the true value, and how wide they are."""

import numpy as np
from scipy.special import expit, logit, ndtri
from tqdm import tqdm

from forecasts import TASKS, Cell
from torch_pccc import functional

LEVEL, LEAST, MOST = 0.95, 0.93, 0.985
NAMES = {"pccc": "P-CCC", "brier": "Brier", "brier_skill": "Brier skill", "auc": "AUC"}
HEADER = ["Task", "Forecast", "Sample", "Prior", "Events"]
FORECASTS = ("calibrated", "overconfident", "underconfident", "uninformative", "hard", "near-perfect")

CELLS = [
    Cell(30),
    Cell(200, 0.05),
    Cell(5000, 0.01),
    Cell(4000, 0.05),
    *(Cell(1000, 0.01, forecast) for forecast in FORECASTS),
    *(Cell(400, 0.5, forecast) for forecast in FORECASTS),
    *(Cell(1000, 0.05, forecast) for forecast in ("overconfident", "hard", "near-perfect")),
    Cell(400, units="weighted rows"),
    Cell(500, 0.05, units="weighted rows"),
    Cell(20, units="clusters"),
    Cell(100, units="clusters"),
    Cell(100, 0.05, units="clusters"),
    Cell(20, units="images"),
    Cell(200, 0.2, task="pooled"),
    Cell(200, 0.2, "overconfident", task="pooled"),
    Cell(200, 0.05, task="macro"),
    Cell(200, 0.05, task="multilabel"),
    Cell(200, 0.05, task="multilabel macro"),
    Cell(100, 0.1, task="ordered"),
    Cell(1000, 0.2, "overconfident", task="ordered"),
]
PAIRED_CELLS = [
    Cell(30),
    Cell(400),
    Cell(400, forecast="near-perfect"),
    Cell(1000, 0.01),
    Cell(1000, 0.05),
    Cell(1000, 0.05, "overconfident"),
    Cell(400, units="weighted rows"),
    Cell(20, units="clusters"),
    Cell(100, units="clusters"),
    Cell(200, 0.05, task="macro"),
    Cell(200, 0.05, task="multilabel"),
]


def estimates(cell, preds, sample, confidence=None):
    """Return the record that holds each statistic. Ordered classes have no AUC of their own."""
    options = TASKS[cell.task] | sample.options | {"confidence": confidence}
    records = dict.fromkeys(("pccc", "brier", "brier_skill"), functional.agreement(preds, sample.target, **options))
    if cell.task == "binary" or "macro" in cell.task:
        records["auc"] = functional.ranking(preds, sample.target, **options)
    return records


def _values(cell, preds, sample):
    return {name: getattr(record, name).item() for name, record in estimates(cell, preds, sample).items()}


def single_intervals(cell, sample):
    """Return each statistic's lower limit, upper limit, standard error and value."""
    records = estimates(cell, sample.preds, sample, LEVEL)
    return {
        name: [getattr(r, name + end).item() for end in ("_low", "_high", "_se", "")] for name, r in records.items()
    }


def single_truth(cell, sample):
    return _values(cell, sample.preds, sample)


def paired_intervals(cell, sample):
    """Return the same for the differences between the two models."""
    inputs, options = (sample.preds, sample.rival, sample.target), TASKS[cell.task] | sample.options
    found = vars(functional.compare(*inputs, confidence=LEVEL, **options))
    if "macro" in cell.task:
        found = found | {"auc": functional.compare_auc(*inputs, confidence=LEVEL, **options)}
    return {name: [x.item() for x in (d.low, d.high, d.se, d.difference)] for name, d in found.items() if d is not None}


def paired_truth(cell, sample):
    a, b = (_values(cell, preds, sample) for preds in (sample.preds, sample.rival))
    return {name: a[name] - b[name] for name in a}


def on_the_logit_scale(value, se, lowest, highest):
    """Return the width of the textbook limits, which are symmetric in the logit of the range: on ±1, Fisher's z."""
    span, half = highest - lowest, ndtri((1 + LEVEL) / 2) * se
    share = (value - lowest) / span
    with np.errstate(all="ignore"):
        low, high = (expit(logit(share) + sign * half / span / (share * (1 - share))) for sign in (-1, 1))
    return np.where((share > 0) & (share < 1), span * (high - low), half)


def judged(intervals, truth, bounds):
    """Return the share of (low, high, se, value) that hold the truth, and their mean width over the textbook's.

    An interval that is NaN counts as a miss, and has no width. With no `bounds`, the textbook's is ± z·se.
    """
    low, high, se, value = np.array(intervals).T
    exists = np.isfinite(high - low)
    textbook = 2 * ndtri((1 + LEVEL) / 2) * se if bounds is None else on_the_logit_scale(value, se, *bounds)
    return ((low <= truth) & (truth <= high)).mean(), (high - low)[exists].sum() / textbook[exists].sum()


def simulate(cell, intervals_of, truth_of, runs, multiple, rng):
    """Return the mean number of events, and each statistic's coverage and width."""
    draw = cell.sampler(rng)
    truth, found, events = truth_of(cell, draw(multiple * cell.size)), [], 0
    for _ in range(runs):
        sample = draw(cell.size)
        events += cell.events(sample.target)
        found.append(intervals_of(cell, sample))
    ranges = {"pccc": (-1, 1), "brier": (0, 2 if cell.task == "pooled" else 1), "auc": (0, 1)}
    bounds = ranges if intervals_of is single_intervals else {}
    return events / runs, {
        name: judged([run[name] for run in found], truth[name], bounds.get(name)) for name in found[0]
    }


def _shown(share):
    return f"{share:.2%}" if LEAST <= share <= MOST else f"**{share:.2%}**"


def _coverage_tables(report, rng, table, cells, intervals_of, truth_of):
    cells, sizes = cells[:: report.size(1, 5)], (report.size(2000, 10), report.size(1000, 10))
    results = [
        simulate(cell, intervals_of, truth_of, *sizes, own_rng)
        for cell, own_rng in zip(tqdm(cells, table, leave=False), rng.spawn(len(cells)), strict=True)
    ]
    names, rows, summary = list(results[0][1]), [], []
    for cell, (events, found) in zip(cells, results, strict=True):
        shown = {name: _shown(share) + f" ({width:.2f})" for name, (share, width) in found.items()}
        rows.append([*cell.describe(), f"{events:,.0f}", *(shown.get(name, "") for name in names)])
    report.table(table, [*HEADER, *(NAMES[name] for name in names)], rows)
    for name in names:
        shares = np.array([found[name][0] for _, found in results if name in found])
        below, above = (shares < LEAST).sum(), (shares > MOST).sum()
        counts = f"{len(shares) - below - above} of {len(shares)}", below, above
        summary.append([NAMES[name], *counts, f"{shares.min():.2%} to {shares.max():.2%}"])
    report.table(f"{table}_summary", ["Statistic", "Cells from 93% to 98.5%", "Below", "Above", "Range"], summary)


def coverage(report, rng):
    _coverage_tables(report, rng, "coverage", CELLS, single_intervals, single_truth)


def paired_coverage(report, rng):
    _coverage_tables(report, rng, "paired_coverage", PAIRED_CELLS, paired_intervals, paired_truth)
