"""The options of P-CCC and Brier, checked once."""

from typing import Any, Literal, NamedTuple

from torch_pccc._input.rules import Rules, check_choice
from torch_pccc._statistics.agreement.costs import Costs

Average = Literal["micro", "macro", "none", None]
Estimator = Literal["u", "v"]


class Options(NamedTuple):
    """What decides the sums and how they are read, besides the rules of the input."""

    average: Average
    estimator: Estimator
    costs: Costs | None
    # Whether the classes form one problem. Otherwise each is a binary problem, or *part*, with sums of its own.
    pooled: bool


def checked_options(rules: Rules, average: Average, estimator: Estimator, weights: Any) -> Options:
    """Build the options from a user's arguments."""
    check_choice("average", average, Average)
    check_choice("estimator", estimator, Estimator)
    if rules.task == "binary":
        average = "micro"  # with one column, every average is the same
    elif average == "none":  # TorchMetrics' other spelling
        average = None
    if weights is not None and (rules.task != "multiclass" or average != "micro"):
        raise ValueError(
            "`weights` are the costs of confusing ordered classes, and need the task 'multiclass' with "
            "`average='micro'`. Weights of rows are `sample_weight`."
        )
    costs = None if weights is None else Costs(weights, rules.classes or 0)
    return Options(average, estimator, costs, average == "micro" and rules.task != "multilabel")
