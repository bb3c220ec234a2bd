"""The CPU back end: Numba kernels over the table, on torch's threads."""

import ctypes
import functools
import math
from typing import Any

import numba
import numpy as np
import torch

from torchgd.kernels import rule as primitives
from torchgd.kernels.native import Pointer, compile_cached, helper, pointer, tuple_reader
from torchgd.kernels.porting import port
from torchgd.kernels.rule import Factors, Group, Guard, Number, Rule
from torchgd.kernels.step import bits, element, half
from torchgd.kernels.step.table import (
    BLOCK,
    CLIP,
    COUNT,
    GRAD,
    HEADER,
    PARTS,
    RATE,
    REMAINDER,
    ROOT,
    ROWS,
    SETTINGS,
    SIZE,
    START,
    STATE,
    SUMS,
    WEIGHT,
    WIDTH,
    Kind,
    Selection,
    tensor_settings,
)
from torchgd.kernels.threads import parallel_for

_GRAIN = 32  # blocks: less work than this is not worth waking a thread for
_MOST_PARTS = 256  # the norm is summed in fixed parts, so the thread count does not change it
_SIGNATURE = "void(int64, int64, int64)"

_STORED = {torch.float32: numba.float32, torch.float64: numba.float64} | dict.fromkeys(
    half.CODECS, numba.int16
)

# Bound for each variant by `_compile`.
real: Any = None
weight_type: Any = None
grad_type: Any = None
slot_type: Any = None
keeps: Any = None
has_remainder: Any = None
rounds_state: Any = None
read_settings: Any = None
function: Any = None


@helper
def _maximum(x: float, y: float) -> float:
    return y if y > x else x


@helper
def _minimum(x: float, y: float) -> float:
    return y if y < x else x


PRIMITIVES = {
    primitives.sqrt: math.sqrt,
    primitives.power: math.pow,
    primitives.maximum: _maximum,
    primitives.minimum: _minimum,
    half.as_bits: bits.as_bits,
    half.as_float: bits.as_float,
    half.to_int16: bits.to_int16,
    half.to_int32: bits.to_int32,
    element.to_float32: numba.float32,
    element.to_float64: numba.float64,
}


@helper
def _first_row(table: Pointer, block: int) -> int:
    """The row that owns `block`."""
    low, high = 0, table[ROWS]
    while high - low > 1:
        middle = low + high >> 1
        if table[HEADER + middle * WIDTH + START] <= block:
            low = middle
        else:
            high = middle
    return HEADER + low * WIDTH


@helper
def _elements(table: Pointer, row: int, begin: int, end: int) -> tuple[int, int]:
    """The range of a row's elements that lies in the blocks from `begin` to `end`."""
    start = table[row + START]
    first = _maximum(begin - start, 0) * BLOCK
    last = (_minimum(end, table[row + WIDTH + START]) - start) * BLOCK
    return first, _minimum(last, table[row + SIZE]) if last else 0


def _count(begin: int, end: int, address: int) -> None:
    """Advance the step counts of some rows, and note their corrections."""
    table, floats = pointer(address, np.int64), pointer(address, np.float64)
    settings, t, corrections = 0, 0.0, (1.0, 1.0)
    for row in range(HEADER + begin * WIDTH, HEADER + end * WIDTH, WIDTH):
        if table[row + WIDTH + START] > table[row + START]:
            count = pointer(table[row + COUNT], np.float64)
            count[0] += 1
            if table[row + SETTINGS] != settings or count[0] != t:  # neighbours mostly agree
                settings, t = table[row + SETTINGS], count[0]
                corrections = function(read_settings(address + 8 * settings), t)
            floats[row + RATE], floats[row + ROOT] = corrections


def _update(begin: int, end: int, address: int) -> None:
    """Apply the rule to some blocks."""
    table, floats = pointer(address, np.int64), pointer(address, np.float64)
    zero = slot_type(0)
    row = _first_row(table, begin)
    while table[row + START] < end:
        first, last = _elements(table, row, begin, end)
        if last:
            h = read_settings(address + 8 * table[row + SETTINGS])
            factors = Factors(
                real(floats[CLIP]), real(floats[row + RATE]), real(floats[row + ROOT])
            )
            t = np.int64(pointer(table[row + COUNT], np.float64)[0]) if rounds_state else 0
            w, g = pointer(table[row + WEIGHT], weight_type), pointer(table[row + GRAD], grad_type)
            r = pointer(table[row + REMAINDER], np.int16)
            a = pointer(table[row + STATE], slot_type)
            b = pointer(table[row + STATE + 1], slot_type)
            c = pointer(table[row + STATE + 2], slot_type)
            for i in range(first, last):
                old = (
                    a[i] if keeps[0] else zero,
                    b[i] if keeps[1] else zero,
                    c[i] if keeps[2] else zero,
                )
                w[i], remainder, state = function(
                    w[i], r[i] if has_remainder else 0, g[i], old, h, factors, i, t
                )
                if has_remainder:
                    r[i] = remainder
                if keeps[0]:
                    a[i] = state[0]
                if keeps[1]:
                    b[i] = state[1]
                if keeps[2]:
                    c[i] = state[2]
        row += WIDTH


def _sum_squares(first_part: int, last_part: int, address: int) -> None:
    """Sum the squared gradients of some parts, in float64, where float32 cannot overflow."""
    table = pointer(address, np.int64)
    blocks = table[HEADER + table[ROWS] * WIDTH + START]
    for part in range(first_part, last_part):
        begin, end = blocks * part // table[PARTS], blocks * (part + 1) // table[PARTS]
        total = 0.0
        row = _first_row(table, begin)
        while table[row + START] < end:
            first, last = _elements(table, row, begin, end)
            g = pointer(table[row + GRAD], grad_type)
            for i in range(first, last):
                value = np.float64(function(g[i], 0))
                total += value * value
            row += WIDTH
        pointer(table[SUMS], np.float64)[part] = total


def _compile(kernel: Any, called: Any, variant: object, names: dict[str, Any], **flags: Any) -> Any:
    """`kernel`, with `called` as its `function`."""
    names = names | {"function": port(called, helper, PRIMITIVES)}
    return compile_cached(
        numba.cfunc, kernel, _SIGNATURE, names=names, sources=[called], variant=variant, **flags
    )


@functools.cache
def _compile_count(rule: Rule) -> Any:
    names = {"read_settings": tuple_reader(rule.settings, numba.float64)}
    return _compile(_count, rule.corrections, rule.settings._fields, names)


def _compile_update(rule: Rule, kind: Kind) -> Any:
    names = {
        "real": _STORED[kind.real],
        "weight_type": _STORED[kind.weight],
        "grad_type": _STORED[kind.grad],
        "slot_type": _STORED[kind.state],
        "keeps": kind.slots,
        "has_remainder": kind.has_remainder,
        "rounds_state": kind.rounds_state,
        "read_settings": tuple_reader(rule.settings, _STORED[kind.real]),
    }
    return _compile(_update, element.stepper(rule, kind), (rule.settings._fields, kind), names)


@functools.cache
def _compile_sum(dtype: torch.dtype) -> Any:
    flags = {"reassoc", "contract"}  # they let the sum vectorise; NaN and inf still count
    names = {"grad_type": _STORED[dtype]}
    return _compile(_sum_squares, element.reader(dtype), dtype, names, fastmath=flags)


class Kernels:
    """One rule's kernels for one kind of row."""

    def __init__(self, rule: Rule, kind: Kind) -> None:
        self.grad_dtype = kind.grad
        self.update = _compile_update(rule, kind)
        self.count = _compile_count(rule) if kind.counted else None


class Batch:
    """The rows that a table selects, for one step."""

    def __init__(
        self, kernels: Kernels, selection: Selection, groups: list[Group], guard: Guard | None
    ) -> None:
        self._kernels, self._guard = kernels, guard
        self._groups = groups  # the table alone would not keep a temporary gradient alive
        self._table, self._address, self._blocks = selection
        for word, value in tensor_settings(self._table, groups):
            self._table.view(np.float64)[word] = value.item()

    def norms(self) -> list[float]:
        parts = min(self._blocks // _GRAIN + 1, _MOST_PARTS)
        sums = (ctypes.c_double * parts)()
        self._table[SUMS], self._table[PARTS] = ctypes.addressof(sums), parts
        parallel_for(parts, 1, _compile_sum(self._kernels.grad_dtype).address, self._address)
        return [math.sqrt(sum(sums))]

    def apply(self, norm: Number) -> None:
        if self._guard is not None:
            norm = float(norm)
            if self._guard.skips(norm):
                return
            self._table.view(np.float64)[CLIP] = self._guard.clip(norm)
        kernels = self._kernels
        if kernels.count is not None:
            rows = int(self._table[ROWS])
            parallel_for(rows, rows, kernels.count.address, self._address)
        parallel_for(self._blocks, _GRAIN, kernels.update.address, self._address)
