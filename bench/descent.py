"""Times gradient solvers beside scikit-learn's `SGDRegressor`, and the Spark adapter beside Spark.

pip install ".[peers,spark]"
python bench/descent.py [SUITE ...]
"""

import argparse
import itertools
import os
import sys
import warnings

import numpy as np
import torch
from peers import compare, make_data
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.linear_model import SGDRegressor

import torchgd
from torchgd.bench.timing import describe


def against_sgd_regressor(title, X, y, epochs, lr=1e-4, l1=0.0):
    ours = torchgd.LinearRegression(l1=l1)
    penalty = {"penalty": "l1", "alpha": l1} if l1 else {"penalty": None}
    theirs = SGDRegressor(learning_rate="constant", eta0=lr, max_iter=epochs, tol=None, **penalty)
    compare(
        f"one row a step, {title}, {X.shape}, {X.dtype}, {epochs} epochs",
        lambda: ours.fit(X, y, solver="sgd", batch_size=1, lr=lr, epochs=epochs),
        {"sklearn SGDRegressor": lambda: theirs.fit(X, y)},
        lambda _, model: f"R² {model.score(X, y):.4f}",
    )


def one_row():
    for columns, dtype in itertools.product((20, 100), (np.float32, np.float64)):
        X, y = (each.astype(dtype) for each in make_data(500_000, columns))
        for epochs in (1, 5):
            against_sgd_regressor("dense", X, y, epochs)


def shapes():
    against_sgd_regressor("diabetes", *load_diabetes(return_X_y=True), 100, lr=0.05)
    against_sgd_regressor("narrow", *make_data(1_000_000, 3), 5)
    X, y = make_data(300_000, 57)
    against_sgd_regressor("Fortran order", np.asfortranarray(X), y, 5)
    against_sgd_regressor("L1", X, y, 5, l1=0.01)
    against_sgd_regressor("many columns", *make_data(20_000, 2001), 5)
    rng = np.random.default_rng(0)
    X = sparse.random_array((50_000, 5000), density=0.004, format="csr", random_state=rng)
    against_sgd_regressor("sparse", X, X @ rng.normal(size=5000), 5, lr=0.01)


def spark():
    from pyspark import SparkConf, SparkContext
    from pyspark.mllib import regression

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    X, y = make_data(200_000, 50)
    settings = SparkConf().set("spark.ui.enabled", "false").set("spark.log.level", "ERROR")
    settings.set("spark.ui.showConsoleProgress", "false")
    with SparkContext("local[2]", conf=settings) as context:
        rdd = context.parallelize(list(map(regression.LabeledPoint, y, X)), 2).cache()
        tensors, ours = (torch.from_numpy(X), torch.from_numpy(y)), torchgd.spark
        for fraction in (1.0, 0.1):
            job = {"miniBatchFraction": fraction, "convergenceTol": 0.0, "step": 0.1}
            compare(
                f"Spark's job from tensors, {X.shape}, 100 iterations, fraction {fraction}",
                lambda: ours.LinearRegressionWithSGD.train(tensors, **job),
                {
                    "torchgd, cached RDD": lambda: ours.LinearRegressionWithSGD.train(rdd, **job),
                    "Spark, cached RDD": lambda: regression.LinearRegressionWithSGD.train(
                        rdd, **job
                    ),
                },
                lambda _, model: f"first weight {model.weights[0]:.12f}",
            )


SUITES = {suite.__name__: suite for suite in (one_row, shapes, spark)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
    warnings.simplefilter("ignore")
    print(describe(torch.device("cpu")))
    for name in parser.parse_args().suites or SUITES:
        SUITES[name]()


if __name__ == "__main__":
    main()
