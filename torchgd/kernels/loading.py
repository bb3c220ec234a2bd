"""Which compilers may be used, and late imports of the modules that need them."""

import functools
import importlib
import importlib.util
import os
from typing import Any


@functools.cache
def load(name: str) -> Any:
    """A module of this package that is too slow to import before it is needed."""
    return importlib.import_module(f"{__package__}.{name}")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def wants_kernels() -> bool:
    """False if the user has asked for plain torch."""
    choice = os.environ.get("TORCHGD_BACKEND") or "auto"
    if choice not in ("auto", "eager"):
        raise ValueError(f"TORCHGD_BACKEND must be 'auto' or 'eager', got {choice!r}")
    return choice == "auto"
