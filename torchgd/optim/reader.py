"""Turns `param_groups`, which users and schedulers change at will, into what the back ends take."""

from __future__ import annotations

import math
import operator
from collections.abc import Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from torchgd.kernels.rule import Group, Guard
from torchgd.optim.options import RANGES, Options, check_agreement, check_option

if TYPE_CHECKING:
    from torchgd.optim.base import FusedOptimizer

_CONSTANTS = (float, int, bool, type(None))


class Reading(NamedTuple):
    """What was made of a parameter group's options."""

    values: tuple[Any, ...]
    constant: bool  # whether none of them can change in place
    fields: tuple[Any, ...]  # of its `Group`, after `grads`
    guard: Guard | None


class GroupReader:
    """Reads the options of these names, and reads a group again only if one has changed."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._values = operator.itemgetter(*names)
        self._last: dict[int, Reading] = {}

    def gather(self, optimizer: FusedOptimizer) -> tuple[list[Group], Guard | None]:
        """The optimizer's groups, with their current gradients and settings."""
        groups: list[Group] = []
        guard = None
        for number, group in enumerate(optimizer.param_groups):
            reading = self._last.get(number)
            if not (
                reading
                and reading.constant
                and all(map(operator.is_, self._values(group), reading.values))
            ):
                reading = self._last[number] = self.read(optimizer, group, reading)
            if number and reading.guard != guard:
                check_agreement(optimizer.param_groups)
            guard = reading.guard
            params = list(group["params"])
            groups.append(Group(params, [param.grad for param in params], *reading.fields))
        return groups, guard

    def read(
        self, optimizer: FusedOptimizer, group: Options, last: Reading | None = None
    ) -> Reading:
        """Check the options that may have changed since `last`, and derive the settings."""
        values = self._values(group)
        options = dict(zip(self.names, values, strict=True))
        differentiable = bool(options["differentiable"])
        constant = True
        for i, value in enumerate(values):
            if last and last.constant and value is last.values[i]:
                continue
            name = self.names[i]
            if name not in RANGES:
                continue
            parts: Any = value if name == "betas" and isinstance(value, Sized) else (value,)
            if not any(isinstance(part, Tensor) and not part.is_cpu for part in parts):
                check_option(name, group)  # anything else would wait for its device
            if type(parts) is not tuple or not all(isinstance(part, _CONSTANTS) for part in parts):
                constant = False
                numbers = tuple(_as_number(part, differentiable) for part in parts)
                options[name] = numbers if name == "betas" else numbers[0]

        settings = optimizer._settings(options)
        settings = settings._make([v if isinstance(v, Tensor) else float(v) for v in settings])
        tensors = () if constant else tensor_positions(settings)
        local = optimizer._is_local(settings)
        fields = (optimizer._keys(options), settings, differentiable, tensors, local)

        max_norm, skip = options["max_grad_norm"], bool(options["skip_nonfinite"])
        guard = None
        if skip or max_norm is not None:
            guard = Guard(math.inf if max_norm is None else float(max_norm), skip)
        return Reading(values, constant, fields, guard)


def tensor_positions(settings: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(settings) if isinstance(value, Tensor))


def _as_number(value: Any, differentiable: bool) -> Any:
    """A float; or a 0-d tensor, if reading it would wait for a device or lose its gradient."""
    if not isinstance(value, Tensor):
        return float(value)
    if differentiable and value.requires_grad:
        return value.reshape(())
    return value.item() if value.is_cpu else value.detach().reshape(())
