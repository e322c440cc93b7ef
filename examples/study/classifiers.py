"""Real classifiers on scikit-learn's bundled data sets, and the cost of stopping early on P-CCC."""

import numpy as np
import torch
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchmetrics.functional.classification import multiclass_calibration_error
from tqdm import tqdm

from report import BLUE, GREY, ORANGE
from torch_pccc.functional import agreement, ranking


def ece(p, y):
    return multiclass_calibration_error(torch.as_tensor(p), torch.as_tensor(y), p.shape[1], n_bins=15).item()


def auc(p, y):
    record = ranking(p, y, "binary" if p.shape[1] == 2 else "multiclass", confidence=0.95)
    return record.auc, record.auc_low, record.auc_high


def _shown(value, low, high):
    return f"{value:.3f} ({low:.3f}, {high:.3f})"


def classifiers(report, rng):
    models = {
        "logistic": LogisticRegression(max_iter=1000),
        "forest": RandomForestClassifier(report.size(200, 5), random_state=0),
        "naive Bayes": GaussianNB(),
        "15 neighbours": KNeighborsClassifier(15),
    }
    rows, folds = [], StratifiedKFold(5, shuffle=True, random_state=0)
    for name in ("breast_cancer", "wine", "digits")[: report.size(3, 1)]:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for label, model in models.items():
            p = cross_val_predict(make_pipeline(StandardScaler(), model), x, y, cv=folds, method="predict_proba")
            r = agreement(p, y, "multiclass", confidence=0.95)
            draws = rng.integers(len(y), size=(report.size(400, 3), len(y)))
            others = (
                _shown(*auc(p, y)),
                _shown(ece(p, y), *np.quantile([ece(p[i], y[i]) for i in draws], [0.025, 0.975])),
            )
            ours = _shown(r.pccc, r.pccc_low, r.pccc_high), _shown(r.brier, r.brier_low, r.brier_high)
            rows.append([name.replace("_", " "), label, *ours, *others])
    report.table("classifiers", ["Data", "Model", "P-CCC", "Brier", "AUC", "ECE"], rows)


def _training_curves(x, y, noise, epochs, rng):
    """Return, for each epoch, validation P-CCC and Brier, and test ECE, Brier and accuracy."""
    torch.manual_seed(rng.integers(2**31))
    classes = y.max() + 1
    y = np.where(rng.random(len(y)) < noise, rng.integers(classes, size=len(y)), y)
    x, y = torch.as_tensor(StandardScaler().fit_transform(x)).float(), torch.as_tensor(y)
    train, validation, test = torch.randperm(len(y)).tensor_split([len(y) // 2, 3 * len(y) // 4])
    net = torch.nn.Sequential(torch.nn.Linear(x.shape[1], 128), torch.nn.ReLU(), torch.nn.Linear(128, classes))
    optimizer, curves = torch.optim.Adam(net.parameters(), 2e-3), []
    for _ in range(epochs):
        for rows in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            p = net(x).softmax(1)
        seen, unseen = (agreement(p[rows], y[rows], "multiclass") for rows in (validation, test))
        accuracy = (p[test].argmax(1) == y[test]).double().mean()
        curves.append([float(v) for v in (seen.pccc, seen.brier, ece(p[test], y[test]), unseen.brier, accuracy)])
    return np.array(curves)


def early_stopping(report, rng):
    seeds, epochs, rows = report.size(30, 2), report.size(80, 3), []
    for name, noise in tqdm(
        [("digits", 0), ("breast_cancer", 0), ("breast_cancer", 0.3), ("digits", 0.3)], "training", leave=False
    ):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        curves = np.array([_training_curves(x, y, noise, epochs, rng) for _ in range(seeds)])
        picks = curves[..., 0].argmax(1), curves[..., 1].argmin(1)
        on_pccc, on_brier = (curves[np.arange(seeds), pick, 2:] for pick in picks)
        errors = (on_pccc - on_brier).std(0, ddof=1) / seeds**0.5
        cells = [
            f"{b:.3f} → {a:.3f} (±{e:.3f})" for a, b, e in zip(on_pccc.mean(0), on_brier.mean(0), errors, strict=True)
        ]
        rows.append(
            [name.replace("_", " "), f"{noise:.0%}", f"{picks[1].mean() + 1:.0f} → {picks[0].mean() + 1:.0f}", *cells]
        )
    report.table("early_stopping", ["Data", "Labels redrawn", "Epoch", "Test ECE", "Test Brier", "Test accuracy"], rows)

    figure, axes = report.axes(3)
    for ax, column, title in zip(axes, range(3), ("Validation P-CCC", "Validation Brier", "Test ECE"), strict=True):
        ax.plot(np.arange(epochs) + 1, curves[..., column].mean(0), color=GREY)
        for pick, color, label in zip(picks, (BLUE, ORANGE), ("Best P-CCC", "Best Brier"), strict=True):
            ax.axvline(pick.mean() + 1, color=color, linestyle="--", label=label)
        ax.set(title=title, xlabel="Epoch")
    figure.suptitle("Digits with 30% of the labels redrawn, mean of the runs")
    report.figure("early_stopping", figure)
