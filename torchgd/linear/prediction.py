"""Predictions and R² on data as users hold it, a block at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.linear.data import Data
from torchgd.linear.frames import Names
from torchgd.linear.inputs import Array, Floats, check_finite, is_sparse, to_host, to_tensor
from torchgd.linear.source import Source

_BLOCK = 2**22  # elements


def predict(
    X: Array, names: Names | None, weight: Tensor, bias: Tensor | None, device: torch.device
) -> Tensor:
    """`X·weightᵀ + bias` on `device`: in float64 if either is that wide, and else in float32."""
    dtype = torch.float64 if 8 in (X.dtype.itemsize, weight.dtype.itemsize) else torch.float32
    weight = weight.detach().to(device, dtype)
    bias = None if bias is None else bias.detach().to(device, dtype)
    if is_sparse(X):
        predicted = torch.from_numpy(X @ weight.cpu().numpy().T).to(device)
        predicted = predicted if bias is None else predicted.add_(bias)
    else:
        step = _BLOCK // X.shape[1] + 1
        with torch.autocast(device.type, enabled=False):
            blocks = (
                to_tensor(X[start : start + step], device, dtype)
                for start in range(0, len(X), step)
            )
            predicted = torch.cat([torch.nn.functional.linear(b, weight, bias) for b in blocks])
    if not predicted.sum().isfinite():
        check_finite(X, "X", 0, names)
    return predicted


def r_squared(source: Source, weights: Floats, biases: Floats) -> Floats:
    """Over all ranks, in float64. A constant target scores 1 if it is predicted exactly, else 0."""
    d = source.features
    level: Any = None
    sums = np.zeros((4, source.targets))
    with np.errstate(all="ignore"):
        for part in source.parts():
            shift = part.typical_row()
            shift[d:] = level = shift[d:] if level is None else level
            sums += _residual_sums(part, shift, weights, biases)
            if not np.isfinite(sums[0]).all() and np.isfinite(weights).all():
                part.refuse(d + int(np.isfinite(sums[0]).argmin()))
        shares = [each for each in source.ranks.gather((level, sums)) if each[0] is not None]
        errors, squares, totals, counts = np.stack([sums for _, sums in shares], axis=1)
        means = np.array([level for level, _ in shares]) - shares[0][0] + totals / counts
        between = counts * (means - (counts * means).sum(0) / counts.sum(0)) ** 2
        errors, spread = errors.sum(0), (squares - totals * totals / counts + between).sum(0)
        return np.where(spread > 0, 1 - errors / spread, errors == 0)


def _residual_sums(data: Data, shift: Floats, weights: Floats, biases: Floats) -> Floats:
    """`Σ s·r²`, and `Σ s·y²`, `Σ s·y` and `Σ s` for `y` less its shift."""
    d = data.features
    if data.sparse:
        X, Y, s = data.arrays()
        Y, s = to_host(Y), np.ones(len(Y)) if s is None else s
        residuals, Y = Y - biases - X @ weights.T, Y - shift[d:]
        return np.stack((s @ residuals**2, s @ Y**2, s @ Y, np.full(data.targets, s.sum())))
    model = np.concatenate((weights, (biases + weights @ shift[:d] - shift[d:])[:, None]), axis=1)
    on_device = torch.from_numpy(model).to(data.device)
    sums = torch.zeros(4, data.targets, dtype=torch.float64, device=data.device)
    for left, right in data.blocks(shift):
        sums[0] += (right - left @ on_device.T).square().sum(0)
        sums[1] += right.square().sum(0)
        sums[2] += left[:, d] @ right
        sums[3] += left[:, d].square().sum()
    return sums.cpu().numpy()
