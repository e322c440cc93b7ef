"""The definitions, computed the slow way in NumPy. Nothing here imports the package."""

import numpy as np
import scipy.special
import torch


def array(data):
    return data.detach().double().cpu().numpy() if isinstance(data, torch.Tensor) else np.asarray(data, float)


def columns(preds, target, task, sample_weight=None, from_logits=False, ignore_index=None):
    """Return p, y and w as (positions, classes), and the row that each position belongs to."""
    p, y = array(preds), array(target)
    if task == "binary":
        p, y = p[:, None], y[:, None]
    if from_logits:
        with np.errstate(invalid="ignore"):
            p = scipy.special.softmax(p, axis=1) if task == "multiclass" else scipy.special.expit(p)
    ignored = y == ignore_index
    if y.ndim < p.ndim:
        ignored = ignored[:, None]
        y = np.moveaxis(y[..., None] == np.arange(p.shape[1]), -1, 1).astype(float)
    w = np.ones(len(p)) if sample_weight is None else array(sample_weight)
    if w.shape != p.shape:
        w = w.reshape(len(p), 1, *(w.shape[1:] or [1] * (p.ndim - 2)))
    w = np.where(ignored, 0, np.broadcast_to(w, p.shape))
    rows = np.repeat(np.arange(len(p)), p[0, 0].size)
    return (*(np.moveaxis(a, 1, -1).reshape(-1, p.shape[1]) for a in (p, y, w)), rows)


def errors(p, y, w, estimator, costs=None):
    """Return Brier and the chance error from the matrix of all pairs."""
    p, y, w = p[w > 0], y[w > 0], w[w > 0]
    r = p[:, None] - y[None]
    distance = (r**2).sum(-1) if costs is None else -((r @ costs) * r).sum(-1) / 2
    brier = np.average(distance.diagonal(), weights=w)
    if estimator == "u" and (w == 1).all():
        return brier, distance[~np.eye(len(w), dtype=bool)].mean()
    chance = np.average(distance, weights=np.outer(w, w))
    if estimator == "u":
        chance = brier + (chance - brier) * w.sum() ** 2 / (w.sum() ** 2 - (w**2).sum())
    return brier, chance


def cost_matrix(weights, classes):
    if not isinstance(weights, str):
        return weights
    steps = abs(np.arange(classes)[:, None] - np.arange(classes)) / (classes - 1)
    return {"linear": steps, "quadratic": steps**2}[weights]


def score(p, y, w, task, average, estimator, weights=None):
    """Return P-CCC and Brier."""
    if task == "binary" or (task == "multiclass" and average == "micro"):
        brier, chance = errors(p, y, w[:, 0], estimator, cost_matrix(weights, p.shape[1]))
    else:
        brier, chance = np.array([errors(p[:, [k]], y[:, [k]], w[:, k], estimator) for k in range(p.shape[1])]).T
        if average == "micro":
            brier, chance = brier.mean(), chance.mean()
    pccc = np.where(chance > 0, np.clip(1 - brier / np.where(chance > 0, chance, 1), -1, 1), -1)
    if average == "macro" and task != "binary":
        occurs = np.where(w > 0, y, 0).sum(0) > 0
        return pccc[occurs].mean(), brier[occurs].mean()
    return pccc, brier


def agreement(preds, target, task, average="micro", estimator="u", weights=None, **options):
    return score(*columns(preds, target, task, **options)[:3], task, average, estimator, weights)


def leave_one_out(preds, target, task, average="micro", **options):
    """Return the "v" P-CCC and Brier without each row in turn."""
    p, y, w, rows = columns(preds, target, task, **options)
    return np.array([score(p, y, w * (rows != row)[:, None], task, average, "v") for row in range(len(preds))])


def jackknife_of_weights(preds, target, task, average="micro", cluster=None, weights=None, **options):
    """Return the delta method's standard errors of P-CCC and Brier, by nudging each unit's weight in the definition."""
    p, y, w, rows = columns(preds, target, task, **options)
    units = rows if cluster is None else np.asarray(cluster)[rows]

    def nudged(unit, step):
        return np.array(score(p, y, w * (1 + step * (units == unit))[:, None], task, average, "v", weights))

    moves = np.array([(nudged(unit, 1e-5) - nudged(unit, -1e-5)) / 2e-5 for unit in np.unique(units)])
    return np.sqrt((moves**2).sum(0) * len(moves) / (len(moves) - 1))


def jackknife_se(values):
    return np.sqrt((len(values) - 1) * values.var(axis=0))


def pairs(scores, labels, weights=None):
    """Return the concordant, discordant and tied sums by comparing every pair as Python numbers."""
    scores, labels = list(scores), list(labels)
    weights = [1] * len(scores) if weights is None else list(weights)
    sums = [0, 0, 0]
    for high, event, v in zip(scores, labels, weights, strict=True):
        for low, other, w in zip(scores, labels, weights, strict=True):
            if event == 1 and other == 0:
                sums[0 if high > low else 1 if high < low else 2] += v * w
    return tuple(sums)


def delong(labels, *models):
    """Return the AUCs and their covariance matrix, as DeLong, DeLong and Clarke-Pearson (1988) define them."""
    labels = array(labels) == 1
    wins = np.array([(np.sign(array(s)[labels][:, None] - array(s)[~labels]) + 1) / 2 for s in models])
    covariance = np.cov(wins.mean(2)) / labels.sum() + np.cov(wins.mean(1)) / (~labels).sum()
    return wins.mean((1, 2)), np.atleast_2d(covariance)


def concordance(preds, target, task, average="macro", bin_width=None, **options):
    """Return the share of concordant pairs, for each class against the rest or in the mean."""
    p, y, w, _ = columns(preds, target, task, **options)
    p = p if bin_width is None else np.floor(p / bin_width)
    sums = np.array([pairs(*column) for column in zip(p.T, y.T, w.T, strict=True)])
    with np.errstate(invalid="ignore"):
        shares = sums[:, 0] / sums.sum(1)
    return shares if average is None else np.nanmean(shares)


def binary_problems(preds, target, task, average="top", **options):
    """Return the (p, y, w) that calibration judges: of the likeliest class, of all labels, or of each class."""
    p, y, w, _ = columns(preds, target, task, **options)
    if average != "top":
        problems = zip(p.T, y.T, w.T, strict=True)
    elif task == "multiclass":
        likeliest = np.arange(len(p)), p.argmax(1)
        problems = [(p[likeliest], y[likeliest], w[:, 0])]
    else:
        problems = [(p.ravel(), y.ravel(), w.ravel())]
    return [(p[w > 0], y[w > 0], w[w > 0]) for p, y, w in problems]


def ece(preds, target, task, average="top", n_bins=15, **options):
    values = []
    for p, y, w in binary_problems(preds, target, task, average, **options):
        bins = [(k / n_bins <= p) & ((p < (k + 1) / n_bins) | (k == n_bins - 1)) for k in range(n_bins)]
        if average != "macro" or y.any():
            values.append(sum(abs(w[rows] @ (p[rows] - y[rows])) for rows in bins) / w.sum())
    return np.array(values) if average is None else np.mean(values)
