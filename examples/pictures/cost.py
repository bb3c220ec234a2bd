"""The closed form costs n·d² + d³, and an epoch of descent n·d."""

import timeit
import warnings

import torch
from saving import panels, save

import torchgd

warnings.simplefilter("ignore", torchgd.ConvergenceWarning)
SOLVERS = {
    "closed form": {},
    "three epochs of SGD": {"solver": "sgd", "lr": 0.003, "epochs": 3},
}


def seconds(rows, columns, options):
    X, y = torch.randn(rows, columns), torch.randn(rows)
    model = torchgd.LinearRegression()
    return min(timeit.repeat(lambda: model.fit(X, y, **options), number=1, repeat=2))


figure, axes = panels(2)
rows, columns = [5_000, 15_000, 50_000, 150_000], [30, 100, 300, 1000, 3000]
for name, options in SOLVERS.items():
    axes[0].loglog(rows, [seconds(n, 400, options) for n in rows], ".-", label=name)
    axes[1].loglog(columns, [seconds(12_000, d, options) for d in columns], ".-")
axes[0].set(title="400 columns", xlabel="rows", ylabel="seconds")
axes[1].set(title="12,000 rows", xlabel="columns")
axes[0].legend()
save(figure, "cost.png")
