"""A progress bar that costs nothing until the work turns out to be long."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_PATIENCE = 1.0  # seconds


def track(items: Sequence[Item], label: str, progress: bool | None) -> Iterator[Item]:
    """Yield `items`, with a bar: always, never, or (None) on a terminal once it takes a while."""
    deadline = time.monotonic() + _PATIENCE
    for done, item in enumerate(items):
        if progress or (progress is None and time.monotonic() > deadline):
            hide = False if progress else None
            yield from tqdm(
                items[done:], label, len(items), leave=False, disable=hide, initial=done
            )
            return
        yield item
