"""Gives a kernel one awkward parameter, through real views and copies in a common dense layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels.loading import has_triton
from torchgd.kernels.rule import Group, as_real
from torchgd.kernels.step.half import REMAINDER

Launch = Callable[[Group, dict[Tensor, Any]], bool]
"""Updates a group, with this state, in a kernel; or returns False and changes nothing."""


def step(launch: Launch, group: Group, operands: list[Any], grad: Tensor, count: Any) -> bool:
    """Update a weight, its remainder and its slots, if a kernel can. Those not kept are None."""
    weight = operands[0]
    plain = all(
        type(each) in (Tensor, torch.nn.Parameter, type(None)) for each in (*operands, grad)
    )
    if (
        group.differentiable
        or not plain
        or not (weight.is_cpu or (weight.is_cuda and has_triton()))
    ):
        return False
    strides = (weight if weight.is_contiguous() else torch.empty_like(weight)).stride()
    dense: list[Any] = [
        each if each is None else _laid_out(each, strides) for each in (*operands, grad)
    ]
    real: list[Any] = [each if each is None else as_real(each) for each in dense]
    w, *state, g = real
    entries = zip((REMAINDER, *group.keys), (*state, count), strict=True)
    state_dtype = None if weight.is_complex() else group.state_dtype
    alone = group._replace(params=[w], grads=[g], state_dtype=state_dtype)
    if not launch(alone, {w: {key: value for key, value in entries if value is not None}}):
        return False
    for operand, copy in zip(operands, dense, strict=False):
        if copy is not operand:
            operand.copy_(copy)
    return True


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Any:
    if tensor.stride() == strides and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
