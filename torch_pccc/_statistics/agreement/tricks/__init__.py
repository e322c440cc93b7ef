"""Quicker ways, in plain PyTorch and NumPy, to what `AgreementStatistic.terms` and `estimate.py` define.

None is needed for a right result, and none has a gradient. `AgreementStatistic` tries them in this order:

| File | Takes |
|---|---|
| `sound_rows.py` | Faultless CPU rows without weights, in the way that suits their number of classes |
| `narrow_images.py` | On an accelerator, large images of logits with few classes and no weights |
| `narrow_logits.py` | There, other large batches of multiclass logits without weights |
| `in_place.py` | Anything but ordered classes, also row by row for intervals |

`one_step.py` gives the value of a small batch without its sums, from what `step_rows.py` reads. `two_outcomes.py`
gives the sums of binary clusters.
"""
