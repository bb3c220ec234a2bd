"""Sums of products of columns on CUDA, in float64, straight from the input's own dtype."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024  # enough to fill a large GPU several times
_RUN = tl.constexpr(512)  # rows
_MOST_SUMS = 2**24  # float64s of partial results


@triton.jit
def _load_tile(
    base: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    shift: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """The shifted values, and zeros in rows that are not `present`."""
    at = base + rows[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
    values = tl.load(at, present[:, None] & (columns < count)[None, :], 0).to(tl.float64)
    return tl.where(present[:, None], values - tl.load(shift + columns, columns < count, 0), 0)


@triton.jit(do_not_specialize=["n", "share"])
def cross_products(
    A: tl.tensor,
    a_row_stride: tl.tensor,
    a_column_stride: tl.tensor,
    a_count: tl.tensor,
    B: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    b_count: tl.tensor,
    weights: tl.tensor,
    index: tl.tensor,
    shift: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    n: tl.int64,
    share: tl.int64,
    SAME: tl.constexpr,
    TILE_A: tl.constexpr,
    TILE_B: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One tile of `AᵀB`, over one `share` of the rows. B is A if `SAME`, and otherwise Y.

    The first row of tiles also writes B's sums and squares, in two rows below the products.
    """
    across = tl.cdiv(b_count, TILE_B)
    down, right = tl.program_id(0) // across, tl.program_id(0) % across
    if SAME and down > right:
        return
    i, j = down * TILE_A + tl.arange(0, TILE_A), right * TILE_B + tl.arange(0, TILE_B)
    b_shift = shift if SAME else shift + a_count
    total = tl.zeros((TILE_A, TILE_B), tl.float64)
    b_sums = tl.zeros((STEP, TILE_B), tl.float64)
    b_squares = tl.zeros((STEP, TILE_B), tl.float64)
    start = tl.program_id(1).to(tl.int64) * share
    end = tl.minimum(start + share, n)
    while start < end:
        for first in range(0, _RUN, STEP):  # Triton pipelines only a `for`
            rows = start + first + tl.arange(0, STEP)
            present = rows < end
            if index is not None:
                rows = tl.load(index + rows, present, 0)
            a = _load_tile(A, a_row_stride, a_column_stride, shift, rows, present, i, a_count)
            b = _load_tile(B, b_row_stride, b_column_stride, b_shift, rows, present, j, b_count)
            weighted = b
            if weights is not None:
                weighted = b * tl.load(weights + rows, present, 0)[:, None]
            total = tl.dot(tl.trans(a), weighted, total, out_dtype=tl.float64)
            b_sums += weighted
            if not SAME:
                b_squares += weighted * b
        start += _RUN

    out = sums + tl.program_id(1).to(tl.int64) * (a_count + 2) * width + j
    if not SAME:
        out += a_count
    inside = (i < a_count)[:, None] & (j < b_count)[None, :]
    tl.store(out[None, :] + i.to(tl.int64)[:, None] * width, total, inside)
    if down == 0:
        out += tl.cast(a_count, tl.int64) * width
        tl.store(out, tl.sum(b_sums, 0), j < b_count)
        tl.store(out + width, tl.sum(b_squares, 0), j < b_count)


def launch_options(a_count: int, b_count: int) -> dict[str, Any]:
    tile_a, tile_b = (
        min(max(1 << (count - 1).bit_length(), 16), 64) for count in (a_count, b_count)
    )
    return {
        "TILE_A": tile_a,
        "TILE_B": tile_b,
        "STEP": 16 if a_count % 16 else 32,
        "num_warps": 4,
        "enable_fp_fusion": True,
    }


def products(X: Tensor, Y: Tensor, weights: Any, index: Any, shift: Tensor) -> Tensor:
    """For rows `z = [x, y] − shift`: the upper part of `Σ s·z[:d]ᵀz`, then `Σ s·z` and `Σ s·y²`."""
    n, d, width = len(X if index is None else index), X.shape[1], X.shape[1] + Y.shape[1]
    tiles = -(-d // 64)
    parts = (
        min(2 * _PROGRAMS // (tiles * (tiles + 1)), _MOST_SUMS // (d * width), n // _RUN.value) + 1
    )
    share = -(-n // (parts * _RUN.value)) * _RUN.value
    parts = -(-n // share)
    sums = torch.zeros(parts, d + 2, width, dtype=torch.float64, device=X.device)
    with torch.cuda.device_of(X):
        for B, same in ((X, True), (Y, False)):
            options = launch_options(d, B.shape[1])
            grid = (-(-d // options["TILE_A"]) * -(-B.shape[1] // options["TILE_B"]), parts)
            operands = (X, *X.stride(), d, B, *B.stride(), B.shape[1])
            cross_products[grid](
                *operands, weights, index, shift, sums, width, n, share, same, **options
            )
    return sums.sum(0)
