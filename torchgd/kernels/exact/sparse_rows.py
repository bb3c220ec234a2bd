"""Sums over the rows of a CSR matrix, in time that follows its non-zeros."""

import functools
from typing import Any

import numba
import numpy as np
from numba import types

from torchgd.kernels.native import compile_cached

_NO_WEIGHTS, _NO_INDEX = np.empty(0), np.empty(0, np.int64)


def _moments(
    starts: Any, columns: Any, values: Any, weights: Any, index: Any, shift: Any, out: Any
) -> None:
    for position in range(len(index) or len(starts) - 1):
        row = index[position] if len(index) else position
        weight = weights[row] if len(weights) else 1.0
        for entry in range(starts[row], starts[row + 1]):
            j = columns[entry]
            value = values[entry] - shift[j]
            out[j, 0] += 1.0
            out[j, 1] += weight
            out[j, 2] += weight * value
            out[j, 3] += weight * value * value


def _products(
    starts: Any,
    columns: Any,
    values: Any,
    weights: Any,
    index: Any,
    shift: Any,
    places: Any,
    extras: Any,
    row_places: Any,
    row_values: Any,
    out: Any,
) -> None:
    d, shifted = len(places), len(shift)
    unshifted, tail = d - shifted, shifted + extras.shape[1]
    dense = row_values[d:]
    for position in range(len(index) or len(starts) - 1):
        row = index[position] if len(index) else position
        weight = weights[row] if len(weights) else 1.0
        for j in range(tail):
            dense[j] = -shift[j] if j < shifted else extras[position, j - shifted]
        count = 0
        for entry in range(starts[row], starts[row + 1]):
            place = places[columns[entry]]
            if place < unshifted:
                row_places[count], row_values[count] = place, values[entry]
                count += 1
            else:
                dense[place - unshifted] += values[entry]
        for a in range(count):
            line, weighted = out[row_places[a]], weight * row_values[a]
            for b in range(a, count):
                line[row_places[b]] += weighted * row_values[b]
            for j in range(tail):
                line[unshifted + j] += weighted * dense[j]
        for a in range(shifted + 1):
            line, weighted = out[unshifted + a], weight * dense[a]
            for j in range(a, tail):
                line[unshifted + j] += weighted * dense[j]


@functools.cache
def _compiled(function: Any, signature: tuple[Any, ...]) -> Any:
    return compile_cached(numba.njit, function, types.void(*signature), nogil=True)


def _run(function: Any, X: Any, weights: Any, index: Any, *rest: Any) -> None:
    """The user's arrays may be read-only, and have either width of index and value."""
    given: tuple[Any, ...] = (*(a.view(f"u{a.itemsize}") for a in (X.indptr, X.indices)), X.data)
    given += (_NO_WEIGHTS if weights is None else weights, _NO_INDEX if index is None else index)
    arrays = [np.require(array, requirements=["C", "A"]) for array in given]
    signature = [numba.typeof(array).copy(readonly=True) for array in arrays]
    _compiled(function, (*signature, *map(numba.typeof, rest)))(*arrays, *rest)


def moments(X: Any, weights: Any, index: Any, shift: Any) -> Any:
    """For each column, over its stored entries: their number, `Σ s`, `Σ s·z` and `Σ s·z²`.

    `z` is the entry less `shift`.
    """
    out = np.zeros((X.shape[1], 4))
    _run(_moments, X, weights, index, shift, out)
    return out.T


def products(X: Any, Y: Any, weights: Any, index: Any, shift: Any) -> Any:
    """For rows `z = [x − shift, 1, y]`: `Σ s·z[:d+1]ᵀz`. `Y` has only the rows in use.

    A column with a shift costs as much as a full one.
    """
    d = len(shift)
    order = np.argsort(shift != 0, kind="stable")  # the shifted ones join the dense tail
    places = np.argsort(order)
    extras = np.concatenate(
        (np.ones((len(Y), 1)), Y), axis=1, out=np.empty((len(Y), Y.shape[1] + 1))
    )
    width = d + extras.shape[1]
    out, scratch = np.zeros((d + 1, width)), (np.empty(d, np.uint64), np.empty(d + width))
    _run(_products, X, weights, index, shift[shift != 0], places, extras, *scratch, out)
    out[:, : d + 1] += np.triu(out[:, : d + 1], 1).T
    if shift.any():
        out = out[np.append(places, d)][:, np.concatenate((places, np.arange(d, width)))]
    return out
