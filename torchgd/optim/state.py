"""Checks a parameter against its gradient and state, and makes the state that is missing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgd.kernels.eager import compute_dtype
from torchgd.kernels.threads import fill


def describe(param: Tensor, param_groups: list[dict[str, Any]]) -> str:
    """How an error names `param`."""
    return next(
        f"parameter {group['param_names'][index]!r}"
        if "param_names" in group
        else f"parameter {index} of group {number}"
        for number, group in enumerate(param_groups)
        for index, other in enumerate(group["params"])
        if other is param
    )


def find_mismatch(param: Tensor, companions: Mapping[str, Any]) -> str | None:
    """Why `param` cannot be updated with this gradient and state, if it cannot."""
    for name, tensor in companions.items():
        if not isinstance(tensor, Tensor):
            return f"needs a tensor as its {name}, not {type(tensor).__name__}"
        if tensor.shape != param.shape:
            return (
                f"has shape {tuple(param.shape)}, but its {name} has shape {tuple(tensor.shape)}; "
                "resize or delete them together"
            )
        if tensor.device != param.device:
            return f"is on {param.device}, but its {name} is on {tensor.device}"
    for name, tensor in {"weight": param, **companions}.items():
        if name != "gradient" and _is_expanded(tensor):
            return f"cannot be updated in place: its {name} is expanded; clone it first"
    return None


def _is_expanded(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def empty_slot(param: Tensor) -> Tensor:
    """An unfilled state tensor that is laid out like `param`."""
    return torch.empty_like(param, dtype=compute_dtype(param))


def new_slot(param: Tensor, start: float) -> Tensor:
    return fill(empty_slot(param), complex(start, start) if param.is_complex() else start)


def as_count(param: Tensor, count: float | Tensor = 0.0) -> Tensor:
    """A step count in the kernels' form; `count` itself if it has that form.

    float64 counts exactly, where float32 stops at 2²⁴. On CUDA the count lives on the device,
    because only the device knows whether a step is skipped.
    """
    device = param.device if param.is_cuda else torch.device("cpu")
    if not isinstance(count, Tensor):
        return torch.full((), count, dtype=torch.float64, device=device)
    return (count.reshape(()) if count.dim() else count).to(device, torch.float64)
