"""Times whole fits beside scikit-learn, skglm and celer, on float64 data.

    pip install ".[peers]"
    python bench/peers.py [--device cuda] [SUITE ...]

With `--device cuda`, torchgd gets the data on the GPU and the peers get it on the CPU. A peer that
is not installed is left out.
"""

import argparse
import ctypes
import functools
import importlib
import importlib.util
import itertools
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn import linear_model
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

import torchgd
from torchgd.bench.solve import make_problem, race
from torchgd.bench.timing import describe

PEERS = [importlib.import_module(n) for n in ("skglm", "celer") if importlib.util.find_spec(n)]


def make_data(rows, columns, correlation=0.0, targets=None):
    """Neighbouring columns have this `correlation`; if they do, one weight in twenty is nonzero."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    w = rng.standard_normal((columns, targets) if targets else columns)
    if correlation:
        for j in range(1, columns):
            X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
        w[rng.permutation(columns)[min(columns // 20, rows // 10) :]] = 0
    signal = X @ w
    noise = rng.uniform(0.3, 10, targets) if targets else 1 / 3
    return X, signal + noise * signal.std(0) * rng.standard_normal(signal.shape)


def compare(title, ours, peers, note=lambda name, result: "", rounds=3):
    results = race({"torchgd": ours, **peers}, rounds, pause=0.2 if rounds < 10 else 0)
    print(f"\n{title}")
    for name, (seconds, result) in results.items():
        ratio = "" if name == "torchgd" else f"{seconds / results['torchgd'][0]:.2f}×"
        print(f"  {name:32}{seconds * 1e3:12,.2f} ms {ratio:>9}  {note(name, result)}", flush=True)


def least_squares(place):
    for shape in ((2_000_000, 20), (500_000, 100), (50_000, 1000)):
        X, y = make_data(*shape)
        A, b = place(X), place(y)
        peers = {
            "torch.linalg.lstsq (gels)": lambda: torch.linalg.lstsq(A, b[:, None], driver="gels"),
            "sklearn LinearRegression": lambda: linear_model.LinearRegression().fit(X, y),
            "sklearn Ridge": lambda: linear_model.Ridge().fit(X, y),
        }
        compare(f"least squares, {shape}", lambda: torchgd.LinearRegression().fit(A, b), peers)


def lasso(place):
    for shape in ((200_000, 200), (1000, 10_000)):
        X, y = make_data(*shape, correlation=0.6)
        for share in (0.1, 0.01):
            l1 = share * np.abs((y - y.mean()) @ X).max() / len(X)
            compare_lasso(f"lasso, {shape}, l1 = {share} of the largest useful", X, y, l1, place)


def compare_lasso(title, X, y, l1, place, rounds=9):
    """Each peer gets its loosest tolerance that comes within 1e-6 of torchgd's objective."""

    def objective(model):
        ours = isinstance(model, torchgd.Lasso)
        w, b = (
            (p.detach().cpu().numpy()[0] for p in model.parameters())
            if ours
            else (model.coef_, model.intercept_)
        )
        return np.square(y - X @ w - b).mean() / 2 + l1 * np.abs(w).sum()

    A, b = place(X), place(y)
    best = objective(torchgd.Lasso(l1=l1).fit(A, b))
    makers = {"sklearn": lambda tol: linear_model.Lasso(l1, tol=tol, max_iter=10**5)}
    if len(y) > X.shape[1]:
        makers["sklearn, precompute"] = lambda tol: linear_model.Lasso(l1, tol=tol, precompute=True)
    makers |= {peer.__name__: lambda tol, peer=peer: peer.Lasso(l1, tol=tol) for peer in PEERS}
    peers = {}
    for name, make in makers.items():
        tol = next(
            t
            for t in 10.0 ** -np.arange(2, 13)
            if objective(make(t).fit(X, y)) <= best * (1 + 1e-6)
        )
        peers[f"{name} (tol {tol:.0e})"] = lambda make=make, tol=tol: make(tol).fit(X, y)
    note = lambda _, model: f"objective {objective(model) / best - 1:+.0e}"  # noqa: E731
    compare(title, lambda: torchgd.Lasso(l1=l1).fit(A, b), peers, note, rounds)


def lasso_cv(place):
    X, y = make_data(200_000, 200, correlation=0.6)
    A, b = place(X), place(y)
    peer = linear_model.LassoCV(cv=KFold(5, shuffle=True, random_state=0))

    def note(name, model):
        values = model.report.cv.values if name == "torchgd" else model.alphas_
        return f"{len(values)} penalties, R² {model.score(X, y):.6f}"

    peers = {"sklearn LassoCV": lambda: peer.fit(X, y)}
    compare("5-fold lasso, (200000, 200)", lambda: torchgd.Lasso(l1="cv").fit(A, b), peers, note)


def ridge_cv(place):
    X, Y = make_data(25_000, 1024, targets=300)
    (X, X_test), (Y, Y_test) = np.split(X, [20_000]), np.split(Y, [20_000])
    A, B = place(X), place(Y)
    grid = torchgd.Ridge(l2="cv").fit(A, B).report.cv.values[:, 0].cpu().numpy() * len(X)
    peers = {
        f"sklearn RidgeCV, {len(alphas)} penalties": lambda alphas=alphas: linear_model.RidgeCV(
            alphas, alpha_per_target=True
        ).fit(X, Y)
        for alphas in (grid, grid[::4], (0.1, 1.0, 10.0))
    }
    compare(
        f"ridge with one of {len(grid)} penalties for each of 300 targets, (20000, 1024)",
        lambda: torchgd.Ridge(l2="cv").fit(A, B),
        peers,
        lambda _, model: f"test R² {model.score(X_test, Y_test):.4f}",
    )


def small(place):
    X, y = load_diabetes(return_X_y=True)
    A, b = place(X), place(y)
    pairs = {
        "LinearRegression": (torchgd.LinearRegression, linear_model.LinearRegression),
        "Ridge": (lambda: torchgd.Ridge(l2=1 / 442), linear_model.Ridge),
        "Lasso": (lambda: torchgd.Lasso(l1=0.1), lambda: linear_model.Lasso(0.1)),
        "LassoCV": (lambda: torchgd.Lasso(l1="cv"), linear_model.LassoCV),
        "RidgeCV": (lambda: torchgd.Ridge(l2="cv"), linear_model.RidgeCV),
    }
    for name, (ours, theirs) in pairs.items():
        peers = {f"sklearn {name}": lambda: theirs().fit(X, y)}
        compare(f"diabetes, (442, 10), {name}", lambda: ours().fit(A, b), peers, rounds=100)


def peak_bytes(call, device):
    """How far a call raises the memory in use: the GPU's, or on Linux the process's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def high_water():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    call()
    return high_water() - before


def scaling(place):
    print("\ntime, and memory beyond the input, at ten times the rows")
    cases = [(2_000_000, 20, {}), (500_000, 100, {}), (50_000, 1000, {})]
    cases += [(200_000, 200, {"l1": 0.01}), (200_000, 200, {"l1": "cv"})]
    for (rows, columns, penalty), factor in itertools.product(cases, (1, 10)):
        X, y = make_problem(rows * factor, columns, place(np.ones(1)).device, torch.float64)
        call = functools.partial(torchgd.LinearRegression(**penalty).fit, X, y)
        seconds = race({"fit": call}, 3)["fit"][0]
        memory = f"{peak_bytes(call, X.device) / 1e6:.1f} MB beside {X.nbytes / 1e6:,.0f} MB"
        print(
            f"  {tuple(X.shape)!s:18}{penalty!s:14}{seconds * 1e3:12,.2f} ms  {memory}", flush=True
        )
        del X, call


SUITES = {
    suite.__name__: suite for suite in (least_squares, lasso, lasso_cv, ridge_cv, small, scaling)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn|skglm|celer")
    print(describe(args.device))
    for name in args.suites or SUITES:
        SUITES[name](lambda array: torch.from_numpy(array).to(args.device))


if __name__ == "__main__":
    main()
