"""The eager back end: the rule on whole tensors, one parameter at a time, in order.

It takes whatever the kernels cannot: any device, dtype, layout or subclass, tensors that share
memory, and steps that are being differentiated.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels.rule import Factors, Group, Guard, Number, Rule


def compute_dtype(param: Tensor) -> torch.dtype:
    """The dtype of the arithmetic and of new state: the weight's, but at least single precision."""
    return torch.promote_types(param.dtype, torch.float32)


class Batch:
    """Some parameters, each given as its group and its index there, for one step."""

    def __init__(
        self,
        rule: Rule,
        members: list[tuple[Group, int]],
        state: Mapping[Tensor, Any],
        guard: Guard | None,
    ) -> None:
        self._rule, self._members, self._state, self._guard = rule, members, state, guard

    def norms(self) -> list[Tensor]:
        """Each gradient's norm. A parameter that is listed twice counts once."""
        found = {}
        for group, index in self._members:
            with torch.set_grad_enabled(group.differentiable):
                grad = group.grads[index]
                values = as_real(grad.coalesce().values() if grad.is_sparse else grad)
                wide = torch.float32 if values.is_mps else torch.float64
                found[id(group.params[index])] = torch.linalg.vector_norm(values, dtype=wide)
        return list(found.values())

    def apply(self, norm: Number) -> None:
        clip, skip = 1.0, False
        if self._guard is not None:
            clip, skip = self._guard.clip(norm), self._guard.skips(norm)
        if skip is True:
            return
        for group, index in self._members:
            with torch.set_grad_enabled(group.differentiable):
                self._update(group, group.params[index], group.grads[index], clip, skip)

    def _update(
        self, group: Group, param: Tensor, grad: Tensor, clip: Number, skip: Number
    ) -> None:
        *slots, count = (self._state[param][key] if key else None for key in group.keys)
        clip, skip = _beside(clip, param), _beside(skip, param)
        h = type(group.settings)(*(_beside(value, param) for value in group.settings))
        rate = root = 1.0
        if count is not None:
            t = count.item() + 1 if count.is_cpu else count + 1
            rate, root = self._rule.corrections(h, t)
            count.add_(1 if skip is False else skip.logical_not().to(count.device))

        rows: Any = None
        if grad.is_sparse and group.local:  # touch only the rows that have a gradient
            grad = grad.coalesce()
            rows, grad = tuple(grad.indices()), grad.values()
        elif grad.layout != torch.strided:
            grad = grad.to_dense()

        def load(tensor: Tensor | None) -> Number:
            if tensor is None:
                return 0.0
            values = tensor if rows is None or tensor is grad else tensor[rows]
            # Autograd needs the old values after they are overwritten.
            return as_real(values.to(compute_dtype(param), copy=group.differentiable))

        targets = (param, *slots)
        w, a, b, c = old = [load(target) for target in targets]
        w, state = self._rule.update(w, load(grad), (a, b, c), h, Factors(clip, rate, root))
        for target, before, after in zip(targets, old, (w, *state), strict=True):
            if target is None:
                continue
            if skip is not False:
                after = torch.where(skip, before, after)
            if param.is_complex():
                after = torch.view_as_complex(after)
            if rows is None:
                target.copy_(after)
            else:
                target[rows] = after.to(target.dtype)


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs of real ones, which is how torch's optimizers treat them."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _beside(value: Number, param: Tensor) -> Number:
    return value.to(param.device) if isinstance(value, Tensor) and not value.is_cpu else value
