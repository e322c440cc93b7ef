"""The metrics and rows behind the stored files. They need no random numbers, so they never change."""

import torch


def rows(classes, number=24):
    """Return sparse probabilities in eighths, which compress well, with labels and weights."""
    row = torch.arange(number)
    target = row * 37 % min(classes, 11) * (classes // min(classes, 11))
    preds = torch.zeros(number, classes, dtype=torch.float64)
    own = (row * 5 % 7 + 1) / 8
    preds[row, target] = own.double()
    preds[row, (target + 1 + row * 13 % (classes - 1)) % classes] = 1 - own.double()
    return preds, target, (row % 4 + 1) / 2


def binary_rows():
    preds, target, weight = rows(2)
    return preds[:, 1], target, weight


# Each name has a class, its options, and its rows.
FORMAT_1 = {
    "classes_300": ("PCCC", {"task": "multiclass", "num_classes": 300, "confidence": 0.95}, rows(300)),
    "classes_1100": ("PCCC", {"task": "multiclass", "num_classes": 1100, "confidence": 0.95}, rows(1100)),
    "per_class": ("PCCC", {"task": "multiclass", "num_classes": 5, "average": None, "confidence": 0.95}, rows(5)),
    "macro_70": ("PCCC", {"task": "multiclass", "num_classes": 70, "average": "macro", "confidence": 0.9}, rows(70)),
    "brier": ("BrierScore", {"task": "binary", "confidence": 0.95}, binary_rows()),
    "weighted": ("Concordance", {"confidence": 0.95}, binary_rows()),
    "binned": ("Concordance", {"bin_width": 0.25}, binary_rows()),
}

ORDERED = {"task": "multiclass", "num_classes": 5, "weights": "quadratic"}
FORMAT_2 = FORMAT_1 | {
    "ordered_units": ("PCCC", ORDERED | {"confidence": 0.95, "keep_units": True}, rows(5)),
    "named": ("BrierScore", {"task": "binary", "labels": (1, 0), "ignore_index": -100}, binary_rows()[:2]),
    "integer_scores": ("Concordance", {}, ((8 * binary_rows()[0]).long(), binary_rows()[1])),
    "class_scores": ("Concordance", {"task": "multiclass", "num_classes": 5}, rows(5)),
    "class_bins": ("Concordance", {"task": "multiclass", "num_classes": 5, "bin_width": 0.25}, rows(5)[:2]),
    "calibration": ("CalibrationError", {"task": "binary", "confidence": 0.95}, binary_rows()),
    "class_calibration": ("CalibrationError", {"task": "multiclass", "num_classes": 5, "average": "macro"}, rows(5)),
}
