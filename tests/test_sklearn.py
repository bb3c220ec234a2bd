import numpy as np
import pandas
import pytest
from oracles import assert_near, correlated
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torchgd import sklearn as ours

EXACT = {
    "LinearRegression": {},
    "Ridge": {"alpha": 30.0},
    "Lasso": {"alpha": 0.2, "tol": 1e-13},
    "ElasticNet": {"alpha": 0.2, "l1_ratio": 0.3, "tol": 1e-13},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*EXACT, "SGDRegressor"])
def test_scikit_learns_own_checks(name):
    results = check_estimator(getattr(ours, name)(), on_fail=None)
    assert len(results) > 50
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("targets", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_same_fit_and_shapes(name, targets, fit_intercept, rng):
    (X, y), s = correlated(rng, 60, 5, targets), rng.uniform(1, 3, 60)
    model, expected = (
        getattr(library, name)(**EXACT[name], fit_intercept=fit_intercept).fit(X, y, s)
        for library in (ours, linear_model)
    )
    assert_near(model.coef_, expected.coef_, 1e-9)
    assert_near(model.predict(X), expected.predict(X), 1e-9)
    assert not fit_intercept or np.shape(model.intercept_) == np.shape(expected.intercept_)


def test_sgd_takes_scikit_learns_steps_and_minimises_its_objective(rng):
    X, y = correlated(rng, 200, 5)
    plain = {"learning_rate": "constant", "eta0": 0.002, "shuffle": False, "tol": None}
    model, expected = (
        library.SGDRegressor(alpha=0.1, max_iter=150, **plain).fit(X, y)
        for library in (ours, linear_model)
    )
    assert_near(
        np.r_[model.coef_, model.intercept_], np.r_[expected.coef_, expected.intercept_], 1e-9
    )
    assert model.n_iter_ == 150

    model = ours.SGDRegressor(penalty="elasticnet", alpha=0.5, tol=1e-6, random_state=0).fit(X, y)
    assert_near(model.coef_, linear_model.ElasticNet(0.5, l1_ratio=0.15).fit(X, y).coef_, 0.01)


def test_pipelines_and_searches(rng):
    X, y = correlated(rng, 120, 4)
    frame = pandas.DataFrame(X, columns=list("abcd"))
    grid = {"lasso__alpha": [0.001, 0.03, 1.0]}
    found, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), library.Lasso(tol=1e-12)), grid).fit(frame, y)
        for library in (ours, linear_model)
    )
    assert_near(*(each.cv_results_["mean_test_score"] for each in (found, expected)), 1e-9)

    labels = rng.integers(0, 6, (120, 1))
    means = np.array([y[labels[:, 0] == label].mean() for label in range(6)])
    pipeline = make_pipeline(OneHotEncoder(), ours.LinearRegression()).fit(labels, y)
    assert_near(pipeline.predict(labels), means[labels[:, 0]], 1e-12)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: ours.Lasso(positive=True), "unexpected keyword argument 'positive'"),
        (lambda: ours.Ridge().set_params(solver="svd"), "Invalid parameter 'solver'"),
        (lambda: ours.Ridge(-1), "alpha must be in"),
        (lambda: ours.ElasticNet(l1_ratio=2), "l1_ratio must be in"),
        (lambda: ours.SGDRegressor("huber"), "loss must be"),
        (lambda: ours.SGDRegressor(penalty="l3"), "penalty must be"),
        (lambda: ours.SGDRegressor(learning_rate="optimal"), "learning_rate must be"),
        (lambda: ours.SGDRegressor(eta0=0.1), "eta0 is used only"),
    ],
)
def test_what_is_not_supported_is_an_error(make, error):
    with pytest.raises((TypeError, ValueError), match=error):
        make().fit(np.eye(3), np.ones(3))
