"""The gains table."""

import numpy as np

from torch_pccc import _text
from torch_pccc._arrays import Array


class Gains(dict[str, Array]):
    """Columns as NumPy arrays, with the highest scores first. `pandas.DataFrame` accepts it as it is."""

    def __repr__(self) -> str:
        def tidy(name: str, column: Array) -> Array:
            whole = name in ("count", "events", "non_events") and np.allclose(
                column, column.round(), rtol=1e-12, atol=0
            )
            return column.round().astype(np.int64) if whole else column

        return _text.table(list(self), zip(*(tidy(*item) for item in self.items()), strict=True))


def gains_table(scores: Array, above: Array, groups: int) -> Gains:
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
    return Gains(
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
