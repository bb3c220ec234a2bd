"""Turns what users hold into numeric arrays, without copying, and names what is wrong with it."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats: TypeAlias = NDArray[Any]
"""Always float64, which NumPy's annotations do not carry through its functions."""
Array: TypeAlias = Any
"""A NumPy array, or a tensor that NumPy cannot view: one on a GPU, or of bfloat16."""


def as_array(values: Any, name: str) -> Array:
    """`values` as real numbers, in their own dtype and memory wherever that is possible."""
    if isinstance(values, Tensor):
        if values.layout != torch.strided or values.is_complex() or values.is_meta:
            raise ValueError(f"{name} must be a dense tensor of real numbers")
        if values.is_cuda or values.dtype == torch.bfloat16:
            return values.detach().resolve_neg().to(values.device if values.is_cuda else "cpu")
        return values.numpy(force=True)
    if values is None:
        raise ValueError(f"{name} is missing")
    if hasattr(values, "tocsr"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(values.mask, np.nan, values.data)  # so that a gap is reported as one
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have the same number of values in every row") from error
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind not in "OUS" or not array.ndim:
        raise ValueError(
            f"{name} must hold real numbers, not {array.dtype} ({type(values).__name__})"
        )
    return _from_objects(np.asarray(values, dtype=object), name)


def _from_objects(array: Any, name: str) -> Floats:
    """The numbers in an object array, such as a data frame with columns of several types gives."""
    wrong = {
        cls
        for cls in set(map(type, array.flat))
        if issubclass(cls, _NOT_REAL) or not hasattr(cls, "__float__")
    }
    if not wrong:
        return np.asarray(array, np.float64)
    cells = [
        (where, value) for where, value in np.ndenumerate(array[:1000]) if type(value) in wrong
    ]
    cells = cells or [next(cell for cell in np.ndenumerate(array) if type(cell[1]) in wrong)]
    # Text turns all of a NumPy array into text, so point at a cell that is not a numeral.
    where, value = next((cell for cell in cells if not _is_numeral(cell[1])), cells[0])
    raise ValueError(f"{name} must hold numbers, but has {value!r} at {_place(where)}")


_NOT_REAL = (str, bytes, complex, np.complexfloating, np.datetime64, np.timedelta64)


def _is_numeral(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _place(where: Any) -> str:
    return ", ".join(f"{axis} {int(i)}" for axis, i in zip(("row", "column"), where, strict=False))


def as_columns(array: Array, name: str) -> Array:
    """A matrix as it is, and a vector as one column."""
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have one or two dimensions, got shape {tuple(array.shape)}")
    if not len(array):
        raise ValueError(f"{name} has no rows")
    if array.ndim == 2 and not array.shape[1]:
        raise ValueError(f"{name} has no columns")
    return array if array.ndim == 2 else array[:, None]


def to_host(array: Array) -> Floats:
    if isinstance(array, Tensor):
        array = array.cpu().double().numpy()
    return np.asarray(array, np.float64)


def to_tensor(array: Array, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`array` as a tensor that must not be written to, since it may share the memory."""
    if not isinstance(array, Tensor):
        native = np.float32 if array.dtype == np.float32 else np.float64
        viewable = array.flags.writeable and min(array.strides, default=0) >= 0
        viewable &= not any(stride % array.itemsize for stride in array.strides)
        array = torch.from_numpy(np.asarray(array, native) if viewable else np.array(array, native))
    tensor: Tensor = array.to(device, dtype)
    return tensor


def as_sample_weights(values: Any, rows: int) -> Floats:
    weights = to_host(as_array(values, "sample_weight"))
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    weights = np.require(weights.reshape(rows), requirements=["C", "A"])
    check_finite(weights, "sample_weight")
    if weights.min() < 0:
        row = int((weights < 0).argmax())
        raise ValueError(f"sample_weight must not be negative, but has {weights[row]} at row {row}")
    if not weights.any():
        raise ValueError("sample_weight is all zero")
    return weights


def check_finite(array: Array, name: str) -> None:
    """Raise at the first NaN or inf, reading a block at a time."""
    step = 2**20 // len(array[:1].reshape(-1)) + 1
    for start in range(0, len(array), step):
        block = to_host(array[start : start + step])
        if not np.isfinite(block).all():
            row, *column = where = np.argwhere(~np.isfinite(block))[0]
            value = "NaN" if np.isnan(block[tuple(where)]) else block[tuple(where)]
            raise ValueError(f"{name} has {value} at {_place((start + row, *column))}")


def as_pair(X: Any, y: Any) -> tuple[Array, Array, bool]:
    """`X` and `y` as matrices with the same rows, and whether `y` was a vector."""
    X, y = as_columns(as_array(X, "X"), "X"), as_array(y, "y")
    Y = as_columns(y, "y")
    if len(X) != len(Y):
        raise ValueError(f"X and y must have the same length, got {len(X)} and {len(Y)} rows")
    return X, Y, y.ndim == 1
