"""The two vector operations of the regression kernels, free to reorder their sums."""

from typing import Any

from torchgd.kernels.native import helper


@helper(fastmath={"reassoc", "contract"})
def dot(a: Any, b: Any) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@helper(fastmath={"contract"})
def subtract(vector: Any, factor: float, row: Any) -> None:
    for i in range(len(vector)):
        vector[i] -= factor * row[i]
