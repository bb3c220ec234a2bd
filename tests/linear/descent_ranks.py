"""The gradient solvers' cases for `ranks_worker.py`."""

import warnings

import numpy as np
from oracles import coefficients, in_batches

import torchgd


def fit(*data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torchgd.ConvergenceWarning)
        return torchgd.LinearRegression(l1=0.05, l2=0.1).fit(*data, **options)


def full_batches(problem, shard, group):
    """These equal the fit of one process."""
    for kind, cut in (("plain", "uneven"), ("plain", "one"), ("wide", "first empty")):
        X, Y, s = (shard(each, cut) for each in problem(kind))
        options = {"sample_weight": s, "lr": 1e-3, "epochs": 20, "group": group}
        yield f"gd, {kind}, {cut}", coefficients(fit(X, Y, solver="gd", **options))
        model = fit(X, Y, solver="adam", batch_size=300, validation=(X, Y), **options)
        yield f"adam, {kind}, {cut}", coefficients(model)
        yield f"history, {kind}, {cut}", model.report.history.validation_loss


def mini_batches(problem, shard, group):
    X, Y, _ = (shard(each, "uneven") for each in problem())
    options = {"solver": "momentum", "lr": 1e-3, "batch_size": 100, "epochs": 2, "shuffle": False}
    yield "in order", coefficients(fit(X, Y, **options, group=group))
    yield "streams in order", coefficients(fit(list(in_batches(16, X, Y)), **options, group=group))
    stop = {"callback": lambda _: group.rank() == 1, "group": group}
    yield "stopped by one rank", np.array(fit(X, Y, **options, **stop).report.iterations)
    X, Y, _ = (shard(each, "first empty") for each in problem())
    yield "defaults", coefficients(fit(X, Y, solver="adam", batch_size=100, group=group))


def joined_order(sizes, batch):
    """All rows in the order of the batches, to which each rank gives its share of what is left."""
    starts, order, taken = np.cumsum([0, *sizes]), [], [0] * len(sizes)
    for total in range(batch, sum(sizes) + 1, batch):
        for rank, size in enumerate(sizes):
            own = total * size // sum(sizes[rank:])
            order += range(starts[rank] + taken[rank], starts[rank] + own)
            total, taken[rank] = total - own, own
    return order
