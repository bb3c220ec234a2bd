"""Copies a matrix into centred, weighted float64 columns, each contiguous, in one pass."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from torchgd.kernels.host_rows import address_of, read_values
from torchgd.kernels.native import compile_cached, pointer, prefetch, stack_words, tuple_reader
from torchgd.kernels.threads import parallel_for

_STRIP = 16  # columns, which stay in the cache from their copy to their centring
_AHEAD = 16  # rows
_THREAD_WORK = 2**16  # elements that make a thread worth waking


class _Job(NamedTuple):
    x: int
    row_stride: int
    column_stride: int
    itemsize: int
    rows: int
    columns: int
    order: int  # the numbers of the rows to read, or 0 for all
    origin: int
    roots: int
    out: int
    moments: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


def _copy(first_strip: int, last_strip: int, address: int) -> None:
    job = _read_job(address)
    n, roots, moments = job.rows, pointer(job.roots, np.float64), pointer(job.moments, np.float64)
    values = pointer(stack_words(_STRIP), np.float64)
    for strip in range(first_strip, last_strip):
        first = strip * _STRIP
        count = min(_STRIP, job.columns - first)
        out, origin = (
            pointer(job.out + 8 * n * first, np.float64),
            pointer(job.origin + 8 * first, np.float64),
        )
        for i in range(n):
            row = pointer(job.order, np.int64)[i] if job.order else i
            at = job.x + row * job.row_stride + first * job.column_stride
            for line in range(3):  # the hardware does not foresee so long a stride
                prefetch(at + _AHEAD * job.row_stride + 64 * line)
            read_values(at, job.column_stride, job.itemsize, count, origin, values)
            for j in range(count):
                out[j * n + i] = values[j]
        for j in range(first, first + count):
            column = pointer(job.out + 8 * n * j, np.float64)
            mean = square = 0.0
            for i in range(n):
                mean += roots[i] * roots[i] * column[i]
            for i in range(n):
                column[i] = (column[i] - mean) * roots[i]
                square += column[i] * column[i]
            moments[j], moments[job.columns + j] = mean, square


_kernel = compile_cached(numba.cfunc, _copy, "void(int64, int64, int64)", fastmath={"reassoc"})


def centre(X: Any, index: Any, origin: Any, roots: Any) -> tuple[Any, Any, Any]:
    """`((X[index] − origin − mean)·roots)ᵀ`, that mean, and each column's sum of squares.

    The squares of `roots` are the rows' weights, and sum to 1.
    """
    n, d = len(roots), X.shape[1]
    out, moments = np.empty((d, n)), np.empty((2, d))
    arrays = map(address_of, (index, origin, roots, out, moments))
    words = np.array((address_of(X), *X.strides, X.itemsize, n, d, *arrays))
    grain = _THREAD_WORK // (_STRIP * n) + 1
    parallel_for(-(-d // _STRIP), grain, _kernel.address, address_of(words))
    return out, moments[0], moments[1]
