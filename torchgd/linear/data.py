"""The rows of a regression, and the ways in which solvers read them: always a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.linear.inputs import (
    Array,
    Floats,
    as_pair,
    as_sample_weights,
    check_finite,
    to_host,
    to_tensor,
)
from torchgd.linear.progress import track

Index = NDArray[np.int64]
CPU = torch.device("cpu")
_NATIVE = (np.dtype(np.float32), np.dtype(np.float64))
_HOST_BLOCK, _GPU_BLOCK = 2**19, 2**24  # elements
_MOST_ROWS = 2**19  # in a block: cuSOLVER's QR fails on millions
_WORTH_A_GPU = 2**16  # elements


@dataclass(frozen=True)
class Data:
    X: Array  # (n, d)
    Y: Array  # (n, k), beside X
    weights: Floats | None  # for every row of X
    index: Index | None  # the rows in use, if not all; their weights are positive
    flat: bool  # whether `y` was given as a vector
    home: torch.device  # of the results
    dtype: torch.dtype  # of the results
    rounding: float  # of the dtype of X, or of float64 if that is coarser
    progress: bool | None

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any, progress: bool | None = None) -> Data:
        home = X.device if isinstance(X, Tensor) else CPU
        X, Y, flat = as_pair(X, y)
        if isinstance(X, Tensor):
            rounding = torch.finfo(X.dtype if X.is_floating_point() else torch.float64).eps
        else:
            rounding = float(np.finfo(X.dtype if X.dtype in _NARROW else np.float64).eps)
        if home.type == "cuda" and X.numel() >= _WORTH_A_GPU:
            Y = Y.to(home) if isinstance(Y, Tensor) else to_tensor(Y, home, torch.float64)
        else:
            X, Y = (to_host(a) if isinstance(a, Tensor) and a.is_cuda else a for a in (X, Y))

        weights = index = None
        if sample_weight is not None:
            weights = as_sample_weights(sample_weight, len(X))
            index = None if weights.all() else np.flatnonzero(weights)
        dtype = torch.float32 if rounding > 1e-10 else torch.float64
        return cls(X, Y, weights, index, flat, home, dtype, rounding, progress)

    @property
    def rows(self) -> int:
        return len(self.X if self.index is None else self.index)

    @property
    def features(self) -> int:
        return int(self.X.shape[1])

    @property
    def targets(self) -> int:
        return int(self.Y.shape[1])

    @property
    def device(self) -> torch.device:
        """Where the rows are read."""
        return self.X.device if isinstance(self.X, Tensor) else CPU

    def subset(self, positions: Index | slice) -> Data:
        """Some of the rows in use, uncopied."""
        if self.index is None and isinstance(positions, slice):
            weights = None if self.weights is None else self.weights[positions].copy()
            return replace(self, X=self.X[positions], Y=self.Y[positions], weights=weights)
        index: Any = positions if self.index is None else self.index[positions]
        return replace(self, index=np.ascontiguousarray(index, np.int64))

    def split(self, rows: int, label: str | None = None) -> Iterator[Data]:
        """Consecutive parts of so many rows, with a progress bar if there is a `label`."""
        if self.rows <= rows:
            yield self
            return
        for start in track(
            range(0, self.rows, rows), label or "", self.progress if label else False
        ):
            yield self.subset(slice(start, start + rows))

    def arrays(self, positions: slice = slice(None)) -> tuple[Array, Array, Floats | None]:
        """X, Y and the weights of the rows in use. This copies them if only some are."""
        rows: Any = positions if self.index is None else self.index[positions]
        return self.X[rows], self.Y[rows], None if self.weights is None else self.weights[rows]

    def used_weights(self) -> Floats | None:
        return (
            self.weights if self.weights is None or self.index is None else self.weights[self.index]
        )

    def native_chunks(self) -> Iterator[tuple[Any, Any, Floats | None, Index | None]]:
        """X, Y, weights and index in the forms that the CPU kernels read."""
        if _is_native(self.X) and _is_native(self.Y):
            yield self.X, self.Y, self.weights, self.index
            return
        for part in self.split(_HOST_BLOCK // (self.features + self.targets) + 64):
            X, Y, weights = part.arrays()
            yield as_native(X), as_native(Y), weights, None

    def blocks(self, shift: Floats, label: str | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Float64 blocks `[x, 1]` and `y` on `device`, less `shift`, times the weights' roots."""
        d, device = self.features, self.device
        elements = _HOST_BLOCK if device == CPU else _GPU_BLOCK
        origin = torch.from_numpy(shift).to(device)
        for part in self.split(max(min(elements // (d + self.targets), _MOST_ROWS), 4 * d), label):
            X, Y, weights = part.arrays()
            left = torch.ones(len(X), d + 1, dtype=torch.float64, device=device)
            torch.sub(to_tensor(X, device, torch.float64), origin[:d], out=left[:, :d])
            right = to_tensor(Y, device, torch.float64) - origin[d:]
            if weights is not None:
                roots = torch.from_numpy(np.sqrt(weights)).to(device)[:, None]
                left, right = left.mul_(roots), right.mul_(roots)
            yield left, right

    def typical_row(self) -> Floats:
        """`[x, y]` near the mean, and exactly the value of each column that is constant."""
        X, Y, _ = self.arrays(slice(None, None, self.rows // 32 + 1))
        sample = np.concatenate((to_host(X), to_host(Y)), axis=1)
        typical: Floats = sample[0] + (sample - sample[0]).sum(0) / len(sample)
        return typical

    def refuse(self, column: int) -> NoReturn:
        """Explain why the sum of squares of this column of `[x, y]` is unusable."""
        check_finite(self.X, "X")
        check_finite(self.Y[:, 0] if self.flat else self.Y, "y")
        name, column = ("X", column) if column < self.features else ("y", column - self.features)
        raise ValueError(
            f"the squares of column {column} of {name} are beyond the range of float64; rescale it"
        )

    def result(self, values: Any) -> Tensor:
        """A new tensor of results, in their device and dtype."""
        if self.dtype == torch.float32:
            if np.abs(values).max(initial=0) > _LARGEST_FLOAT32:
                raise ValueError("the fit is beyond the range of float32; pass X as float64")
            values = np.array(values, np.float32, order="C")
        else:
            values = np.array(values, np.float64, order="C")
        return torch.from_numpy(values).to(self.home)


_NARROW = (np.dtype(np.float16), np.dtype(np.float32))
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _is_native(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in _NATIVE and array.flags.aligned


def as_native(array: Array) -> Any:
    """`array` in a form that the CPU kernels read: itself, or else a float64 copy."""
    return array if _is_native(array) else np.require(to_host(array), requirements="A")
