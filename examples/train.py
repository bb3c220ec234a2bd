"""Trains a linear model and a small network with all six rules, beside torch's optimizers.

python examples/train.py [--device cuda]

The data are scikit-learn's copies of the diabetes study (Efron et al., 2004) and of UCI's
handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse
import inspect
import statistics
import time

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

import torchgd

# Our class, torch's, their options, and the rate for the linear model and for the network.
RULES = [
    (torchgd.GD, torch.optim.SGD, {}, (0.2, 0.5)),
    (torchgd.SGD, torch.optim.SGD, {}, (0.02, 0.2)),
    (torchgd.Momentum, torch.optim.SGD, {"momentum": 0.9}, (0.002, 0.05)),
    (torchgd.Adagrad, torch.optim.Adagrad, {}, (0.05, 0.05)),
    (torchgd.RMSprop, torch.optim.RMSprop, {}, (0.002, 0.002)),
    (torchgd.Adam, torch.optim.Adam, {}, (0.005, 0.005)),
]
STEPS = 400
BATCH = 64


def diabetes():
    X, y = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
    X, y = ((each - each.mean(0)) / each.std(0) for each in (X, y))
    model = torchgd.Ridge(10, l2=0.01)
    return X, y, model, model.loss


def digits():
    X, y = (torch.tensor(each) for each in load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    return X.float() / 16, y, model, lambda X, y: nn.functional.cross_entropy(model(X), y)


def train(task, cls, options, full_batch, device):
    """The final loss on all the data, and the median microseconds of `optimizer.step()`."""
    torch.manual_seed(0)
    X, y, model, loss = task()
    X, y = X.to(device), y.to(device)
    optimizer = cls(model.to(device).parameters(), **options)
    times = []
    for _ in range(STEPS):
        rows = slice(None) if full_batch else torch.randint(len(X), (BATCH,))
        optimizer.zero_grad()
        loss(X[rows], y[rows]).backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return loss(X, y).item(), statistics.median(times) * 1e6


def torch_modes(cls, device):
    """The flags of each mode that torch has for this class."""
    modes = [{"foreach": False}, {"foreach": True}]
    if "fused" in inspect.signature(cls).parameters and (cls, device) != (
        torch.optim.Adagrad,
        "cuda",
    ):
        modes.append({"fused": True})
    return modes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=sorted({"cpu", default}), default=default)
    device = parser.parse_args().device

    row = "{:10}{:>10}{:>14}{:>12}{:>18}{:>11}".format
    tasks = {"Ridge regression on diabetes": diabetes, "A 64-64-10 network on digits": digits}
    for number, (title, task) in enumerate(tasks.items()):
        print(f"\n{title}, {STEPS} steps on {device}")
        print(row("rule", "loss", "torch's loss", "µs a step", "torch's fastest", "speed-up"))
        for ours, theirs, options, rates in RULES:
            options, full_batch = options | {"lr": rates[number]}, ours is torchgd.GD
            loss, micros = train(task, ours, options, full_batch, device)
            peers = [
                train(task, theirs, options | mode, full_batch, device)
                for mode in torch_modes(theirs, device)
            ]
            peer_loss, peer_micros = min(peers, key=lambda peer: peer[1])
            figures = f"{loss:.5f}", f"{peer_loss:.5f}", f"{micros:.1f}", f"{peer_micros:.1f}"
            print(row(ours.__name__, *figures, f"{peer_micros / micros:.1f}×"))


if __name__ == "__main__":
    main()
