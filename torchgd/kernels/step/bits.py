"""A 32-bit integer for Numba, whose own integers grow to 64 bits at the first operation.

The arithmetic in `half.py` then fills a vector with 16 lanes instead of 8.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

_INT32 = ir.IntType(32)


class Bits(types.Type):  # type: ignore[misc]
    """Signed, and wrapping. An operation with any other integer gives `Bits` again."""

    def can_convert_from(self, _context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Integer) else None


_BITS = Bits("Bits")
register_model(Bits)(lambda manager, type_: models.PrimitiveModel(manager, type_, _INT32))


@lower_cast(types.IntegerLiteral, Bits)
@lower_cast(types.Integer, Bits)
def _from_integer(context: Any, builder: Any, source: Any, _target: Any, value: Any) -> Any:
    return context.cast(builder, value, source, types.int32)


@intrinsic
def to_int32(_context: Any, x: Any) -> Any:
    return _BITS(x), lambda context, builder, _, args: context.cast(builder, args[0], x, _BITS)


@intrinsic
def to_int16(_context: Any, _x: Any) -> Any:
    return types.int16(_BITS), lambda _, builder, __, args: builder.trunc(args[0], ir.IntType(16))


@intrinsic
def as_bits(_context: Any, _x: Any) -> Any:
    return _BITS(types.float32), lambda _, builder, __, args: builder.bitcast(args[0], _INT32)


@intrinsic
def as_float(_context: Any, _x: Any) -> Any:
    single = ir.FloatType()
    return types.float32(_BITS), lambda _, builder, __, args: builder.bitcast(args[0], single)


def _define(function: Any, instruction: Any, result: Any = _BITS) -> None:
    """Make `function(x, y)` an instruction on 32 bits, if either argument is `Bits`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return instruction(builder, *(context.cast(builder, *pair, _BITS) for pair in pairs))

    type_callable(function)(lambda _: lambda x, y: result if _BITS in (x, y) else None)
    for pair in ((Bits, Bits), (Bits, types.Integer), (types.Integer, Bits)):
        lower_builtin(function, *pair)(emit)


_define(operator.add, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.mul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.lshift, ir.IRBuilder.shl)
_define(operator.rshift, ir.IRBuilder.ashr)
_define(operator.lt, lambda builder, x, y: builder.icmp_signed("<", x, y), types.boolean)
_define(operator.gt, lambda builder, x, y: builder.icmp_signed(">", x, y), types.boolean)
