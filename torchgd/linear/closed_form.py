"""Least squares and ridge: `torch.linalg.lstsq` on a small, scaled factor of the rows.

On the raw matrix it is slow, misjudges the rank, and differs between devices. Here the factor comes
from the summary while that is accurate, and otherwise from a blocked QR.
"""

from typing import Any, NamedTuple

import numpy as np

from torchgd.linear import dense
from torchgd.linear.data import CPU, Index
from torchgd.linear.forms import GramForm, RowForm
from torchgd.linear.inputs import Floats
from torchgd.linear.problem import Problem
from torchgd.linear.rank import Split, noise_levels, split_columns
from torchgd.linear.refinement import refine

_MARGIN = 4  # on the estimate of the least singular value
_SMALL = 10**6  # products of rows, columns and targets at which refinement costs next to nothing


class Solution(NamedTuple):
    weights: Floats  # (k, d), in the user's units
    biases: Floats
    rank: int
    errors: Floats  # mean squared residuals
    root: Floats  # a matrix with the singular values of the live columns, centred and weighted
    basis: Index  # independent columns
    factor: Floats | None  # their triangular factor, in the user's units
    determined: Index  # the columns whose weights the data determine


class _Factor(NamedTuple):
    """`R` and `Qᵀy` for the live columns at unit length, with the penalty as extra rows."""

    R: Floats
    rotated: Floats
    least: float
    greatest: float
    from_gram: bool


def solve(
    problem: Problem,
    l2: float,
    *,
    targets: Index | None = None,
    rcond: float | None = None,
    statistics: bool = False,
) -> Solution:
    """The minimiser, of least norm if there are many. `statistics` also wants exact errors."""
    form = problem.form
    targets = np.arange(len(form.cross)) if targets is None else targets
    live = problem.live
    if not len(live):
        weights, biases = problem.model(np.zeros((len(targets), len(form.diagonal))), targets)
        return Solution(
            weights, biases, 0, form.totals[targets], np.zeros((0, 0)), live, None, live
        )
    if isinstance(form, RowForm):
        return _solve_wide(problem, form, live, targets, l2, rcond)
    return _solve_tall(problem, form, live, targets, l2, rcond, statistics)


def _solve_tall(
    problem: Problem,
    form: GramForm,
    live: Index,
    targets: Index,
    l2: float,
    rcond: float | None,
    statistics: bool,
) -> Solution:
    data, device = problem.data, problem.data.device
    scale = np.sqrt(form.diagonal[live] + l2)
    small = problem.reduced.rows * data.features * len(targets) <= _SMALL
    factor = _from_gram(problem, form, live, targets, scale)
    # Standard errors come from the factor itself, which refinement does not improve.
    limit = dense.PLAIN_LIMIT[8] if small and statistics else dense.GRAM_LIMIT
    if not data.steady:  # no refinement will follow
        limit = 0 if statistics else dense.PLAIN_LIMIT[data.dtype.itemsize]
    if factor is None or not factor.greatest <= limit * factor.least:
        factor = _from_rows(problem, live, targets, scale, l2)

    noise = noise_levels(problem, live, l2 > 0, None if rcond is None else rcond * factor.greatest)
    split = None if factor.least > _MARGIN * noise.max() else split_columns(factor.R, noise, scale)
    R, rotated, basis, basis_scale = factor.R, factor.rotated, live, scale
    least, greatest = factor.least, factor.greatest
    if split is not None:
        q, R = np.linalg.qr(R[:, split.basis])
        rotated, basis, basis_scale = q.T @ rotated, live[split.basis], scale[split.basis]
        least, greatest = dense.extreme_singular_values(R)

    def spread(solution: Floats) -> Floats:
        weights = np.zeros((len(targets), data.features))
        weights[:, basis] = solution.T / basis_scale
        return weights

    weights = spread(dense.lstsq(R, rotated, device))
    totals = form.totals[targets]
    errors = totals - np.square(rotated).sum(0) - l2 * np.square(weights).sum(1)
    condition = greatest / least
    if not data.steady:
        biases = problem.model(weights, targets)[1]
        if not factor.from_gram:
            rows = problem.row_factor
            misfit = rows.rotated[:, targets] - rows.R @ (weights / problem.units).T
            errors = rows.leftover[targets] + np.square(misfit).sum(0)
        errors = np.maximum(errors, 0)
    elif (
        small
        or condition > dense.PLAIN_LIMIT[data.dtype.itemsize]
        or (statistics and (errors < 1e-6 * totals).any())  # the difference has cancelled
    ):
        weights, biases, errors = refine(
            problem,
            targets,
            weights,
            l2,
            lambda slopes: spread(dense.solve_normal(R, (slopes[:, basis] / basis_scale).T)),
            contraction=dense.EPS * condition ** (2 if factor.from_gram else 1),
            small=small,
        )
    else:
        biases = problem.model(weights, targets)[1]

    determined = basis
    if split is not None:
        change = _to_least_norm(weights, live, scale, split)
        weights += change
        if problem.bias:
            biases -= change / problem.units @ problem.mean[: data.features]
        determined = basis[~split.combination.any(axis=1)]
    units = problem.units
    root = factor.R * (scale * units[live]) if statistics else factor.R
    triangle = R * (basis_scale * units[basis]) if statistics else None
    return Solution(weights / units, biases, len(basis), errors, root, basis, triangle, determined)


def _from_gram(
    problem: Problem, form: GramForm, live: Index, targets: Index, scale: Floats
) -> _Factor | None:
    if len(live) < len(form.diagonal):
        form = form.columns(live)
    matrix = form.gram / scale
    matrix /= scale[:, None]
    np.fill_diagonal(matrix, 1)  # with the penalty
    R = dense.cholesky(matrix, problem.data.device)
    if R is None:
        return None
    rotated = dense.solve_triangular(R.T, (form.cross[targets] / scale).T, upper=False)
    return _Factor(R, rotated, *dense.extreme_singular_values(R), from_gram=True)


def _from_rows(problem: Problem, live: Index, targets: Index, scale: Floats, l2: float) -> _Factor:
    R, rotated, _ = problem.row_factor
    R, rotated = R[:, live] / problem.units[live] / scale, rotated[:, targets]
    if l2 or len(live) < len(R):  # make it triangular again
        q, R = np.linalg.qr(np.concatenate((R, np.diag(np.sqrt(l2) / scale))))
        rotated = q[: len(rotated)].T @ rotated
    return _Factor(R, rotated, *dense.extreme_singular_values(R), from_gram=False)


def _to_least_norm(weights: Floats, live: Index, scale: Floats, split: Split) -> Floats:
    """The move within the null space that leaves `weights` shortest."""
    null = np.zeros((weights.shape[1], len(split.dependent)))
    null[live[split.basis]] = -split.combination / scale[split.basis, None]
    null[live[split.dependent]] = np.diag(1 / scale[split.dependent])
    null /= np.linalg.norm(null, axis=0)
    order = np.argsort(-np.abs(null).max(axis=1))  # large rows first keep the small ones exact
    change: Floats = -(null @ dense.lstsq(null[order], weights.T[order], CPU)).T
    return change


def _solve_wide(
    problem: Problem, form: RowForm, live: Index, targets: Index, l2: float, rcond: float | None
) -> Solution:
    """With more columns than rows, the shortest solution is a combination of the rows."""
    X, Y = form.X if len(live) == len(form.diagonal) else form.X[:, live], form.Y[targets]
    lengths = np.sqrt(form.diagonal[live])
    noise = lengths * noise_levels(problem, live, l2 > 0, None)
    solution = None if rcond is not None else _through_kernel(problem, X, Y, l2, noise.max())
    rank = len(X) - problem.bias
    if solution is None:
        square: Any = np.linalg.qr((X / (noise if rcond is None else lengths)).T, "r")
        left, values, _ = np.linalg.svd(square.T)
        floor = 1 if rcond is None else max(rcond, 16 * dense.EPS * len(live) ** 0.5) * values[0]
        rank = int((values > floor).sum())
        left = left[:, :rank]
        system = np.concatenate((left.T @ X, np.sqrt(l2) * np.eye(rank)), axis=1)
        order = np.argsort(-np.einsum("ij,ij->j", system, system))
        shortest = dense.lstsq(system[:, order], left.T @ Y.T, CPU)
        solution = shortest[np.argsort(order)[: len(live)]].T
    weights = np.zeros((len(targets), len(form.diagonal)))
    weights[:, live] = solution
    errors = np.square(Y - solution @ X.T).sum(1)
    rank = len(live) if l2 else rank
    return Solution(*problem.model(weights, targets), rank, errors, X, live[:0], None, live[:0])


def _through_kernel(problem: Problem, X: Floats, Y: Floats, l2: float, noise: float) -> Any:
    """`Y·(XXᵀ + l2)⁻¹·X`, or None unless the rows are clearly independent."""
    kernel = X @ X.T
    if problem.bias:  # centring removed this direction, from `Y` too
        roots = problem.reduced.roots  # type: ignore[union-attr]
        kernel += np.outer(roots, roots * kernel.diagonal().mean())
    kernel[np.diag_indices_from(kernel)] += l2
    R = dense.cholesky(kernel, problem.data.device)
    if R is None:
        return None
    least, greatest = dense.extreme_singular_values(R)
    if not least > max(_MARGIN * noise, 10 * greatest / dense.GRAM_LIMIT):
        return None
    duals = dense.solve_normal(R, np.ascontiguousarray(Y.T))
    duals += dense.solve_normal(R, Y.T - X @ (X.T @ duals) - l2 * duals)
    return duals.T @ X
