"""P-CCC and Brier: sums, then the estimate, its interval and the metric."""
