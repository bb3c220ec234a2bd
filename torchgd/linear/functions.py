"""`lstsq` and `regularization_path`."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.linear import closed_form, dense, lasso, paths
from torchgd.linear.exact import shortfall
from torchgd.linear.feed import open_source
from torchgd.linear.frames import Names
from torchgd.linear.inputs import Floats, as_array, to_host
from torchgd.linear.problem import Problem, reduce_rows, settle
from torchgd.linear.ranks import ranks_of
from torchgd.linear.reduction import Keep
from torchgd.linear.report import ConvergenceWarning
from torchgd.optim.options import Range, check_number


class LeastSquares:
    """What `lstsq` returns. Where `y` is a vector, the dimension of the targets is left out.

    Attributes:
        coef: `(features, targets)`.
        bias: `(targets,)`; zeros if none was fitted.
        rank: of the columns, centred if there is a bias. Under `l2`, of the penalised system.
        rss: `(targets,)`, the weighted sum of squared residuals.
        feature_names: of a frame's columns; otherwise None.
    """

    def __init__(self, problem: Problem, solution: closed_form.Solution, l2: float) -> None:
        data, weight = problem.data, problem.reduced.weight
        self._flat, self._solution, self._l2 = data.flat, solution, l2
        self._mean = problem.mean[: data.features] if problem.bias else None
        self.coef = data.result(self._shaped(solution.weights.T))
        self.bias = data.result(self._shaped(solution.biases))
        self.rank = solution.rank
        self.rss = self._tensor(solution.errors * weight)
        self.feature_names = data.feature_names
        rows = weight if problem.reduced.repeats else problem.reduced.rows
        self._freedom = rows - self.rank - problem.bias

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
    y: Any = None,
    *,
    l2: float = 0.0,
    bias: bool = False,
    sample_weight: Any = None,
    rcond: float | None = None,
    device: Any = None,
    group: Any = None,
) -> LeastSquares:
    """Minimise `Σ sᵢ (yᵢ − xᵢ·w − b)² / (2 Σ sᵢ) + (l2/2)·‖w‖²`, for any shape and rank of `X`.

    Of many solutions it gives the shortest `w`. The rank allows for the rounding of `X`'s dtype,
    and does not depend on the columns' scales. With `rcond`, singular values of the columns at unit
    length that are below that share of the largest count as zero instead. The data, `device` and
    `group` are as for `LinearRegression.fit`.

    >>> fit = lstsq([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]], [3.0, 5.0, 7.0], bias=True)
    >>> fit.coef.round(decimals=9).tolist(), round(fit.bias.item(), 9), fit.rank
    ([1.0, 1.0], 1.0, 1)
    """
    ranks = ranks_of(group)
    with ranks.together():
        check_number("l2", l2)
        if rcond is not None:
            check_number("rcond", rcond, Range(0, 0.5, closed=False))
        settings = {"l2": l2, "bias": bias, "rcond": rcond}
        source = open_source(X, y, sample_weight, device=device, ranks=ranks, settings=settings)
        source, wide = settle(source, sparse_solution=False)
        problem = Problem(source, reduce_rows(source, wide, Keep.RESIDUALS), bool(bias))
        solution = source.lead(
            lambda: closed_form.solve(problem, float(l2), rcond=rcond, statistics=True)
        )
        return LeastSquares(problem, solution, float(l2))


class _Fits(NamedTuple):
    values: Tensor  # (values,)
    weights: Tensor  # (values, targets, features)
    biases: Tensor  # (values, targets)


class Path(_Fits):
    """Unpacks as `values, weights, biases`. A vector `y` leaves out the targets' dimension."""

    feature_names: Names | None = None  # of a frame's columns


def regularization_path(
    X: Any,
    y: Any = None,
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
    device: Any = None,
    group: Any = None,
) -> Path:
    """The fits of `LinearRegression` as one `penalty`, "l1" or "l2", runs through `values`.

    By default they fall from where the fit is empty to where it is all but unpenalised. The other
    penalty stays at `l1` or `l2`. The rows are read once, and each fit starts from the last.
    """
    ranks = ranks_of(group)
    with ranks.together():
        tol = lasso.DEFAULT_TOL if tol is None else tol
        values = _check_path(penalty, values, l1, l2, tol)
        settings = {"penalty": penalty, "l1": l1, "l2": l2, "bias": bias, "tol": tol}
        settings |= {
            "standardize": standardize,
            "values": values if values is None else str(values),
        }
        source = open_source(
            X, y, sample_weight, progress, device=device, ranks=ranks, settings=settings
        )
        sparse = penalty == "l1" or l1 > 0
        closed = not sparse or (penalty == "l1" and values is not None and not values.all())
        source, wide = settle(source, sparse)
        reduced = reduce_rows(source, wide, Keep.FACTOR if closed else Keep.PRODUCTS)
        problem = Problem(source, reduced, bool(bias), standardize)
        values, weights, biases, warning = source.lead(
            lambda: _path_fits(problem, penalty, values, float(l1), float(l2), tol)
        )
    if warning:
        warnings.warn(warning, ConvergenceWarning, stacklevel=2)
    if source.flat:
        weights, biases = weights[:, 0], biases[:, 0]
    path = Path(*map(source.result, (values, weights, biases)))
    path.feature_names = source.feature_names
    return path


def _check_path(penalty: str, values: Any, l1: float, l2: float, tol: float) -> Floats | None:
    if penalty not in ("l1", "l2"):
        raise ValueError(f"penalty must be 'l1' or 'l2', got {penalty!r}")
    for name, number in (("l1", l1), ("l2", l2), ("tol", tol)):
        check_number(name, number)
    if l1 if penalty == "l1" else l2:
        raise ValueError(f"{penalty} is the penalty that varies; give it as values")
    if values is not None:
        values = to_host(as_array(values, "values"))
        if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError("values must be a sequence of finite numbers, none of them negative")
    return values


def _path_fits(
    problem: Problem, penalty: str, values: Floats | None, l1: float, l2: float, tol: float
) -> tuple[Floats, Floats, Floats, str | None]:
    """The values, the user's weights and biases for each, and the warning that is owed."""
    data, form, gap = problem.data, problem.form, 0.0
    if values is None:
        grids = paths.default_values(problem, penalty)
        decades = np.log10(grids[0].max() / grids[-1].min())
        values = paths.falling(
            grids[0].max(), round(decades * paths.A_DECADE[penalty]) + 1, penalty
        )[:, 0]

    if penalty == "l1" or l1 > 0:
        exact = (values == 0) & (penalty == "l1")
        order = np.argsort(-values, kind="stable")[: len(values) - exact.sum()]
        pair: tuple[Any, Any] = (values[order], l2) if penalty == "l1" else (l1, values[order])
        weights = np.zeros((len(values), data.targets, data.features))
        for t in range(data.targets):
            walk = paths.walk(form.target(t), np.zeros(data.features), *pair, tol, data.progress)
            weights[order, t], gap = walk.weights, max(gap, walk.gap)
        weights, biases = problem.model(weights)
        if exact.any():
            weights[exact], biases[exact], *_ = closed_form.solve(problem, l2)
    else:
        weights, biases = paths.ridge_fits(problem, np.outer(values, np.ones(data.targets)))
    return values, weights, biases, shortfall(gap, tol)
