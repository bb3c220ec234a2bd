"""`lstsq` and `regularization_path`."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.linear import closed_form, dense, lasso, paths
from torchgd.linear.data import Data
from torchgd.linear.exact import shortfall
from torchgd.linear.inputs import Floats, as_array, to_host
from torchgd.linear.problem import Problem, is_wide, reduce_rows
from torchgd.linear.report import ConvergenceWarning
from torchgd.optim.options import Range, check_number


class LeastSquares:
    """What `lstsq` returns. Where `y` is a vector, the dimension of the targets is left out.

    Attributes:
        coef: `(features, targets)`.
        bias: `(targets,)`; zeros if none was fitted.
        rank: of the columns, centred if there is a bias. Under `l2`, of the penalised system.
        rss: `(targets,)`, the weighted sum of squared residuals.
    """

    def __init__(self, problem: Problem, solution: closed_form.Solution, l2: float) -> None:
        data, weight = problem.data, problem.reduced.weight
        self._flat, self._solution, self._l2 = data.flat, solution, l2
        self._mean = problem.mean[: data.features] if problem.bias else None
        self.coef = data.result(self._shaped(solution.weights.T))
        self.bias = data.result(self._shaped(solution.biases))
        self.rank = solution.rank
        self.rss = self._tensor(solution.errors * weight)
        counts = data.weights is None or not (data.weights % 1).any()
        self._freedom = (weight if counts else data.rows) - self.rank - problem.bias

    def __repr__(self) -> str:
        return f"LeastSquares(coef={self.coef}, bias={self.bias}, rank={self.rank}, rss={self.rss})"

    @functools.cached_property
    def condition(self) -> float:
        """Of the system as solved: weighted, centred and penalised. inf without full rank."""
        root = self._solution.root
        wide = root.shape[0] < root.shape[1]
        full = len(root) - (self._mean is not None) if wide else len(self.coef)
        if self.rank < full or not self.rank:
            return float("inf")
        values = np.linalg.svd(root, compute_uv=False)
        if wide and self._l2:
            return float(np.sqrt(values[0] ** 2 / self._l2 + 1))
        return float(values[0] / values[full - 1])

    @property
    def stderr(self) -> Tensor:
        """The standard errors of `coef`. NaN where the data do not determine it, and under `l2`.

        Whole-number sample weights count as repeated rows, and others as inverse variances.
        """
        return self._standard_errors[0]

    @property
    def bias_stderr(self) -> Tensor:
        """The standard error of `bias`, likewise."""
        return self._standard_errors[1]

    @functools.cached_property
    def _standard_errors(self) -> tuple[Tensor, Tensor]:
        solution = self._solution
        variances, bias_variance = np.full(len(self.coef), np.nan), np.nan
        if solution.factor is not None and not self._l2:
            inverse = dense.solve_triangular(solution.factor, np.eye(self.rank), upper=True)
            kept = np.isin(solution.basis, solution.determined)
            variances[solution.determined] = np.square(inverse[kept]).sum(1)
            if self._mean is not None and not np.delete(self._mean, solution.determined).any():
                bias_variance = 1 + np.square(self._mean[solution.basis] @ inverse).sum()
        noise = solution.errors / (self._freedom if self._freedom > 0 else np.nan)
        errors = np.sqrt(np.outer(variances, noise)), np.sqrt(bias_variance * noise)
        return self._tensor(errors[0]), self._tensor(errors[1])

    def _shaped(self, values: Floats) -> Floats:
        return values[..., 0] if self._flat else values

    def _tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(np.array(self._shaped(values))).to(self.coef)


def lstsq(
    X: Any,
    y: Any,
    *,
    l2: float = 0.0,
    bias: bool = False,
    sample_weight: Any = None,
    rcond: float | None = None,
) -> LeastSquares:
    """Minimise `Σ sᵢ (yᵢ − xᵢ·w − b)² / (2 Σ sᵢ) + (l2/2)·‖w‖²`, for any shape and rank of `X`.

    Of many solutions it gives the shortest `w`. The rank allows for the rounding of `X`'s dtype,
    and does not depend on the columns' scales. With `rcond`, singular values of the columns at unit
    length that are below that share of the largest count as zero instead.

    >>> fit = lstsq([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]], [3.0, 5.0, 7.0], bias=True)
    >>> fit.coef.round(decimals=9).tolist(), round(fit.bias.item(), 9), fit.rank
    ([1.0, 1.0], 1.0, 1)
    """
    check_number("l2", l2)
    if rcond is not None:
        check_number("rcond", rcond, Range(0, 0.5, closed=False))
    data = Data.of(X, y, sample_weight)
    problem = Problem(data, reduce_rows(data, is_wide(data, sparse_solution=False)), bool(bias))
    solution = closed_form.solve(problem, float(l2), rcond=rcond, statistics=True)
    return LeastSquares(problem, solution, float(l2))


class Path(NamedTuple):
    """Where `y` is a vector, the dimension of the targets is left out."""

    values: Tensor  # (values,)
    weights: Tensor  # (values, targets, features)
    biases: Tensor  # (values, targets)


def regularization_path(
    X: Any,
    y: Any,
    *,
    penalty: str = "l1",
    values: Any = None,
    l1: float = 0.0,
    l2: float = 0.0,
    bias: bool = True,
    sample_weight: Any = None,
    standardize: bool = False,
    tol: float | None = None,
    progress: bool | None = None,
) -> Path:
    """The fits of `LinearRegression` as one `penalty`, "l1" or "l2", runs through `values`.

    By default they fall from where the fit is empty to where it is all but unpenalised. The other
    penalty stays at `l1` or `l2`. The rows are read once, and each fit starts from the last.
    """
    if penalty not in ("l1", "l2"):
        raise ValueError(f"penalty must be 'l1' or 'l2', got {penalty!r}")
    tol = lasso.DEFAULT_TOL if tol is None else tol
    for name, number in (("l1", l1), ("l2", l2), ("tol", tol)):
        check_number(name, number)
    if l1 if penalty == "l1" else l2:
        raise ValueError(f"{penalty} is the penalty that varies; give it as values")
    if values is not None:
        values = to_host(as_array(values, "values"))
        if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("values must be a sequence of finite numbers, none of them negative")

    data = Data.of(X, y, sample_weight, progress)
    sparse = penalty == "l1" or l1 > 0
    problem = Problem(data, reduce_rows(data, is_wide(data, sparse)), bool(bias), standardize)
    form = problem.form
    if values is None:
        grids = paths.default_values(problem, penalty)
        decades = np.log10(grids[0].max() / grids[-1].min())
        values = paths.falling(
            grids[0].max(), round(decades * paths.A_DECADE[penalty]) + 1, penalty
        )[:, 0]

    if sparse:
        exact = (values == 0) & (penalty == "l1")
        order = np.argsort(-values, kind="stable")[: len(values) - exact.sum()]
        pair: tuple[Any, Any] = (
            (values[order], float(l2)) if penalty == "l1" else (float(l1), values[order])
        )
        weights, gap = np.zeros((len(values), data.targets, data.features)), 0.0
        for t in range(data.targets):
            walk = paths.walk(form.target(t), np.zeros(data.features), *pair, tol, progress)
            weights[order, t], gap = walk.weights, max(gap, walk.gap)
        if warning := shortfall(gap, tol):
            warnings.warn(warning, ConvergenceWarning, stacklevel=2)
        weights, biases = problem.model(weights)
        if exact.any():
            weights[exact], biases[exact], *_ = closed_form.solve(problem, float(l2))
    else:
        weights, biases = paths.ridge_fits(problem, np.outer(values, np.ones(data.targets)))
    if data.flat:
        weights, biases = weights[:, 0], biases[:, 0]
    return Path(*map(data.result, (values, weights, biases)))
