import io
from functools import partial

import numpy as np
import pandas
import pytest
import torch
from matplotlib import pyplot
from oracles import assert_near, correlated
from PIL import Image

import torchgd
from torchgd import plot


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def labels(ax):
    ax.figure.savefig(io.BytesIO())
    return [text.get_text() for text in ax.get_legend().get_texts()]


def bowl(x, y):
    return x**2 + 2 * y**2


def test_loss_curves_take_models_reports_and_lists(rng):
    X, y = correlated(rng, 100, 3)
    model = torchgd.LinearRegression().fit(X, y, solver="adam", validation=(X, y + 1))
    history = model.report.history
    assert labels(plot.loss_curves(model)) == ["adam", "adam, validation"]
    losses = [torch.tensor(value, requires_grad=True) for value in (3.0, 2.0)]
    ax = plot.loss_curves({"report": model.report, "own": losses}, minimum=0.25)
    drawn = [line.get_ydata().tolist() for line in ax.lines]
    assert drawn == [list(history.loss - 0.25), list(history.validation_loss), [2.75, 1.75]]
    with pytest.raises(ValueError, match="no history"):
        plot.loss_curves(model.fit(X, y))


@pytest.mark.parametrize("values", [None, [0.1, 0, 0.01]])
def test_a_path_shows_feature_names_as_plain_text(values, rng):
    names = ["_hidden", r"$\nonsense$", "cost in $"]
    X, Y = correlated(rng, 50, 3, targets=(2,))
    path = torchgd.regularization_path(pandas.DataFrame(X, columns=names), Y, values=values)
    ax = plot.regularization_path(path, target=1)
    assert sorted(labels(ax)) == sorted(names)
    for name, line in zip(labels(ax), ax.lines, strict=True):
        assert_near(path.weights[path.values.argsort(), 1, names.index(name)], line.get_ydata(), 0)


def test_a_traced_path_is_drawn_and_animated(tmp_path):
    points = {"GD": plot.trace(bowl, partial(torchgd.GD, lr=0.1), (1, 2), 5)}
    expected = np.array([1, 2]) * np.array([0.8, 0.6]) ** np.arange(6)[:, None]
    assert_near(plot.paths(bowl, points).lines[0].get_xydata(), expected, 1e-15)
    plot.animate(bowl, points, frames=3).save(tmp_path / "a.gif", writer="pillow", dpi=30)
    with Image.open(tmp_path / "a.gif") as picture:
        assert picture.n_frames == 3
    with pytest.raises(ValueError, match=r"shape \(steps, 2\)"):
        plot.paths(bowl, {"flat": [1, 2, 3]})
