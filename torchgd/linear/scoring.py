"""R², in float64."""

import numpy as np
import torch
from torch import Tensor

from torchgd.linear.data import Data
from torchgd.linear.inputs import Floats


def r_squared(data: Data, weights: Floats, biases: Floats) -> Tensor:
    """For each target. A constant one scores 1 if it is predicted exactly, and otherwise 0."""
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
