import itertools
import math

import pytest
import torch
from helpers import assert_identical
from sklearn.linear_model import Lasso

import torchgd


def problem(device="cpu", dtype=torch.float64):
    X = torch.randn(50, 4, dtype=dtype) * torch.tensor([1, 2, 1, 0.7])
    y = X @ X.new_tensor([2, -1, 0, 0]) + 0.1 * torch.randn(50, dtype=dtype)
    return X.to(device), y.to(device), torch.ones(4, dtype=dtype, device=device, requires_grad=True)


def descend(optimizer, loss_of, steps):
    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = loss_of()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lr", [1e-14, 1e-3, 1e30])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_any_lr_and_scale_reach_the_minimum_without_a_rise(lr, scale, dtype):
    X, y, w = problem(dtype=dtype)
    optimizer = torchgd.GD([w], lr=lr, line_search=True)
    losses = descend(optimizer, lambda: scale * (X @ w - y).square().mean(), 150)
    rounding = 0 if dtype == torch.float64 else 1e-5
    assert all(after <= before * (1 + rounding) for before, after in itertools.pairwise(losses))
    exact = torch.linalg.lstsq(X, y).solution
    torch.testing.assert_close(
        w.detach(), exact, rtol=0, atol=1e-7 if dtype == torch.float64 else 1e-5
    )


def test_float32_does_not_stall_under_a_large_loss():
    w = torch.ones(2, requires_grad=True)
    optimizer = torchgd.GD([w], line_search=True)
    descend(optimizer, lambda: 1e4 + w[0] ** 2 + 30 * w[1] ** 2, 300)
    assert w.abs().max() < 1e-3  # the loss is the same float32 for all |w| < 0.004


def test_each_step_meets_armijo_and_records_its_rate(device):
    X, y, w = problem(device)
    optimizer = torchgd.GD([w], line_search=True)
    loss_of = lambda: (X @ w - y).square().mean()  # noqa: E731
    for _ in range(3):
        start = w.detach().clone()
        (before,) = descend(optimizer, loss_of, 1)
        lr, gradient = optimizer.param_groups[0]["lr"], X.T @ (X @ start - y) / 25
        torch.testing.assert_close(w.grad, gradient)
        torch.testing.assert_close(w.detach(), start - lr * gradient)
        assert loss_of() <= before - lr * gradient.square().sum() / 3


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"max_grad_norm": 0.1}], ids=str)
def test_l1_reaches_the_lasso_solution(options):
    X, y, w = problem()
    sign = -1 if options.get("maximize") else 1
    optimizer = torchgd.GD([w], line_search=True, l1=0.2, **options)
    descend(optimizer, lambda: sign * (X @ w - y).square().mean() / 2, 100)
    exact = torch.from_numpy(Lasso(0.2, fit_intercept=False, tol=1e-14).fit(X, y).coef_)
    torch.testing.assert_close(w.detach(), exact, rtol=0, atol=1e-6)
    assert_identical(w == 0, exact == 0)


def test_it_backs_away_from_where_the_loss_is_undefined():
    w = torch.tensor([5.0], dtype=torch.float64, requires_grad=True)
    descend(torchgd.GD([w], lr=100, line_search=True), lambda: (w - w.log()).sum(), 30)
    assert w.item() == pytest.approx(1)


def test_a_start_at_the_minimum_stays_there():
    w = torch.zeros(2, requires_grad=True)
    optimizer = torchgd.GD([w], line_search=True)
    descend(optimizer, lambda: w.square().sum(), 3)
    assert (w.tolist(), optimizer.param_groups[0]["lr"]) == ([0, 0], 1e-3)


def test_a_closure_that_raises_leaves_the_weights():
    w = torch.ones(2, requires_grad=True)
    factors = iter([1, 1])
    with pytest.raises(StopIteration):
        descend(torchgd.GD([w], line_search=True), lambda: next(factors) * w.square().sum(), 1)
    assert w.tolist() == [1, 1]


def test_a_nonfinite_start_raises_or_is_skipped():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="finite"):
        descend(torchgd.GD([w], line_search=True), lambda: math.nan * w.sum(), 1)
    optimizer = torchgd.GD([w], line_search=True, skip_nonfinite=True)
    descend(optimizer, lambda: math.nan * w.sum(), 2)
    assert (w.tolist(), optimizer.skipped_steps) == ([1, 1], 2)


def test_misuse_is_named():
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match=r"step\(closure\)"):
        torchgd.GD(params, line_search=True).step()
    with pytest.raises(ValueError, match="return the loss"):
        torchgd.GD(params, line_search=True).step(lambda: None)
    with pytest.raises(ValueError, match="momentum"):
        torchgd.GD(params, line_search=True, momentum=0.9)
