"""Running every statistic on each model and group, for the report."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_pccc._inference.paired import Difference, Moves, differences
from torch_pccc._inference.statistic_state import StatisticAccumulator
from torch_pccc._input.arrays import Data, check_alignment
from torch_pccc._input.batch import Batch
from torch_pccc._input.ids import factorise
from torch_pccc._input.one_call import read_models
from torch_pccc._input.rules import Rules, checked_confidence
from torch_pccc._input.values import screen
from torch_pccc._report.record import ALL, STATISTICS, Finding, Records, Report
from torch_pccc._statistics.agreement import options as agreement
from torch_pccc._statistics.agreement.statistic import AgreementStatistic
from torch_pccc._statistics.calibration import options as calibration
from torch_pccc._statistics.calibration.one_call import calibration_of
from torch_pccc._statistics.ranking import options as ranking
from torch_pccc._statistics.ranking.one_call import auc_difference, has_hard_labels, ranking_of

MOST_GROUPS = 1000


class _Judged(NamedTuple):
    """One model on one group."""

    batch: Batch
    records: Records
    values: dict[str, Any]  # each statistic's record
    moves: dict[str, Moves]


class _Judge:
    def __init__(
        self, rules: Rules, options: agreement.Options, n_bins: int, level: float | None, can_rank: bool
    ) -> None:
        statistic = AgreementStatistic(rules, options)
        self._level, self._agreement = level, StatisticAccumulator(statistic, level)
        self._calibration = calibration.checked_options(rules, n_bins, "top", level)
        self._ranking = ranking.checked_options(rules, "macro", None, level) if can_rank else None

    def judged(self, batch: Batch, name: str) -> _Judged:
        """Return all records of one model."""
        moves = {}
        if self._level is None:
            agreed = self._agreement.record(self._agreement.of(batch), preds_name=name)
        else:
            agreed, found = self._agreement.judged(batch, name)
            estimates = enumerate(self._agreement.statistic.estimates)
            moves = {key: Moves(found.values[:, column, None], found.counted) for column, key in estimates}
        calibrated, more_moves = calibration_of(batch, self._calibration)
        records = Records(agreed, None if self._ranking is None else ranking_of(batch, self._ranking), calibrated)
        values = {key: getattr(records, source) for key, source in STATISTICS.items()}
        return _Judged(batch, records, {key: record for key, record in values.items() if record}, moves | more_moves)

    def differences(self, model: _Judged, first: _Judged) -> Iterator[tuple[str, float, Difference | None]]:
        """Yield each statistic of a model minus that of the first, with its paired test where there is one."""
        for key, record in model.values.items():
            value, test = getattr(record, key) - getattr(first.values[key], key), None
            # Too few events for a model's own limits are too few for those of a difference.
            has_limits = not math.isnan(_number(getattr(record, f"{key}_se", None)))
            if self._level is not None and key in model.moves and has_limits:
                test = differences({key: value}, model.moves[key].minus(first.moves[key]), self._level)[key]
            elif self._level is not None and key == "auc" and self._ranking is not None:
                test = auc_difference(model.batch, first.batch, self._ranking)
            yield key, float(value), test


def judge_models(
    rules: Rules,
    models: Mapping[Any, Data],
    target: Data,
    sample_weight: Data | None,
    cluster: Any,
    by: Any,
    estimator: agreement.Estimator,
    weights: Any,
    n_bins: int,
    confidence: float | None,
) -> Report:
    """Return the report of some models on the same rows."""
    names = [str(name) for name in models]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"`preds` must name at least one model, and each differently, got {names}.")
    if taken := set(names) & {f"{name} − {names[0]}" for name in names[1:]}:
        raise ValueError(f"{taken.pop()!r} is the name of a difference in this report. Give that model another.")
    arguments = {f"preds[{name!r}]": preds for name, preds in zip(names, models.values(), strict=True)}
    check_alignment(**arguments, target=target, sample_weight=sample_weight, cluster=cluster, by=by)
    batches, rules = read_models(rules, arguments, target, sample_weight, cluster)
    level = checked_confidence(confidence)
    options = agreement.checked_options(rules, "micro", estimator, weights)
    judge = _Judge(rules, options, n_bins, level, has_hard_labels(batches[0], rules))

    findings, records, sizes = [], {}, {}
    for group, rows in _groups(by, batches[0]):
        judged = [judge.judged(_selected(batch, rows), name) for batch, name in zip(batches, arguments, strict=True)]
        sizes[group] = _sizes(judged[0], rules)
        for name, model in zip(names, judged, strict=True):
            records[name, group] = model.records
            for key, record in model.values.items():
                numbers = (getattr(record, key + suffix, None) for suffix in ("", "_low", "_high"))
                findings.append(Finding(name, group, key, *map(_number, numbers)))
        for name, model in zip(names[1:], judged[1:], strict=True):
            for key, value, test in judge.differences(model, judged[0]):
                low, high = (math.nan, math.nan) if test is None else (float(test.low), float(test.high))
                findings.append(Finding(f"{name} − {names[0]}", group, key, value, low, high))
    return Report(tuple(findings), records, level, sizes, _remarks(batches[0], rules, options))


def _sizes(model: _Judged, rules: Rules) -> tuple[str, ...]:
    """Return what the limits of a group rest on, besides its rows."""
    batch, sizes = model.batch, []
    has_events = rules.task == "binary" and model.records.ranking is not None
    if not has_events and batch.cluster is None:
        return ()
    _, target, kept, *_ = screen(batch, rules)  # which gives the label 0 to whatever does not count
    if has_events:
        sizes.append(_counted(int((target == 1).sum()), "event"))
    if batch.cluster is not None and batch.rows:
        clusters = batch.cluster if kept is None else batch.cluster[kept.flatten(1).any(1)]
        sizes.append(_counted(int(clusters.bincount().count_nonzero()), "cluster"))
    return tuple(sizes)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _remarks(batch: Batch, rules: Rules, options: agreement.Options) -> tuple[str, ...]:
    """Return what a reader of the table alone would otherwise misread."""
    remarks = ["Rows are weighted."] if batch.weight is not None else []
    if options.costs is not None:
        costs = options.costs.argument if isinstance(options.costs.argument, str) else "given"
        remarks.append(f"pccc and brier use the {costs} costs of ordered classes.")
    if rules.task != "binary":
        judged = "the likeliest class" if rules.task == "multiclass" else "all labels pooled"
        remarks.append(f"auc and average_precision are macro averages; ece and slope are of {judged}.")
    return tuple(remarks)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _name_of(group: Any) -> str:
    """Name a group, and a date without the zeros of its time."""
    return str(np.datetime_as_string(group, "auto") if isinstance(group, np.datetime64) else group)


def _groups(by: Any, batch: Batch) -> Iterator[tuple[str, torch.Tensor | None]]:
    """Yield each group's name and the indices of its rows, after all rows together."""
    if by is None:
        yield ALL, None
        return
    codes, values = factorise("by", by)
    if codes.size != batch.rows:
        raise ValueError(f"`by` must have one value for each of the {batch.rows:,} rows, got shape {codes.shape}.")
    if len(values) > MOST_GROUPS:
        raise ValueError(f"`by` has {len(values):,} distinct values; a report takes at most {MOST_GROUPS:,} groups.")
    names = [_name_of(value) for value in values]
    if len({ALL, *names}) <= len(names):
        raise ValueError(
            f"The groups of `by` must print differently from each other and from '{ALL}', which is all rows."
        )
    yield ALL, None
    rows = np.split(codes.ravel().argsort(kind="stable"), np.bincount(codes.ravel()).cumsum()[:-1])
    # pandas' categories and Polars' enums have their own order. That of Polars' categories is one of first use.
    categories: list[Any] = getattr(getattr(getattr(by, "dtype", None), "categories", None), "to_list", list)()
    place = {_name_of(value): index for index, value in enumerate(categories)}
    alike = len(set(map(type, values))) == 1
    for index in sorted(range(len(names)), key=lambda i: (place.get(names[i], 0), values[i] if alike else names[i])):
        yield names[index], torch.from_numpy(rows[index]).to(batch.preds.device)


def _selected(batch: Batch, rows: torch.Tensor | None) -> Batch:
    if rows is None:
        return batch
    batch = batch.map(lambda tensor: tensor[rows])
    # Numbering the clusters afresh keeps a group's cost in step with its own size.
    return batch if batch.cluster is None else batch._replace(cluster=batch.cluster.unique(return_inverse=True)[1])
