"""Predictions and R² on data as users hold it, a block at a time."""

import numpy as np
import torch
from torch import Tensor

from torchgd.linear.data import Data
from torchgd.linear.inputs import Array, Floats, check_finite, to_tensor

_BLOCK = 2**22  # elements


def predict(X: Array, weight: Tensor, bias: Tensor | None, device: torch.device) -> Tensor:
    """`X·weightᵀ + bias` on `device`: in float64 if either is that wide, and else in float32."""
    dtype = torch.float64 if 8 in (X.dtype.itemsize, weight.dtype.itemsize) else torch.float32
    weight = weight.detach().to(device, dtype)
    bias = None if bias is None else bias.detach().to(device, dtype)
    step = _BLOCK // X.shape[1] + 1
    with torch.autocast(device.type, enabled=False):
        blocks = (
            to_tensor(X[start : start + step], device, dtype) for start in range(0, len(X), step)
        )
        predicted = torch.cat([torch.nn.functional.linear(block, weight, bias) for block in blocks])
    if not predicted.sum().isfinite():
        check_finite(X, "X")
    return predicted


def r_squared(data: Data, weights: Floats, biases: Floats) -> Tensor:
    """In float64. A constant target scores 1 if it is predicted exactly, and otherwise 0."""
    d = data.features
    with np.errstate(all="ignore"):
        shift = data.typical_row()
        model = np.concatenate(
            (weights, (biases + weights @ shift[:d] - shift[d:])[:, None]), axis=1
        )
    on_device = torch.from_numpy(model).to(data.device)
    errors, squares, sums, total = torch.zeros(
        4, data.targets, dtype=torch.float64, device=data.device
    )
    for left, right in data.blocks(shift):
        errors += (right - left @ on_device.T).square().sum(0)
        squares += right.square().sum(0)
        sums += left[:, d] @ right
        total += left[:, d].square().sum()
    if not errors.isfinite().all() and np.isfinite(weights).all():
        data.refuse(d + int(errors.isfinite().byte().argmin()))
    spread = squares - sums * sums / total
    return torch.where(spread > 0, 1 - errors / spread, (errors == 0).double())
