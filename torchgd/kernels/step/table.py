"""The table that tells one kernel launch where every tensor is.

It is a flat array of 8-byte words, integers unless marked otherwise:

    header | a row for each parameter | a closing row | each group's settings, as float64

Work is counted in blocks. Row `i` owns the blocks from its START to the next row's, so a kernel
finds a block's tensor by bisection, and a row that is not part of the launch owns none.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.kernels.rule import Group, compute_dtype

Words: TypeAlias = NDArray[np.int64]

Selection: TypeAlias = tuple[Words, int, int]
"""A table whose blocks are dealt to the rows of one kind, its address, and the blocks' number."""

BLOCK = 1024  # elements

# The header. The scan sets ROWS and CLIP, and each back end the other words that it needs.
ROWS = 0
CLIP = 1  # float64: the clipping factor, 1 at first (CPU)
SUMS = 2  # the address of the partial sums of squares (CPU)
PARTS = 3  # how many such sums there are (CPU)
MAX_NORM = 4  # float64, negative if there is no clipping (CUDA)
SKIP = 5  # whether a non-finite norm cancels the step (CUDA)
HEADER = 6

# A row. It starts with the operands' addresses: the written ones, then the gradient.
WEIGHT = 0
STATE = 1  # three slots
COUNT = 4
REMAINDER = 5  # of a half-precision weight
GRAD = 6
OPERANDS = 7
START = 7
SIZE = 8  # elements
SETTINGS = 9  # where in the table the group's settings are
RATE = 10  # float64, set by the counting kernel
ROOT = 11  # likewise
KIND = 12  # IDLE, EAGER, or a packed `Kind`
WIDTH = 13

IDLE = 0  # there is no gradient
EAGER = -1  # no kernel may touch the row

CPU, CUDA = 1, 2  # DLPack's device types

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
FLOAT32, FLOAT64, BFLOAT16, FLOAT16 = range(4)


class Kind(NamedTuple):
    """What the rows of one launch have in common."""

    device: torch.device
    weight: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    slots: tuple[bool, ...]  # which of the three are kept
    counted: bool

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.weight)

    @property
    def has_remainder(self) -> bool:
        return self.weight != self.real

    @property
    def rounds_state(self) -> bool:
        return self.state == torch.bfloat16 and any(self.slots)


def pack_kind(device_type: int, device_index: int, dtypes: tuple[int, int, int], kept: int) -> int:
    """`dtypes` are positions in `DTYPES`, and `kept` has a bit for each of a group's `Keys`."""
    weight, grad, state = dtypes
    return device_index << 14 | device_type << 10 | state << 8 | grad << 6 | weight << 4 | kept


def unpack_kind(packed: int) -> Kind:
    on_cuda = packed >> 10 & 15 == CUDA
    device = torch.device("cuda", packed >> 14) if on_cuda else torch.device("cpu")
    weight, grad, state = (DTYPES[packed >> bit & 3] for bit in (4, 6, 8))
    *slots, counted = (bool(packed >> bit & 1) for bit in range(4))
    return Kind(device, weight, grad, state, tuple(slots), counted)


def tensor_settings(table: Words, groups: list[Group]) -> list[tuple[int, torch.Tensor]]:
    """The settings that the scan left blank because they are tensors, each with its word."""
    found = []
    remaining = 0
    for group in reversed(groups):
        remaining += len(group.settings)
        for i in group.tensor_settings:
            found.append((len(table) - remaining + i, group.settings[i]))
    return found
