"""Some rows, reduced as suits their shape, with the choices that define the objective."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from torchgd.kernels.loading import load
from torchgd.linear.data import Data, Index, as_native
from torchgd.linear.factors import Factor, factor_rows, stack
from torchgd.linear.forms import Form, GramForm, RowForm
from torchgd.linear.inputs import Floats, to_host
from torchgd.linear.reduction import Keep, summarize_source
from torchgd.linear.source import Source
from torchgd.linear.summary import Summary, check_range

_ALWAYS_TALL = 256  # columns at which a d × d matrix is small, whatever the rows
_SHORT_STREAM = 2**20  # values: such a stream is held, and fitted as rows in memory are


class Rows(NamedTuple):
    """Wide data's counterpart of a `Summary`: a centred float64 copy, weighted to give means."""

    weight: float
    origin: Floats
    offset: Floats
    roots: Floats  # (n,): of each row's share of the weight
    form: RowForm
    rows: int
    repeats: bool

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset

    @property
    def squares(self) -> Floats:
        return self.weight * np.concatenate((self.form.diagonal, self.form.totals))


def copy_rows(data: Data) -> Rows:
    weights = data.used_weights()
    weights = np.ones(data.rows) if weights is None else weights
    roots = np.sqrt(weights / weights.sum())
    anchor = int(roots.argmax())  # a row as the origin makes a constant column exactly zero
    origins = [to_host(array)[0].copy() for array in data.arrays(slice(anchor, anchor + 1))[:2]]
    (X, x_offset, diagonal), (Y, y_offset, totals) = (
        load("columns").centre(as_native(array), data.index, origin, roots)
        for array, origin in zip((data.X, data.Y), origins, strict=True)
    )
    form = RowForm(X.T, Y, Y @ X.T, totals, diagonal)
    offset = np.concatenate((x_offset, y_offset))
    rows = Rows(data.weight, np.concatenate(origins), offset, roots, form, data.rows, data.repeats)
    check_range(data, rows.squares, offset, form.cross.T)
    return rows


def _is_wide(rows: int, features: int, sparse_solution: bool) -> bool:
    """Whether to keep the rows. A lasso needs few columns' products, so it keeps them sooner."""
    return features > max(_ALWAYS_TALL, rows // 4 if sparse_solution else rows)


def settle(source: Source, sparse_solution: bool) -> tuple[Source, bool]:
    """The source for an exact solver to read, and whether it is wide `Data`, whose rows are kept.

    Ranks never exchange rows, so theirs always count as tall.
    """
    if source.ranks.size > 1:
        return source, False

    def is_wide(rows: int) -> bool:
        return _is_wide(rows, source.features, sparse_solution)

    data = source.local
    if data is None:
        data = source.hold(lambda rows, values: values > _SHORT_STREAM and not is_wide(rows))
        return (source, False) if data is None else (data, is_wide(data.rows))
    return (data, True) if is_wide(data.rows) else (source, False)


def reduce_rows(source: Source, wide: bool, keep: Keep = Keep.PRODUCTS) -> Summary | Rows:
    """All ranks' rows, in one pass."""
    if not wide:
        return summarize_source(source, keep)[0]
    assert isinstance(source, Data)
    with np.errstate(all="ignore"):  # NaN and overflow get an error of their own
        return copy_rows(source)


class Problem:
    """Weights here are over the columns divided by `units`; `model` gives the user's."""

    def __init__(
        self, data: Source, reduced: Summary | Rows, bias: bool, standardize: bool = False
    ) -> None:
        self.data, self.reduced, self.bias, self.mean = data, reduced, bias, reduced.mean
        self.standardized = standardize
        self.units = np.ones(data.features)
        if standardize:
            self.units = np.where(self._varies(), self._deviations(), 1)

    def _deviations(self) -> Floats:
        return np.sqrt(self.reduced.squares[: self.data.features] / self.reduced.weight)

    def _varies(self) -> Any:
        """Whether each column changes by more than its last bit."""
        return self._deviations() > self.data.rounding / 2 * np.abs(self.mean[: self.data.features])

    @property
    def has_few_rows(self) -> bool:
        return _is_wide(self.reduced.rows, self.data.features, sparse_solution=True)

    def on(self, reduced: Summary | Rows) -> Problem:
        """The same objective on other rows."""
        other = Problem(self.data, reduced, self.bias)
        other.units, other.standardized = self.units, self.standardized
        return other

    @functools.cached_property
    def form(self) -> Form:
        return self.form_of(self.reduced)

    @functools.cached_property
    def row_factor(self) -> Factor:
        """In the user's units, scaled as `form` is. This reads the rows again, if none was kept."""
        reduced = self.reduced
        assert isinstance(reduced, Summary)
        root = reduced.weight**0.5
        if reduced.factor is None:
            factor = factor_rows(self.data, self.mean if self.bias else None)
        elif self.bias:
            factor = reduced.factor
        else:
            factor = stack(
                [reduced.factor, Factor.of_rows(root * self.mean[None], len(self.units))]
            )
        return Factor(factor.R / root, factor.rotated / root, factor.leftover / reduced.weight)

    @functools.cached_property
    def live(self) -> Index:
        """The columns that can matter: those that vary or, without a bias, are not zero."""
        return (self._varies() if self.bias else self.form.diagonal).nonzero()[0]

    def form_of(self, rows: Summary | Rows) -> Form:
        """The error on any `rows` of a model whose bias is the best for this problem's own."""
        d, units = self.data.features, self.units
        distance: Any = None  # from the point that the model passes through to the rows' mean
        if not self.bias:
            distance = rows.mean
        elif rows is not self.reduced:
            distance = rows.origin - self.reduced.origin + (rows.offset - self.reduced.offset)

        if isinstance(rows, Rows):
            X, Y = rows.form.X, rows.form.Y
            if distance is not None:
                X, Y = (
                    X + np.outer(distance[:d], rows.roots).T,
                    Y + np.outer(distance[d:], rows.roots),
                )
            if self.standardized:
                X = X / units
            return rows.form if X is rows.form.X else RowForm.of(X, Y)

        gram, cross = rows.products[:, :d] / rows.weight, rows.products[:, d:].T / rows.weight
        totals = rows.squares[d:] / rows.weight
        if distance is not None:
            gram += np.outer(distance[:d], distance[:d])
            cross += np.outer(distance[d:], distance[:d])
            totals += distance[d:] ** 2
        if self.standardized:
            gram /= np.outer(units, units)
            cross /= units
        return GramForm(gram, np.ascontiguousarray(cross), totals, gram.diagonal().copy())

    def model(self, weights: Floats, targets: Any = slice(None)) -> tuple[Floats, Floats]:
        """The user's weights, and the best biases for them."""
        d = self.data.features
        weights = weights / self.units
        if not self.bias:
            return weights, np.zeros(weights.shape[:-1])
        return weights, self.mean[d:][targets] - weights @ self.mean[:d]
