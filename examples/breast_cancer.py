"""The classic report on a binary model, on scikit-learn's copy of the Wisconsin breast cancer data.

python examples/breast_cancer.py --out runs/charts
"""

import argparse
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from torch_pccc import functional


def main(out):
    frame = load_breast_cancer(as_frame=True).frame
    malignant = frame["target"] == 0

    def risk(*columns):
        """Out-of-fold probabilities. With all 30 columns the curves would hug the corner."""
        x = frame[list(columns)]
        return cross_val_predict(LogisticRegression(), (x - x.mean()) / x.std(), malignant, method="predict_proba")[
            :, 1
        ]

    p = risk("mean texture", "mean smoothness", "mean compactness")
    ranking = functional.ranking(p, malignant, confidence=0.95)
    print(functional.agreement(p, malignant, "binary", confidence=0.95), ranking, ranking.gains(), sep="\n\n")
    print(
        "\nAgainst a model of texture alone:",
        functional.compare(p, risk("mean texture"), malignant, "binary"),
        sep="\n",
    )

    out.mkdir(parents=True, exist_ok=True)
    for name in ("roc", "gains", "lift", "ks", "confusion"):
        figure, _ = getattr(ranking, f"plot_{name}")()
        figure.savefig(out / f"{name}.png", dpi=100)
    print(f"\nCharts are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/charts"))
    main(parser.parse_args().out)
