"""The gains table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_pccc._report.tables import Columns

MOST_GROUPS = 100_000


def gains_table(scores: NDArray[Any], above: NDArray[Any], groups: int) -> Columns:
    """Cut the rows into groups of equal weight. `above` is the running weight of each class, from 0.

    Interpolating shares a score that straddles a boundary pro rata, so the order of rows cannot matter.
    """
    running = above.sum(0)
    edges = running[-1] * np.arange(groups + 1) / groups
    non_events, events = (np.interp(edges, running, row) for row in above)
    # A boundary within rounding of a score's end must not reach into the next score.
    nudge = running[-1] * 1e-13
    first, last = (np.searchsorted(running[1:], ends) for ends in (edges[:-1] + nudge, edges[1:] - nudge))
    population, gain = np.arange(1, groups + 1) / groups, events[1:] / events[-1]
    return Columns(
        group=np.arange(1, groups + 1),
        min_score=scores[last.clip(max=len(scores) - 1)],
        max_score=scores[first.clip(max=len(scores) - 1)],
        count=np.diff(edges),
        events=np.diff(events),
        non_events=np.diff(non_events),
        event_rate=np.diff(events) / np.diff(edges),
        population=population,
        gain=gain,
        lift=np.diff(events) / events[-1] * groups,
        cumulative_lift=gain / population,
        ks=abs(gain - non_events[1:] / non_events[-1]),
    )
