import numpy as np
import pytest
import torch
from helpers import assert_close, assert_identical
from sklearn import linear_model

import torchgd


def randomised(model):
    for param in model.double().parameters():
        torch.nn.init.normal_(param)
    return model


@pytest.mark.parametrize("bias", [True, False])
def test_forward_and_state_dict_are_those_of_nn_linear(bias):
    linear, model = torch.nn.Linear(3, 2, bias=bias), torchgd.LinearRegression(3, 2, bias=bias)
    model.load_state_dict(linear.state_dict())
    X = torch.randn(4, 5, 3)
    assert_identical(model(X), linear(X))


def test_loss_is_the_documented_objective():
    model = randomised(torchgd.LinearRegression(3, 2, l1=0.3, l2=0.7))
    rng = np.random.default_rng(0)
    X, y, s = rng.normal(size=(9, 3)), rng.normal(size=(9, 2)), rng.integers(0, 3, 9)
    w, b = model.weight.detach().numpy(), model.bias.detach().numpy()
    penalty = 0.3 * np.abs(w).sum() + 0.35 * (w**2).sum()
    errors = ((y - X @ w.T - b) ** 2).sum(1)
    assert model.penalty().item() == pytest.approx(penalty)
    assert model.loss(X[::-1], y[::-1]).item() == pytest.approx(errors.mean() / 2 + penalty)
    assert model.loss(X, y, s).item() == pytest.approx(s @ errors / (2 * s.sum()) + penalty)


def test_one_target_never_broadcasts():
    model = randomised(torchgd.LinearRegression(3))
    X, y = torch.randn(6, 3), torch.randint(9, (6,))
    assert_identical(model.loss(X, y), model.loss(X, y[:, None]))
    assert_close(model.loss(X, y), (model(X)[:, 0] - y).square().mean() / 2)


@pytest.mark.parametrize(
    ("model", "oracle"),
    [
        (torchgd.LinearRegression(4), linear_model.LinearRegression()),
        (torchgd.Ridge(4, l2=0.3), linear_model.Ridge(alpha=0.3 * 80)),
        (torchgd.Lasso(4, l1=0.1), linear_model.Lasso(alpha=0.1, tol=1e-12)),
    ],
    ids=["plain", "ridge", "lasso"],
)
def test_a_training_loop_finds_the_fit_of_scikit_learn(model, oracle):
    X = torch.randn(80, 4, dtype=torch.float64)
    y = X @ X.new_tensor([1, -2, 3, 1]) + 50 + torch.randn(80)
    optimizer = torchgd.GD(model.double().parameters(), lr=0.3)
    for _ in range(300):
        optimizer.zero_grad()
        model.loss(X, y).backward()
        optimizer.step()
    oracle.fit(X.numpy(), y.numpy())
    np.testing.assert_allclose(model.weight.detach()[0], oracle.coef_, rtol=1e-8)
    assert model.bias.item() == pytest.approx(oracle.intercept_)


def test_open_sizes_and_the_dtype_come_from_the_state_dict():
    source, model = randomised(torchgd.LinearRegression(3, 2)), torchgd.Ridge(l2=1.0)
    params = list(model.parameters())
    with pytest.raises(RuntimeError, match="in_features"):
        model(torch.ones(1, 3))
    model.load_state_dict(source.state_dict())
    assert_identical(model.state_dict(), source.state_dict())
    assert (model.in_features, model.out_features) == (3, 2)
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    for sized in (torchgd.LinearRegression(4, 2), torchgd.LinearRegression(3)):
        with pytest.raises(RuntimeError, match="size mismatch"):
            sized.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("X", "y", "sample_weight", "message"),
    [
        (torch.ones(4, 2), torch.ones(4), None, "X must have 3 columns"),
        (torch.ones(4, 3), torch.ones(5), None, r"y must have shape \(4, 1\)"),
        (torch.ones(4, 3), torch.ones(4, 4), None, r"y must have shape \(4, 1\)"),
        (torch.ones(0, 3), torch.ones(0), None, "no rows"),
        (torch.ones(2, 3), torch.ones(2), [2, -1], "must not be negative"),
        (torch.ones(2, 3), torch.ones(2), [1], r"sample_weight must have shape \(2,\)"),
    ],
)
def test_bad_data_is_named(X, y, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        torchgd.LinearRegression(3).loss(X, y, sample_weight)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"l1 must be in \[0, inf\)"):
        torchgd.Lasso(3, l1=-1)
    with pytest.raises(ValueError, match="in_features"):
        torchgd.LinearRegression(0)
    with pytest.raises(TypeError, match="l2"):
        torchgd.Ridge(3)
