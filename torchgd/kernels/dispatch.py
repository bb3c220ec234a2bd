"""Sends each parameter of a step to its back end, and joins their shares of the gradients' norm."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels import eager
from torchgd.kernels.loading import has_triton, load, wants_kernels
from torchgd.kernels.rule import Group, Guard, Number, Rule
from torchgd.kernels.table import EAGER, IDLE, Selection, unpack_kind

Members = list[tuple[Group, int]]
"""Parameters, each as its group and its index there."""


class Dispatcher:
    """Runs one optimizer's steps."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._fuse = rule, wants_kernels()
        self._scanner: Any = None

    def step(
        self,
        groups: list[Group],
        state: Mapping[Tensor, Any],
        guard: Guard | None,
        prepare: Callable[[list[Group], Members], list[Group] | None],
    ) -> Number:
        """Update the groups. With a `guard`, returns the norm, as a float or a float64 tensor.

        Before anything is written, `prepare` sees the parameters that no kernel can take. It
        raises if they are unusable, and returns the groups to step if it has changed their state.
        """
        written: list[Any] = []  # also keeps the memory alive while the GIL is released
        batches, rest = self._plan(groups, state, guard, written)
        if rest and (prepared := prepare(groups, rest)):
            written.clear()
            batches, rest = self._plan(prepared, state, guard, written)
        eager_batch = eager.Batch(self._rule, rest, state, guard) if rest else None

        norm = None
        if guard is not None:
            parts = [batch.norm() for batch in batches]
            norm = _total_norm(parts + eager_batch.norms() if eager_batch else parts)
        torch.autograd.graph.increment_version(written)
        for batch in batches:
            batch.apply(norm)
        if eager_batch:
            eager_batch.apply(norm)
        return norm

    def _plan(
        self, groups: list[Group], state: object, guard: Guard | None, written: list[Any]
    ) -> tuple[list[Any], Members]:
        """The kernels' batches, and the parameters left for the eager back end."""
        if not self._fuse:
            return [], [(group, i) for group, i in _members(groups) if group.grads[i] is not None]
        if self._scanner is None:
            self._scanner = load("scan").Scanner()
        kind, selection = self._scanner(groups, state, written)
        if kind > IDLE and (batch := _batch(self._rule, kind, selection, groups, guard)):
            return [batch], []

        table, scan = selection[0], load("scan")
        kinds = scan.kinds_of(table).tolist()
        batches = {
            kind: _batch(self._rule, kind, scan.select(table, kind), groups, guard)
            for kind in sorted(set(kinds) - {IDLE, EAGER})
        }
        left = {EAGER, *(kind for kind, batch in batches.items() if batch is None)}
        rest = []
        if not left.isdisjoint(kinds):
            rest = [row for row, kind in zip(_members(groups), kinds, strict=True) if kind in left]
        return [batch for batch in batches.values() if batch], rest


def _members(groups: list[Group]) -> Members:
    return [(group, index) for group in groups for index in range(len(group.params))]


def backend_for(device: torch.device) -> Any:
    """The module whose kernels run on `device`, or None."""
    if device.type == "cpu":
        return load("cpu")
    return load("cuda") if has_triton() else None


@functools.cache
def kernels_for(rule: Rule, packed_kind: int) -> tuple[Any, Any, bool]:
    """The back end and its kernels, or two Nones, and whether the rows are on CUDA."""
    kind = unpack_kind(packed_kind)
    backend = backend_for(kind.device)
    return backend, backend and backend.Kernels(rule, kind), kind.device.type == "cuda"


def _batch(
    rule: Rule, kind: int, selection: Selection, groups: list[Group], guard: Guard | None
) -> Any:
    backend, kernels, on_cuda = kernels_for(rule, kind)
    # A graph would replay the table's upload from host memory that is long gone.
    if backend is None or (on_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return backend.Batch(kernels, selection, groups, guard)


def _total_norm(parts: list[Number]) -> Number:
    """The norm of all the numbers in `parts`. It is a float unless that would wait or detach."""
    floats, tensors = [], []
    for part in parts:
        if not isinstance(part, Tensor):
            floats.append(part)
        elif part.is_cuda or part.is_meta or part.requires_grad:
            tensors.append(part)
        else:
            floats += part.reshape(-1).tolist()
    norm = math.sqrt(sum(part * part for part in floats))
    if not tensors:
        return norm
    if len(parts) > 1:
        home = tensors[0].device
        tensors.append(torch.full((), norm, dtype=torch.float64, device=home))
        tensors = [torch.cat([part.reshape(-1).to(home) for part in tensors])]
    return torch.linalg.vector_norm(tensors[0])
