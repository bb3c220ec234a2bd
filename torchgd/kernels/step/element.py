"""One element's step, from its stored form back to its stored form, for both compilers."""

from __future__ import annotations

from typing import Any

import torch

from torchgd.kernels.porting import rebind
from torchgd.kernels.rule import Factors, Number, Rule, State
from torchgd.kernels.step import half
from torchgd.kernels.step.half import slot_noise
from torchgd.kernels.step.table import Kind

# Bound for each variant by `stepper`.
update: Any = None
to_real: Any = None
read_weight: Any = None
read_grad: Any = None
read_slot: Any = None
write_weight: Any = None
write_slot: Any = None


def to_float32(x: Number) -> Number:
    return x.float()


def to_float64(x: Number) -> Number:
    return x.double()


def _read_plain(stored: Number, remainder: Number) -> Number:
    return stored


def _write_plain(x: Number) -> tuple[Number, Number]:
    return x, x  # no remainder is stored


def _keep(x: Number, noise: Number) -> Number:
    return x


def _step_plain(
    w: Number, remainder: Number, g: Number, state: State, h: Any, k: Factors, i: Number, t: Number
) -> tuple[Number, Number, State]:
    w, state = update(w, g, state, h, k)
    return w, remainder, state


def _step_converting(
    w: Number, remainder: Number, g: Number, state: State, h: Any, k: Factors, i: Number, t: Number
) -> tuple[Number, Number, State]:
    a = to_real(read_slot(state[0], 0))
    b = to_real(read_slot(state[1], 0))
    c = to_real(read_slot(state[2], 0))
    value, new = update(read_weight(w, remainder), to_real(read_grad(g, 0)), (a, b, c), h, k)
    high, low = write_weight(value)
    noise = slot_noise(i, t)
    slots = write_slot(new[0], noise[0]), write_slot(new[1], noise[1]), write_slot(new[2], noise[2])
    return high, low, slots


def reader(dtype: torch.dtype) -> Any:
    """`(stored, remainder) -> value` for elements of `dtype`."""
    return half.CODECS[dtype][0] if dtype in half.CODECS else _read_plain


def stepper(rule: Rule, kind: Kind) -> Any:
    """`(w, remainder, g, state, h, factors, position, t) -> (w, remainder, state)`, as stored."""
    if kind.weight == kind.grad == kind.state == kind.real:  # this compiles sooner
        return rebind(_step_plain, {"update": rule.update})
    names = {
        "update": rule.update,
        "to_real": to_float64 if kind.real == torch.float64 else to_float32,
        "read_weight": reader(kind.weight),
        "read_grad": reader(kind.grad),
        "read_slot": reader(kind.state),
        "write_weight": half.CODECS[kind.weight][1] if kind.has_remainder else _write_plain,
        "write_slot": half.round_at_random if kind.rounds_state else _keep,
    }
    return rebind(_step_converting, names)
