"""Binary ranking statistics: rows, then the score table, its statistics and the metric."""
