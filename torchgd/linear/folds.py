"""Splits rows into a training and a test set, or into folds."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from torchgd.linear.data import Data, Index
from torchgd.linear.forms import Form
from torchgd.linear.problem import Problem, reduce_rows
from torchgd.linear.summary import merge


def train_test_split(X: Any, y: Any, *, test_size: float = 0.2, seed: int = 0) -> tuple[Any, ...]:
    """Shuffle the rows, and return `X_train, X_test, y_train, y_test`, each of its input's type.

    `test_size` is a share of the rows, rounded up, or their number. The split is the one that
    scikit-learn makes with `random_state=seed`.
    """
    rows, y_rows = (each.shape[0] if hasattr(each, "shape") else len(each) for each in (X, y))
    if rows != y_rows:
        raise ValueError(f"X and y must have the same length, got {rows} and {y_rows} rows")
    tests = 0
    if isinstance(test_size, Integral):
        tests = int(test_size)
    elif isinstance(test_size, Real) and 0 < test_size < 1:
        tests = int(np.ceil(test_size * rows))
    if not 0 < tests < rows:
        raise ValueError(
            f"test_size must be a share in (0, 1) or a count that leaves some of the {rows} rows "
            f"on each side, got {test_size!r}"
        )
    order = np.random.RandomState(seed).permutation(rows)
    return tuple(_take(each, part) for each in (X, y) for part in (order[tests:], order[:tests]))


def _take(values: Any, rows: Index) -> Any:
    if isinstance(values, list | tuple):
        return type(values)(values[row] for row in rows.tolist())
    return values.iloc[rows] if hasattr(values, "iloc") else values[rows]


class Folds:
    """The rows of `data`, split for cross-validation.

    If the test sets divide the rows and each is trained on the rest, tall data is read only once:
    every training summary, and the whole one, is merged from the test summaries.
    """

    def __init__(self, data: Data, cv: Any, seed: int, wide: bool) -> None:
        self._data, self._wide = data, wide
        self._trains: list[Index] | None = None
        if isinstance(cv, Integral):
            if not 2 <= int(cv) <= data.rows:
                raise ValueError(f"cv must be from 2 to the {data.rows} rows, got {cv}")
            labels = np.resize(np.arange(int(cv), dtype=np.min_scalar_type(int(cv))), data.rows)
            np.random.default_rng(seed).shuffle(labels)
            self._tests = [np.flatnonzero(labels == fold) for fold in range(int(cv))]
        else:
            self._trains, self._tests = _read_pairs(cv, data)
            if _is_partition(self._trains, self._tests, data.rows):
                self._trains = None

        self._summaries: list[Any] = []
        if not wide:
            self._summaries = [reduce_rows(data.subset(test), wide) for test in self._tests]
        self.whole = reduce_rows(data, wide) if wide or self._trains else merge(self._summaries)

    def __len__(self) -> int:
        return len(self._tests)

    def forms(self, fold: int, whole: Problem) -> tuple[Form, Form, float]:
        """The training and test errors as functions of the weights, and the test's weight."""
        data, rows = self._data, self._tests[fold]
        test = reduce_rows(data.subset(rows), True) if self._wide else self._summaries[fold]
        if self._trains:
            train = reduce_rows(data.subset(self._trains[fold]), self._wide)
        elif self._wide:
            train = reduce_rows(data.subset(np.delete(np.arange(data.rows), rows)), True)
        else:
            train = merge(self._summaries[:fold] + self._summaries[fold + 1 :])
        problem = whole.on(train)
        return problem.form, problem.form_of(test), test.weight


def _read_pairs(pairs: Any, data: Data) -> tuple[list[Index], list[Index]]:
    """The training rows and the test rows of each pair, as positions among the rows in use."""
    numbers = np.arange(len(data.X))
    if data.index is not None:
        numbers.fill(-1)
        numbers[data.index] = np.arange(data.rows)

    def positions(rows: Any) -> Index:
        found = numbers[np.asarray(rows.cpu() if isinstance(rows, torch.Tensor) else rows)]
        if not (found >= 0).any():
            raise ValueError("a set has no row with weight")
        return np.sort(found[found >= 0])

    try:
        trains, tests = zip(
            *((positions(train), positions(test)) for train, test in pairs), strict=True
        )
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"cv must be a count, or pairs of training and test rows: {error}"
        ) from None
    return list(trains), list(tests)


def _is_partition(trains: list[Index], tests: list[Index], rows: int) -> bool:
    def covers_once(parts: Any) -> bool:
        return bool((np.bincount(np.concatenate(parts), minlength=rows) == 1).all())

    return covers_once(tests) and all(map(covers_once, zip(trains, tests, strict=True)))
