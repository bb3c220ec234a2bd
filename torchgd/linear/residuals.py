"""Sums over the residuals of a linear model, in plain float64."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchgd.linear.data import Data
from torchgd.linear.inputs import Floats, to_host

_SPARSE_BLOCK = 2**21  # residuals


def residual_products(
    data: Data, weights: Floats, origin: Floats, levels: Floats, with_y: bool = True
) -> Floats:
    """`Σ s·r·[x − origin, 1, r]` for each model, where `r = y − level − (x − origin)·w`.

    Without `y`, there may be any number of models.
    """
    if data.sparse:
        parts = data.split(_SPARSE_BLOCK // len(weights) + 1)
        return np.sum([_sparse_products(p, weights, origin, levels, with_y) for p in parts], 0)
    model = torch.tensor(np.c_[weights, levels * (not with_y)].T, device=data.device)
    if not with_y:
        data, levels = replace(data, Y=data.Y[:, :1]), np.zeros(1)
    sums: Any = 0
    for left, right in data.blocks(np.concatenate((origin, levels)), "refining"):
        residuals = torch.addmm(right, left, model, beta=with_y, alpha=-1)
        sums += torch.cat((residuals.T @ left, residuals.square().sum(0)[:, None]), dim=1)
    return sums.cpu().numpy()


def _sparse_products(
    data: Data, weights: Floats, origin: Floats, levels: Floats, with_y: bool
) -> Any:
    """Only the columns with an origin, which have few zeros, are made dense."""
    X, Y, s = data.arrays()
    shifted = origin.nonzero()[0]
    full = to_host(X[:, shifted]) - origin[shifted] if len(shifted) else np.empty((len(Y), 0))
    residuals = X @ np.where(origin, 0, -weights).T
    residuals += to_host(Y) - levels if with_y else -levels
    if len(shifted):
        residuals -= full @ weights[:, shifted].T
    weighted = residuals if s is None else residuals * s[:, None]
    products = (X.T @ weighted).T
    products[:, shifted] = weighted.T @ full
    return np.c_[products, weighted.sum(0), np.einsum("ij,ij->j", weighted, residuals)]
