"""Whole epochs of gradient-descent regression in one Triton launch.

Steps depend on each other, so each target has a single program, which keeps its weights and state
in registers. A batch too large for one program gets `gradient`'s many, and then a step of its own.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchgd.kernels.epochs import descent, descent_eager
from torchgd.kernels.epochs.descent import Method, Rows, step_of
from torchgd.kernels.epochs.descent_eager import NUMPY, extremes, place
from torchgd.kernels.porting import port, rebind
from torchgd.kernels.rule import Factors, Rule
from torchgd.kernels.step.cuda_kernels import PRIMITIVES, jit_plain

__all__ = ["MOST_COLUMNS", "MOST_FUSED", "NUMPY", "extremes", "gradient", "place", "run"]

MOST_FUSED = 2**20  # elements in a batch: one program takes about as long as launches do
MOST_COLUMNS = 2048  # that fit in a program's registers
_TILE = 4096  # elements
_PROGRAMS = 1024
_FEW_TARGETS = 4  # each reads the rows again; more share a matrix product

WEIGHT, SUM, VALUE, SLOT = map(
    tl.constexpr, (descent.WEIGHT, descent.SUM, descent.VALUE, descent.SLOT)
)
UNIT, GAIN, DECAY, CLIP = map(
    tl.constexpr, (descent.UNIT, descent.GAIN, descent.DECAY, descent.CLIP)
)
LR, RATE, ROOT, SHARE = map(tl.constexpr, (descent.LR, descent.RATE, descent.ROOT, descent.SHARE))

# Bound for each variant by `_specialize`.
KEEPS_A: Any = None
KEEPS_B: Any = None
KEEPS_C: Any = None
FIELDS: Any = None
LR_POSITION: Any = None
Settings: Any = None
take_step: Any = None


@triton.jit
def _fetch(
    source: tl.tuple, first: tl.tensor, last: tl.tensor, j: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's `x`, `y` and weights, as they are stored. Rows from `last` on have no weight."""
    X, x_row_stride, x_column_stride, d, y, y_row_stride, weights, order = source
    rows = first + tl.arange(0, ROWS)
    present = rows < last
    if order is not None:
        rows = tl.load(order + rows, present, 0)
    at = X + rows[:, None] * x_row_stride + j.to(tl.int64)[None, :] * x_column_stride
    x = tl.load(at, present[:, None] & (j < d)[None, :], 0)
    s = present.to(tl.float64)
    if weights is not None:
        s = tl.load(weights + rows, present, 0)
    return x, tl.load(y + rows * y_row_stride, present, 0), s


@triton.jit
def _products(tile: tl.tuple, shift: tl.tensor, y_shift: tl.tensor, w: tl.tensor) -> tl.tuple:
    """Each row's `s·r·z` and `s·r²`."""
    x, y, s = tile
    z = x.to(tl.float64) - shift[None, :]
    residuals = tl.sum(z * w[None, :], 1) - (y.to(tl.float64) - y_shift)
    return (s * residuals)[:, None] * z, s * residuals * residuals


@triton.jit(do_not_specialize=["count"])
def partial_gradients(
    X: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    d: tl.tensor,
    Y: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    shifts: tl.tensor,
    width: tl.tensor,
    count: tl.int64,
    model: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program's share of one target's `Σ s·r·z`, followed by its `Σ s·r²`."""
    t, j = tl.program_id(1).to(tl.int64), tl.arange(0, COLUMNS)
    y = Y + t * y_column_stride
    source = X, x_row_stride, x_column_stride, d, y, y_row_stride, weights, order
    shift, y_shift = tl.load(shifts + j, j < width, 0), tl.load(shifts + width + t)
    w = tl.load(model + t * width + j, j < width, 0)
    sums, squares = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((ROWS,), tl.float64)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < count:
        products, errors = _products(_fetch(source, first, count, j, ROWS), shift, y_shift, w)
        sums += products
        squares += errors
        first += tl.num_programs(0) * ROWS
    out += (tl.program_id(0) * tl.num_programs(1) + t) * (width + 1)
    tl.store(out + j, tl.sum(sums, 0), j < width)
    tl.store(out + width, tl.sum(squares))


def epochs(
    X: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    d: tl.tensor,
    Y: tl.tensor,
    y_row_stride: tl.tensor,
    y_column_stride: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    shifts: tl.tensor,
    width: tl.tensor,
    count: tl.int64,
    model: tl.tensor,
    plan: tl.tensor,
    trail: tl.tensor,
    steps: tl.int64,
    batch: tl.int64,
    order_step: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take one target's `steps`. `plan` is the schedule, then the first and the later settings."""
    t, j = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    y = Y + t * y_column_stride
    source = X, x_row_stride, x_column_stride, d, y, y_row_stride, weights, order
    inside, field = j < width, tl.num_programs(0).to(tl.int64) * width
    shift, y_shift = tl.load(shifts + j, inside, 0), tl.load(shifts + width + t)
    at, trail_at = model + t * width + j, trail + t * width + j
    value, unit = tl.load(at + VALUE * field, inside, 0), tl.load(at + UNIT * field, inside, 0)
    gain, decay = tl.load(at + GAIN * field, inside, 0), tl.load(at + DECAY * field, inside, 0)
    clip, sums = tl.load(at + CLIP * field, inside, 0), tl.load(at + SUM * field, inside, 0)
    a = tl.load(at + SLOT * field, inside, 0)
    b = tl.load(at + (SLOT + 1) * field, inside, 0)
    c = tl.load(at + (SLOT + 2) * field, inside, 0)

    # Positions in `order`: the epoch's start, the tile's, and the end of the batch.
    start = tl.zeros((), tl.int64)
    first, last, step = start, tl.minimum(start + batch, count), start
    tile = _fetch(source, first, last, j, ROWS)
    while step < steps:
        ends_batch = first + ROWS >= last
        ends_epoch = ends_batch & (last == start + count)
        start = tl.where(ends_epoch, start + order_step, start)
        first = tl.where(ends_epoch, start, tl.where(ends_batch, last, first + ROWS))
        last = tl.where(ends_batch, tl.minimum(first + batch, start + count), last)
        # The next tile is on its way while this one is used.
        coming = _fetch(source, first, tl.where(ends_batch & (step + 1 == steps), 0, last), j, ROWS)
        sums += tl.sum(_products(tile, shift, y_shift, value * unit)[0], 0)
        tile = coming
        if ends_batch:
            settings = plan + 4 * steps + tl.where(step > 0, len(FIELDS.value), 0)
            numbers: tl.tuple = ()
            for i in tl.static_range(len(FIELDS.value)):
                numbers += (
                    tl.load(plan + LR * steps + step if i == LR_POSITION else settings + i),
                )
            rate, root = tl.load(plan + RATE * steps + step), tl.load(plan + ROOT * steps + step)
            mean = sums * tl.load(plan + SHARE * steps + step)
            value, state = take_step(
                value, mean, (a, b, c), gain, decay, Settings(*numbers), Factors(clip, rate, root)
            )
            if KEEPS_A:
                a = state[0]
            if KEEPS_B:
                b = state[1]
            if KEEPS_C:
                c = state[2]
            sums = tl.zeros_like(sums)
            step += 1
            if ends_epoch:
                tl.store(trail_at, value * unit, inside)
                trail_at += field

    tl.debug_barrier()  # several threads hold copies of what is overwritten here
    tl.store(at + WEIGHT * field, value * unit, inside)
    tl.store(at + VALUE * field, value, inside)
    tl.store(at + SUM * field, sums, inside)
    tl.store(at + SLOT * field, a, inside)
    tl.store(at + (SLOT + 1) * field, b, inside)
    tl.store(at + (SLOT + 2) * field, c, inside)


@functools.cache
def _specialize(rule: Rule, slots: tuple[bool, ...]) -> Any:
    names = {
        **{f"KEEPS_{name}": tl.constexpr(kept) for name, kept in zip("ABC", slots, strict=True)},
        "FIELDS": tl.constexpr(rule.settings._fields),
        "LR_POSITION": tl.constexpr(rule.settings._fields.index("lr")),
        "Settings": rule.settings,
        "take_step": port(step_of(rule), jit_plain, PRIMITIVES),
    }
    sizes = ["count", "steps", "batch", "order_step"]
    return triton.jit(rebind(epochs, names), do_not_specialize=sizes)


def _arguments(rows: Rows, shift: Tensor, width: int, batch: int) -> tuple[Any, dict[str, Any]]:
    """The leading arguments of both kernels, and their options."""
    X, Y, columns = rows.X, rows.Y, triton.next_power_of_2(width)
    height = min(triton.next_power_of_2(batch), _TILE // columns)
    options = {
        "ROWS": height,
        "COLUMNS": columns,
        "num_warps": min(max(max(height, 4) * columns // 512, 1), 8),
        "enable_fp_fusion": True,
    }
    source = X, *X.stride(), X.shape[1], Y, *Y.stride(), rows.weights, rows.order
    return (*source, shift, width, rows.size), options


def gradient(rows: Rows, shift: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """For each target, `Σ s·r·z` and `Σ s·r²`."""
    targets, width = weights.shape
    if targets > _FEW_TARGETS:
        return descent_eager.gradient(rows, shift, weights)
    arguments, options = _arguments(rows, shift, width, _TILE)
    parts = min(triton.cdiv(rows.size, options["ROWS"]), _PROGRAMS)
    out = weights.new_empty(parts, targets, width + 1)
    with torch.cuda.device_of(out):
        partial_gradients[(parts, targets)](*arguments, weights, out, **options)
    sums = out.sum(0)
    return sums[:, :width], sums[:, width]


def run(
    method: Method, model: Tensor, shift: Tensor, rows: Rows, batch: int, schedule: Any, epochs: int
) -> Tensor:
    """Take the `schedule`'s steps, and return the weights after each epoch.

    Without `rows.size`, a step uses the model's SUM as it is.
    """
    _, targets, width = model.shape
    if not rows.size:
        rows = Rows(model[0], model[0], None, None, 0)  # never read
    plan = torch.from_numpy(np.concatenate((schedule.ravel(), *method.settings)))
    trail = model.new_empty(epochs, targets, width)
    arguments, options = _arguments(rows, shift, width, batch)
    sizes = schedule.shape[1], batch, rows.order_step
    with torch.cuda.device_of(model):
        _specialize(method.rule, method.slots)[(targets,)](
            *arguments, model, plan.to(model.device, non_blocking=True), trail, *sizes, **options
        )
    return trail
