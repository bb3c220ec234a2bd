"""The gradient of the squared error over some rows, dense or sparse, on the CPU."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from torchgd.kernels.epochs import lanes
from torchgd.kernels.epochs.descent import LANES, Rows, width
from torchgd.kernels.host_rows import (
    SOURCE_BYTES,
    Source,
    address_of,
    aligned_zeros,
    describe_rows,
    read_number,
    read_source,
    read_values,
    row_at,
    row_weight,
)
from torchgd.kernels.native import Pointer, compile_cached, helper, pointer, prefetch, tuple_reader
from torchgd.kernels.threads import parallel_for

_BYTES = 8 * LANES
_LINE = 64  # bytes of cache
_LINES_AHEAD = 96
_GROUP = 4  # rows
_PART_WORK = 2**16  # elements that make a thread worth waking
_MOST_PARTS = 64  # sums are taken in fixed parts, so the thread count does not change them
_MOST_PARTIALS = 2**21  # elements


class _Job(NamedTuple):
    """It follows a `Source`."""

    shift: int  # float64: `width` for the row, then one for each target
    weights: int  # float64 (targets, width)
    width: int  # in bytes
    ahead: int  # rows to prefetch
    row_starts: int  # of a CSR matrix, whose values are the source's `x`; 0 if it is dense
    columns: int
    index_size: int
    # For a pass in parts, each with an area for its sums and its `spare`.
    areas: int
    area_size: int  # in bytes
    parts: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


@helper
def _integer(address: int, itemsize: int, i: int) -> int:
    return pointer(address, np.int64)[i] if itemsize == 8 else pointer(address, np.int32)[i]


@helper
def _numbers(job: _Job, spare: int) -> Pointer:
    return pointer(spare + _GROUP * job.width, np.float64)


@helper
def _pull(source: Source, job: _Job, position: int, t: int, predicted: float, spare: int) -> float:
    """A row's `s·r` for one target. Its `s·r²` is added to the numbers of `spare`."""
    row = row_at(source, position)
    at = source.y + row * source.y_row_stride + t * source.y_column_stride
    target = read_number(at, source.y_itemsize) - pointer(job.shift + job.width, np.float64)[t]
    pull = row_weight(source, row) * (predicted - target)
    _numbers(job, spare)[t] += pull * (predicted - target)
    return pull


@helper
def _stage_row(source: Source, job: _Job, position: int, out: int) -> int:
    """Write a dense row's `z` at `out`, and start to fetch a later one. Returns its number."""
    d, step = source.features, source.x_column_stride
    if position + job.ahead < source.rows:
        later = row_at(source, position + job.ahead)
        at = source.x + later * source.x_row_stride
        if step == source.x_itemsize:  # a masked load waits even for the lines that it skips
            end = at + min(job.width * step >> 3, _LINES_AHEAD * _LINE)
            for line in range(at & -_LINE, end, _LINE):
                prefetch(line)
        elif source.order:
            for j in range(d):
                prefetch(at + j * step)
        prefetch(source.y + later * source.y_row_stride)
        if source.weights:
            prefetch(source.weights + 8 * later)

    row = row_at(source, position)
    at, last = source.x + row * source.x_row_stride, job.width - _BYTES
    if step == source.x_itemsize == 8:
        for j in range(0, last, _BYTES):
            lanes.store(out + j, lanes.load(at + j) - lanes.load(job.shift + j))
        tail = lanes.load_first(at + last, np.float64, d % LANES)
        lanes.store(out + last, tail - lanes.load(job.shift + last))
    elif step == source.x_itemsize:
        for j in range(0, last, _BYTES):
            values = lanes.load_first(at + (j >> 1), np.float32, LANES)
            lanes.store(out + j, values - lanes.load(job.shift + j))
        tail = lanes.load_first(at + (last >> 1), np.float32, d % LANES)
        lanes.store(out + last, tail - lanes.load(job.shift + last))
    else:
        lanes.store(out + last, -lanes.load(job.shift + last))
        shift = pointer(job.shift, np.float64)
        read_values(at, step, source.x_itemsize, d, shift, pointer(out, np.float64))
    return row


@helper
def _dot(a: int, b: int, size: int) -> float:
    products = lanes.zeros()
    for j in range(0, size, _BYTES):
        products += lanes.load(a + j) * lanes.load(b + j)
    return lanes.total(products)


@helper
def _add_multiple(out: int, factor: float, values: int, size: int) -> None:
    for j in range(0, size, _BYTES):
        lanes.store(out + j, lanes.load(out + j) + factor * lanes.load(values + j))


@helper
def _add_four(source: Source, job: _Job, first: int, sums: int, spare: int) -> None:
    """Four rows share each load of the weights and the sums."""
    size = job.width
    a, b, c, d = spare, spare + size, spare + 2 * size, spare + 3 * size
    for i in range(_GROUP):
        _stage_row(source, job, first + i, spare + i * size)
    for t in range(source.targets):
        weights, out = job.weights + t * size, sums + t * size
        dot_a = dot_b = dot_c = dot_d = lanes.zeros()
        for j in range(0, size, _BYTES):
            w = lanes.load(weights + j)
            dot_a, dot_b = dot_a + w * lanes.load(a + j), dot_b + w * lanes.load(b + j)
            dot_c, dot_d = dot_c + w * lanes.load(c + j), dot_d + w * lanes.load(d + j)
        pull_a = _pull(source, job, first, t, lanes.total(dot_a), spare)
        pull_b = _pull(source, job, first + 1, t, lanes.total(dot_b), spare)
        pull_c = _pull(source, job, first + 2, t, lanes.total(dot_c), spare)
        pull_d = _pull(source, job, first + 3, t, lanes.total(dot_d), spare)
        for j in range(0, size, _BYTES):
            total = lanes.load(out + j) + pull_a * lanes.load(a + j) + pull_b * lanes.load(b + j)
            lanes.store(out + j, total + pull_c * lanes.load(c + j) + pull_d * lanes.load(d + j))


def _add_dense(first: int, last: int, address: int, sums: int, spare: int) -> None:
    """For each target, add `s·r·z` to `sums`, and `s·r²` to the numbers of `spare`."""
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    rest = last - (last - first) % _GROUP
    for position in range(first, rest, _GROUP):
        _add_four(source, job, position, sums, spare)
    for position in range(rest, last):
        _stage_row(source, job, position, spare)
        for t in range(source.targets):
            predicted = _dot(spare, job.weights + t * job.width, job.width)
            pull = _pull(source, job, position, t, predicted, spare)
            _add_multiple(sums + t * job.width, pull, spare, job.width)


def _add_sparse(first: int, last: int, address: int, sums: int, spare: int) -> None:
    """Likewise. The shift, which would fill the rows, is applied once for all of them."""
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    size, index_size = source.x_itemsize, job.index_size
    for t in range(source.targets):
        weights = pointer(job.weights + t * job.width, np.float64)
        out = pointer(sums + t * job.width, np.float64)
        offset, drift = _dot(job.shift, job.weights + t * job.width, job.width), 0.0
        for position in range(first, last):
            row = row_at(source, position)
            begin = _integer(job.row_starts, index_size, row)
            end = _integer(job.row_starts, index_size, row + 1)
            predicted = -offset
            for i in range(begin, end):
                value = read_number(source.x + i * size, size)
                predicted += value * weights[_integer(job.columns, index_size, i)]
            pull = _pull(source, job, position, t, predicted, spare)
            for i in range(begin, end):
                value = read_number(source.x + i * size, size)
                out[_integer(job.columns, index_size, i)] += pull * value
            drift += pull
        _add_multiple(sums + t * job.width, -drift, job.shift, job.width)


def _note_extremes(first: int, last: int, address: int, peaks: int, spare: int) -> None:
    """Keep each column's largest `s·z²` in `peaks`, and at `spare` the largest `s·z²·weights`."""
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    longest = _numbers(job, spare)
    for position in range(first, last):
        weight = row_weight(source, _stage_row(source, job, position, spare))
        length = lanes.zeros()
        for j in range(0, job.width, _BYTES):
            squares = weight * lanes.load(spare + j) * lanes.load(spare + j)
            lanes.store(peaks + j, lanes.maximum(lanes.load(peaks + j), squares))
            length += squares * lanes.load(job.weights + j)
        longest[0] = max(longest[0], lanes.total(length))


visit_rows: Any = None  # bound by `_in_parts`


def _visit_parts(first_part: int, last_part: int, address: int) -> None:
    source, job = read_source(address), _read_job(address + SOURCE_BYTES)
    for part in range(first_part, last_part):
        area = job.areas + part * job.area_size
        first, last = source.rows * part // job.parts, source.rows * (part + 1) // job.parts
        visit_rows(first, last, address, area, area + source.targets * job.width)


@functools.cache
def _compiled(function: Any) -> Any:
    signature = "void(int64, int64, int64, int64, int64)"
    return compile_cached(numba.njit, function, signature, no_cfunc_wrapper=True)


@functools.cache
def _in_parts(function: Any) -> Any:
    names, signature = {"visit_rows": _compiled(function)}, "void(int64, int64, int64)"
    return compile_cached(
        numba.cfunc, _visit_parts, signature, names=names, variant=function.__name__
    )


def adder(sparse: bool) -> Any:
    """The compiled function that adds some rows' gradient."""
    return _compiled(_add_sparse if sparse else _add_dense)


def is_sparse(rows: Rows) -> bool:
    return not isinstance(rows.X, np.ndarray)


def describe(rows: Rows, shift: Any, weights: Any, areas: Any = None) -> tuple[int, ...]:
    """The words that the functions above read at their `address`."""
    X, d = rows.X, rows.X.shape[1]
    if is_sparse(rows):
        source = describe_rows(X.data[:, None], rows.Y, rows.weights, rows.order)
        source = source._replace(features=d, rows=rows.size)
        ahead, csr = 0, (address_of(X.indptr), address_of(X.indices), X.indices.itemsize)
    else:
        source = describe_rows(X, rows.Y, rows.weights, rows.order)
        lines = d * X.itemsize // _LINE + 3 if X.strides[1] == X.itemsize else d
        ahead, csr = _LINES_AHEAD // lines + 1, (0, 0, 0)
    split = (0, 0, 0) if areas is None else (address_of(areas), areas.strides[0], len(areas))
    return source + _Job(address_of(shift), address_of(weights), 8 * width(d), ahead, *csr, *split)


def spare_size(targets: int, columns: int) -> int:
    """The float64s at a function's `spare`: room for some rows, then a number for each target."""
    return _GROUP * columns + width(targets)


def _pass(function: Any, rows: Rows, shift: Any, weights: Any) -> tuple[Any, Any]:
    """Each part's `(targets, width)` sums and `(targets,)` numbers."""
    targets, columns = rows.Y.shape[1], weights.shape[-1]
    size = targets * columns + spare_size(targets, columns)
    work = rows.size * targets * (rows.X.size // rows.X.shape[0] + LANES)
    parts = min(work // max(_PART_WORK, 64 * size), _MOST_PARTIALS // size, _MOST_PARTS - 1) + 1
    areas = aligned_zeros(parts, size)
    words = np.array(describe(rows, shift, weights, areas))
    parallel_for(parts, 1, _in_parts(function).address, address_of(words))
    numbers = areas[:, (targets + _GROUP) * columns :][:, :targets]
    return areas[:, : targets * columns].reshape(parts, targets, columns), numbers


def gradient(rows: Rows, shift: Any, weights: Any) -> tuple[Any, Any]:
    """For each target, `Σ s·r·z` and `Σ s·r²`."""
    sums, squares = _pass(_add_sparse if is_sparse(rows) else _add_dense, rows, shift, weights)
    return sums.sum(0), squares.sum(0)


def extremes(rows: Rows, shift: Any, scales: Any) -> tuple[Any, float]:
    """Each column's largest `s·z²`, and the largest `s·z²·scales` of a row."""
    if is_sparse(rows):
        return _sparse_extremes(rows, shift[: len(scales)], scales)
    peaks, longest = _pass(_note_extremes, rows, shift, scales)
    return peaks[:, 0].max(0), longest[:, 0].max()


def _sparse_extremes(rows: Rows, shift: Any, scales: Any) -> tuple[Any, float]:
    chosen = slice(None) if rows.order is None else rows.order
    X = rows.X[chosen].astype(np.float64)
    weights = np.ones(rows.size) if rows.weights is None else rows.weights[chosen]
    X.data = np.square(X.data - shift[X.indices])
    peaks = np.square(shift) * weights.mean()  # of the zeros, at an ordinary weight
    np.maximum.at(peaks, X.indices, X.data * weights.repeat(np.diff(X.indptr)))
    X.data -= np.square(shift)[X.indices]
    return peaks, (weights * (X @ scales[: X.shape[1]] + np.square(shift) @ scales)).max()
