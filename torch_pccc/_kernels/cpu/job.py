"""A job: all that a fused pass is told of a batch, as one record."""

from typing import Any

import numpy as np

Job = Any  # a record of `JOB`

ADDRESS, ITEMSIZE = 1, 2  # their places among the numbers of a tensor
SWITCHES = ("logits", "ignores", "along_classes", "per_class")  # `tiles.Inputs` says what they mean

type Known = tuple[tuple[int, ...], ...]
"""What a pass is compiled for: each tensor's kind, item size and inner step, and then the `SWITCHES`."""
UNKNOWN = -1

# A job runs whole, or else threads read and check all its tiles before one of them adds those to the state itself.
WHOLE, READING, ADDING = range(3)

# The fields that the passes write. A job has the offset of each that its state has, and −1 for the others.
SUMS = (
    *("positions", "count", "w", "ww", "rr", "ry", "yy", "r", "y"),
    *("rows", "loss_w", "loss", "loss_ww", "loss_ww_loss", "loss_ww_loss_squared"),
    *("bin_count", "bin_w", "bin_ww", "bin_wp", "bin_wy", "bin_wyy", "bin_wrr"),
    *("cell_w", "cell_wy", "cell_wp", "cell_wlogit", "cell_ww", "cell_wwy", "cell_wwyy"),
)

JOB = np.dtype(
    [
        ("next_share", "i8"),  # first, so that the job's address is the counter's
        *((name, "i8", (6,)) for name in ("preds", "target", "weight")),  # each is a `tiles.Source`
        *((name, "i8") for name in ("classes", "worker", *SWITCHES)),
        *((name, "f8") for name in ("ignore", "lowest", "highest", "slack")),
        # The length of the state, and where its fields are.
        ("length", "i8"),
        *((f"at_{name}", "i8") for name in SUMS),
        # A tile is `width` positions along the inner axis. Subtotals limit the rounding of long sums.
        *((name, "i8") for name in ("inners", "width", "tiles", "tiles_per_subtotal")),
        # Each thread has this many float64 of scratch for lines, and as many again as `tile_room` for predictions.
        *((name, "i8") for name in ("line_room", "tile_room")),
        # With room to keep the lines of all its tiles, a job runs in two stages and needs no copy of the sums.
        ("kept_room", "i8"),
        # These are for agreement: its number of parts, the positions that make one row of a multilabel pass, and the
        # address and width of the map of ordered classes.
        *((name, "i8") for name in ("parts", "fold", "cost_map", "cost_columns")),
        # These are for calibration.
        *((name, "i8") for name in ("rows", "bins", "cells")),
        *((name, "f8") for name in ("bin_scale", "cell_origin", "cells_per_logit", "edge")),
        # These are for ranking. The marks' offset is in bytes.
        *((name, "i8") for name in ("positions", "at_marks")),
        ("integer_scale", "f8"),
        # These are set for each run.
        *((name, "i8") for name in ("state", "shares", "buffers", "kept_lines", "stage", "failed")),
    ]
)
