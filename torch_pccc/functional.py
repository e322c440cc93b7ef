"""One-call forms. They take tensors, NumPy arrays, pandas columns and lists, and use no ranks."""

from torch import Tensor

from torch_pccc._agreement import influence
from torch_pccc._agreement.accumulator import AgreementSums
from torch_pccc._agreement.options import Average, Estimator, Options
from torch_pccc._agreement.record import Agreement
from torch_pccc._arrays import Data, as_tensor
from torch_pccc._comparison import Comparison, tested
from torch_pccc._eager import eager
from torch_pccc._inputs import Batch, Task, as_batch, check_choice, checked_confidence, same_but_for_ones
from torch_pccc._ranking.metric import accumulator_for
from torch_pccc._ranking.paired import auc_difference
from torch_pccc._ranking.record import Ranking

__all__ = ["agreement", "brier_score", "compare", "pccc", "ranking"]


def _checked(task: Task, preds: Data, target: Data, sample_weight: Data | None) -> tuple[Batch, int]:
    check_choice("task", task, Task)
    batch = as_batch(task, preds, target, sample_weight)
    return batch, batch.preds.shape[1]


@eager
def agreement(
    preds: Data,
    target: Data,
    task: Task,
    *,
    sample_weight: Data | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    average: Average = "micro",
    estimator: Estimator = "u",
    confidence: float | None = None,
) -> Agreement:
    """Return P-CCC, Brier and what they are made of.

    The arguments are those of `PCCC` and its `update`, with sizes taken from the shapes. The interval
    is exact for any number of classes.

    Example:
        >>> agreement([0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0], "binary", confidence=0.95)
        Agreement         value      se      low    high
        pccc             0.5023  0.2888  -0.2019  0.8642
        brier            0.1783  0.0829   0.0668  0.3969
        chance_error     0.3583
        brier_skill      0.2867
        count                 6
        prediction_mean  0.4833
        label_mean       0.5000
    """
    batch, classes = _checked(task, preds, target, sample_weight)
    options = Options.checked(task, classes, from_logits, ignore_index, average, estimator, confidence)
    accumulator = AgreementSums(options)
    totals = accumulator.without_spread.of(batch)
    errors = None if confidence is None else influence.two_pass([(batch.detached(), totals)], options)
    return accumulator.record(totals, errors)


def pccc(
    preds: Data,
    target: Data,
    task: Task,
    *,
    sample_weight: Data | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    average: Average = "micro",
    estimator: Estimator = "u",
) -> Tensor:
    """Return the P-CCC, 1 − Brier / chance error. Higher is better, and it is differentiable.

    The arguments are those of `agreement`.

    Example:
        >>> pccc([0.75, 0.25], [1, 0], "binary")
        tensor(0.8889, dtype=torch.float64)
    """
    return agreement(
        preds,
        target,
        task,
        sample_weight=sample_weight,
        from_logits=from_logits,
        ignore_index=ignore_index,
        average=average,
        estimator=estimator,
    ).pccc


def brier_score(
    preds: Data,
    target: Data,
    task: Task,
    *,
    sample_weight: Data | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    average: Average = "micro",
) -> Tensor:
    """Return the Brier score, the mean of |p − y|². Lower is better, and it is differentiable.

    The arguments are those of `agreement`, and the scales those of `BrierScore`.

    Example:
        >>> brier_score([0.75, 0.25], [1, 0], "binary")
        tensor(0.0625, dtype=torch.float64)
    """
    return agreement(
        preds,
        target,
        task,
        sample_weight=sample_weight,
        from_logits=from_logits,
        ignore_index=ignore_index,
        average=average,
    ).brier


@eager
def ranking(
    preds: Data,
    target: Data,
    *,
    sample_weight: Data | None = None,
    ignore_index: int | None = None,
    bin_width: float | None = None,
    confidence: float | None = None,
) -> Ranking:
    """Return concordance, AUC, Gini and KS, with methods for the curves, tables and charts.

    The arguments are those of `Concordance` and its `update`.

    Example:
        >>> ranking([700, 650, 680, 540], [1, 1, 0, 0]).gini
        tensor(0.5000, dtype=torch.float64)
    """
    return accumulator_for(ignore_index, bin_width, confidence).summary_of(preds, target, sample_weight)


@eager
def compare(
    preds_a: Data,
    preds_b: Data,
    target: Data,
    task: Task,
    *,
    confidence: float = 0.95,
    sample_weight: Data | None = None,
    from_logits: bool = False,
    ignore_index: int | None = None,
    average: Average = "micro",
    estimator: Estimator = "u",
) -> Comparison:
    """Compare two models on the same rows: a − b, with its interval and p-value.

    Errors that the models share cancel, so this is far sharper than comparing their two intervals. The
    other arguments are those of `agreement`, and apply to both.

    Example:
        >>> preds, target = [0.9, 0.2, 0.7, 0.4, 0.6, 0.1], [1, 0, 0, 1, 1, 0]
        >>> compare(preds, preds, target, "binary").pccc.p_value
        tensor(1., dtype=torch.float64)
    """
    first, second = as_tensor("preds_a", preds_a), as_tensor("preds_b", preds_b)
    if not same_but_for_ones(first.shape, second.shape):
        raise ValueError(
            f"`preds_a` and `preds_b` must score the same rows and classes, got shapes {tuple(first.shape)} "
            f"and {tuple(second.shape)}."
        )
    a, classes = _checked(task, first, target, sample_weight)
    a = a.detached()
    b = a._replace(preds=second.detach().to(a.preds.device).reshape(a.preds.shape))
    level = checked_confidence(confidence)
    if level is None:
        raise ValueError("`confidence` must be a level such as 0.95, got None.")
    accumulator = AgreementSums(Options.checked(task, classes, from_logits, ignore_index, average, estimator, None))
    models = [(batch, accumulator.of(batch)) for batch in (a, b)]
    one, other = (
        accumulator.record(totals, None, name) for (_, totals), name in zip(models, ("preds_a", "preds_b"), strict=True)
    )
    errors = influence.two_pass(models, accumulator.options)
    auc = auc_difference(a, b, ignore_index) if task == "binary" else None
    return Comparison(
        tested(one.pccc - other.pccc, errors[:, 0], level),
        tested(one.brier - other.brier, errors[:, 1], level),
        None if auc is None else tested(*auc, level),
    )
