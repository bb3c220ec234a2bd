"""Plain SGD on sparse rows, in a time that follows the non-zeros and not the columns.

Without a gradient, a step only decays a weight and shrinks it by the L1 threshold. Many such steps
add up to one, so a weight waits until a row needs it. That takes a rule without state, and columns
that are neither centred nor scaled.
"""

import functools
from typing import Any

import numba
import numpy as np
from numba import types

from torchgd.kernels.epochs.descent import (
    CLIP,
    DECAY,
    GAIN,
    LR,
    SHARE,
    VALUE,
    WEIGHT,
    Method,
    Rows,
    step_of,
)
from torchgd.kernels.host_rows import address_of
from torchgd.kernels.native import compile_cached, helper, pointer, prefetch, tuple_reader
from torchgd.kernels.porting import port, rebind
from torchgd.kernels.rule import Factors, Rule
from torchgd.kernels.step import cpu

# A weight's record: its value, its batch's sum, and the two running totals as of that value.
_VALUE, _SUM, _KEPT, _SHRUNK = range(4)
_AHEAD = 4  # rows
_FAR = 1e9  # a decay by this factor, either way, brings all weights up to date

# Bound for each rule by `_compile`.
take_step: Any = None
read_settings: Any = None
lr_position: Any = None


def _move(value: float, mean: float, lr: float, terms: Any, settings: int) -> float:
    """One step of the rule, for a weight whose gain, decay and clip are `terms`."""
    pointer(settings, np.float64)[lr_position] = lr
    gain, decay, clip = terms
    h, factors = read_settings(settings), Factors(clip, 1.0, 1.0)
    return take_step(value, mean, (0.0, 0.0, 0.0), gain, decay, h, factors)[0]


def _catch_up(record: Any, kept: float, shrunk: float, terms: Any, settings: int) -> float:
    decayed, rates = record[_VALUE] * (kept / record[_KEPT]), abs(kept) * (shrunk - record[_SHRUNK])
    record[_VALUE] = _move(decayed, 0.0, rates, (0.0, 0.0, terms[2]), settings)
    record[_KEPT], record[_SHRUNK] = kept, shrunk
    return record[_VALUE]


@helper
def _span(starts: Any, row: int) -> Any:
    """A row's positions, unsigned so that indexing needs no test for a negative one."""
    return range(np.uint64(starts[row]), np.uint64(starts[row + 1]))


@helper
def _record(records: Any, column: int) -> Any:
    return pointer(np.int64(records.ctypes.data) + 32 * column, np.float64)


@helper
def _prefetch_part(array: Any, start: int, stop: int) -> None:
    address = np.int64(array.ctypes.data)
    for line in range(address + start * array.itemsize & -64, address + stop * array.itemsize, 64):
        prefetch(line)


def _run(
    starts: Any,
    columns: Any,
    values: Any,
    y: Any,
    weights: Any,
    order: Any,
    batch: int,
    schedule: Any,
    records: Any,
    terms: Any,
    bias: float,
    bias_terms: Any,
    settings: int,
) -> float:
    """Improve one target's `records`, and return its bias.

    `kept` is the share of a weight that decay has left. `shrunk` sums the rates, each over `kept`.
    """
    kept, shrunk, steps = 1.0, 0.0, schedule.shape[1]
    for step in range(steps):
        first, last = step * batch, min((step + 1) * batch, len(order))
        lr, share, drift = schedule[LR, step], schedule[SHARE, step], 0.0
        for row in order[first + _AHEAD : last + _AHEAD]:
            _prefetch_part(columns, starts[row], starts[row + 1])
            _prefetch_part(values, starts[row], starts[row + 1])
            _prefetch_part(y, row, row + 1)
        for row in order[first + 2 * _AHEAD : last + 2 * _AHEAD]:
            _prefetch_part(starts, row, row + 2)
        for row in order[first:last]:
            residual = bias - y[row]
            for i in _span(starts, row):
                residual += values[i] * _catch_up(
                    _record(records, columns[i]), kept, shrunk, terms, settings
                )
            pull = residual * weights[row] if len(weights) else residual
            for i in _span(starts, row):
                _record(records, columns[i])[_SUM] += pull * values[i]
            drift += pull

        bias = _move(bias, drift * share, lr, bias_terms, settings)
        kept *= (1 - lr * terms[1] * terms[2]) or 1e-200
        shrunk += lr / abs(kept)
        for row in order[first:last]:
            for i in _span(starts, row):
                record = _record(records, columns[i])
                if record[_SHRUNK] != shrunk:  # no earlier row of the batch has this column
                    record[_VALUE] = _move(
                        record[_VALUE], record[_SUM] * share, lr, terms, settings
                    )
                    record[_SUM], record[_KEPT], record[_SHRUNK] = 0.0, kept, shrunk

        if step + 1 == steps or not 1 / _FAR < abs(kept) < _FAR:
            for column in range(len(records)):
                record = _record(records, column)
                _catch_up(record, kept, shrunk, terms, settings)
                record[_KEPT], record[_SHRUNK] = 1.0, 0.0
            kept, shrunk = 1.0, 0.0
    return bias


@functools.cache
def _compile(rule: Rule, *types_of_rows: Any) -> Any:
    names = {
        "take_step": step_of(rule),
        "read_settings": tuple_reader(rule.settings, types.float64),
        "lr_position": rule.settings._fields.index("lr"),
    }
    move = port(rebind(_move, names), helper, cpu.PRIMITIVES)
    names = {"_move": move, "_catch_up": helper(rebind(_catch_up, {"_move": move}))}
    vectors = ", ".join(f"Array({dtype}, 1, 'C', readonly=True)" for dtype in types_of_rows)
    signature = (
        f"f8({vectors}, i8, f8[:, ::1], f8[:, ::1], UniTuple(f8, 3), f8, UniTuple(f8, 3), i8)"
    )
    variant = rule.settings._fields, signature
    return compile_cached(
        numba.njit, _run, signature, names=names, sources=[rule.update], variant=variant, nogil=True
    )


def run(
    method: Method, model: Any, shift: Any, rows: Rows, batch: int, schedule: Any, epochs: int
) -> Any:
    """As the other back ends do, for at most one epoch."""
    X, d, settings = rows.X, rows.X.shape[1], np.array(method.settings[1])
    weights = np.empty(0) if rows.weights is None else rows.weights
    order = np.arange(rows.size) if rows.order is None else rows.order
    for t, fields in enumerate(model.swapaxes(0, 1)):
        arrays = X.indptr, X.indices, X.data, np.ascontiguousarray(rows.Y[:, t]), weights, order
        records = np.zeros((d, 4))
        records[:, _VALUE], records[:, _KEPT] = fields[VALUE, :d], 1
        terms, bias_terms = (tuple(fields[[GAIN, DECAY, CLIP], j]) for j in (0, d))
        bias = _compile(method.rule, *(array.dtype.name for array in arrays))(
            *arrays,
            batch,
            schedule,
            records,
            terms,
            fields[VALUE, d],
            bias_terms,
            address_of(settings),
        )
        fields[[VALUE, WEIGHT], : d + 1] = np.append(records[:, _VALUE], bias)
    return model[WEIGHT][None].copy()
