"""The example that makes a paper's table and figure."""

from pathlib import Path

import pandas as pd
import pytest

from programs import ROOT, blocks, run


@pytest.mark.program
def test_the_example_shows_what_the_manual_says():
    output = run(ROOT / "examples/paper_table.py", "--out", "paper")
    assert {path.name for path in Path("paper").iterdir()} == {"report.txt", "report.csv", "report.png"}
    quoted = blocks(ROOT / "docs/calibration.md", "text")
    assert quoted
    assert all(block in output for block in quoted)

    cells = pd.read_csv("paper/report.csv").query("group == 'all'").set_index(["model", "statistic"])
    pccc, brier = (cells.loc["Naive Bayes − Logistic", name] for name in ("pccc", "brier"))
    assert pccc.low < 0 < pccc.high
    assert brier.low > 0
    before, after = (cells.loc[name] for name in ("Naive Bayes", "Naive Bayes, scaled"))
    assert before.high.slope < 1
    assert after.low.slope < 1 < after.high.slope
    assert after.value.brier < before.value.brier
    assert after.value.pccc < before.value.pccc
