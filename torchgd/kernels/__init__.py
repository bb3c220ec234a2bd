"""Compiled loops. Numba and Triton are imported by the first call that needs them."""
