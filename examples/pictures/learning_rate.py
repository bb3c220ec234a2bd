"""Full-batch descent at a rate that is too small, one that is right, and one past 2/λmax."""

import contextlib
import warnings

import torch
from saving import panels, save

import torchgd
from torchgd import plot

torch.manual_seed(0)
X = torch.randn(100, 2, dtype=torch.float64) @ torch.tensor([[1.0, 0.4], [0.0, 0.6]]).double()
y = X @ torch.tensor([2.0, -1.0]).double() + 0.3 * torch.randn(100)
limit = torchgd.max_stable_lr(X, bias=False)
warnings.simplefilter("ignore", torchgd.ConvergenceWarning)


def loss(a, b):
    return (a[..., None] * X[:, 0] + b[..., None] * X[:, 1] - y).square().mean(-1) / 2


def descend(lr):
    seen = []
    model = torchgd.LinearRegression(bias=False)
    with contextlib.suppress(torchgd.DivergenceError):
        model.fit(X, y, solver="gd", lr=lr, epochs=20, callback=seen.append)
    return [torch.zeros(2), *(each.weight[0] for each in seen)], [each.loss for each in seen]


runs = {f"{share} × 2/λmax": descend(share * limit) for share in (0.02, 0.6, 1.03)}
figure, axes = panels(2)
points = {name: points for name, (points, _) in runs.items()}
plot.paths(loss, points, xlim=(-3, 5.5), ylim=(-2.5, 2.5), ax=axes[0]).set_title("The two weights")
plot.loss_curves({name: losses for name, (_, losses) in runs.items()}, ax=axes[1])
axes[1].set_title(f"2/λmax = {limit:.2f}")
save(figure, "learning_rate.png")
