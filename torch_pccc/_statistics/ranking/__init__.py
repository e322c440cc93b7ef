"""Concordance, AUC and their relatives. `table.py` is what they are read from, and `formulas.py` the formulas."""
