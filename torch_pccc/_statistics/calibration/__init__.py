"""Calibration. `forecasts.py` says what is judged, and `formulas.py` reads a table of it."""
