"""Work on a small matrix that is too light for any thread pool, or for several passes of NumPy."""

from typing import Any

import numba

from torchgd.kernels.exact.vectors import dot, subtract
from torchgd.kernels.native import compile_cached

_TILE = 32


def _substitute(matrix: Any, upper: bool, transposed: bool, vectors: Any) -> None:
    """Divide each row of `vectors` by a triangular `matrix`, or by its transpose, in place."""
    d = len(matrix)
    for step in range(d):
        i = step if upper == transposed else d - 1 - step
        first, last = (i + 1, d) if upper else (0, i)
        row = matrix[i, first:last]
        for t in range(len(vectors)):
            if transposed:
                vectors[t, i] /= matrix[i, i]
                subtract(vectors[t, first:last], vectors[t, i], row)
            else:
                vectors[t, i] = (vectors[t, i] - dot(row, vectors[t, first:last])) / matrix[i, i]


def _centre(upper: Any, sums: Any, offset: Any, out: Any) -> None:
    """`out = upper − sums·offsetᵀ` on and above the diagonal, mirrored below it."""
    d, width = out.shape
    for i in range(d):
        for j in range(i, width):
            out[i, j] = upper[i, j] - sums[i] * offset[j]
    for top in range(0, d, _TILE):
        for j in range(min(top + _TILE, d)):
            for i in range(max(top, j + 1), min(top + _TILE, d)):
                out[i, j] = out[j, i]


substitute = compile_cached(
    numba.njit, _substitute, "void(f8[:, ::1], b1, b1, f8[:, ::1])", no_cfunc_wrapper=True
)
centre = compile_cached(
    numba.njit, _centre, "void(f8[:, :], f8[::1], f8[::1], f8[:, ::1])", no_cfunc_wrapper=True
)
