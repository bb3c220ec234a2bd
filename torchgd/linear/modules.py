"""Linear models as `nn.Module`s."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.optim.options import check_number


class LinearRegression(nn.Module):
    """The model `X·wᵀ + b`, with the objective

        Σ sᵢ (yᵢ − xᵢ·w − b)² / (2 Σ sᵢ)  +  l1·‖w‖₁  +  (l2/2)·‖w‖²

    summed over targets, where `s` are optional sample weights. The bias is never penalised.
    `weight` and `bias` are shaped as `nn.Linear`'s and start at zero.

    Args:
        in_features: the number of columns of `X`. If None, it comes from `load_state_dict`.
        out_features: the number of targets. If None, it is 1 where `in_features` is given, and
            otherwise comes from `load_state_dict`.

    >>> model = LinearRegression(2, l2=0.1)
    >>> model.loss(torch.eye(2), torch.tensor([2.0, 4.0])).item()
    5.0
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if size is not None and not (hasattr(size, "__index__") and size > 0):
                raise ValueError(f"{name} must be a positive integer or None, got {size!r}")
        check_number("l1", l1)
        check_number("l2", l2)
        self.l1, self.l2 = l1, l2
        self._given_shape = (out_features or (1 if in_features else None), in_features)
        self.weight = nn.Parameter(torch.zeros(out_features or 1, in_features or 0))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features or 1)) if bias else None
        )

    @property
    def in_features(self) -> int | None:
        return self.weight.shape[1] or None

    @property
    def out_features(self) -> int | None:
        return self.weight.shape[0] if self.in_features else self._given_shape[0]

    def forward(self, X: Tensor) -> Tensor:
        """Predictions of shape `(..., out_features)`, as `nn.Linear` gives."""
        columns = self.weight.shape[1]
        if not columns:
            raise RuntimeError("the model has no size yet: pass in_features, or load a state_dict")
        X = self._as_tensor(X)
        if X.dim() == 0 or X.shape[-1] != columns:
            raise ValueError(f"X must have {columns} columns, got shape {tuple(X.shape)}")
        if X.dtype == self.weight.dtype:
            return nn.functional.linear(X, self.weight, self.bias)
        dtype = torch.promote_types(X.dtype, self.weight.dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        return nn.functional.linear(X.to(dtype), self.weight.to(dtype), bias)

    def penalty(self) -> Tensor:
        """`l1·‖w‖₁ + (l2/2)·‖w‖²`."""
        total = self.weight.new_zeros(())
        if self.l1:
            total = total + self.l1 * self.weight.abs().sum()
        if self.l2:
            total = total + self.l2 / 2 * self.weight.square().sum()
        return total

    def loss(self, X: Tensor, y: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """The objective, with the penalty. For one target, `y` may be `(n,)` or `(n, 1)`."""
        predicted: Tensor = self(X)
        y = self._as_tensor(y)
        rows, targets = predicted.shape[:-1], predicted.shape[-1]
        if targets == 1 and y.shape == rows:
            y = y.unsqueeze(-1)
        if y.shape != predicted.shape:
            raise ValueError(
                f"y must have shape {tuple(predicted.shape)} to match X, got {tuple(y.shape)}"
            )
        if not rows.numel():
            raise ValueError("X has no rows")
        dtype = torch.promote_types(torch.promote_types(predicted.dtype, y.dtype), torch.float32)
        predicted, y = predicted.to(dtype), y.to(dtype)
        if sample_weight is None:
            error = nn.functional.mse_loss(predicted, y) * (targets / 2)
        else:
            shares = self._shares(sample_weight, rows, dtype)
            error = (shares * (predicted - y).square().sum(-1)).sum() / 2
        return error + self.penalty() if self.l1 or self.l2 else error

    def _shares(self, sample_weight: Any, rows: torch.Size, dtype: torch.dtype) -> Tensor:
        weights = self._as_tensor(sample_weight).to(dtype)
        if weights.shape != rows:
            raise ValueError(
                f"sample_weight must have shape {tuple(rows)}, got {tuple(weights.shape)}"
            )
        total = weights.sum()
        if not ((weights.min() >= 0) & (total > 0) & total.isfinite()):
            raise ValueError("sample_weight must be finite, not negative, and not all zero")
        return weights / total

    def _as_tensor(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values
        # The copy takes care of read-only arrays and negative strides.
        return torch.from_numpy(np.array(values)).to(self.weight.device)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"l1={self.l1}, l2={self.l2}, bias={self.bias is not None}"
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the saved dtype and the sizes that were left open, keeping the same parameters."""
        saved = state_dict.get(prefix + "weight")
        if (
            isinstance(saved, Tensor)
            and saved.dim() == 2
            and saved.is_floating_point()
            and all(
                given in (None, size)
                for given, size in zip(self._given_shape, saved.shape, strict=True)
            )
        ):
            for param, shape in ((self.weight, saved.shape), (self.bias, saved.shape[:1])):
                if param is not None and (param.shape, param.dtype) != (shape, saved.dtype):
                    param.data, param.grad = param.new_zeros(shape, dtype=saved.dtype), None
        super()._load_from_state_dict(state_dict, prefix, *args)


class Ridge(LinearRegression):
    """`LinearRegression` with a required L2 penalty. scikit-learn's `alpha` is `l2·n`."""

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        *,
        l2: float,
        bias: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, l2=l2, bias=bias)


class Lasso(LinearRegression):
    """`LinearRegression` with a required L1 penalty. scikit-learn's `alpha` is `l1`.

    The gradient of this penalty leaves small weights hovering around zero. For exact zeros, train
    a plain `LinearRegression` and give `l1` to the optimizer's group that holds its weight.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        *,
        l1: float,
        bias: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, l1=l1, bias=bias)
