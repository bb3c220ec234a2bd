"""Finds the rows of a table that share memory, which a kernel's threads would race over.

The *spans* are an array of records: a first byte, the byte after the last, and a row. Those of the
written tensors fill it from the front, and those of the gradients from the back.
"""

import numpy as np

from torchgd.kernels.native import Pointer, helper
from torchgd.kernels.step.table import EAGER, KIND, OPERANDS, Words

_LOW, _HIGH, _ROW = range(3)
_SPAN = 3
_WRITES, _READS, _END = range(-_SPAN, 0)  # before the spans: where each part ends, in words


def new_spans(rows: int) -> Words:
    return np.empty((rows * OPERANDS + 1) * _SPAN, np.int64)


def sort_written(array: Words) -> Words:
    """The positions of the written spans, in the order of their memory."""
    spans = array[_SPAN:]
    return np.argsort(spans[_LOW : array[_SPAN + _WRITES] : _SPAN]) * _SPAN


@helper
def start_spans(array: Words) -> int:
    """Empty an array from `new_spans`, and return the address that the functions below take."""
    array[_SPAN + _WRITES] = 0
    array[_SPAN + _READS] = array[_SPAN + _END] = array.size - _SPAN
    return np.int64(array.ctypes.data) + 8 * _SPAN  # type: ignore[return-value]


@helper
def add_span(spans: Pointer, low: int, high: int, row: int, is_written: bool) -> None:
    if is_written:
        at = spans[_WRITES]
        spans[_WRITES] = at + _SPAN
    else:
        at = spans[_READS] = spans[_READS] - _SPAN
    spans[at + _LOW], spans[at + _HIGH], spans[at + _ROW] = low, high, row


@helper
def mark_overlaps(table: Pointer, spans: Pointer, order: Pointer, writes: int) -> bool:
    """Mark EAGER the rows that share written memory.

    False unless `order`, of length `writes`, is what `sort_written` would give.
    """
    if writes * _SPAN != spans[_WRITES]:
        return False
    low = high = owner = 0
    for i in range(writes):
        span = order[i]
        if spans[span + _LOW] < low:
            return False
        low = spans[span + _LOW]
        if low < high:
            table[owner + KIND] = table[spans[span + _ROW] + KIND] = EAGER
        if spans[span + _HIGH] > high:
            high, owner = spans[span + _HIGH], spans[span + _ROW]
        spans[span + _HIGH] = high  # from here on, the furthest end so far

    for grad in range(spans[_READS], spans[_END], _SPAN):
        before, count = 0, writes  # how many written spans start before this gradient ends
        while count:
            half = count + 1 >> 1
            before += half * (spans[order[before + half - 1] + _LOW] < spans[grad + _HIGH])
            count -= half
        while before and spans[order[before - 1] + _HIGH] > spans[grad + _LOW]:
            before -= 1
            table[spans[grad + _ROW] + KIND] = table[spans[order[before] + _ROW] + KIND] = EAGER
    return True
