"""Which columns are independent, given how precisely they are known, and the null space."""

from typing import NamedTuple

import numpy as np

from torchgd.linear.data import Index
from torchgd.linear.dense import EPS, solve_triangular
from torchgd.linear.inputs import Floats
from torchgd.linear.problem import Problem

_ROUNDINGS = 4  # of the input's dtype: what a column that was computed from others may carry
_MOST_NOISE = 0.1  # so that no column that varies is null by itself


def noise_levels(problem: Problem, live: Index, penalised: bool, cutoff: float | None) -> Floats:
    """For each live column at unit length, the size of a change that may be mere rounding.

    A column was rounded before it was centred, so one far from zero is known less precisely.
    A `cutoff` replaces that allowance, and a penalty makes it needless.
    """
    data, reduced = problem.data, problem.reduced
    arithmetic = 16 * EPS * (len(live) + reduced.rows / 1000) ** 0.5
    if penalised or cutoff is not None:
        return np.full(len(live), max(arithmetic, cutoff or 0))
    noise = np.full(len(live), _ROUNDINGS * data.rounding * max(len(live) / reduced.rows, 1) ** 0.5)
    if problem.bias:
        noise *= np.sqrt(1 + reduced.weight * problem.mean[live] ** 2 / reduced.squares[live])
    return np.minimum(np.maximum(noise, arithmetic), _MOST_NOISE)


class Split(NamedTuple):
    """Unit columns as independent ones and the rest, which are `R[:, basis] @ combination`."""

    basis: Index
    dependent: Index
    combination: Floats


def split_columns(factor: Floats, noise: Floats, scale: Floats) -> Split | None:
    """How the columns of `factor` depend on each other, or None if they do not."""
    weighted = factor / noise
    _, values, vectors = np.linalg.svd(weighted)
    rank = int((values > 1).sum())
    if rank == len(noise):
        return None
    dependent = _pivots(vectors[rank:], scale)
    basis = np.setdiff1d(np.arange(len(noise)), dependent)
    q, r = np.linalg.qr(factor[:, basis])
    combination = solve_triangular(r, q.T @ factor[:, dependent], upper=True)

    # Back in the user's units, rounding-level entries on a tiny column would swamp the real ones.
    doubt = noise[dependent] + noise[basis] @ np.abs(combination)
    sensitivity = np.linalg.norm(solve_triangular(r, np.eye(rank), upper=True), axis=1)
    cleaned = np.where(np.abs(combination) > np.outer(sensitivity, doubt), combination, 0)
    harmless = np.linalg.norm(r @ (cleaned - combination), axis=0) <= doubt
    return Split(basis, dependent, np.where(harmless, cleaned, combination))


def _pivots(null_vectors: Floats, scale: Floats) -> Index:
    """One column for each null vector, as a pivoted QR picks them: the rest are independent.

    Of the good pivots it takes the least in `scale`, which keeps the null space well conditioned
    in the user's units.
    """
    remaining = np.einsum("ij,ij->j", null_vectors, null_vectors)
    done = np.zeros_like(null_vectors)
    chosen = []
    for i in range(len(null_vectors)):
        column = int(np.where(remaining >= remaining.max() / 100, scale, np.inf).argmin())
        row = null_vectors[:, column] @ null_vectors - done[:i, column] @ done[:i]
        done[i] = row / np.sqrt(remaining[column])
        remaining -= done[i] ** 2
        chosen.append(column)
    return np.sort(chosen)
