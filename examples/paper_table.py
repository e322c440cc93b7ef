"""A paper's results table and figure, before and after temperature scaling, on scikit-learn's diabetes data.

python examples/paper_table.py --out runs/paper
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torch_pccc import functional


def logits_of(log_probabilities):
    return log_probabilities[:, 1] - log_probabilities[:, 0]


def best_temperature(logits, y):
    """Return the divisor of the logits that gives the least log loss."""

    def log_loss(temperature):
        return float(functional.calibration(logits / temperature, y, "binary", from_logits=True).log_loss)

    return minimize_scalar(log_loss, bounds=(0.1, 10), method="bounded").x


def held_out_logits(model, x, y):
    """Return the logits before and after scaling. No patient helps to fit their own model or temperature."""
    raw, scaled = np.empty((2, len(y)))
    for train, test in StratifiedKFold(5).split(x, y):
        inner = logits_of(cross_val_predict(model, x[train], y[train], method="predict_log_proba"))
        raw[test] = logits_of(model.fit(x[train], y[train]).predict_log_proba(x[test]))
        scaled[test] = raw[test] / best_temperature(inner, y[train])
    return raw, scaled


def main(out):
    x, progression = load_diabetes(return_X_y=True, scaled=False)
    y = progression > np.median(progression)
    logistic, _ = held_out_logits(make_pipeline(StandardScaler(), LogisticRegression()), x, y)
    # Naive Bayes counts the evidence of correlated blood tests several times over, which makes it overconfident.
    bayes, scaled = held_out_logits(GaussianNB(), x, y)
    logits = {"Logistic": logistic, "Naive Bayes": bayes, "Naive Bayes, scaled": scaled}

    age = np.where(x[:, 0] < 50, "Age < 50", "Age ≥ 50")
    # The default of 15 bins would leave some with only a few of the 442 patients.
    report = functional.report(logits, y, "binary", from_logits=True, by=age, n_bins=5)

    frame = report.to_frame()
    overall = frame[(frame.group == "all") & frame.model.isin(logits)]
    table = overall.pivot_table("value", "model", "statistic", sort=False).rename_axis(index=None, columns=None)
    print(table.round(3).to_string(), end="\n\n")
    for name in logits:
        split = report.records[name, "all"].calibration
        print(
            f"{name:20} Brier {split.brier:.3f} = miscalibration {split.miscalibration:.3f}"
            f" - discrimination {split.discrimination:.3f} + uncertainty {split.uncertainty:.3f}"
        )

    out.mkdir(parents=True, exist_ok=True)
    (out / "report.txt").write_text(f"{report}\n", encoding="utf-8")
    frame.to_csv(out / "report.csv", index=False)
    report.plot()[0].savefig(out / "report.png", dpi=100)
    print(f"\nThe table with its limits and the figure are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    main(parser.parse_args().out)
