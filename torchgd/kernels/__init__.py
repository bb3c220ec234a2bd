"""The back ends. Each loads tensors, calls a rule and stores the result; none knows a rule by name.

Numba and Triton are imported by the first step that needs them, not by this package.
"""
