"""Independent answers to regression problems, and data to pose them on."""

import mpmath
import numpy as np


def host(tensor):
    return tensor.detach().cpu().double().numpy()


def fitted(model):
    """The weights, as `(targets, features)`, and the biases."""
    weights = host(model.weight)
    return weights, np.zeros(len(weights)) if model.bias is None else host(model.bias)


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of the largest expected value."""
    actual = host(actual) if hasattr(actual, "detach") else actual
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def exact_fit(X, y, bias=True, l2=0.0):
    """The shortest minimiser for one target, as the limit of ridge in 200-digit arithmetic."""
    with mpmath.workdps(200):
        A, b = (np.vectorize(mpmath.mpf)(np.asarray(each, np.float64)) for each in (X, y))
        centre, level = (A.sum(0) / len(A), b.sum() / len(A)) if bias else (0 * A[0], 0)
        A, b = A - centre, b - level
        gram = mpmath.matrix((A.T @ A).tolist()) + (
            len(A) * mpmath.mpf(l2) + mpmath.mpf("1e-90")
        ) * mpmath.eye(len(A.T))
        w = np.array(list(mpmath.lu_solve(gram, (A.T @ b).tolist())))
        return w.astype(float), float(level - centre @ w)


def numpy_fit(X, Y, bias=True, l2=0.0, sample_weight=None):
    """By NumPy's SVD of the centred rows: right for well-conditioned float64 data."""
    s = np.ones(len(X)) if sample_weight is None else sample_weight
    s = s / s.sum()
    centre, level = (s @ X, s @ Y) if bias else (0 * X[0], 0 * Y[0])
    A = np.vstack([np.sqrt(s)[:, None] * (X - centre), l2**0.5 * np.eye(X.shape[1])])
    B = np.concatenate([(np.sqrt(s) * (Y - level).T).T, np.zeros((X.shape[1], *Y.shape[1:]))])
    w = np.linalg.lstsq(A, B, rcond=1e-11)[0]
    return w, level - centre @ w


def correlated(rng, rows, columns, targets=(), correlation=0.8):
    """Unscaled, uncentred columns, of which at most ten matter."""
    X = rng.standard_normal((rows, columns))
    for j in range(1, columns):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    w = rng.standard_normal((columns, *targets))
    w[rng.permutation(columns)[min(10, columns // 2 + 1) :]] = 0
    y = X @ w + rng.standard_normal((rows, *targets)) + 3
    return X * rng.uniform(0.3, 3, columns) + rng.normal(size=columns), y


def coefficients(model):
    """The weights of each target, and then its bias."""
    return np.c_[fitted(model)]


def in_batches(size, *arrays):
    """A generator, which can be read once."""
    for start in range(0, arrays[0].shape[0], size):
        yield tuple(array[start : start + size] for array in arrays)
