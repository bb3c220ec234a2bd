"""Keeping the best of many random guesses, against following the gradient."""

import torch
from saving import panels, save

import torchgd
from torchgd import plot

TRIES = 200
torch.manual_seed(0)
figure, axes = panels(2)
for ax, features in zip(axes, (2, 20), strict=True):
    X = torch.randn(200, features, dtype=torch.float64)
    y = X @ torch.randn(features).double() + 0.1 * torch.randn(200)
    guesses = torch.randn(TRIES, features).double()
    best_so_far = ((guesses @ X.T - y).square().mean(1) / 2).cummin(0).values
    descent = torchgd.LinearRegression(bias=False).fit(X, y, solver="gd", lr=0.1, epochs=TRIES)
    plot.loss_curves({"random search": best_so_far, "gradient descent": descent}, ax=ax)
    ax.set(title=f"{features} weights", xlabel="passes over the data")
save(figure, "random_search.png")
