"""The CPU back end: Numba kernels over the table, on torch's threads."""

import ctypes
import functools
import math
from typing import Any

import numba
import numpy as np

from torchgd.kernels import rule as primitives
from torchgd.kernels.native import Pointer, compile_cached, helper, pointer, tuple_reader
from torchgd.kernels.porting import port
from torchgd.kernels.rule import Factors, Group, Guard, Number, Rule
from torchgd.kernels.table import (
    BLOCK,
    CLIP,
    COUNT,
    GRAD,
    HEADER,
    PARTS,
    RATE,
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

# Bound for each variant by `_compile`.
real: Any = None
keeps: Any = None
read_settings: Any = None
rule_function: Any = None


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
                corrections = rule_function(read_settings(address + 8 * settings), t)
            floats[row + RATE], floats[row + ROOT] = corrections


def _update(begin: int, end: int, address: int) -> None:
    """Apply the rule to some blocks."""
    table, floats = pointer(address, np.int64), pointer(address, np.float64)
    zero = real(0)
    row = _first_row(table, begin)
    while table[row + START] < end:
        first, last = _elements(table, row, begin, end)
        if last:
            h = read_settings(address + 8 * table[row + SETTINGS])
            factors = Factors(
                real(floats[CLIP]), real(floats[row + RATE]), real(floats[row + ROOT])
            )
            w, g = pointer(table[row + WEIGHT], real), pointer(table[row + GRAD], real)
            a = pointer(table[row + STATE], real)
            b = pointer(table[row + STATE + 1], real)
            c = pointer(table[row + STATE + 2], real)
            for i in range(first, last):
                state = (
                    a[i] if keeps[0] else zero,
                    b[i] if keeps[1] else zero,
                    c[i] if keeps[2] else zero,
                )
                w[i], state = rule_function(w[i], g[i], state, h, factors)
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
            g = pointer(table[row + GRAD], real)
            for i in range(first, last):
                total += np.float64(g[i]) * np.float64(g[i])
            row += WIDTH
        pointer(table[SUMS], np.float64)[part] = total


@functools.cache
def _compile(kernel: Any, function: Any, settings: Any, itemsize: int, slots: Any = None) -> Any:
    dtype = numba.float32 if itemsize == 4 else numba.float64
    names = {
        "real": dtype,
        "keeps": slots,
        "read_settings": tuple_reader(settings, dtype),
        "rule_function": port(function, helper, PRIMITIVES),
    }
    variant = (settings._fields, itemsize, slots)
    return compile_cached(
        numba.cfunc, kernel, _SIGNATURE, names=names, sources=[function], variant=variant
    )


@functools.cache
def _compile_sum(itemsize: int) -> Any:
    return compile_cached(
        numba.cfunc,
        _sum_squares,
        _SIGNATURE,
        names={"real": numba.float32 if itemsize == 4 else numba.float64},
        variant=itemsize,
        fastmath={"reassoc", "contract"},  # lets the sum vectorise; NaN and inf still count
    )


class Kernels:
    """One rule's kernels for one kind of row."""

    def __init__(self, rule: Rule, kind: Kind) -> None:
        self.itemsize = kind.itemsize
        self.update = _compile(_update, rule.update, rule.settings, kind.itemsize, kind.slots)
        self.count = _compile(_count, rule.corrections, rule.settings, 8) if kind.counted else None


class Batch:
    """The rows that a table selects, for one step."""

    def __init__(
        self, kernels: Kernels, selection: Selection, groups: list[Group], guard: Guard | None
    ) -> None:
        self._kernels, self._guard = kernels, guard
        self._table, self._address, self._blocks = selection
        for word, value in tensor_settings(self._table, groups):
            self._table.view(np.float64)[word] = value.item()

    def norm(self) -> float:
        parts = min(self._blocks // _GRAIN + 1, _MOST_PARTS)
        sums = (ctypes.c_double * parts)()
        self._table[SUMS], self._table[PARTS] = ctypes.addressof(sums), parts
        parallel_for(parts, 1, _compile_sum(self._kernels.itemsize).address, self._address)
        return math.sqrt(sum(sums))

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
