"""Reads a tensor's address, device, dtype, sizes and strides from compiled code.

Asking Python for the same facts would take longer than updating a small tensor. They come from
DLPack's C interface, except the dispatch keys (the negative bit, sparsity, a lazy zero and so on),
which DLPack leaves out: those are read from the `TensorImpl`, at an offset found on import.
Python objects are handled by their addresses, with the GIL held.
"""

import ctypes
import functools
import operator

import numpy as np
import torch
from numba import types

from torchgd.kernels.native import Pointer, call_c, helper, pointer, prefetch
from torchgd.kernels.step.half import REMAINDER
from torchgd.kernels.step.table import DTYPES

_object = types.int64
list_size = types.ExternalFunction("PyList_Size", types.int64(_object))
list_item = types.ExternalFunction("PyList_GetItem", _object(_object, types.int64))
list_append = types.ExternalFunction("PyList_Append", types.int32(_object, _object))
tuple_size = types.ExternalFunction("PyTuple_Size", types.int64(_object))
tuple_item = types.ExternalFunction("PyTuple_GetItem", _object(_object, types.int64))
dict_size = types.ExternalFunction("PyDict_Size", types.int64(_object))
dict_item = types.ExternalFunction("PyDict_GetItem", _object(_object, _object))  # 0 if absent
float_value = types.ExternalFunction("PyFloat_AsDouble", types.float64(_object))
_type_of = types.ExternalFunction("PyObject_Type", _object(_object))
_is_subtype = types.ExternalFunction("PyType_IsSubtype", types.int32(_object, _object))
_release = types.ExternalFunction("Py_DecRef", types.void(_object))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())

# A view: a DLTensor, as little-endian words, and one word more.
DATA = 0
DEVICE = 1  # type | index << 32
FORMAT = 2  # dimensions | dtype << 32
SHAPE = 3
STRIDES = 4
_BYTE_OFFSET = 5
END = 6  # the byte after the last element; 0 if there is none, or the memory cannot be seen
VIEW_WORDS = 7

# DLPack's code, bits and lanes for each of `DTYPES`, and for int16.
_FORMATS = tuple(
    code | bits << 8 | 1 << 16 for code, bits in ((2, 32), (2, 64), (4, 16), (2, 16), (0, 16))
)
INT16 = len(DTYPES)

# Facts about this process, which cached code must not have built in.
NONE, TRUE, REMAINDER_KEY, _TENSOR, _PARAMETER, _EXPORT, _IMPL, _KEYS, _PLAIN, _LAZY = range(10)
DTYPE_OBJECTS = 10  # and on, for each of `DTYPES`


def _word_index(address: int, words: int, value: int) -> int:
    return list((ctypes.c_uint64 * words).from_address(address)).index(value)


def _key_bits(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return int(functools.reduce(operator.or_, sets).raw_repr())


def _process_facts() -> np.ndarray:
    capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    api = capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    export = (ctypes.c_uint64 * 6).from_address(api)[5]  # dltensor_from_py_object_no_sync
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        probe = torch.empty(1, device="cpu")
    impl = _word_index(id(probe), 4, probe._cdata)
    keys = _word_index(probe._cdata, 26, torch._C._dispatch_keys(probe).raw_repr())
    plain = _key_bits(
        "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
    )
    objects = map(id, (None, True, REMAINDER, torch.Tensor, torch.nn.Parameter))
    facts = [
        *objects,
        export,
        impl,
        keys,
        plain,
        _key_bits("Negative", "Conjugate"),
        *map(id, DTYPES),
    ]
    return np.array(facts, np.uint64).view(np.int64)


FACTS = _process_facts()


@helper
def _class_of(value: int) -> int:
    result: int = _type_of(value)
    _release(result)  # `value` keeps its type alive
    return result


@helper
def is_tensor(value: int, facts: Pointer) -> bool:
    return bool(_is_subtype(_class_of(value), facts[_TENSOR]))


@helper
def prefetch_view(tensor: int, facts: Pointer) -> None:
    """Start to fetch what `read_view` will need. A backward pass has pushed it out of the cache."""
    if tensor and is_tensor(tensor, facts):
        impl = pointer(tensor, np.int64)[facts[_IMPL]]
        for line in range(4):
            prefetch(impl + 64 * line)


@helper
def read_view(tensor: int, address: int, facts: Pointer) -> int:
    """Fill the view at `address`.

    Returns the number of elements, or -1 unless it is a plain tensor whose values are the ones
    in its memory.
    """
    view = pointer(address, np.int64)
    view[END] = 0
    if tensor == 0:
        return -1
    cls = _class_of(tensor)
    exact = (cls == facts[_TENSOR]) | (cls == facts[_PARAMETER])
    if not exact and not is_tensor(tensor, facts):
        return -1
    impl = pointer(tensor, np.int64)[facts[_IMPL]]
    unusual = pointer(impl, np.int64)[facts[_KEYS]] & ~facts[_PLAIN]
    if unusual & ~facts[_LAZY]:
        return -1
    if call_c(facts[_EXPORT], tensor, address):
        _clear_error()
        return -1

    shape, strides = pointer(view[SHAPE], np.int64), pointer(view[STRIDES], np.int64)
    size, extent = 1, 1
    for dim in range(view[FORMAT] & 0xFFFFFFFF):
        size *= shape[dim]
        extent += (shape[dim] - 1) * strides[dim]
    if size:
        if view[DATA] == 0:
            return -1
        view[DATA] += view[_BYTE_OFFSET]
        itemsize = view[FORMAT] >> 43 & 31
        view[END] = view[DATA] + extent * itemsize
        unusual |= view[DATA] & itemsize - 1  # misaligned
    return size if exact & (unusual == 0) else -1


@helper
def dtype_of(view: Pointer) -> int:
    """A position in `DTYPES`, or INT16, or more than that for any other dtype."""
    dtype = 0
    while dtype <= INT16 and _FORMATS[dtype] != view[FORMAT] >> 32:
        dtype += 1
    return dtype


@helper
def is_scalar(view: Pointer) -> bool:
    return bool(view[FORMAT] & 0xFFFFFFFF == 0)


@helper
def is_dense(view: Pointer) -> bool:
    """Whether the elements fill one range of memory, each once, in any order of dimensions."""
    shape, strides = pointer(view[SHAPE], np.int64), pointer(view[STRIDES], np.int64)
    dims = view[FORMAT] & 0xFFFFFFFF
    for dim in range(dims):
        inner = 1
        for other in range(dims):
            if strides[other] < strides[dim] + (other < dim):  # ties go by position
                inner *= shape[other]
        if (shape[dim] > 1) & (strides[dim] != inner):
            return False
    return True


@helper
def same_layout(view: Pointer, model: Pointer) -> bool:
    """Whether two views agree in device, sizes and every stride that matters."""
    if (view[DEVICE] != model[DEVICE]) | ((view[FORMAT] ^ model[FORMAT]) & 0xFFFFFFFF != 0):
        return False
    for dim in range(view[FORMAT] & 0xFFFFFFFF):
        size = pointer(view[SHAPE], np.int64)[dim]
        strided = pointer(view[STRIDES], np.int64)[dim] != pointer(model[STRIDES], np.int64)[dim]
        if (size != pointer(model[SHAPE], np.int64)[dim]) | (size > 1) & strided:
            return False
    return True
