"""Eight float64s as one Numba value, so that a rule runs on vectors as it does on Triton's blocks.

A step of regression has too few weights for LLVM's own vectoriser, whose checks and scalar tails
would take longer than the work. Sums of lanes also have one order on every run.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from torchgd.kernels import rule
from torchgd.kernels.epochs.descent import LANES

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDICES = ir.VectorType(cgutils.int32_t, LANES)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _repeat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(
        ir.VectorType(value.type, LANES)(None), value, _INDICES.element(0)
    )
    return builder.shuffle_vector(first, first, _INDICES(None))


def _define(function: Any, emit: Any, *operands: Any) -> None:
    """Let compiled code call `function` on lanes. Numbers among its arguments are repeated."""

    def one(x: Any) -> Any:
        return _lanes if x == _lanes else None

    def two(x: Any, y: Any) -> Any:
        return one(x) or one(y)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = (
            value
            if kind == _lanes
            else _repeat(builder, context.cast(builder, value, kind, types.float64))
            for value, kind in zip(args, signature.args, strict=True)
        )
        return emit(builder, *vectors)

    type_callable(function)(lambda _: one if len(operands[0]) == 1 else two)
    for kinds in operands:
        lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str) -> Any:
    return lambda builder, x, y: getattr(builder, name)(x, y, flags=["contract"])


def _choice(comparison: str) -> Any:
    return lambda builder, x, y: builder.select(builder.fcmp_ordered(comparison, y, x), y, x)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)


# Stand-ins for the primitives. They are classes so that `port` does not take them for helpers.
sqrt, maximum, minimum = (type(name, (), {}) for name in ("sqrt", "maximum", "minimum"))
PRIMITIVES = {rule.sqrt: sqrt, rule.maximum: maximum, rule.minimum: minimum}

_PAIRS = (_lanes, _lanes), (_lanes, types.Number), (types.Number, _lanes)
for _function, _emit in {
    operator.add: _arithmetic("fadd"),
    operator.iadd: _arithmetic("fadd"),
    operator.sub: _arithmetic("fsub"),
    operator.mul: _arithmetic("fmul"),
    operator.truediv: _arithmetic("fdiv"),
    maximum: _choice(">"),
    minimum: _choice("<"),
}.items():
    _define(_function, _emit, *_PAIRS)
_define(operator.neg, lambda builder, x: builder.fneg(x), (_lanes,))
_define(sqrt, lambda builder, x: _call(builder, f"llvm.sqrt.v{LANES}f64", _VECTOR, x), (_lanes,))


@intrinsic
def zeros(_context: Any) -> Any:
    return _lanes(), lambda *_: _VECTOR(None)


@intrinsic
def load(_context: Any, _address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _VECTOR.as_pointer()), align=8)

    return _lanes(types.int64), emit


@intrinsic
def load_first(_context: Any, _address: Any, dtype: Any, _count: Any) -> Any:
    """Up to `count` numbers of a float dtype, then zeros. It reads no memory beyond them."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(dtype.instance_type), LANES)
        mask = builder.icmp_signed("<", _INDICES(list(range(LANES))), _repeat(builder, args[2]))
        name = f"llvm.masked.load.v{LANES}f{dtype.instance_type.bitwidth}.p0"
        at = builder.inttoptr(args[0], stored.as_pointer())
        values = _call(builder, name, stored, at, cgutils.int32_t(4), mask, stored(None))
        return values if stored == _VECTOR else builder.fpext(values, _VECTOR)

    return _lanes(types.int64, dtype, types.int32), emit


@intrinsic
def store(_context: Any, _address: Any, _values: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], _VECTOR.as_pointer()), align=8)

    return types.void(types.int64, _lanes), emit


@intrinsic
def total(_context: Any, _values: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values, half = args[0], LANES // 2
        while half:
            swapped = _INDICES([lane ^ half for lane in range(LANES)])
            values = builder.fadd(values, builder.shuffle_vector(values, values, swapped))
            half //= 2
        return builder.extract_element(values, _INDICES.element(0))

    return types.float64(_lanes), emit
