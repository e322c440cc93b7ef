"""Quicker ways, in plain PyTorch and NumPy, to what `AgreementStatistic.terms` and `estimate.py` define.

None is needed for a right result, and none has a gradient. `AgreementStatistic` tries them in this order:

| File | Takes |
|---|---|
| `sound_rows.py` | Faultless rows without weights on the CPU. `few_classes.py` and `many_classes.py` sum them |
| `narrow_logits.py` | Large batches of multiclass logits without weights, on an accelerator |
| `in_place.py` | Anything but ordered classes, also row by row for intervals |

`one_step.py` gives the value of a small batch without its sums, and `two_outcomes.py` the sums of binary clusters.
"""
