"""Runs compiled code on torch's own thread pool.

A second pool would fight torch's spinning workers for the cores, and Numba's resets torch's thread
count. `torch_parallel_for` is part of torch's stable C interface.
"""

import ctypes
import os
import sys

import torch

_word = ctypes.c_int64
_parallel_for = ctypes.CDLL(
    "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
).torch_parallel_for
_parallel_for.argtypes = [_word, _word, _word, ctypes.c_void_p, ctypes.c_void_p]

# OpenMP's workers do not survive a fork, and a child that waits for them hangs. This module
# is imported with the package, so it sees the process from before any fork that follows.
_POOL_OWNER = os.getpid()
_SERIAL_ELEMENTS = 2**14  # torch uses no threads for so few


def parallel_for(count: int, grain: int, function: int, context: int) -> None:
    """Call the C `function(begin, end, context)` on parts of `range(count)`, without the GIL.

    Up to `grain` items run on the calling thread alone.
    """
    if count > grain and os.getpid() != _POOL_OWNER:
        grain = count
    _parallel_for(0, count, grain, function, context)


def fill(tensor: torch.Tensor, value: complex) -> torch.Tensor:
    """`tensor.fill_(value)` for a dense tensor, also in a forked child."""
    if not tensor.is_cpu or os.getpid() == _POOL_OWNER:
        return tensor.fill_(value)
    for part in tensor.as_strided((tensor.numel(),), (1,)).split(_SERIAL_ELEMENTS):
        part.fill_(value)
    return tensor
