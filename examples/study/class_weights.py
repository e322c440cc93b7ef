"""What a grid search on each measure makes of class weights when events are rare."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from torch_pccc.integrations.sklearn import scorer

WEIGHTS, PRIOR, STRENGTH, FEATURES = (1, 2, 5, 10, 20, 100), 0.01, 1.5, 5
MEASURES = {"pccc": "P-CCC", "brier_skill": "Brier skill", "auc": "AUC"}


def search(rows, rng):
    """Return each measure's cross-validated score for each weight of the events."""
    x = rng.standard_normal((rows, FEATURES))
    signal = STRENGTH * x.sum(1) / FEATURES**0.5
    shift = brentq(lambda shift: expit(signal + shift).mean() - PRIOR, -30, 0)
    grid = {"class_weight": [{0: 1, 1: weight} for weight in WEIGHTS]}
    found = GridSearchCV(LogisticRegression(), grid, scoring={name: scorer(name) for name in MEASURES}, refit=False)
    found.fit(x, (rng.random(rows) < expit(signal + shift)).astype(int))
    return {name: found.cv_results_[f"mean_test_{name}"] for name in MEASURES}


def class_weights(report, rng):
    scores = search(report.size(100_000, 10_000), rng)
    columns = [[f"{value:.3f}".replace("-", "−") for value in values] for values in scores.values()]
    for name, column in zip(scores, columns, strict=True):
        if name != "auc":  # which the weights barely move
            best = np.argmax(scores[name])
            column[best] = f"**{column[best]}**"
    report.table("class_weights", ["Weight of an event", *MEASURES.values()], zip(WEIGHTS, *columns, strict=True))
