"""Sums over a few linear models' residuals in plain float64, in one pass that copies nothing."""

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
    models: int  # float64 (model_count, features + 1)
    model_count: int
    with_y: int
    slopes: int
    sums: int  # float64 (parts, model_count + 1, width): the last is the thread's current row
    width: int
    parts: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


def _accumulate(first_part: int, last_part: int, address: int) -> None:
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    left = source.features + 1
    for part in range(first_part, last_part):
        own = job.sums + 8 * job.width * (job.model_count + 1) * part
        row_address = own + 8 * job.width * job.model_count
        row = pointer(row_address, np.float64)
        for i in range(source.rows * part // job.parts, source.rows * (part + 1) // job.parts):
            weight = read_row(source, i, job.shift, row_address)
            for t in range(job.model_count):
                model = pointer(job.models + 8 * left * t, np.float64)
                sums = pointer(own + 8 * job.width * t, np.float64)
                y, fitted = row[left + t] if job.with_y else 0.0, 0.0
                for j in range(left - 1):
                    fitted += row[j] * model[j]
                residual = y - fitted - model[left - 1]
                if job.slopes:
                    for j in range(left):
                        sums[j] += weight * residual * row[j]
                sums[left] += weight * residual * residual
                sums[left + 1] += weight * y
                sums[left + 2] += weight * y * y


_kernel = compile_cached(
    numba.cfunc, _accumulate, "void(int64, int64, int64)", fastmath={"reassoc", "contract"}
)


def sums(
    X: Any, Y: Any, weights: Any, index: Any, shift: Any, models: Any, with_y: bool, slopes: bool
) -> Any:
    """For each model, `Σ s·[r·x, r, r², y, y²]`, where `x` and `y` are less their `shift`.

    `r = y − [x, 1]·model`. Without `slopes`, the first two are left as zeros.
    """
    source, (count, left) = describe_rows(X, Y, weights, index), models.shape
    parts = min(torch.get_num_threads(), source.rows * (models.size + 16) // _THREAD_WORK + 1)
    width = left + source.targets + 16  # so that threads share no cache line
    totals = np.zeros((parts, count + 1, width))
    job = _Job(
        address_of(shift),
        address_of(models),
        count,
        with_y,
        slopes,
        address_of(totals),
        width,
        parts,
    )
    words = np.array(source + job)
    parallel_for(parts, 1, _kernel.address, address_of(words))
    return totals[:, :count, : left + 3].sum(0)
