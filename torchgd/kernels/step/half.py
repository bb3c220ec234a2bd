"""Half-precision storage, as integer arithmetic that every back end runs; see `rule.py`.

A half-precision weight is the top of a 32-bit *code*, rounded to nearest, and its `remainder` is
what that rounding left, as a signed count of 65536ths of the weight's last place. For bfloat16 the
code is the float32 value itself. A remainder is never more than half a place, so one that has gone
stale, because the weight was overwritten, does not move the new weight.

Stored values are int16 here, and all else is taken modulo 2³². A comparison is written as
`(a - b) >> 31`, which is all ones where `a < b`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchgd.kernels.rule import Number, maximum, minimum

REMAINDER = "remainder"
"""The remainder's name in `optimizer.state[p]`."""


# The primitives, which each compiler replaces with its own.


def as_bits(x: Tensor) -> Tensor:
    return x.float().view(torch.int32)


def as_float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def to_int16(x: Tensor) -> Tensor:
    return x.short()


def to_int32(x: Tensor) -> Tensor:
    return x.int()


def read_bfloat16(stored: Number, remainder: Number) -> Number:
    return as_float(_join(stored, remainder))


def write_bfloat16(x: Number) -> tuple[Number, Number]:
    return _split(_bfloat16_code(x))


def round_at_random(x: Number, noise: Number) -> Number:
    """The bfloat16 below or above `x`, with odds that leave no bias if `noise` is uniform."""
    return to_int16((_bfloat16_code(x) + (noise & 0xFFFF)) >> 16)


def read_float16(stored: Number, remainder: Number) -> Number:
    code = _join(stored, remainder)
    magnitude = code & 0x7FFFFFFF
    subnormal = (magnitude - 0x04000000) >> 31
    not_finite = (0x7BFFFFFF - magnitude) >> 31
    bits = (magnitude >> 3) + 0x38000000 + (subnormal & 0x00800000)  # the exponent's bias is 127
    value = as_float(bits | (not_finite & 0x7F800000)) - as_float(subnormal & 0x38800000)
    return as_float(as_bits(value) | (code ^ magnitude))


def write_float16(x: Number) -> tuple[Number, Number]:
    magnitude = as_bits(x) & 0x7FFFFFFF
    subnormal = (magnitude - 0x38800000) >> 31  # below 2⁻¹⁴; adding that lines up the digits
    nan = (0x7F800000 - magnitude) >> 31
    bits = as_bits(as_float(magnitude) + as_float(subnormal & 0x38800000))
    bits = minimum(bits, 0x47800000) - 0x38000000 - (subnormal & 0x00800000)  # 2¹⁶ is infinite
    return _split((bits << 3) | (nan & 0x02000000) | (as_bits(x) ^ magnitude))


def slot_noise(position: Number, t: Number) -> tuple[Number, Number, Number]:
    """Noise for an element's three slots, from only its position and its tensor's step count."""
    bits = _scramble(to_int32(position) ^ _scramble(to_int32(t)))
    return bits, bits >> 16, bits >> 8


def _bfloat16_code(x: Number) -> Number:
    magnitude = as_bits(x) & 0x7FFFFFFF
    return minimum(magnitude, 0x7FC00000) | (as_bits(x) ^ magnitude)  # rounding keeps this NaN


def _join(stored: Number, remainder: Number) -> Number:
    code = to_int32(stored) << 16
    magnitude = code & 0x7FFFFFFF
    return maximum(magnitude + remainder, 0) | (code ^ magnitude)  # a zero may be new


def _split(code: Number) -> tuple[Number, Number]:
    """Ties go away from zero, so that every remainder fits."""
    return to_int16((code + 0x8000) >> 16), to_int16(code)


def _scramble(x: Number) -> Number:
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


CODECS = {
    torch.bfloat16: (read_bfloat16, write_bfloat16),
    torch.float16: (read_float16, write_float16),
}
"""For each half-precision dtype, `(stored, remainder) -> float32` and its inverse."""
