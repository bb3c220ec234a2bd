"""Turns `param_groups`, which users and schedulers change at will, into what the back ends take."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchgd.kernels.rule import Group, Guard
from torchgd.optim.options import RANGES, Options, check_agreement, check_option
from torchgd.optim.sharding import refuse_flat_shards

if TYPE_CHECKING:
    from torchgd.optim.base import FusedOptimizer


class Reading(NamedTuple):
    """What was made of a parameter group's options."""

    values: tuple[Any, ...]
    options: dict[str, Any]  # the same by name, with numbers as floats or 0-d tensors
    mutable: tuple[str, ...]  # the names of those that can change in place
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
            if (
                not reading
                or reading.mutable
                or not all(map(operator.is_, self._values(group), reading.values))
            ):
                last, reading = reading, self.read(optimizer, group, reading)
                if reading.guard and not (last and last.guard):
                    refuse_flat_shards(group["params"])
                self._last[number] = reading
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
        changed: Iterable[str]
        if last:
            options = last.options.copy()
            replaced = itertools.compress(self.names, map(operator.is_not, values, last.values))
            changed = {*replaced, *last.mutable}
        else:
            options, changed = {}, self.names
        mutable, has_tensors = [], False
        for name in changed:
            value = options[name] = group[name]
            if _is_final(name, value):
                check_option(name, group)
                continue
            parts = value if name == "betas" and hasattr(value, "__len__") else (value,)
            if not any(isinstance(part, Tensor) and not part.is_cpu for part in parts):
                check_option(name, group)  # anything else would wait for its device
            if type(parts) is not tuple or not all(isinstance(part, Real) for part in parts):
                mutable.append(name)
            numbers = [_as_number(part, group["differentiable"]) for part in parts]
            has_tensors |= set(map(type, numbers)) != {float}
            options[name] = tuple(numbers) if name == "betas" else numbers[0]

        settings = optimizer._settings(options)
        keys, state_dtype = optimizer._keys(options), options["state_dtype"]
        if state_dtype == torch.bfloat16 and any(keys):
            keys = (*keys[:3], "step")  # the count seeds the rounding
        fields = (
            keys,
            settings,
            bool(options["differentiable"]),
            tensor_positions(settings) if has_tensors else (),
            optimizer._is_local(settings),
            state_dtype,
        )
        max_norm, skip = options["max_grad_norm"], bool(options["skip_nonfinite"])
        guard = None
        if skip or max_norm is not None:
            guard = Guard(math.inf if max_norm is None else float(max_norm), skip)
        return Reading(values, options, tuple(mutable), fields, guard)


def _is_final(name: str, value: Any) -> bool:
    """Whether an option needs no conversion, and cannot change in place."""
    if type(value) is tuple:
        return set(map(type, value)) == {float}
    return type(value) is float or value is None or name not in RANGES


def tensor_positions(settings: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(settings) if isinstance(value, Tensor))


def _as_number(value: Any, differentiable: bool) -> Any:
    """A float; or a 0-d tensor, if reading it would wait for a device or lose its gradient."""
    if not isinstance(value, Tensor):
        return float(value)
    if differentiable and value.requires_grad:
        return value.reshape(())
    if value.is_cuda:  # settings such as `1 - beta` are derived in float64, as from a float
        return value.detach().reshape(()).double()
    return value.item() if value.is_cpu else value.detach().reshape(())
