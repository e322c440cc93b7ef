"""The statistics: their sums and formulas. They know nothing of `Metric`, ranks, Lightning or kernels."""
