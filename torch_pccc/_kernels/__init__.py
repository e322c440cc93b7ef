"""Fused stand-ins for some definitions. `dispatch.py` decides when one runs; docs/kernels.md says why they are so."""
