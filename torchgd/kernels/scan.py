"""Checks every tensor of a step, and writes the table.

Nothing is remembered about a tensor from one step to the next, so nothing can go stale: users may
replace, resize or slice parameters, gradients and state at will. A row that a kernel could not
update safely is marked EAGER.
"""

from typing import Any

import numba
import numpy as np

from torchgd.kernels.native import Pointer, compile_cached, helper, pointer, prefetch, stack_words
from torchgd.kernels.rule import Group
from torchgd.kernels.table import (
    BLOCK,
    CLIP,
    COUNT,
    CUDA,
    EAGER,
    GRAD,
    HEADER,
    IDLE,
    KIND,
    OPERANDS,
    ROWS,
    SETTINGS,
    SIZE,
    START,
    STATE,
    WEIGHT,
    WIDTH,
    Selection,
    Words,
    pack_kind,
)
from torchgd.kernels.tensor_view import (
    DATA,
    DEVICE,
    FACTS,
    FLOAT32,
    FLOAT64,
    FORMAT,
    NONE,
    TRUE,
    VIEW_WORDS,
    dict_item,
    float_value,
    is_dense,
    is_tensor,
    list_append,
    list_item,
    list_size,
    prefetch_view,
    read_view,
    same_layout,
    tuple_item,
    tuple_size,
)

_PARAMS, _GRADS, _KEYS, _SETTINGS, _DIFFERENTIABLE = (
    Group._fields.index(name) for name in ("params", "grads", "keys", "settings", "differentiable")
)
_SPAN = 3  # words: the first byte, the byte after the last, and the row
_UNSORTED = -2
_LOOKAHEAD = 4 * WIDTH  # words
_pack_kind = helper(pack_kind)


class Scanner:
    """Scans one optimizer's steps."""

    def __init__(self) -> None:
        # The order of the written tensors in memory. It rarely changes, and is verified each time.
        self._order: Words = np.empty(0, np.int64)

    def __call__(
        self, groups: list[Group], state: object, written: list[object]
    ) -> tuple[int, Selection]:
        """Returns the kind of the rows that have a gradient, and the table selecting them.

        If they are of several kinds, the answer is EAGER and nothing is selected yet.
        The plain weights and slots that the step will write are appended to `written`.
        """
        rows = settings = 0
        for group in groups:
            rows += len(group.params)
            settings += len(group.settings)
        table = np.empty(HEADER + (rows + 1) * WIDTH + settings, np.int64)
        spans = np.empty((rows * OPERANDS + 1, _SPAN), np.int64)
        order = self._order
        while True:
            address, kind, blocks, writes = _scan(
                id(groups), id(state), id(written), rows, FACTS, table, spans, order
            )
            if kind != _UNSORTED:
                return kind, (table, address, blocks)
            order = self._order = np.argsort(spans[:writes, 0])
            written.clear()


def kinds_of(table: Words) -> Words:
    """Each row's kind."""
    return table[HEADER + KIND : HEADER + table[ROWS] * WIDTH : WIDTH]


def select(table: Words, kind: int) -> Selection:
    """A copy of `table` that selects the rows of `kind`."""
    table = table.copy()
    address = table.ctypes.data
    return table, address, _select_rows(address, kind)


def _deal_blocks(address: int, kind: int) -> int:
    """Give blocks to the rows of `kind`. An empty tensor gets one, so that its step is counted."""
    table = pointer(address, np.int64)
    blocks, row = 0, HEADER
    for _ in range(table[ROWS]):
        table[row + START] = blocks
        if table[row + KIND] == kind:
            blocks += (table[row + SIZE] - (table[row + SIZE] > 0)) // BLOCK + 1
        row += WIDTH
    table[row + START] = blocks
    return blocks


_select_rows = compile_cached(
    numba.njit, _deal_blocks, "int64(int64, int64)", no_cfunc_wrapper=True
)


@helper
def _mark_overlaps(table: Pointer, spans: Pointer, order: Pointer, writes: int, reads: int) -> bool:
    """Mark EAGER the rows that share written memory. False if `order` does not sort the spans.

    The written spans come first in `spans`; those of the gradients run from word `reads` to a
    closing span of row 0.
    """
    low = high = owner = 0
    for i in range(writes):
        span = order[i] * _SPAN
        if spans[span] < low:
            return False
        low = spans[span]
        if low < high:
            table[owner + KIND] = table[spans[span + 2] + KIND] = EAGER
        if spans[span + 1] > high:
            high, owner = spans[span + 1], spans[span + 2]
        spans[span + 1] = high  # from here on, the furthest end so far

    while spans[reads + 2]:
        before, count = 0, writes  # how many written spans start before this gradient ends
        while count:
            half = count + 1 >> 1
            before += half * (spans[order[before + half - 1] * _SPAN] < spans[reads + 1])
            count -= half
        while before and spans[order[before - 1] * _SPAN + 1] > spans[reads]:
            before -= 1
            table[spans[reads + 2] + KIND] = table[spans[order[before] * _SPAN + 2] + KIND] = EAGER
        reads += _SPAN
    return True


@helper
def _collect(address: int, groups: int, state: int, facts: Pointer) -> None:
    """Copy the settings to the table, and put Python objects in the rows' operand columns.

    Each row's KIND is left as the bit mask of the operands that it needs, which is 0 for an idle
    row, and negative if its group may not be fused. A missing object is 0.
    """
    table = pointer(address, np.int64)
    row, setting = HEADER, HEADER + (table[ROWS] + 1) * WIDTH
    for number in range(list_size(groups)):
        group = list_item(groups, number)
        settings, keys = tuple_item(group, _SETTINGS), tuple_item(group, _KEYS)
        params, grads = tuple_item(group, _PARAMS), tuple_item(group, _GRADS)
        kept = 0
        for i in range(GRAD - STATE):
            kept |= (tuple_item(keys, i) != facts[NONE]) << i
        needs = 1 << WEIGHT | kept << STATE | 1 << GRAD
        if tuple_item(group, _DIFFERENTIABLE) == facts[TRUE]:
            needs -= 1 << OPERANDS

        for index in range(list_size(params)):
            param, grad = list_item(params, index), list_item(grads, index)
            table[row + WEIGHT], table[row + GRAD], table[row + SETTINGS] = param, grad, setting
            table[row + KIND] = IDLE if grad == facts[NONE] else needs
            own_state = dict_item(state, param) if table[row + KIND] and kept else 0
            for i in range(GRAD - STATE):
                tensor = (
                    dict_item(own_state, tuple_item(keys, i)) if own_state and kept >> i & 1 else 0
                )
                table[row + STATE + i] = tensor
                prefetch(tensor)
            row += WIDTH

        for i in range(tuple_size(settings)):
            value = tuple_item(settings, i)
            if not is_tensor(value, facts):  # the back end fills in tensors
                pointer(address, np.float64)[setting] = float_value(value)
            setting += 1


@helper
def _fits(operand: int, size: int, view: Pointer, weight: Pointer) -> bool:
    """Whether a kernel can use this plain tensor as this operand."""
    if operand == WEIGHT:
        dtype, device_type = weight[FORMAT] >> 32, weight[DEVICE] & 0xFFFFFFFF
        supported = ((dtype == FLOAT32) | (dtype == FLOAT64)) & (device_type <= CUDA)
        return bool(supported & ((size == 0) | is_dense(weight)))
    if operand == COUNT:
        return bool((view[FORMAT] == FLOAT64 << 32) & (view[DEVICE] == weight[DEVICE]))
    return bool(same_layout(view, weight))


def _scan_groups(
    groups: int,
    state: int,
    written: int,
    rows: int,
    facts_array: Words,
    table_array: Words,
    spans_array: Words,
    order_array: Words,
) -> tuple[int, int, int, int]:
    address: Any = np.int64(table_array.ctypes.data)
    table, spans = pointer(address, np.int64), pointer(spans_array.ctypes.data, np.int64)
    facts = pointer(facts_array.ctypes.data, np.int64)
    weight_address, view_address = stack_words(VIEW_WORDS), stack_words(VIEW_WORDS)
    weight, span = pointer(weight_address, np.int64), pointer(stack_words(2), np.int64)

    table[ROWS] = rows
    pointer(address, np.float64)[CLIP] = 1.0
    _collect(address, groups, state, facts)

    writes, reads = 0, rows * OPERANDS * _SPAN  # spans fill from both ends
    spans[reads + 2] = 0
    end = HEADER + rows * WIDTH
    for row in range(HEADER, end, WIDTH):  # turn each object into the address of its elements
        needs = table[row + KIND]
        if needs == IDLE:
            continue
        safe = needs > 0
        for operand in range(OPERANDS):
            if not needs >> operand & 1:
                continue
            if row + _LOOKAHEAD < end:
                prefetch_view(table[row + _LOOKAHEAD + operand], facts)
            tensor, into = table[row + operand], view_address if operand else weight_address
            span[1] = 0
            size = read_view(tensor, into, span, facts)
            if span[1]:
                if operand == GRAD:
                    at = reads = reads - _SPAN
                else:
                    at, writes = writes * _SPAN, writes + 1
                spans[at], spans[at + 1], spans[at + 2] = span[0], span[1], row
            if (size >= 0) & (operand < COUNT):
                list_append(written, tensor)
            view = pointer(into, np.int64)
            safe = safe and size >= 0 and _fits(operand, size, view, weight)
            table[row + operand] = view[DATA]
            if operand == WEIGHT:
                table[row + SIZE] = size

        device, itemsize = weight[DEVICE], weight[FORMAT] >> 43 & 31
        kind = _pack_kind(device & 15, device >> 32 & 255, itemsize, needs >> STATE & 15)
        table[row + KIND] = kind if safe else EAGER

    order = pointer(order_array.ctypes.data, np.int64)
    if order_array.size != writes or not _mark_overlaps(table, spans, order, writes, reads):
        return address, _UNSORTED, 0, writes
    common = IDLE
    for row in range(HEADER, end, WIDTH):
        kind = table[row + KIND]
        if (kind != IDLE) & (kind != common):
            common = kind if common == IDLE else EAGER
    return address, common, _select_rows(address, common) if common > 0 else 0, writes


_scan = compile_cached(
    numba.njit,
    _scan_groups,
    "UniTuple(int64, 4)(int64, int64, int64, int64, i8[::1], i8[::1], i8[:, ::1], i8[::1])",
    no_cfunc_wrapper=True,
)
