"""The reliability curve of one binary problem, in bins of equal width or in groups of equal weight."""

from typing import NamedTuple

import numpy as np

from torch_pccc._inference.limits import quantile, wilson_limit
from torch_pccc._report.tables import Columns
from torch_pccc._statistics.calibration.formulas import Outcomes

MOST_GROUPS = 10_000


class Reliability(NamedTuple):
    """What the reliability chart shows. A record that release 0.2 pickled has only the first two fields."""

    bins: Columns
    level: float
    table: Outcomes | None = None
    independent_rows: float = np.nan  # how many would know the frequencies as well as these rows do

    @property
    def is_crowded(self) -> bool:
        """Whether nearly all forecasts share the first bin, as for a rare event, so that the others show only noise."""
        in_first_bin = self.bins["share"][self.bins["bin_start"] == 0].sum()
        return bool(in_first_bin > 0.9 and self.table is not None and len(self.table.p) > 1)

    def in_groups(self, groups: int) -> Columns:
        """Cut the forecasts into groups of equal weight. Equal forecasts stay together, so there may be fewer."""
        if self.table is None:
            raise ValueError("This record was stored without its forecasts. Score the rows again for `groups=`.")
        p, _, w, wy, forecasts, *_ = self.table
        below = w.cumsum() - w
        group = np.floor((below + w / 2) / w.sum() * groups)
        firsts = np.flatnonzero(np.diff(group, prepend=-1))
        weight, expected, events = (np.add.reduceat(values, firsts) if len(w) else w for values in (w, w * p, wy))
        share, observed = weight / w.sum(), events / weight
        trials, q = share * self.independent_rows, quantile(self.level)
        return Columns(
            bin_start=p[firsts],
            bin_end=np.append(p[firsts[1:] - 1], p[-1:]),
            count=share * forecasts,
            share=share,
            prediction=expected / weight,
            observed=observed,
            low=wilson_limit(observed, trials, -q),
            high=wilson_limit(observed, trials, q),
        )
