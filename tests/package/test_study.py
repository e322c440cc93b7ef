"""The study runs, fills the manual, and judges intervals correctly."""

import importlib
import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from programs import ROOT

STUDY = ROOT / "examples/study"


@pytest.fixture
def study(monkeypatch):
    """Return a function that imports one of the study's modules."""
    monkeypatch.syspath_prepend(STUDY)
    return importlib.import_module


@pytest.mark.usefixtures("study")
def test_the_study_makes_every_figure_and_table_of_the_manual(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run.py", "--quick", "--out", "study"])
    runpy.run_path(str(STUDY / "run.py"), run_name="__main__")
    figures = {path.name for path in Path("study").glob("*.png")}
    assert figures == {path.name for path in (ROOT / "docs/study").iterdir()}
    pages = "".join((ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in ("intervals", "monitoring"))
    assert {path.stem for path in Path("study").glob("*.txt")} == set(re.findall(r"<!-- table: (\w+) -->", pages))
    verdicts = Path("study/claims.txt").read_text(encoding="utf-8").splitlines()[2:]
    assert ["| holds |" in line for line in verdicts] == [True] * 5


def test_an_interval_that_is_nan_counts_as_a_miss(study):
    holds, too_high, missing = (0.0, 1.0, 0.25, 0.5), (0.6, 0.8, 0.05, 0.7), (math.nan,) * 4
    share, width = study("intervals").judged([holds, holds, too_high, missing], truth=0.5, bounds=None)
    assert share == 0.5
    assert width == pytest.approx(2.2 / (2 * 1.959964 * 0.55))


@pytest.mark.parametrize(
    "options",
    [{"task": task} for task in ("binary", "macro", "ordered", "multilabel")]
    + [{"units": "clusters"}, {"units": "images"}, {"forecast": "hard"}, {"forecast": "overconfident"}],
    ids=lambda options: next(iter(options.values())),
)
def test_a_simulated_population_has_its_stated_prior(study, options):
    cell = study("forecasts").Cell(20_000, 0.05, **options)
    target = cell.sampler(np.random.default_rng(0))(cell.size).target
    positions = target.size if cell.task == "binary" else len(target)
    assert cell.events(target) / positions == pytest.approx(0.05, abs=0.005)


def test_with_rare_events_a_search_on_pccc_picks_a_weight_that_is_worse_than_the_base_rate(study):
    scores = study("class_weights").search(20_000, np.random.default_rng(0))
    assert scores["brier_skill"].argmax() == 0
    assert scores["brier_skill"][scores["pccc"].argmax()] < 0 < scores["brier_skill"][0]
