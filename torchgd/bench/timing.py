"""Clocks, and the description and memory bandwidth of a device."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

_BACKLOG_CYCLES = 10_000_000  # about 5 ms


class Sample(NamedTuple):
    """Seconds that one call took on the host and on the device."""

    host: float
    device: float


@dataclass(frozen=True)
class Timing:
    """In seconds. A call costs the longer of its host's and its device's time."""

    median: float
    spread: float  # the interquartile range over the median
    host: float
    device: float

    @classmethod
    def of(cls, samples: list[Sample]) -> "Timing":
        low, median, high = statistics.quantiles(map(max, samples), method="inclusive")
        host, device = map(statistics.median, zip(*samples, strict=True))
        return cls(median, (high - low) / median, host, device)


def time_call(function: Callable[[], object], device: torch.device) -> Sample:
    """Time one call.

    On CUDA it is queued behind other work, as a step is behind a backward pass. The host's time is
    then what it takes to issue the kernels, and the device's what it takes to run them.
    """
    if device.type == "cpu":
        start = time.perf_counter()
        function()
        seconds = time.perf_counter() - start
        return Sample(seconds, seconds)
    with torch.cuda.device(device):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_BACKLOG_CYCLES)
        before.record()
        host = time_call(function, torch.device("cpu")).host
        after.record()
        after.synchronize()
    return Sample(host, before.elapsed_time(after) / 1e3)


class BandwidthProbe:
    """Times three simple passes over two arrays of `size` floats, far larger than any cache."""

    def __init__(self, device: torch.device, size: int) -> None:
        a, b = torch.rand(2, size, device=device)
        self._device = device
        self._passes = [  # each with the bytes that it reads and writes
            (lambda: a.copy_(b), 2 * a.nbytes),
            (lambda: a.add_(b), 3 * a.nbytes),
            (a.neg_, 2 * a.nbytes),
        ]

    def __call__(self) -> float:
        """The fastest pass's bytes a second, just now."""
        return max(traffic / max(time_call(run, self._device)) for run, traffic in self._passes)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"
