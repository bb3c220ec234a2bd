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
from torchgd.kernels.step.overlaps import (
    add_span,
    mark_overlaps,
    new_spans,
    sort_written,
    start_spans,
)
from torchgd.kernels.step.table import (
    BFLOAT16,
    BLOCK,
    CLIP,
    COUNT,
    CUDA,
    DTYPES,
    EAGER,
    FLOAT32,
    FLOAT64,
    GRAD,
    HEADER,
    IDLE,
    KIND,
    OPERANDS,
    REMAINDER,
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
from torchgd.kernels.step.tensor_view import (
    DATA,
    DEVICE,
    DTYPE_OBJECTS,
    END,
    FACTS,
    INT16,
    NONE,
    REMAINDER_KEY,
    TRUE,
    VIEW_WORDS,
    dict_item,
    dict_size,
    dtype_of,
    float_value,
    is_dense,
    is_scalar,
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

_PARAMS, _GRADS, _KEYS, _SETTINGS, _DIFFERENTIABLE, _STATE_DTYPE = map(
    Group._fields.index, ("params", "grads", "keys", "settings", "differentiable", "state_dtype")
)
_DTYPES = len(DTYPES)
_UNSORTED = -2
_LOOKAHEAD = 4 * WIDTH  # words
_pack_kind = helper(pack_kind)

# Until a row is checked, its KIND is a request: a bit for each operand that its group needs, this
# bit if the group may not be fused, and above it the state's dtype.
_UNFUSED = 1 << OPERANDS
_DTYPE_SHIFT = OPERANDS + 1
_DEFAULT_DTYPE = _DTYPES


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
        The plain tensors that the step will write, except the counts, are put in `written`.
        """
        rows = settings = 0
        for group in groups:
            rows += len(group.params)
            settings += len(group.settings)
        table = np.empty(HEADER + (rows + 1) * WIDTH + settings, np.int64)
        spans = new_spans(rows)
        address, kind, blocks = _scan(
            id(groups), id(state), id(written), rows, FACTS, table, spans, self._order
        )
        if kind == _UNSORTED:
            self._order = sort_written(spans)
            written.clear()
            return self(groups, state, written)
        return kind, (table, address, blocks)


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
def _request(group: int, facts: Pointer) -> int:
    """What a group asks of each of its rows."""
    request = 1 << WEIGHT | 1 << GRAD
    for i in range(REMAINDER - STATE):
        request |= (tuple_item(tuple_item(group, _KEYS), i) != facts[NONE]) << STATE + i
    if tuple_item(group, _DIFFERENTIABLE) == facts[TRUE]:
        request |= _UNFUSED
    dtype = 0
    while dtype < _DTYPES and facts[DTYPE_OBJECTS + dtype] != tuple_item(group, _STATE_DTYPE):
        dtype += 1
    return request | dtype << _DTYPE_SHIFT


@helper
def _collect(address: int, groups: int, state: int, facts: Pointer) -> None:
    """Copy the settings to the table, and put each row's request and Python objects in it.

    An object that is missing or not needed is 0.
    """
    table = pointer(address, np.int64)
    row, setting = HEADER, HEADER + (table[ROWS] + 1) * WIDTH
    has_state = dict_size(state) > 0
    for number in range(list_size(groups)):
        group = list_item(groups, number)
        params, grads = tuple_item(group, _PARAMS), tuple_item(group, _GRADS)
        keys, request = tuple_item(group, _KEYS), _request(group, facts)
        for index in range(list_size(params)):
            param, grad = list_item(params, index), list_item(grads, index)
            table[row + WEIGHT], table[row + GRAD], table[row + SETTINGS] = param, grad, setting
            table[row + KIND] = IDLE if grad == facts[NONE] else request
            entries = dict_item(state, param) if has_state & (grad != facts[NONE]) else 0
            for operand in range(STATE, REMAINDER):
                tensor = 0
                if (entries != 0) & (request >> operand & 1):
                    tensor = dict_item(entries, tuple_item(keys, operand - STATE))
                table[row + operand] = tensor
                prefetch(tensor)
            table[row + REMAINDER] = dict_item(entries, facts[REMAINDER_KEY]) if entries else 0
            row += WIDTH

        settings = tuple_item(group, _SETTINGS)
        for i in range(tuple_size(settings)):
            value = tuple_item(settings, i)
            if not is_tensor(value, facts):  # the back end fills in tensors
                pointer(address, np.float64)[setting] = float_value(value)
            setting += 1


@helper
def _state_dtype(request: int, weight_dtype: int) -> int:
    if request >> _DTYPE_SHIFT != _DEFAULT_DTYPE:
        return request >> _DTYPE_SHIFT
    return FLOAT64 if weight_dtype == FLOAT64 else FLOAT32


@helper
def _fits(operand: int, request: int, view: Pointer, weight: Pointer) -> bool:
    """Whether a kernel can use this plain tensor as this operand of a row with this weight."""
    dtype = dtype_of(view)
    if operand == WEIGHT:
        known = (dtype < _DTYPES) & (view[DEVICE] & 0xFFFFFFFF <= CUDA)
        return bool(known & ((view[END] == 0) | is_dense(view)))
    if operand == COUNT:
        return bool((dtype == FLOAT64) & is_scalar(view) & (view[DEVICE] == weight[DEVICE]))
    if operand == GRAD:
        right = dtype < _DTYPES
    elif operand == REMAINDER:
        right = (dtype == INT16) & (dtype_of(weight) >= BFLOAT16)
    else:
        right = dtype == _state_dtype(request, dtype_of(weight))
    return bool(right & same_layout(view, weight))


@helper
def _check_row(table: Pointer, row: int, spans: Pointer, written: int, facts: Pointer) -> int:
    """Turn a row's objects into the addresses of their elements, and return its kind."""
    weight_address, view_address = stack_words(VIEW_WORDS), stack_words(VIEW_WORDS)
    weight = pointer(weight_address, np.int64)
    request = table[row + KIND] | (table[row + REMAINDER] != 0) << REMAINDER
    safe = request & _UNFUSED == 0
    for operand in range(OPERANDS):
        if not request >> operand & 1:
            continue
        tensor, into = table[row + operand], view_address if operand else weight_address
        size, view = read_view(tensor, into, facts), pointer(into, np.int64)
        if view[END]:
            add_span(spans, view[DATA], view[END], row, operand != GRAD)
        if (size >= 0) & (operand != COUNT) & (operand != GRAD):
            list_append(written, tensor)
        safe = safe and size >= 0 and _fits(operand, request, view, weight)
        table[row + operand] = view[DATA]
        if operand == WEIGHT:
            table[row + SIZE] = size
            request |= (safe and dtype_of(weight) >= BFLOAT16) << REMAINDER
    if not safe:
        return EAGER
    dtype, grad_dtype = dtype_of(weight), dtype_of(pointer(view_address, np.int64))
    dtypes = dtype, grad_dtype, _state_dtype(request, dtype)
    return _pack_kind(weight[DEVICE] & 15, weight[DEVICE] >> 32, dtypes, request >> STATE & 15)


def _scan_groups(
    groups: int,
    state: int,
    written: int,
    rows: int,
    facts_array: Words,
    table_array: Words,
    spans_array: Words,
    order: Words,
) -> tuple[int, int, int]:
    """The table's address, the kind that its rows have in common, and their number of blocks."""
    address: Any = np.int64(table_array.ctypes.data)
    table, facts = pointer(address, np.int64), pointer(facts_array.ctypes.data, np.int64)
    spans = pointer(start_spans(spans_array), np.int64)
    table[ROWS] = rows
    pointer(address, np.float64)[CLIP] = 1.0
    _collect(address, groups, state, facts)

    end = HEADER + rows * WIDTH
    for row in range(HEADER, end, WIDTH):
        if row + _LOOKAHEAD < end:
            for operand in range(OPERANDS):
                prefetch_view(table[row + _LOOKAHEAD + operand], facts)
        if table[row + KIND] != IDLE:
            table[row + KIND] = _check_row(table, row, spans, written, facts)
    if not mark_overlaps(table, spans, pointer(order.ctypes.data, np.int64), order.size):
        return address, _UNSORTED, 0

    common = IDLE
    for row in range(HEADER, end, WIDTH):
        kind = table[row + KIND]
        if (kind != IDLE) & (kind != common):
            common = kind if common == IDLE else EAGER
    return address, common, _select_rows(address, common) if common > 0 else 0


_scan = compile_cached(
    numba.njit,
    _scan_groups,
    "UniTuple(int64, 3)(int64, int64, int64, int64, i8[::1], i8[::1], i8[::1], i8[::1])",
    no_cfunc_wrapper=True,
)
