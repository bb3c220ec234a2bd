"""The eager back end: the rule on whole tensors, one parameter at a time, in order.

It takes whatever the kernels cannot: any device, dtype, layout or subclass, tensors that share
memory, and steps that are being differentiated.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels import half
from torchgd.kernels.rule import Factors, Group, Guard, Number, Places, Rule, compute_dtype


class Batch:
    """The parameters at some places of `groups`, for one step."""

    def __init__(
        self,
        rule: Rule,
        groups: list[Group],
        places: Places,
        state: Mapping[Tensor, Any],
        guard: Guard | None,
    ) -> None:
        self._rule, self._state, self._guard = rule, state, guard
        self._members = [(groups[number], index) for number, index in places]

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
        entries = self._state.get(param, {})
        *slots, count = (entries[key] if key else None for key in group.keys)
        clip, skip = _beside(clip, param), _beside(skip, param)
        h = type(group.settings)(*(_beside(value, param) for value in group.settings))
        rate = root = 1.0
        if count is not None:
            t = count.item() + 1 if count.is_cpu else count + 1
            rate, root = self._rule.corrections(h, t)
            count.add_(1 if skip is False else skip.logical_not().to(count.device))

        operands: list[Any] = [param, entries.get(half.REMAINDER), *slots]
        rows: Any = None
        if grad.is_sparse and group.local:  # touch only the rows that have a gradient
            grad = grad.coalesce()
            rows, grad = tuple(grad.indices()), grad.values()
        elif grad.layout != torch.strided:
            grad = grad.to_dense()
        old = [each if each is None or rows is None else each[rows] for each in operands]
        new = self._advance(group, old, grad, h, Factors(clip, rate, root), count)
        for target, before, after in zip(operands, old, new, strict=True):
            if target is None:
                continue
            if skip is not False:
                after = torch.where(skip, before, after)
            if rows is None:
                target.copy_(after)
            else:
                target[rows] = after.to(target.dtype)

    def _advance(
        self, group: Group, stored: list[Any], grad: Tensor, h: Any, k: Factors, count: Any
    ) -> list[Any]:
        """The next values of a weight, its remainder and its slots."""
        weight, remainder, *slots = stored
        real = compute_dtype(weight.dtype)

        def load(tensor: Tensor | None) -> Number:
            # Autograd needs the old values after they are overwritten.
            return 0.0 if tensor is None else as_real(tensor.to(real, copy=group.differentiable))

        w = load(weight)
        if remainder is not None:
            read, write = half.CODECS[weight.dtype]
            w = _in_place_of(w, read(weight.detach().resolve_neg().view(torch.int16), remainder))
        a, b, c = map(load, slots)
        w, state = self._rule.update(w, load(grad), (a, b, c), h, k)
        if remainder is not None:
            rounded, remainder = write(w.detach())
            w = _in_place_of(w, rounded.view(weight.dtype))

        new = [w, remainder, *state]
        if weight.is_complex():
            pairs = zip(stored, new, strict=True)
            return [None if old is None else torch.view_as_complex(each) for old, each in pairs]
        if group.state_dtype == torch.bfloat16 and count is not None:
            position = torch.arange(w.numel(), device=w.device).view(w.shape)
            for i, noise in enumerate(half.slot_noise(position, count.long())):
                if slots[i] is not None:
                    rounded = half.round_at_random(state[i].detach(), noise)
                    new[2 + i] = _in_place_of(state[i], rounded.view(torch.bfloat16))
        return new


def as_real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs of real ones, which is how torch's optimizers treat them."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _in_place_of(value: Tensor, nearby: Tensor) -> Tensor:
    """`nearby`, with the derivative of `value`."""
    return nearby + (value - value.detach()) if value.requires_grad else nearby


def _beside(value: Number, param: Tensor) -> Number:
    return value.to(param.device) if isinstance(value, Tensor) and not value.is_cpu else value
