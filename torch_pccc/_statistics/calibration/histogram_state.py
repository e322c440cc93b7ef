"""The state of the calibration statistics: exact sums for the log loss and ECE, and a histogram for the rest."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pccc._inference.limits import standard_error
from torch_pccc._input import faults
from torch_pccc._input.batch import Batch
from torch_pccc._input.blocks import block_limit, blocks
from torch_pccc._shortcut import Replaceable
from torch_pccc._state.accumulator import Adder, Additive, state_name, with_faults, writable
from torch_pccc._state.arithmetic import any_of, for_formulas, mean_over, nan_if, ratio, to_tensor
from torch_pccc._state.fields import Sums
from torch_pccc._state.scatter import add_by_index
from torch_pccc._statistics.calibration import formulas, summary
from torch_pccc._statistics.calibration.forecasts import Forecasts, forecasts_of, weighted_loss
from torch_pccc._statistics.calibration.formulas import Judged, Outcomes
from torch_pccc._statistics.calibration.logistic import EDGE
from torch_pccc._statistics.calibration.options import CalibrationOptions
from torch_pccc._statistics.calibration.record import Calibration

# The histogram is even in the logit. Bins that are even in p would lose the slope of a confident model.
CELLS, LOGIT_RANGE = 4096, 16
# A half-precision logit lies exactly on a cell's edge. This keeps it to one side, however the sigmoid has rounded.
CELL_ORIGIN = LOGIT_RANGE + 1e-7

# The fields of each group lie side by side, so that one scatter fills them all.
BIN_SUMS = ("bin_count", "bin_w", "bin_ww", "bin_wp", "bin_wy", "bin_wyy", "bin_wrr")
CELL_SUMS = ("cell_w", "cell_wy", "cell_wp", "cell_wlogit")
CELL_SQUARES = ("cell_ww", "cell_wwy", "cell_wwyy")
LOSS_SQUARES = ("loss_ww", "loss_ww_loss", "loss_ww_loss_squared")


def bin_scale(bins: int) -> float:
    """Return the factor that turns a forecast into its bin. With `bins` itself, 0.29 · 100 would fall short of 29."""
    return bins * (1 + 2**-52)


def _add_forecasts(bins: Tensor, cells: Tensor, p: Tensor, y: Tensor, w: Tensor | None) -> None:
    """Add forecasts, shaped (problems, n), to the bins and cells, which are shaped (sums, problems, bins or cells)."""
    w = torch.ones_like(p) if w is None else w.expand_as(p)
    wp, wy, ww, r = w * p, w * y, w * w, p - y

    def add(table: Tensor, place: Tensor, terms: list[Tensor]) -> None:
        problems, width = table.shape[1:]
        index = place.long().clamp_(0, width - 1)
        if problems > 1:
            index += torch.arange(0, problems * width, width, device=p.device)[:, None]
        add_by_index(table.flatten(1), index.reshape(-1), torch.stack(terms).flatten(1))

    add(bins, p * bin_scale(bins.shape[2]), [w.sign(), w, ww, wp, wy, wy * y, w * r * r])
    if len(cells):
        logit = p.logit(EDGE)
        squares = [ww, ww * y, wy * wy] if len(cells) > len(CELL_SUMS) else []
        add(cells, (logit + CELL_ORIGIN) * (CELLS / 2 / LOGIT_RANGE), [w, wy, wp, w * logit, *squares])


class CalibrationAccumulator(Additive[Calibration]):
    """The size of the state follows the number of binary problems, and not that of the rows."""

    def __init__(self, options: CalibrationOptions, histogram: bool = True) -> None:
        self.options, self.rules, self.confidence = options, options.rules, options.confidence
        self.name = state_name(
            f"calibration_{self.rules.task}_{self.rules.classes}",
            **self.rules.name_parts,
            bins=options.n_bins,
            per_class=options.average != "top",
            independent=options.confidence is not None,
        )
        with_limits = histogram and options.confidence is not None
        self._cell_sums = (CELL_SUMS if histogram else ()) + (CELL_SQUARES if with_limits else ())
        self.fields = with_faults(
            dict.fromkeys(("rows", "positions", "loss_w", "loss", *(LOSS_SQUARES if with_limits else ())), ())
            | dict.fromkeys(BIN_SUMS, (options.problems, options.n_bins))
            | dict.fromkeys(self._cell_sums, (options.problems, CELLS))
        )

    @cached_property
    def for_headline(self) -> "CalibrationAccumulator":
        return CalibrationAccumulator(self.options, histogram=False) if self._cell_sums else self

    def check(self, batch: Batch) -> None:
        self.options.check_streamable(batch.preds[:1, :1].numel())

    def add(self, state: Tensor, batch: Batch) -> Tensor:
        return add_batch(self, writable(state), batch)

    def adder_for(self, batch: Batch) -> Adder | None:
        return forecasts_adder(self, batch)

    def block_limit(self, batch: Batch) -> int:
        """Return how many elements to take at a time. Each forecast becomes a dozen float64 terms."""
        elements_per_forecast = batch.coding.classes if self.options.judges_likeliest_class else 1
        return min(block_limit(batch), block_limit(batch) // 8 * elements_per_forecast)

    def add_block(self, state: Tensor, forecasts: Forecasts) -> None:
        """Add the forecasts of one block in place."""
        p, y, w, loss, fault_masks = forecasts
        problems, spans = self.options.problems, self.fields.spans
        loss_weights = None if w is None else w.expand_as(loss)
        positions = p[:, :1].numel() if w is None else w.amax(1).count_nonzero()
        losses = weighted_loss(forecasts)
        scalars = [positions, loss.numel() if loss_weights is None else loss_weights.sum(), losses.sum()]
        if "loss_ww" in spans:
            # The labels of one row are not independent, so the row as a whole is the unit of the log loss.
            row_w = (torch.ones_like(loss) if loss_weights is None else loss_weights).sum(1)
            row_loss = losses.sum(1)
            scalars += [row_w.square().sum(), (row_w * row_loss).sum(), row_loss.square().sum()]
        for offset, value in enumerate(scalars, spans["positions"].start):
            state[offset].add_(value)
        if fault_masks:
            state[spans["faults"]] += faults.counted(fault_masks, p)
        start, end = spans[BIN_SUMS[0]].start, spans[BIN_SUMS[-1]].stop
        bins, cells = state[start:end].view(len(BIN_SUMS), problems, -1), state[end:].view(-1, problems, CELLS)
        by_problem = (None if t is None else t.expand_as(p).movedim(1, 0).reshape(problems, -1) for t in (p, y, w))
        _add_forecasts(bins, cells, *by_problem)  # type: ignore[arg-type]

    def headline(self, state: Tensor) -> dict[str, Tensor]:
        return self._headline(self.fields.view(for_formulas(state)))

    @np.errstate(all="ignore")
    def _headline(self, sums: Sums) -> dict[str, Tensor]:
        return {name: to_tensor(value) for name, value in nan_if(any_of(sums.faults), self.exact_values(sums)).items()}

    def details(self, state: Tensor) -> dict[str, Tensor]:
        sums = self.fields.view(state.cpu().numpy())
        record = self._record(sums, diverged=bool(sums.faults.any()))
        return {name: value.to(state.device) for name, value in vars(record).items() if isinstance(value, Tensor)}

    def checked_headline(self, state: Tensor) -> tuple[dict[str, Tensor], int]:
        sums = self.fields.view(state.cpu().numpy())
        self.diverged(sums)
        return self._headline(sums), int(sums.positions)

    def summary(self, state: Tensor) -> Calibration:
        sums = self.fields.view(state.cpu().numpy())
        return self._record(sums, self.diverged(sums))

    def diverged(self, sums: Sums) -> bool:
        """Raise on the faults of a state, and return whether its predictions were NaN."""
        diverged = faults.report(sums.faults, self.rules)
        if sums.positions:
            faults.check_weight_scale(sums.bin_ww.sum())
        return diverged

    def exact_values(self, sums: Sums) -> dict[str, Any]:
        """Return the statistics that need no histogram."""
        bins = (sums.bin_w, sums.bin_wp, sums.bin_wy)
        if self.options.average == "top":
            ece = formulas.expected_calibration_error(*(field[0] for field in bins))
        else:
            ece = formulas.expected_calibration_error(*bins)
            ece = ece if self.options.average is None else mean_over(ece, summary.occurring(sums))
        return {"ece": ece, "log_loss": ratio(sums.loss, sums.loss_w, sums.loss_w > 0)}

    @np.errstate(all="ignore")
    def _record(self, sums: Sums, diverged: bool) -> Calibration:
        tables = [_table(sums, k, diverged) for k in range(self.options.problems)]
        problems, values = [formulas.judged(table) for table in tables], self.exact_values(sums)
        errors = squared_weights = None
        if self.confidence is not None:
            mean = values["log_loss"]
            squares = sums.loss_ww_loss_squared - 2 * mean * sums.loss_ww_loss + mean**2 * sums.loss_ww
            errors = {"log_loss": standard_error(np.maximum(squares, 0) / sums.loss_w**2, sums.positions)}
            for name in formulas.WITH_LIMITS:
                each = [
                    _squared_moves(sums, k, name, *pair) for k, pair in enumerate(zip(problems, tables, strict=True))
                ]
                errors[name] = standard_error(np.array(each), sums.bin_count.sum(1))
            squared_weights = np.stack([(sums.cell_ww - sums.cell_wwy).sum(1), sums.cell_wwy.sum(1)])
        # Positions of one row are correlated, and a stream cannot know by how much.
        independent = sums.bin_count.sum(1).max() <= sums.rows
        sizes = sums.bin_w**2 / sums.bin_ww if independent else sums.bin_w * math.nan
        return summary.record(
            sums, values, problems, errors, sums.positions, squared_weights, sizes, self.options, diverged
        )


@Replaceable
def add_batch(accumulator: CalibrationAccumulator, state: Tensor, batch: Batch) -> Tensor:
    """Add a batch to a state in place."""
    for block in blocks(batch, accumulator.block_limit(batch)):
        accumulator.add_block(state, forecasts_of(block, accumulator.options))
    state[accumulator.fields.spans["rows"]] += batch.rows
    return state


@Replaceable
def forecasts_adder(accumulator: CalibrationAccumulator, batch: Batch) -> Adder | None:
    """Return `add_batch` as a kernel that is ready for this form of batch. The definition has none."""
    return None


def _table(sums: Sums, problem: int, diverged: bool) -> Outcomes:
    used = (sums.cell_w[problem] > 0) & (not diverged)
    w, wy, wp, wlogit = (getattr(sums, name)[problem, used] for name in CELL_SUMS)
    return Outcomes(wp / w, wlogit / w, w, wy, *summary.totals(sums, problem))


def _squared_moves(sums: Sums, problem: int, name: str, judged: Judged, table: Outcomes) -> Any:
    if not len(table.w):
        return math.nan
    ww, wwy, wwyy = (getattr(sums, field)[problem, sums.cell_w[problem] > 0] for field in CELL_SQUARES)
    a, b = judged.moves(name, table.p, table.logit)
    return np.maximum((a * a * wwyy - 2 * a * b * wwy + b * b * ww).sum(), 0)
