"""One pass over a source, to the summary of all ranks' rows."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import numpy as np

from torchgd.linear import dense, memory
from torchgd.linear.data import Data
from torchgd.linear.factors import Factor, factor_rows, stack
from torchgd.linear.inputs import Floats
from torchgd.linear.source import Source
from torchgd.linear.summary import Summary, merge, moments, spread, summarize

_SQUARES_HELD = 7  # d × d matrices, at the peak of a well-conditioned fit
_CANCELLED = 1e-6  # of a target's squares: a smaller residual has lost too many digits


class Keep(enum.IntEnum):
    """What a solver needs of rows that it cannot read again."""

    PRODUCTS = 0
    FACTOR = 1  # the closed form: the accuracy of a QR factor
    RESIDUALS = 2  # standard errors: likewise for the residuals, however small


def column_moments(source: Source) -> Summary:
    """The summary of all ranks' rows without its `products`, for any number of columns."""
    total = None
    with np.errstate(all="ignore"):  # NaN and overflow get an error of their own
        for part in source.parts():
            total = _add(total, moments(part))
    whole = _over_ranks(source, total)
    assert whole
    return whole


def summarize_source(
    source: Source,
    keep: Keep = Keep.PRODUCTS,
    sets: int = 1,
    deal: Callable[[Data, int], Sequence[Data | None]] = lambda part, _: [part],
) -> tuple[Summary, list[Summary | None]]:
    """The summary of all rows, and of each of the `sets` among which `deal` divides them.

    `deal` gets a block and the position of its first row among all that are in use.
    """
    d, k = source.features, source.targets
    memory.require(
        (_SQUARES_HELD + sets - 1) * d * (d + k),
        f"an exact fit through the products of {d:,} columns",
        "a gradient solver, such as solver='sgd', needs no such matrix",
    )
    running = _RunningFactor(source, keep) if keep and not source.steady else None
    totals: list[Summary | None] = [None] * sets
    position = source.first_row
    with np.errstate(all="ignore"):
        for part in source.parts():
            new = [None if rows is None else summarize(rows) for rows in deal(part, position)]
            totals = list(map(_add, totals, new))
            position += part.rows
            if running:
                running.add(part, merge(list(filter(None, new))))
        if running:
            factors = list(filter(None, source.ranks.gather(running.finish())))
        totals = [_over_ranks(source, total) for total in totals]
        whole = merge(list(filter(None, totals)))
    if running:
        whole = whole._replace(factor=_join(factors)[0])
    return whole, totals


def _add(total: Summary | None, more: Summary | None) -> Summary | None:
    return merge([total, more]) if total and more else total or more


def _over_ranks(source: Source, local: Summary | None) -> Summary | None:
    """The ranks tell each other their means, and then sum their products about the common one."""
    ranks = source.ranks
    if ranks.size == 1:
        return local
    views = ranks.gather((local and _without_products(local), local and local.products.shape))
    parts = [part for part, _ in views if part]
    if not parts:
        return None
    whole = merge(parts)
    shape = next(shape for _, shape in views if shape)
    products = ranks.sum(local.products if local else np.zeros(shape))
    between = spread(parts)[1]
    return whole._replace(products=products + between[:, : len(products)].T @ between)


def _without_products(summary: Summary) -> Summary:
    return summary._replace(products=np.empty((0, len(summary.origin))))


def _join(parts: list[tuple[Factor, Summary]]) -> tuple[Factor, Summary]:
    """The factor of some parts' rows about their common mean, from each one's about its own."""
    if len(parts) == 1:
        return parts[0]
    factors, summaries = zip(*parts, strict=True)
    between = Factor.of_rows(spread(summaries)[1], factors[0].R.shape[1])
    return stack([*factors, between]), merge(summaries)


class _RunningFactor:
    """The factor of the centred rows of a stream, in the pass that summarises them.

    Products are quick, and are accurate while their sum is well conditioned. Only a block that
    would spoil that is factorised. The differences between the blocks' means are kept as rows.
    """

    def __init__(self, source: Source, keep: Keep) -> None:
        d, k = source.features, source.targets
        self._source, self._keep = source, keep
        self._limit = dense.PLAIN_LIMIT[source.dtype.itemsize]
        self._products, self._squares = np.zeros((d, d + k)), np.zeros(d + k)
        self._floor = np.zeros(d + k)  # squares up to which the sum is known to be good
        self._factors: list[Factor] = []
        self._seen: Summary | None = None

    def add(self, block: Data, summary: Summary) -> None:
        d, squares = block.features, self._squares + summary.squares
        if (squares <= self._floor).all() or self._is_good(summary.products, squares):
            self._products += summary.products
            self._squares = squares
        else:
            self._factors.append(factor_rows(block, summary.mean))
        summary = _without_products(summary)
        if self._seen:
            self._factors.append(Factor.of_rows(spread([self._seen, summary])[1], d))
        self._seen = _add(self._seen, summary)
        if sum(len(factor.R) for factor in self._factors) > 3 * d + 256:
            self._factors = [stack(self._factors, self._source.device)]

    def finish(self) -> tuple[Factor, Summary] | None:
        if self._seen is None:
            return None
        found = self._root(self._products, self._squares)
        assert found
        return stack([found[0], *self._factors], self._source.device), self._seen

    def _is_good(self, more_products: Floats, squares: Floats) -> bool:
        found = self._root(self._products + more_products, squares)
        if found is None:
            return False
        # More rows only add curvature: the sum stays good until its squares outgrow this room.
        (factor, condition), d = found, self._source.features
        room = np.full(len(squares), np.inf)
        room[:d] = (self._limit / condition) ** 2
        if self._keep is Keep.RESIDUALS:
            room[d:] = np.where(squares[d:] > 0, factor.leftover / squares[d:] / _CANCELLED, 1)
        if not room.min() >= 1:
            return False
        self._floor = np.where(room < np.inf, squares * room, np.inf)
        return True

    def _root(self, products: Floats, squares: Floats) -> tuple[Factor, float] | None:
        """A factor with these sums and its scaled condition, unless Cholesky's method fails."""
        d = len(products)
        live = squares[:d].nonzero()[0]
        R, rotated, condition = np.zeros((len(live), d)), products[live, d:], 1.0
        if len(live):
            scale = np.sqrt(squares[live])
            unit = dense.cholesky(
                products[np.ix_(live, live)] / scale / scale[:, None], self._source.device
            )
            if unit is None:
                return None
            least, greatest = dense.extreme_singular_values(unit)
            R[:, live], condition = unit * scale, greatest / max(least, dense.EPS)
            rotated = dense.solve_triangular(unit.T, rotated / scale[:, None], upper=False)
        leftover = np.maximum(squares[d:] - np.square(rotated).sum(0), 0)
        return Factor(R, rotated, leftover), condition
