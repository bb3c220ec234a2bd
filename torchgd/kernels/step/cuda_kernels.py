"""The Triton kernels. `cuda.py` binds the names that vary, and launches them.

All take the same arguments, so that Triton builds one launcher: the table's address, the address of
the kernel's float64 output or input, and the number of rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from torchgd.kernels import rule
from torchgd.kernels.porting import port, rebind
from torchgd.kernels.rule import Factors, Rule
from torchgd.kernels.step import element, half, table

BLOCK = tl.constexpr(table.BLOCK)
PIECE = tl.constexpr(table.BLOCK // 4)
HEADER = tl.constexpr(table.HEADER)
WIDTH = tl.constexpr(table.WIDTH)
MAX_NORM = tl.constexpr(table.MAX_NORM)
SKIP = tl.constexpr(table.SKIP)
WEIGHT = tl.constexpr(table.WEIGHT)
STATE = tl.constexpr(table.STATE)
COUNT = tl.constexpr(table.COUNT)
REMAINDER = tl.constexpr(table.REMAINDER)
GRAD = tl.constexpr(table.GRAD)
START = tl.constexpr(table.START)
SIZE = tl.constexpr(table.SIZE)
SETTINGS = tl.constexpr(table.SETTINGS)
RATE = tl.constexpr(table.RATE)
ROOT = tl.constexpr(table.ROOT)

_STORED = {torch.float32: tl.float32, torch.float64: tl.float64} | dict.fromkeys(
    half.CODECS, tl.int16
)

# Bound for each variant by `specialize`.
REAL: Any = None
WEIGHT_TYPE: Any = None
GRAD_TYPE: Any = None
SLOT_TYPE: Any = None
VECTOR: Any = None
HAS_REMAINDER: Any = None
ROUNDS_STATE: Any = None
KEEPS_A: Any = None
KEEPS_B: Any = None
KEEPS_C: Any = None
Settings: Any = None
FIELDS: Any = None
function: Any = None


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # where `tl.sqrt` is an approximation
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y > x, y, x)


@triton.jit
def _minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y < x, y, x)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _to_int16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int16)


@triton.jit
def _to_int32(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32)


@triton.jit
def _to_float32(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def _to_float64(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64)


def jit_plain(function: Any) -> Any:
    # Triton refuses globals that it cannot compile, even those that only an annotation names,
    # and its interpreter wants `tl` among them.
    unused = function.__globals__.keys() - {*function.__code__.co_names, "__name__", "__builtins__"}
    return triton.jit(rebind(function, dict.fromkeys(unused, tl.tensor) | {"tl": tl}))


PRIMITIVES = {
    rule.sqrt: _sqrt,
    rule.power: _power,
    rule.maximum: _maximum,
    rule.minimum: _minimum,
    half.as_bits: _as_bits,
    half.as_float: _as_float,
    half.to_int16: _to_int16,
    half.to_int32: _to_int32,
    element.to_float32: _to_float32,
    element.to_float64: _to_float64,
}
_clip_factor = port(rule.clip_factor, jit_plain, PRIMITIVES)


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def _floats(words: tl.tensor) -> tl.tensor:
    return words.to(tl.pointer_type(tl.float64))


@triton.jit
def _find_row(words: tl.tensor, rows: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The row that owns `block`."""
    low = 0
    high = rows
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(words + HEADER + middle * WIDTH + START) <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return words + HEADER + low * WIDTH


@triton.jit
def _read_settings(
    words: tl.tensor, row: tl.tensor, count: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    first = _floats(words + tl.load(row + SETTINGS))
    values: tl.tuple = ()
    for i in tl.static_range(count):
        values += (tl.load(first + i).to(dtype),)
    return values


@triton.jit
def _skips(words: tl.tensor, norm_address: tl.tensor) -> tl.tensor:
    skip = tl.load(words + SKIP) != 0
    if skip:
        norm = tl.load(_pointer(norm_address, tl.float64))
        skip = norm - norm != 0
    return skip


@triton.jit
def _block_of(
    row: tl.tensor,
    column: tl.constexpr,
    first: tl.tensor,
    dtype: tl.constexpr,
    size: tl.constexpr,
    vector: tl.constexpr,
) -> tl.tensor:
    """Pointers to `size` elements of one operand. A thread moves `vector` of them at once."""
    start = _pointer(tl.load(row + column), dtype) + first
    start = tl.multiple_of(start, vector * start.dtype.element_ty.primitive_bitwidth // 8)
    return start + tl.arange(0, size)


def count(address: tl.int64, norm_address: tl.int64, rows: tl.int32) -> None:
    """Advance one row's step count, and note its corrections.

    `update` cannot do this itself: its blocks would race to read the count.
    """
    words = _pointer(address, tl.int64)
    row = words + HEADER + tl.program_id(0) * WIDTH
    selected = tl.load(row + WIDTH + START) > tl.load(row + START)
    if selected & ~_skips(words, norm_address):
        counter = _pointer(tl.load(row + COUNT), tl.float64)
        t = tl.load(counter) + 1
        h = Settings(*_read_settings(words, row, len(FIELDS.value), tl.float64))
        rate, root = function(h, t)
        tl.debug_barrier()
        tl.store(counter, t)
        tl.store(_floats(row + RATE), rate)
        tl.store(_floats(row + ROOT), root)


def _update_block(
    row: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    h: tl.tuple,
    factors: tl.tuple,
    size: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    w_at = _block_of(row, WEIGHT, first, WEIGHT_TYPE, size, vector)
    w = tl.load(w_at, mask)
    g = tl.load(_block_of(row, GRAD, first, GRAD_TYPE, size, vector), mask)
    r = tl.zeros((size,), tl.int16)
    a = tl.zeros((size,), SLOT_TYPE)
    b = a
    c = a
    t = tl.zeros((), tl.int64)
    if HAS_REMAINDER:
        r_at = _block_of(row, REMAINDER, first, tl.int16, size, vector)
        r = tl.load(r_at, mask)
    if KEEPS_A:
        a_at = _block_of(row, STATE, first, SLOT_TYPE, size, vector)
        a = tl.load(a_at, mask)
    if KEEPS_B:
        b_at = _block_of(row, STATE + 1, first, SLOT_TYPE, size, vector)
        b = tl.load(b_at, mask)
    if KEEPS_C:
        c_at = _block_of(row, STATE + 2, first, SLOT_TYPE, size, vector)
        c = tl.load(c_at, mask)
    if ROUNDS_STATE:
        t = tl.load(_pointer(tl.load(row + COUNT), tl.float64)).to(tl.int64)
    w, r, state = function(w, r, g, (a, b, c), h, factors, first + tl.arange(0, size), t)
    tl.store(w_at, w, mask)
    if HAS_REMAINDER:
        tl.store(r_at, r, mask)
    if KEEPS_A:
        tl.store(a_at, state[0], mask)
    if KEEPS_B:
        tl.store(b_at, state[1], mask)
    if KEEPS_C:
        tl.store(c_at, state[2], mask)


def update(address: tl.int64, norm_address: tl.int64, rows: tl.int32) -> None:
    """Apply the rule to one block."""
    words = _pointer(address, tl.int64)
    if ~_skips(words, norm_address):
        clip = tl.full((), 1, REAL)
        max_norm = tl.load(_floats(words + MAX_NORM))
        if max_norm >= 0:
            clip = _clip_factor(tl.load(_pointer(norm_address, tl.float64)), max_norm).to(REAL)

        block = tl.program_id(0)
        row = _find_row(words, rows, block)
        h = Settings(*_read_settings(words, row, len(FIELDS.value), REAL))
        rate = tl.load(_floats(row + RATE)).to(REAL)
        factors = Factors(clip, rate, tl.load(_floats(row + ROOT)).to(REAL))

        first = (block - tl.load(row + START)) * BLOCK
        left = tl.load(row + SIZE) - first
        address_bits = tl.load(row + WEIGHT) | tl.load(row + REMAINDER) | tl.load(row + GRAD)
        for slot in tl.static_range(3):
            address_bits |= tl.load(row + STATE + slot)
        if (left >= BLOCK) & (address_bits % 16 == 0):
            _update_block(row, first, None, h, factors, BLOCK, VECTOR)
        else:  # in pieces, or this rare path's registers would limit the occupancy of all
            done = 0
            while (done < left) & (done < BLOCK):
                _update_block(
                    row, first + done, tl.arange(0, PIECE) < left - done, h, factors, PIECE, 1
                )
                done += PIECE


def partial_norms(address: tl.int64, norms_address: tl.int64, rows: tl.int32) -> None:
    """The norm of one program's share of the gradients, in float64, where float32 cannot overflow.

    It reads from the last block to the first, which leaves in the cache what `update` wants first.
    """
    words = _pointer(address, tl.int64)
    squares = tl.zeros((BLOCK,), tl.float64)
    block = tl.load(words + HEADER + rows * WIDTH + START) - 1 - tl.program_id(0)
    while block >= 0:
        row = _find_row(words, rows, block)
        first = (block - tl.load(row + START)) * BLOCK
        left = tl.load(row + SIZE) - first
        if (left >= BLOCK) & (tl.load(row + GRAD) % 16 == 0):
            g = tl.load(_block_of(row, GRAD, first, GRAD_TYPE, BLOCK, VECTOR))
        else:
            g = tl.load(
                _block_of(row, GRAD, first, GRAD_TYPE, BLOCK, 1), tl.arange(0, BLOCK) < left, 0
            )
        value = function(g, 0).to(tl.float64)
        squares += value * value
        block -= tl.num_programs(0)
    tl.store(_pointer(norms_address, tl.float64) + tl.program_id(0), tl.sqrt(tl.sum(squares)))


def specialize(kernel: Any, update_rule: Rule, kind: table.Kind) -> Any:
    """One of the kernels above, for a rule and a kind of row."""
    called = {
        count: update_rule.corrections,
        update: element.stepper(update_rule, kind),
        partial_norms: element.reader(kind.grad),
    }
    # Operands that moved unequal numbers of elements would be reshuffled through shared memory.
    moved = [kind.grad]
    if kernel is update:
        moved += [kind.weight, kind.state] if any(kind.slots) else [kind.weight]
    names = {
        "REAL": tl.constexpr(_STORED[kind.real]),
        "WEIGHT_TYPE": tl.constexpr(_STORED[kind.weight]),
        "GRAD_TYPE": tl.constexpr(_STORED[kind.grad]),
        "SLOT_TYPE": tl.constexpr(_STORED[kind.state]),
        "VECTOR": tl.constexpr(16 // max(dtype.itemsize for dtype in moved)),
        "HAS_REMAINDER": tl.constexpr(kind.has_remainder),
        "ROUNDS_STATE": tl.constexpr(kind.rounds_state),
        "KEEPS_A": tl.constexpr(kind.slots[0]),
        "KEEPS_B": tl.constexpr(kind.slots[1]),
        "KEEPS_C": tl.constexpr(kind.slots[2]),
        "Settings": update_rule.settings,
        "FIELDS": tl.constexpr(update_rule.settings._fields),  # their order shapes the code
        "function": port(called[kernel], jit_plain, PRIMITIVES),
    }
    names["_update_block"] = triton.jit(rebind(_update_block, names))
    return triton.jit(rebind(kernel, names), do_not_specialize=[0, 1, 2])
