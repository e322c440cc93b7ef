"""P-CCC and Brier. `statistic.py` defines the sums, and `estimate.py` is the formula."""
