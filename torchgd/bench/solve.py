"""`torchgd bench solve`: least squares, beside each driver of `torch.linalg.lstsq`."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import torchgd
from torchgd.bench.timing import describe

SHAPES = {
    "cpu": [(442, 10), (2_000_000, 20), (500_000, 100), (50_000, 1000)],
    "cuda": [(442, 10), (1_000_000, 32), (1_000_000, 128), (1_000_000, 1024), (8_000_000, 32)],
}
_DRIVERS = {"cpu": ("gels", "gelsy", "gelsd"), "cuda": ("gels",)}
_OURS = "torchgd"


def make_problem(
    rows: int, columns: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Gaussian columns, and a target with as much noise as signal."""
    generator = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    X = normal(rows, columns)
    return X, X @ normal(columns) / columns**0.5 + normal(rows)


def race(
    calls: Mapping[str, Callable[[], Any]], rounds: int, pause: float = 0
) -> dict[str, tuple[float, Any]]:
    """Each call's median seconds, from an idle device until it is idle again, and its result.

    The calls take turns, after one that is not timed. A `pause` between them lets the spinning
    threads of one library's pool go to sleep before another's starts.
    """
    results = {name: call() for name, call in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        wait()
        time.sleep(pause)
        start = time.perf_counter()
        call()
        wait()
        seconds[name].append(time.perf_counter() - start)
    return {name: (statistics.median(seconds[name]), results[name]) for name in calls}


def _reference(X: Tensor, y: Tensor) -> Tensor:
    """The float64 solution, by the normal equations and one correction, a block at a time."""
    blocks = list(zip(X.split(2**16), y.split(2**16), strict=True))
    gram: Any = sum(A.double().T @ A.double() for A, _ in blocks)
    w = gram.new_zeros(len(gram))
    for _ in range(2):
        w = w + torch.linalg.solve(gram, sum((b - A.double() @ w) @ A.double() for A, b in blocks))
    return w


def _torch_lstsq(X: Tensor, y: Tensor, driver: str) -> Tensor | None:
    try:
        solution: Tensor = torch.linalg.lstsq(X, y[:, None], driver=driver).solution[:, 0]
    except RuntimeError:  # cuSOLVER refuses the tallest shapes
        return None
    return solution


def measure(
    rows: int, columns: int, device: torch.device, dtype: torch.dtype, rounds: int
) -> dict[str, Any]:
    X, y = make_problem(rows, columns, device, dtype)
    calls: dict[str, Callable[[], Any]] = {_OURS: lambda: torchgd.lstsq(X, y).coef}
    calls |= {
        driver: functools.partial(_torch_lstsq, X, y, driver) for driver in _DRIVERS[device.type]
    }
    exact = _reference(X, y)
    solvers = {
        name: {"seconds": seconds, "error": float((coef - exact).norm() / exact.norm())}
        for name, (seconds, coef) in race(
            calls, rounds, 0.2 * (device.type == "cpu" and rows > 1000)
        ).items()
        if coef is not None
    }
    return {"rows": rows, "columns": columns, "dtype": str(dtype)[6:], "solvers": solvers}


_ROW = "{:>18} {:8} {:>10} {:>8} {:>14} {:>8} {:6} {:>8}"


def _format(result: dict[str, Any]) -> str:
    others = dict(result["solvers"])
    ours = others.pop(_OURS)
    cells = ["fails", "", "", ""]
    if others:
        name, best = min(others.items(), key=lambda item: item[1]["seconds"])
        speedup = best["seconds"] / ours["seconds"]
        cells = [f"{best['seconds'] * 1e3:,.2f}", f"{best['error']:.0e}", name, f"{speedup:.1f}×"]
    shape = f"{result['rows']:,} × {result['columns']:,}"
    return _ROW.format(
        shape, result["dtype"], f"{ours['seconds'] * 1e3:,.2f}", f"{ours['error']:.0e}", *cells
    )


def run(device: torch.device, quick: bool) -> dict[str, Any]:
    """Print a table for one device, and return its figures."""
    print(f"\n{device}: {describe(device)}")
    print("A whole call's median ms, and the coefficients' relative error\n")
    print(_ROW.format("shape", "dtype", _OURS, "error", "torch fastest", "error", "", "speed-up"))
    results = []
    cases = list(itertools.product(SHAPES[device.type], (torch.float32, torch.float64)))
    for (rows, columns), dtype in tqdm(cases, desc=str(device), leave=False, disable=None):
        rounds = 100 if rows < 1000 else 1 if quick else 5
        rows = rows // 10 if quick and rows > 1000 else rows
        results.append(measure(rows, columns, device, dtype, rounds))
        tqdm.write(_format(results[-1]))
    return {"device": str(device), "hardware": describe(device), "results": results}
