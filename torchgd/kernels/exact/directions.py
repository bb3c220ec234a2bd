"""The vector work of an iteration of conjugate gradients, in two passes."""

import math
from typing import Any

import numba

from torchgd.kernels.native import compile_cached


def _weigh_slopes(slopes: Any, w: Any, l2: float, ease: Any, scaled: bool) -> tuple[float, float]:
    """Add the penalty's slopes, and turn them into a step; columns without `ease` get none.

    Returns the steepest slope along a column at unit length, and the slopes times the step.
    """
    steepest = fall = 0.0
    for j in range(len(slopes)):
        slope = slopes[j] - l2 * w[j]
        steepest = max(steepest, slope * slope * ease[j])
        slopes[j] = slope * (ease[j] if scaled or not ease[j] else 1.0)
        fall += slope * slopes[j]
    return math.sqrt(steepest), fall


def _turn(direction: Any, keep: float, step: Any, ease: Any) -> tuple[float, float]:
    """`direction = keep·direction + step`. Returns its square, plain and on unit columns."""
    plain = unit = 0.0
    for j in range(len(direction)):
        direction[j] = value = keep * direction[j] + step[j]
        plain += value * value
        unit += value * value / ease[j] if ease[j] else 0.0
    return plain, unit


_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True, "fastmath": {"reassoc", "contract"}}
weigh_slopes = compile_cached(
    numba.njit, _weigh_slopes, "UniTuple(f8, 2)(f8[::1], f8[::1], f8, f8[::1], b1)", **_OPTIONS
)
turn = compile_cached(
    numba.njit, _turn, "UniTuple(f8, 2)(f8[::1], f8, f8[::1], f8[::1])", **_OPTIONS
)
