"""Conjugate gradients for least squares, on columns that are known only by their products."""

from typing import Any, Protocol

import numpy as np

from torchgd.linear.dense import EPS
from torchgd.linear.inputs import Floats


class Operator(Protocol):
    def times(self, w: Floats) -> Floats: ...
    def correlate(self, residual: Floats) -> Floats: ...


def inner(a: Floats, b: Floats) -> float:
    """`a·b` without BLAS, whose threads take longer to wake than this takes."""
    return float(np.einsum("i,i", a, b))


def conjugate_gradients(
    A: Operator,
    y: Floats,
    push: Any,
    l2: float,
    ease: Floats,
    conditioner: Any,
    enough: float,
    most: int,
    noise: float = EPS,
) -> tuple[Floats, float, int]:
    """Minimise `‖y − A·w‖²/2 + (l2/2)·‖w‖² − push·w` from zero. Returns `w`, slope and iterations.

    `ease` is one over each column's squared length, or zero to leave the column out. The run ends
    once the slope along every column at unit length is within `enough`, or after `most` iterations.
    It also ends on a direction that `A` shrinks to the `noise` of its entries, and then returns
    the point from before it began to follow that.
    """
    residual, w, direction = y.copy(), np.zeros(len(ease)), np.zeros(len(ease))
    squares = np.divide(1, ease, out=np.zeros(len(ease)), where=ease > 0)
    best, least, previous = w, np.inf, np.inf
    for iteration in range(most + 1):
        slopes = A.correlate(residual)
        if l2:
            slopes -= l2 * w
        if push is not None:
            slopes += push
        steepest = float((slopes * slopes * ease).max()) ** 0.5
        if steepest <= enough or iteration == most:
            break
        if steepest < least:
            best, least = w, steepest
        eased = slopes * conditioner
        fall = inner(slopes, eased)
        direction *= fall / previous
        direction += eased
        image, previous = A.times(direction), fall
        curvature = inner(image, image) + (l2 and l2 * inner(direction, direction))
        if curvature <= noise**2 * inner(direction * squares, direction):
            return best, 0.0, iteration
        w = w + fall / curvature * direction
        residual -= fall / curvature * image
    return w, steepest, iteration
