"""An exact fit from start to finish: options, penalties, solver and report."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.linear import closed_form, lasso
from torchgd.linear.data import Data
from torchgd.linear.folds import Folds
from torchgd.linear.inputs import Floats
from torchgd.linear.paths import ridge_fits
from torchgd.linear.problem import Problem, is_wide, reduce_rows
from torchgd.linear.progress import track
from torchgd.linear.selection import choose
from torchgd.optim.options import check_number


class ConvergenceWarning(UserWarning):
    """A solver reached its limit on iterations before its tolerance."""


class Curve(NamedTuple):
    """A cross-validation search: `(values,)` for one target, and `(values, targets)` for many."""

    values: Tensor  # of the penalty, falling
    errors: Tensor  # mean squared, over all test rows


@dataclass(frozen=True)
class Report:
    """How a fit went."""

    solver: str
    converged: bool
    iterations: int  # sweeps of coordinate descent, over all targets; 0 for the closed form
    gap: float | None  # the worst relative duality gap; None for the closed form
    rank: int | None  # of the columns, without the bias; None for coordinate descent
    l1: float | Tensor  # a tensor if it was chosen for each of many targets
    l2: float | Tensor
    cv: Curve | None


def check_penalty(name: str, value: Any) -> None:
    if not (isinstance(value, str) and value == "cv"):
        check_number(name, value)


def warn_unless_converged(gap: float, tol: float, stacklevel: int) -> None:
    if not gap <= tol:
        warnings.warn(
            f"coordinate descent stopped at a relative duality gap of {gap:.1e}, above "
            f"tol={tol:g}; the columns may be nearly dependent, which a larger penalty would help",
            ConvergenceWarning,
            stacklevel + 1,
        )


def choose_solver(solver: str, l1: Any, l2: Any, cv: Any, tol: float | None, seed: int) -> str:
    """The solver that `solver` stands for. Raises if it would ignore an argument."""
    if solver not in ("auto", "lstsq", "cd"):
        raise ValueError(f"solver must be 'auto', 'lstsq' or 'cd', got {solver!r}")
    check_penalty("l1", l1)
    check_penalty("l2", l2)
    if solver == "auto":
        solver = "cd" if l1 else "lstsq"
    if solver == "lstsq" and l1:
        raise ValueError("solver='lstsq' cannot handle l1; use solver='cd'")
    if tol is not None:
        if solver == "lstsq":
            raise ValueError("tol is not used by solver='lstsq', which is exact")
        check_number("tol", tol)
    if "cv" not in (l1, l2) and not (isinstance(cv, int) and (cv, seed) == (5, 0)):
        raise ValueError("cv and seed are used only where l1 or l2 is 'cv'")
    return solver


def fit(
    data: Data,
    solver: str,
    l1: Any,
    l2: Any,
    *,
    bias: bool,
    standardize: bool,
    cv: Any,
    tol: float | None,
    seed: int,
) -> tuple[Floats, Floats, Report]:
    """The weights, of shape `(targets, features)`, the biases and the report."""
    tol = lasso.DEFAULT_TOL if tol is None else float(tol)
    l1, l2 = (value if isinstance(value, str) else float(value) for value in (l1, l2))
    wide = is_wide(data, sparse_solution=bool(l1))
    folds = Folds(data, cv, seed, wide) if "cv" in (l1, l2) else None
    problem = Problem(data, folds.whole if folds else reduce_rows(data, wide), bias, standardize)

    gap, curve = 0.0, None
    l1s, l2s = ([value] * data.targets for value in (l1, l2))
    if folds:
        choice = choose(problem, folds, l1, l2, tol)
        l1s, l2s, gap = choice.l1.tolist(), choice.l2.tolist(), choice.gap
        curve = Curve(*(_per_target(data, each) for each in (choice.values, choice.errors)))
        l1, l2 = _as_reported(data, l1, choice.l1), _as_reported(data, l2, choice.l2)

    if solver == "lstsq":
        if len(set(l2s)) == 1:
            weights, biases, rank, *_ = closed_form.solve(problem, l2s[0])
        else:
            (weights,), (biases,) = ridge_fits(problem, np.array([l2s]))
            rank = len(problem.live)
        return weights, biases, Report(solver, True, 0, None, rank, l1, l2, curve)
    weights, sweeps = np.zeros((data.targets, data.features)), 0
    for t in track(range(data.targets), "targets", data.progress):
        outcome = lasso.minimise(
            problem.form.target(t), weights[t], l1s[t], l2s[t], tol, polish=True
        )
        gap, sweeps = max(outcome.gap, gap), sweeps + outcome.sweeps
    warn_unless_converged(gap, tol, stacklevel=3)
    return *problem.model(weights), Report(solver, gap <= tol, sweeps, gap, None, l1, l2, curve)


def _as_reported(data: Data, given: Any, chosen: Floats) -> Any:
    if given != "cv":
        return given
    return chosen.item() if data.targets == 1 else _per_target(data, chosen)


def _per_target(data: Data, values: Floats) -> Tensor:
    values = values[..., 0] if data.targets == 1 else values
    return torch.tensor(values, device=data.home)
