"""A linear model's residuals and their products with the columns, in twice float64's precision.

Each sum is carried as a value and its rounding error. That is what lets one step of refinement
recover every digit that the data determine.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from torchgd.kernels.host_rows import SOURCE_BYTES, address_of, describe_rows, read_row, read_source
from torchgd.kernels.native import compile_cached, helper, pointer, tuple_reader
from torchgd.kernels.threads import parallel_for

_THREAD_WORK = 2**15  # elements that make a thread worth waking


class _Job(NamedTuple):
    model: int  # float64 (targets, 2, features + 1): the weights and the bias, then their errors
    no_shift: int  # zeros
    sums: int  # float64 (parts, targets, 2, features + 2): values, then errors
    rows: int  # float64 (parts, features + 1 + targets + padding): each thread's current row
    row_bytes: int
    parts: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


@intrinsic
def _fma(_context: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """`a·b + c`, rounded once."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(*[types.float64] * 3), emit


@helper
def _add_product(total: float, error: float, a: float, b: float) -> tuple[float, float]:
    """Add `a·b` to `total`, and both operations' rounding errors to `error`."""
    product = a * b
    result = total + product
    taken = result - total
    return result, error + (_fma(a, b, -product) + ((total - (result - taken)) + (product - taken)))


def _accumulate(first_part: int, last_part: int, address: int) -> None:
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    left = source.features + 1
    for part in range(first_part, last_part):
        row_address = job.rows + part * job.row_bytes
        row = pointer(row_address, np.float64)
        for i in range(source.rows * part // job.parts, source.rows * (part + 1) // job.parts):
            weight = read_row(source, i, job.no_shift, row_address)
            for target in range(source.targets):
                model = pointer(job.model + 16 * left * target, np.float64)
                residual, error = row[left + target], 0.0
                for j in range(left):
                    error -= row[j] * model[left + j]
                    residual, error = _add_product(residual, error, row[j], -model[j])
                residual, error = _add_product(residual, 0.0, error, 1.0)
                weighted, error = _add_product(0.0, weight * error, weight, residual)

                at = job.sums + 16 * (left + 1) * (part * source.targets + target)
                sums, errors = pointer(at, np.float64), pointer(at + 8 * (left + 1), np.float64)
                for j in range(left):
                    sums[j], errors[j] = _add_product(
                        sums[j], errors[j] + row[j] * error, row[j], weighted
                    )
                sums[left], errors[left] = _add_product(
                    sums[left], errors[left], residual, weighted
                )


def _merge(sums: Any, origin: Any, totals: Any) -> None:
    """Add the parts to `totals`, about `origin`. Both steps cancel, so they keep the errors too."""
    d = len(origin)
    for part in range(sums.shape[0]):
        for target in range(sums.shape[1]):
            values, errors = sums[part, target, 0], sums[part, target, 1]
            for j in range(d + 2):
                shift = origin[j] if j < d else 0.0
                total, error = totals[target, 0, j], totals[target, 1, j]
                error += errors[j] - shift * errors[d]
                total, error = _add_product(total, error, values[j], 1.0)
                totals[target, 0, j], totals[target, 1, j] = _add_product(
                    total, error, values[d], -shift
                )


_kernel = compile_cached(numba.cfunc, _accumulate, "void(int64, int64, int64)")
_merge_kernel = compile_cached(numba.njit, _merge, "void(f8[:, :, :, ::1], f8[::1], f8[:, :, ::1])")


def products(chunks: Any, model: Any, origin: Any) -> Any:
    """For each target, `Σ s·r·[x − origin, 1, r]` over all chunks, where `r = y − x·w − b`.

    The values lie above their errors, for `total`.
    """
    targets, _, left = model.shape
    totals = np.zeros((targets, 2, left + 1))
    for X, Y, weights, index in chunks:
        source = describe_rows(X, Y, weights, index)
        parts = min(torch.get_num_threads(), source.rows * model.size // _THREAD_WORK + 1)
        sums = np.zeros((parts, targets, 2, left + 1))
        rows = np.zeros((parts + 1, left + targets + 16))  # the first stays zero
        zeros, step = address_of(rows), rows.strides[0]
        job = _Job(address_of(model), zeros, address_of(sums), zeros + step, step, parts)
        words = np.array(source + job)
        parallel_for(parts, 1, _kernel.address, address_of(words))
        _merge_kernel(sums, origin, totals)
    return totals


def total(shares: list[Any]) -> Any:
    """The sum of several results of `products`, rounded once."""
    totals = shares[0]
    if len(shares) > 1:
        _merge_kernel(np.array(shares[1:]), np.zeros(totals.shape[2] - 2), totals)
    return totals[:, 0] + totals[:, 1]
