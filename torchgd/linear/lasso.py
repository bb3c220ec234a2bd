"""The lasso and the elastic net, to a certified duality gap.

Coordinate descent finds which weights are zero, and is slow to finish on correlated columns. Once
the signs are known the objective is quadratic, so Newton steps on the nonzero weights finish it.
"""

from typing import NamedTuple

import numpy as np

from torchgd.kernels.loading import load
from torchgd.linear.forms import Form, GramForm, RowForm
from torchgd.linear.inputs import Floats

DEFAULT_TOL = 1e-6
MOST_ROUNDS = 100  # of coordinate descent and Newton steps; and of working sets
_FIRST_WORKING_SET = 100
_SPARE_COLUMNS = 10
_STEPS_A_ROUND = 8


class Outcome(NamedTuple):
    gap: float  # relative to the objective
    sweeps: int


def minimise(
    form: Form, w: Floats, l1: float, l2: float, tol: float, polish: bool = False
) -> Outcome:
    """Improve one target's `w` in place. `polish` goes on to the exact solution for its signs."""
    if isinstance(form, RowForm):
        return _on_working_sets(form, w, l1, l2, tol, polish)
    return _on_all_columns(form, w, l1, l2, tol, polish)


def _on_all_columns(
    form: Form, w: Floats, l1: float, l2: float, tol: float, polish: bool
) -> Outcome:
    descend, total = load("coordinates").descend, form.totals[0]
    slopes = np.empty(len(w))
    if isinstance(form, GramForm):
        state = (form.gram, form.cross[0], form.diagonal, total, False, w, slopes, slopes)
    else:
        state = (form.X.T, form.Y[0], form.diagonal, total, True, w, np.empty(len(form.X)), slopes)
    # About as long as a Newton step takes, with its calls from Python.
    budget = 12 + min(state[0].shape) // 5 + 400_000 // (state[0].size + 100)
    gap, sweeps = descend(*state, l1, l2, tol, budget)
    for _ in range(MOST_ROUNDS):
        if gap <= tol and not polish:
            break
        polish &= gap > tol
        _newton(form, w, l1, l2)
        gap, more = descend(*state, l1, l2, tol, budget)
        sweeps += more
        polish &= more > 0
    return Outcome(gap, sweeps)


def _newton(form: Form, w: Floats, l1: float, l2: float) -> None:
    """Move the nonzero weights towards the minimum for their signs; drop any that reach zero."""
    for _ in range(_STEPS_A_ROUND):
        support = w.nonzero()[0]
        if not len(support):
            return
        part, old = form if len(support) == len(w) else form.columns(support), w[support]
        signs = np.sign(old)
        slopes = part.slopes(old) - l2 * old - l1 * signs
        step = part.solve(slopes, l2)
        crossing = ((old + step) * signs < 0) & (l1 > 0)
        if not crossing.any():
            w[support] = old + step
            return

        # Stopping at the first zero is sure to help; going further, with several zeros, may more.
        reach = np.full(len(old), np.inf)
        reach[crossing] = -old[crossing] / step[crossing]
        best = 0.0
        for length in np.geomspace(max(reach.min(), 1e-300), 1, 6):
            change = np.where(reach <= length, -old, length * step)
            fall = slopes @ change - (part.curvature(change) + l2 * change @ change) / 2
            if fall > best:
                best, w[support] = float(fall), old + change
        if not best:
            return


def _on_working_sets(
    form: RowForm, w: Floats, l1: float, l2: float, tol: float, polish: bool
) -> Outcome:
    """Solve for the nonzero weights and the columns most eager to join them, until none is left."""
    relative_gap = load("coordinates").relative_gap
    lengths = np.sqrt(form.diagonal + l2) + np.finfo(np.float64).tiny
    sweeps = 0
    for rounds in range(MOST_ROUNDS + 1):
        support = w.nonzero()[0]
        residual = form.Y[0] - w[support] @ form.X.T[support]
        slopes = residual @ form.X if len(support) else form.cross[0]
        gap = relative_gap(w, slopes, form.diagonal, residual @ residual, form.totals[0], l1, l2)
        if (gap <= tol and not polish) or rounds == MOST_ROUNDS:
            break
        with np.errstate(over="ignore"):
            eagerness = (np.abs(slopes) - l1) / lengths
        eagerness[support] = np.inf
        outside = int(np.count_nonzero(eagerness > 0)) - len(support)
        size = len(support) + min(
            2 * outside + _SPARE_COLUMNS, max(len(support), _FIRST_WORKING_SET)
        )
        chosen = np.sort(np.argpartition(-eagerness, min(size, len(w)) - 1)[:size])

        # While many columns are still to come in, a rough solution shows which.
        last = outside <= _SPARE_COLUMNS
        part, aim = w[chosen], tol / 2 if last else max(tol / 2, min(gap, 1) / 30)
        sweeps += _on_all_columns(form.columns(chosen), part, l1, l2, aim, polish and last).sweeps
        w[chosen] = part
        polish &= not last
    return Outcome(gap, sweeps)
