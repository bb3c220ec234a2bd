"""Solutions along a falling sequence of penalties, and the sequences that are used by default."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchgd.linear import closed_form, lasso
from torchgd.linear.forms import Form
from torchgd.linear.inputs import Floats
from torchgd.linear.problem import Problem
from torchgd.linear.progress import track

A_DECADE = {"l1": 33, "l2": 4}  # values
_RESOLVED = 1e-6  # of the largest eigenvalue: the least, with its penalty, that is accurate
_WORTH_A_SPECTRUM = 4  # distinct penalties


class Walk(NamedTuple):
    weights: Floats  # (values, d)
    gap: float  # the worst
    sweeps: int


def walk(
    form: Form, w: Floats, l1: Any, l2: Any, tol: float, progress: bool | None = False
) -> Walk:
    """One target's solutions as `l1` or `l2` runs through an array, each starting from the last.

    `w` is the first start, and is left as the last solution.
    """
    pairs: list[tuple[float, float]] = np.stack(np.broadcast_arrays(l1, l2), axis=1).tolist()
    weights = np.empty((len(pairs), len(w)))
    worst, sweeps = 0.0, 0
    for i in track(range(len(pairs)), "path", progress):
        outcome = lasso.minimise(form, w, *pairs[i], tol)
        weights[i] = w
        worst, sweeps = max(worst, outcome.gap), sweeps + outcome.sweeps
    return Walk(weights, worst, sweeps)


def ridge_fits(problem: Problem, l2: Floats) -> tuple[Floats, Floats]:
    """The user's weights and biases for each penalty in `l2`, which is `(values, targets)`.

    Many penalties share one eigendecomposition. Any that it cannot serve gets the closed form.
    """
    form = problem.form
    weights, closed = np.zeros((*l2.shape, problem.data.features)), np.ones(l2.shape, bool)
    if len(np.unique(l2)) >= _WORTH_A_SPECTRUM:
        eigenvalues, basis = form.spectrum(problem.data.device)
        closed = (l2 + eigenvalues.min() <= _RESOLVED * eigenvalues.max()) | (l2 == 0)
        shifted = eigenvalues + np.where(closed, np.inf, l2)[..., None]
        weights = np.tensordot(form.cross @ basis / shifted, basis.T, 1)
    weights, biases = problem.model(weights)
    for i in np.flatnonzero(closed.any(axis=1)):
        for value in set(l2[i, closed[i]].tolist()):
            targets = np.flatnonzero(l2[i] == value)
            weights[i, targets], biases[i, targets], *_ = closed_form.solve(
                problem, value, targets=targets
            )
    return weights, biases


def default_values(problem: Problem, penalty: str) -> Floats:
    """`(values, targets)`: from an all but empty fit to one where every column is all but free.

    The range follows the columns' scales. A fixed one, counted from the largest column, would end
    before the small ones have entered.
    """
    form, live = problem.form, problem.live
    if not len(live):
        return np.ones((1, len(form.cross)))
    if penalty == "l2":
        high = np.full(len(form.cross), 100 * form.diagonal.sum())
        decades = math.log10(1e5 * high[0] / form.diagonal[live].min())
    else:
        lengths = np.sqrt(form.diagonal[live])
        slopes = np.abs(form.cross[:, live])
        high, low = slopes.max(axis=1), (slopes / lengths).max(axis=1) * lengths.min()
        high, low = np.where(high > 0, high, 1), np.where(high > 0, low, 1)
        # With few rows, the last decade would only interpolate them, and slowly.
        decades = math.log10((high / low).max()) + (2 if problem.has_few_rows else 3)
    return falling(high, round(decades * A_DECADE[penalty]) + 1, penalty)


def falling(first: Floats, count: int, penalty: str) -> Floats:
    return np.outer(10.0 ** (-np.arange(count) / A_DECADE[penalty]), first)
