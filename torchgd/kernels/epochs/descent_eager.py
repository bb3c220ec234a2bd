"""Gradient-descent regression in plain torch, a step at a time, on any device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels.epochs.descent import (
    CLIP,
    DECAY,
    GAIN,
    SLOT,
    SUM,
    UNIT,
    VALUE,
    WEIGHT,
    Method,
    Rows,
    step_of,
)
from torchgd.kernels.rule import Factors

NUMPY = False
MOST_FUSED = 0
_BLOCK = 2**22  # elements


def place(array: Any, device: torch.device) -> Tensor:
    return torch.tensor(array, dtype=torch.float64, device=device)


def _blocks(rows: Rows, shift: Tensor, columns: int) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """`z`, the shifted targets, and the rows' weights."""
    step = _BLOCK // columns + 1
    for start in range(0, rows.size, step):
        part = slice(start, start + step)
        chosen = part if rows.order is None else rows.order[part]
        X = rows.X[chosen]
        z = shift[:columns].neg().repeat(len(X), 1)
        z[:, : X.shape[1]] += X
        weights = 1.0 if rows.weights is None else rows.weights[chosen][:, None]
        yield z, rows.Y[chosen] - shift[columns:], weights


def gradient(rows: Rows, shift: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, `Σ s·r·z` and `Σ s·r²`."""
    sums, squares = torch.zeros_like(weights), weights.new_zeros(len(weights))
    for z, y, s in _blocks(rows, shift, weights.shape[1]):
        residuals = z @ weights.T - y
        sums += (s * residuals).T @ z
        squares += (s * residuals * residuals).sum(0)
    return sums, squares


def extremes(rows: Rows, shift: Tensor, scales: Tensor) -> tuple[Tensor, float]:
    """Each column's largest `s·z²`, and the largest `s·z²·scales` of a row."""
    peaks, longest = torch.zeros_like(scales), scales.new_zeros(())
    for z, _, s in _blocks(rows, shift, len(scales)):
        squares = z.square_().mul_(s)
        peaks, longest = peaks.maximum(squares.amax(0)), longest.maximum((squares @ scales).max())
    return peaks, float(longest)


def run(
    method: Method, model: Tensor, shift: Tensor, rows: Rows, batch: int, schedule: Any, epochs: int
) -> Tensor:
    """Take one step from the model's SUM."""
    lr, rate, root, share = schedule[:, 0].tolist()
    value, state = step_of(method.rule)(
        model[VALUE],
        model[SUM] * share,
        model[SLOT : SLOT + 3],
        model[GAIN],
        model[DECAY],
        method.settings[0]._replace(lr=lr),
        Factors(model[CLIP], rate, root),
    )
    model[VALUE], model[WEIGHT], model[SUM] = value, value * model[UNIT], 0
    for slot, kept in enumerate(method.slots):
        if kept:
            model[SLOT + slot] = state[slot]
    return model[WEIGHT][None].clone()
