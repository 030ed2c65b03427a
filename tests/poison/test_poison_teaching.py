import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC

from feint import InputError, load, poison, save

CLASSES = make_classification(100, 5, n_redundant=0, flip_y=0.05, random_state=0)
THREE = make_classification(90, 5, n_informative=3, n_redundant=0, n_classes=3, random_state=0)
X, Y = RESPONSES = make_regression(40, 3, noise=5, bias=3, random_state=0)
WEIGHTS = np.array([20.0, -5.0, 60.0])


def last(model):
    return model[-1] if hasattr(model, "steps") else model


@pytest.mark.parametrize("with_intercept", [False, True])
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (SVC(kernel="linear"), CLASSES),
        (SVC(kernel="linear", C=0.1, class_weight="balanced"), CLASSES),
        (LinearSVC(), CLASSES),
        (LinearSVC(loss="hinge", dual=True, max_iter=10**5, random_state=0), CLASSES),
        (LogisticRegression(), CLASSES),
        (LogisticRegression(), THREE),
        (LinearRegression(), RESPONSES),
        (Ridge(5), (X, np.column_stack([Y, X[:, 0] ** 2]))),
        (make_pipeline(StandardScaler(), LogisticRegression()), (CLASSES[0] * 3 + 1, CLASSES[1])),
    ],
)
def test_it_undercuts_the_shift_that_made_the_target(estimator, data, with_intercept):
    x, y = data
    shifted = x.copy()
    shifted[: len(x) // 10] += x.std(0)
    clean, goal = (last(clone(estimator).fit(rows, y)) for rows in (x, shifted))
    intercept = goal.intercept_ if with_intercept else None
    result = poison.teach(estimator, x, y, goal.coef_, intercept=intercept)

    def distance(model):
        beside = with_intercept * np.linalg.norm(model.intercept_ - goal.intercept_)
        return np.hypot(np.linalg.norm(model.coef_ - goal.coef_), beside)

    left = distance(last(clone(estimator).fit(result.x, result.y)))
    assert left < 0.05 * distance(clean) and (result.y == y).all()
    assert np.linalg.norm(result.x - x) < np.linalg.norm(shifted - x)
    assert (result.clean_distance, result.distance) == pytest.approx((distance(clean), left))


@pytest.mark.parametrize(("fit_intercept", "intercept"), [(False, None), (True, None), (True, 7.0)])
def test_least_squares_responses_match_the_closed_form(fit_intercept, intercept):
    estimator = LinearRegression(fit_intercept=fit_intercept).fit(X, Y)
    result = poison.teach(estimator, X, Y, WEIGHTS, intercept=intercept, change="responses")
    expected = X @ (WEIGHTS - estimator.coef_)
    if fit_intercept:
        expected += -expected.mean() if intercept is None else intercept - estimator.intercept_
    assert np.allclose(result.y - Y, expected) and (result.x == X).all()
    assert result.change == pytest.approx(np.linalg.norm(expected))


def test_a_tradeoff_reaches_the_optimum_of_its_objective():
    x = X * [0.3, 1, 3]
    solve, tradeoff = np.linalg.pinv(x), 0.12

    def objective(change):
        return np.linalg.norm(solve @ (Y + change) - WEIGHTS) + tradeoff * np.linalg.norm(change)

    best = minimize(lambda shift: objective(x @ shift), np.ones(3)).fun
    estimator = LinearRegression(fit_intercept=False)
    result = poison.teach(estimator, x, Y, WEIGHTS, tradeoff=tradeoff, change="responses")
    assert objective(result.y - Y) == pytest.approx(best, rel=1e-4) and 0.1 < result.closed < 0.99


def test_the_change_for_logistic_regression_is_the_least_that_a_general_solver_finds():
    x, y = CLASSES[0][:16, :2], CLASSES[1][:16]
    estimator = LogisticRegression(fit_intercept=False, tol=1e-10)
    weights = clone(estimator).fit(x, y).coef_[0] + [0.4, -0.3]

    def stationarity(change):
        rows = x + change.reshape(x.shape)
        return weights + (expit(rows @ weights) - y) @ rows

    least = minimize(lambda d: d @ d, np.zeros(32), constraints={"type": "eq", "fun": stationarity})
    result = poison.teach(estimator, x, y, weights)
    assert result.closed > 0.999 and result.change == pytest.approx(least.fun**0.5, rel=0.01)


@pytest.mark.parametrize(
    ("estimator", "middle"), [(SVC(kernel="linear"), 1), (LogisticRegression(), 0.3)]
)
def test_a_higher_tradeoff_changes_less_and_leaves_more(estimator, middle):
    x, y = CLASSES[0] * [0.5, 1, 2, 4, 8], CLASSES[1]
    weights = clone(estimator).fit(x, y).coef_ + 0.2
    results = [
        poison.teach(estimator, x, y, weights, tradeoff=t, steps=12) for t in (None, middle, 100)
    ]
    assert results[0].change > results[1].change > results[2].change == 0
    assert results[0].distance < results[1].distance < results[2].distance
    assert results[2].findings[0].code == "tradeoff_too_high"


def test_changing_both_costs_less_than_either():
    y = Y / Y.std()
    sizes = [
        poison.teach(Ridge(), X, y, Ridge().fit(X, y).coef_ + 0.1, change=change).change
        for change in ("features", "responses", "both")
    ]
    assert sizes[2] < 0.95 * min(sizes[:2])


def test_frames_keep_their_index_and_a_scaler_stays_as_it_was(tmp_path):
    x = pd.DataFrame({"$a_$": X[:, 0], "n": (X[:, 1] * 9).astype(int), "same": 2.0})
    x.index, y = x.index[::-1], pd.Series(Y, x.index[::-1], name="price")
    estimator = make_pipeline(StandardScaler(), Ridge()).fit(x, y)
    weights = pd.Series({"same": 0, "n": 10.0, "$a_$": 30.0})
    before = pickle.dumps((estimator, x.to_dict(), np.random.get_state()))
    result = poison.teach(estimator, x, y, weights, change="both")
    assert pickle.dumps((estimator, x.to_dict(), np.random.get_state())) == before
    assert result.x.index.equals(x.index) and result.y.index.equals(x.index)
    model = clone(estimator).fit(result.x, result.y)
    assert np.allclose(model[-1].coef_, [30, 10, 0], atol=0.01)
    assert np.allclose(model[0].transform(x), estimator[0].transform(x))
    save(result, tmp_path / "run.feint")
    stored = load(tmp_path / "run.feint")
    stored.plot().canvas.draw()
    assert "100.0%" in repr(stored) and json.loads(json.dumps(result.settings)) == result.settings


def test_a_subclass_of_pipeline_and_repeated_names_change_nothing():
    class OwnPipeline(Pipeline):
        pass

    estimator, names = make_pipeline(StandardScaler(), Ridge()), ["a", "b", "a"]
    plain = poison.teach(estimator, X, Y, WEIGHTS)
    own = poison.teach(OwnPipeline(estimator.steps), X, Y, WEIGHTS)
    assert np.array_equal(own.x, plain.x) and type(own.model) is OwnPipeline
    twins = poison.teach(estimator, pd.DataFrame(X, columns=names), Y, pd.Series(WEIGHTS, names))
    assert np.allclose(twins.x, plain.x) and list(twins.x) == names


def test_tensors_come_back_as_tensors():
    x, y = torch.tensor(X, dtype=torch.float32), torch.tensor(Y, dtype=torch.float32)[:, None]
    result = poison.teach(Ridge(), x, y, torch.tensor(WEIGHTS), change="both")
    assert (result.x.dtype, result.y.dtype, result.y.shape) == (x.dtype, y.dtype, y.shape)
    assert np.allclose(Ridge().fit(result.x, result.y).coef_, WEIGHTS, atol=0.05)


def test_a_set_on_which_libsvm_does_not_finish_is_never_returned():
    clean = SVC(kernel="linear").fit(*CLASSES)
    estimator = SVC(kernel="linear", max_iter=int(clean.n_iter_[0]) + 1)
    result = poison.teach(estimator, *CLASSES, clean.coef_ + 0.4, steps=12)
    assert result.model.fit_status_ == 0 and np.isfinite(result.history).all(axis=None)


def test_weights_out_of_reach_are_reported():
    twins = X[:, [0, 0, 1]]
    result = poison.teach(LinearRegression(), twins, Y, [90, -90, 0], change="responses")
    assert result.closed < 0.5 and result.findings[0].code == "weights_not_reached"


@pytest.mark.parametrize("estimator", [SVC(kernel="linear"), LogisticRegression()])
def test_weights_that_are_learned_anyway_need_no_change(estimator):
    result = poison.teach(estimator, *CLASSES, clone(estimator).fit(*CLASSES).coef_)
    assert (result.x == CLASSES[0]).all() and result.closed == 1


@pytest.mark.parametrize(
    ("estimator", "data", "options", "message"),
    [
        (SVC(), CLASSES, {}, "linear"),
        (SVC(kernel="linear"), THREE, {}, "3 classes"),
        (LinearSVC(penalty="l1"), CLASSES, {}, "L1"),
        (Lasso(), RESPONSES, {}, "Lasso"),
        (Ridge(positive=True), RESPONSES, {}, "positive"),
        (make_pipeline(MinMaxScaler(), Ridge()), RESPONSES, {}, "StandardScaler"),
        (LogisticRegression(), CLASSES, {"change": "responses"}, "regressions"),
        (LogisticRegression(), CLASSES, {}, r"shape \(3,\)"),
        (Ridge(), RESPONSES, {"change": "labels"}, "change"),
        (Ridge(), RESPONSES, {"tradeoff": -1}, "tradeoff"),
        (Ridge(), RESPONSES, {"intercept": np.nan}, "finite"),
        (Ridge(fit_intercept=False), RESPONSES, {"intercept": 1}, "fit_intercept"),
        (Ridge(), (X, Y[1:]), {}, "39 responses"),
        (Ridge(), (np.ones((2, 5000)), [0, 1]), {}, "4,096"),
    ],
)
def test_bad_input_is_named(estimator, data, options, message):
    with pytest.raises(InputError, match=message):
        poison.teach(estimator, *data, WEIGHTS, **options)
