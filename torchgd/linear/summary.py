"""Reduces tall data to a small, mergeable summary of its centred rows, in one float64 pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchgd.kernels.loading import has_triton, load, wants_kernels
from torchgd.linear.data import CPU, Data
from torchgd.linear.inputs import Floats

_HOST_PRODUCTS = 2**35  # in one kernel call, so that Ctrl-C and the progress bar get their turn
_FAR = 100  # a shift whose squared distance from the mean is this many variances costs two digits
_TINY = 1e-280  # smaller sums of squares have lost digits to underflow


class Summary(NamedTuple):
    """Weighted sums over some rows `z = [x, y]`, about their mean."""

    weight: float
    origin: Floats  # (d + k,)
    offset: Floats  # the mean less the origin; kept apart, since their sum would round
    products: Floats  # (d, d + k): of each column of x with each of z
    squares: Floats  # (d + k,)

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset


def summarize(data: Data) -> Summary:
    """The summary of `data`. A constant column's sums are exactly zero. Raises on NaN and inf."""
    summary = _summarize_about(data.typical_row(), data)
    if (summary.weight * summary.offset**2 > _FAR * summary.squares).any():
        summary = _summarize_about(summary.mean, data)
    return summary


def _summarize_about(origin: Floats, data: Data) -> Summary:
    d = data.features
    upper, sums, target_squares, weight = _raw_sums(data, origin)
    squares = np.concatenate((upper.diagonal(), target_squares))
    check_range(data, squares, sums, upper[:, d:])
    offset = sums / weight
    products = upper - sums[:d, None] * offset
    lower = np.arange(d) < np.arange(d)[:, None]
    np.copyto(products[:, :d], products[:, :d].T, where=lower)
    return Summary(weight, origin, offset, products, np.maximum(squares - sums * offset, 0))


def check_range(data: Data, squares: Floats, sums: Floats, cross: Floats) -> None:
    """Raise if a column's sum of squares is not finite, or is tiny although the column varies."""
    if not (squares.min() > _TINY and squares.max() < np.inf):
        varies = (squares > 0) | (sums != 0)
        varies[: data.features] |= cross.any(axis=1)
        lost = ~np.isfinite(squares) | (squares <= _TINY) & varies
        if lost.any():
            data.refuse(int(lost.argmax()))


def _raw_sums(data: Data, shift: Floats) -> tuple[Floats, Floats, Floats, float]:
    """For `z = [x, y] − shift`: the upper part of `Σ s·xᵀz`, then `Σ s·z`, `Σ s·y²` and `Σ s`."""
    d, device = data.features, data.device
    if not wants_kernels():
        return _unpack(*_by_blocks(data, shift))
    if device == CPU:
        total: Any = None
        for part in data.split(_HOST_PRODUCTS // (d * (d + data.targets) + 500) + 64, "reading"):
            for chunk in part.native_chunks():
                sums = load("gram_cpu").products(*chunk, shift)
                total = sums if total is None else (total[0] + sums[0], total[1] + sums[1])
        return _unpack(*total)
    if not (has_triton() and data.X.dtype in (torch.float32, torch.float64)):
        return _unpack(*_by_blocks(data, shift))
    return triton_sums(data, shift)


def triton_sums(data: Data, shift: Floats) -> tuple[Floats, Floats, Floats, float]:
    d, weights, index = data.features, data.weights, data.index
    extras = (
        None if a is None else torch.tensor(a, device=data.device) for a in (weights, index, shift)
    )
    Y = data.Y if data.Y.dtype == torch.float32 else data.Y.double()
    sums = load("gram_cuda").products(data.X, Y, *extras).cpu().numpy()
    used = data.used_weights()
    weight = data.rows if used is None else used.sum()
    return sums[:d], sums[d], sums[d + 1, d:], float(weight)


def _by_blocks(data: Data, shift: Floats) -> tuple[Floats, Floats]:
    products: Any = 0
    squares: Any = 0
    for left, right in data.blocks(shift, "reading"):
        products += torch.cat((left.T @ left, left.T @ right), dim=1)
        squares += right.square().sum(0)
    return products.cpu().numpy(), squares.cpu().numpy()


def _unpack(upper: Floats, target_squares: Floats) -> tuple[Floats, Floats, Floats, float]:
    """The sums, from the products of `[x, 1]` with `[x, 1, y]`."""
    d = len(upper) - 1
    products = np.concatenate((upper[:d, :d], upper[:d, d + 1 :]), axis=1)
    sums = np.concatenate((upper[:d, d], upper[d, d + 1 :]))
    return products, sums, target_squares, float(upper[d, d])


def merge(parts: Sequence[Summary]) -> Summary:
    """The summary of all the parts' rows together."""
    origin, d = parts[0].origin, len(parts[0].products)
    weights = np.array([part.weight for part in parts])
    means = np.array([part.origin - origin + part.offset for part in parts])
    offset = weights @ means / weights.sum()
    spread = np.sqrt(weights)[:, None] * (means - offset)
    products, squares = spread[:, :d].T @ spread, np.square(spread).sum(0)
    for part in parts:
        products += part.products
        squares += part.squares
    return Summary(float(weights.sum()), origin, offset, products, squares)


def triangular_factor(data: Data, mean: Floats | None) -> tuple[Floats, Floats]:
    """`R` and `Qᵀy` from a blocked QR of the rows, centred if there is a `mean`.

    It is several times slower than `summarize`, but does not square the condition number.
    """
    d = data.features
    # A leading column of ones takes up what the mean's rounding leaves.
    columns = list(range(d)) if mean is None else [d, *range(d)]
    shift = np.zeros(d + data.targets) if mean is None else mean
    empty = torch.zeros(
        len(columns), len(columns) + data.targets, dtype=torch.float64, device=data.device
    )
    factor, rotated = empty[:, : len(columns)], empty[:, len(columns) :]
    for left, right in data.blocks(shift, "factorising"):
        reflectors, tau = torch.geqrf(torch.cat((left[:, columns], factor)))
        rotated = torch.ormqr(reflectors, tau, torch.cat((right, rotated)), transpose=True)
        factor, rotated = reflectors[: len(columns)].triu(), rotated[: len(columns)]
    return factor[-d:, -d:].cpu().numpy(), rotated[-d:].cpu().numpy()
