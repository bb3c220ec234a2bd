"""Each column's weighted sum and sum of squares, in one pass over rows of any width."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types

from torchgd.kernels.host_rows import SOURCE_BYTES, address_of, describe_rows, read_row, read_source
from torchgd.kernels.native import compile_cached, pointer, tuple_reader
from torchgd.kernels.threads import parallel_for

_THREAD_WORK = 2**16  # elements that make a thread worth waking


class _Job(NamedTuple):
    shift: int
    sums: int  # float64 (parts, 3, width): the sums, the squares and the current row
    width: int
    parts: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


def _accumulate(first_part: int, last_part: int, address: int) -> None:
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    for part in range(first_part, last_part):
        at = job.sums + 24 * job.width * part
        sums, squares = pointer(at, np.float64), pointer(at + 8 * job.width, np.float64)
        row = pointer(at + 16 * job.width, np.float64)
        for i in range(source.rows * part // job.parts, source.rows * (part + 1) // job.parts):
            weight = read_row(source, i, job.shift, at + 16 * job.width)
            for j in range(source.features + 1 + source.targets):
                weighted = weight * row[j]
                sums[j] += weighted
                squares[j] += weighted * row[j]


_kernel = compile_cached(numba.cfunc, _accumulate, "void(int64, int64, int64)")


def sums(X: Any, Y: Any, weights: Any, index: Any, shift: Any) -> Any:
    """For rows `z = [x − shift, 1, y − shift]`: `Σ s·z` above `Σ s·z²`."""
    source = describe_rows(X, Y, weights, index)
    columns = source.features + 1 + source.targets
    parts = min(torch.get_num_threads(), source.rows * columns // _THREAD_WORK + 1)
    totals = np.zeros((parts, 3, columns + 16))  # apart, so that threads share no cache line
    words = np.array(source + _Job(address_of(shift), address_of(totals), columns + 16, parts))
    parallel_for(parts, 1, _kernel.address, address_of(words))
    return totals[:, :2, :columns].sum(0)
