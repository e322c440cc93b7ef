"""Standard errors, limits and paired tests, written once for any formula over named sums."""
