"""Whole epochs of gradient-descent regression in one Numba call."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from torchgd.kernels.epochs import gradient_cpu, lanes
from torchgd.kernels.epochs.descent import (
    CLIP,
    DECAY,
    GAIN,
    LANES,
    LR,
    RATE,
    ROOT,
    SHARE,
    SLOT,
    SUM,
    UNIT,
    VALUE,
    WEIGHT,
    Method,
    Rows,
    step_of,
)
from torchgd.kernels.epochs.gradient_cpu import extremes, gradient
from torchgd.kernels.host_rows import address_of, aligned_zeros
from torchgd.kernels.native import compile_cached, helper, pointer, tuple_reader
from torchgd.kernels.porting import port
from torchgd.kernels.rule import Factors, Rule

__all__ = ["MOST_FUSED", "NUMPY", "extremes", "gradient", "place", "run"]

NUMPY = True  # whether it takes arrays, and not tensors
MOST_FUSED = 2**18  # elements in a batch: a larger one is worth sharing among threads
_BYTES = 8 * LANES

# Bound for each variant by `_compile`.
add_rows: Any = None
take_step: Any = None
read_settings: Any = None
keeps: Any = None
lr_position: Any = None


class _Job(NamedTuple):
    model: int
    field: int  # bytes
    first_settings: int
    settings: int
    schedule: int
    steps: int  # in an epoch
    epochs: int
    batch: int
    rows: int  # in an epoch
    order_step: int  # from one epoch to the next
    trail: int  # float64 (epochs, targets, width): the weights after each
    spare: int


_read_job = tuple_reader(_Job, types.int64, types.int64)


def _run(address: int, rows_address: int) -> None:
    job = _read_job(address)
    model, field, settings = job.model, job.field, job.first_settings
    plan, stride, zero = pointer(job.schedule, np.float64), job.epochs * job.steps, lanes.zeros()
    for epoch in range(job.epochs):
        start = epoch * job.order_step
        for step in range(job.steps):
            first, i = start + step * job.batch, epoch * job.steps + step
            if job.rows:
                last = min(first + job.batch, start + job.rows)
                add_rows(first, last, rows_address, model + SUM * field, job.spare)
            pointer(settings, np.float64)[lr_position] = plan[LR * stride + i]
            h, settings = read_settings(settings), job.settings
            rate, root = plan[RATE * stride + i], plan[ROOT * stride + i]
            share = plan[SHARE * stride + i]
            for at in range(model, model + field, _BYTES):
                a, b, c = at + SLOT * field, at + (SLOT + 1) * field, at + (SLOT + 2) * field
                state = (
                    lanes.load(a) if keeps[0] else zero,
                    lanes.load(b) if keeps[1] else zero,
                    lanes.load(c) if keeps[2] else zero,
                )
                value, state = take_step(
                    lanes.load(at + VALUE * field),
                    lanes.load(at + SUM * field) * share,
                    state,
                    lanes.load(at + GAIN * field),
                    lanes.load(at + DECAY * field),
                    h,
                    Factors(lanes.load(at + CLIP * field), rate, root),
                )
                lanes.store(at + WEIGHT * field, value * lanes.load(at + UNIT * field))
                lanes.store(at + VALUE * field, value)
                lanes.store(at + SUM * field, zero)
                if keeps[0]:
                    lanes.store(a, state[0])
                if keeps[1]:
                    lanes.store(b, state[1])
                if keeps[2]:
                    lanes.store(c, state[2])
        for j in range(0, field, _BYTES):
            lanes.store(job.trail + epoch * field + j, lanes.load(model + WEIGHT * field + j))


@functools.cache
def _compile(rule: Rule, slots: tuple[bool, ...], sparse: bool) -> Any:
    names = {
        "add_rows": gradient_cpu.adder(sparse),
        "take_step": port(step_of(rule), helper, lanes.PRIMITIVES),
        "read_settings": tuple_reader(rule.settings, types.float64),
        "keeps": slots,
        "lr_position": rule.settings._fields.index("lr"),
    }
    return compile_cached(
        numba.njit,
        _run,
        "void(int64, int64)",
        names=names,
        sources=[rule.update],
        variant=(rule.settings._fields, slots, sparse),
        nogil=True,
        no_cfunc_wrapper=True,
    )


def place(array: Any, device: Any) -> Any:
    """A float64 copy that the kernels may use."""
    copy = aligned_zeros(*array.shape)
    copy[...] = array
    return copy


def run(
    method: Method, model: Any, shift: Any, rows: Rows, batch: int, schedule: Any, epochs: int
) -> Any:
    """Take the `schedule`'s steps, and return the weights after each epoch.

    Without `rows.size`, a step uses the model's SUM as it is.
    """
    _, targets, columns = model.shape
    settings, trail = np.array(method.settings), np.empty((epochs, targets, columns))
    spare = aligned_zeros(gradient_cpu.spare_size(targets, columns))
    job = _Job(
        address_of(model),
        model.strides[0],
        address_of(settings[0]),
        address_of(settings[1]),
        address_of(schedule),
        schedule.shape[1] // epochs,
        epochs,
        batch,
        rows.size,
        rows.order_step,
        address_of(trail),
        address_of(spare),
    )
    words = np.array(job + (gradient_cpu.describe(rows, shift, model) if rows.size else ()))
    kernel = _compile(method.rule, method.slots, bool(rows.size) and gradient_cpu.is_sparse(rows))
    kernel(address_of(words), address_of(words) + 8 * len(job))
    return trail
