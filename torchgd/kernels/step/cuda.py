"""The CUDA back end: uploads the table and launches the Triton kernels. It never waits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.kernels.rule import Group, Guard, Number, Rule
from torchgd.kernels.step import cuda_kernels
from torchgd.kernels.step.table import MAX_NORM, ROWS, SKIP, Kind, Selection, tensor_settings

_NORM_PROGRAMS = 2048
_INLINE_WORDS = 8192  # CUDA puts a copy of up to 64 KiB in the command queue, with no wait


class _Kernel:
    """A kernel that skips Triton's argument binding and cache lookup after its first launch."""

    def __init__(self, kernel: Any, rule: Rule, kind: Kind, warps: int) -> None:
        self.source = cuda_kernels.specialize(kernel, rule, kind)
        self.options = {"num_warps": warps, "enable_fp_fusion": True}
        self._device = kind.device.index  # None in Triton's interpreter, which runs on the CPU
        self._compiled: Any = None

    def __call__(self, programs: int, *args: int) -> None:
        previous = torch.cuda._exchange_device(self._device) if self._device is not None else -1
        try:
            if self._compiled is None:
                self._compiled = self.source[(programs,)](*args, **self.options)
            else:
                stream = torch._C._cuda_getCurrentRawStream(self._device)
                self._compiled[(programs, 1, 1)](*args, stream=stream)
        finally:
            if self._device is not None and previous != self._device:
                torch.cuda._maybe_exchange_device(previous)


class Kernels:
    """One rule's kernels for one kind of row. Each is compiled at its first launch."""

    def __init__(self, rule: Rule, kind: Kind) -> None:
        self.device = kind.device
        warps = (
            kind.real.itemsize // 2
        )  # 64 bytes of each operand for a thread, or 32 of a half one
        self.partial_norms = _Kernel(cuda_kernels.partial_norms, rule, kind, warps)
        self.count = _Kernel(cuda_kernels.count, rule, kind, warps=1) if kind.counted else None
        self.update = _Kernel(cuda_kernels.update, rule, kind, warps)


class Batch:
    """The rows that a table selects, for one step."""

    def __init__(
        self, kernels: Kernels, selection: Selection, groups: list[Group], guard: Guard | None
    ) -> None:
        table, _, self._blocks = selection
        self._kernels, self._rows = kernels, int(table[ROWS])
        self._groups = groups  # the table alone would not keep a temporary gradient alive
        clips = guard is not None and guard.max_norm < math.inf
        table.view(np.float64)[MAX_NORM] = guard.max_norm if guard and clips else -1.0
        table[SKIP] = guard is not None and guard.skip_nonfinite

        host = torch.from_numpy(table)
        if kernels.device.type == "cuda" and (
            len(table) > _INLINE_WORDS or torch.cuda.is_current_stream_capturing()
        ):
            # A graph repeats the upload. torch never reuses memory that a capture has pinned.
            host = host.pin_memory()
        self._table = host.to(kernels.device, non_blocking=True)
        for word, value in tensor_settings(table, groups):
            self._table.view(torch.float64)[word].copy_(value)

    def norms(self) -> list[Tensor]:
        """Numbers whose norm is that of the gradients."""
        programs = min(self._blocks, _NORM_PROGRAMS)
        norms = torch.empty(programs, dtype=torch.float64, device=self._kernels.device)
        self._kernels.partial_norms(programs, self._table.data_ptr(), norms.data_ptr(), self._rows)
        return [norms]

    def apply(self, norm: Number) -> None:
        kernels, norm_address = self._kernels, 0
        if norm is not None:
            norm = torch.as_tensor(norm, dtype=torch.float64, device=kernels.device)
            norm_address = norm.data_ptr()
        args = (self._table.data_ptr(), norm_address, self._rows)
        if kernels.count is not None:
            kernels.count(self._rows, *args)
        kernels.update(self._blocks, *args)
