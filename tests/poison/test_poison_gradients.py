"""Every derivative through training, against finite differences of scikit-learn's own fits."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, LinearSVC

from feint.poison.data import Rows
from feint.poison.implicit import weights_of
from feint.poison.svm_attack.loss import Labelled, ValidationLoss
from feint.poison.teaching.problem import TeachingProblem

EXACT = {"tol": 1e-11}
LIBLINEAR = {"tol": 1e-11, "max_iter": 10**6, "random_state": 0}
NEWTON = {"tol": 1e-12, "solver": "newton-cg"}
SVMS = [
    SVC(kernel="linear", **EXACT),
    SVC(kernel="linear", C=0.3, class_weight="balanced", **EXACT),
    SVC(kernel="linear", C=1e-3, **EXACT),
    SVC(gamma=0.1, C=30, **EXACT),
    SVC(gamma="scale", C=2, class_weight={0: 3}, **EXACT),
    SVC(gamma="auto", **EXACT),
    SVC(kernel="poly", degree=2, gamma=0.3, coef0=1, **EXACT),
    SVC(kernel="poly", **EXACT),
    LinearSVC(dual=True, **LIBLINEAR),
    LinearSVC(dual=True, fit_intercept=False, class_weight="balanced", **LIBLINEAR),
    LinearSVC(dual=True, loss="hinge", intercept_scaling=2, class_weight={1: 2}, **LIBLINEAR),
    make_pipeline(StandardScaler(), SVC(C=3, **EXACT)),
    make_pipeline(StandardScaler(with_mean=False), LinearSVC(dual=True, **LIBLINEAR)),
    make_pipeline(Normalizer(), PolynomialFeatures(), SVC(kernel="linear", **EXACT)),
]


def name(value):
    return "".join(repr(value).split())


def two_classes(count, features, seed=0):
    x, y = make_classification(count, features, n_redundant=0, flip_y=0.1, random_state=seed)
    return Labelled(x + 0.5, 2.0 * y - 1)


def split(rows, size):
    return (Labelled(rows.x[part], rows.signs[part]) for part in (slice(size), slice(size, None)))


def victim_of(estimator, train, validation, signs):
    clean = clone(estimator).fit(train.x, train.labels(np.arange(2)))
    victim = ValidationLoss(clean, Rows(train.x, "x"), train, validation, len(signs))
    victim.begin(signs)
    return victim


def real_loss(estimator, train, validation):
    model = clone(estimator).fit(train.x, train.labels(np.arange(2)))
    return np.maximum(0, 1 - validation.signs * model.decision_function(validation.x)).mean()


@pytest.mark.parametrize("features", [12, 40])
@pytest.mark.parametrize("estimator", SVMS, ids=name)
def test_the_validation_loss_gradient_matches_real_retraining(estimator, features):
    train, validation = split(two_classes(80, features), 30)
    rng = np.random.default_rng(0)
    poison, signs = train.x[:4] + rng.normal(0, 1, (4, features)), -train.signs[:4]
    victim = victim_of(estimator, train, validation, signs)

    def loss(x):
        return real_loss(estimator, train + Labelled(x, signs), validation)

    assert victim.retrain(poison)[0] == pytest.approx(loss(poison), rel=1e-4)
    gradient = victim.gradient()
    size = np.linalg.norm(gradient)
    assert size > 1e-4
    for direction in (gradient, *rng.normal(size=(2, *poison.shape))):
        step = 1e-3 * direction / np.linalg.norm(direction)
        difference = (loss(poison + step) - loss(poison - step)) / 2
        assert np.vdot(gradient, step) == pytest.approx(difference, abs=0.01 * 1e-3 * size)


@pytest.mark.parametrize("estimator", [SVMS[0], SVMS[3], SVMS[6], SVMS[8]], ids=name)
def test_warm_retraining_stays_exact_over_long_jumps_and_repeated_rows(estimator):
    train, validation = split(two_classes(110, 3), 60)
    train += Labelled(train.x[:20], train.signs[:20])
    signs, rng = np.array([1.0, 1.0, -1.0]), np.random.default_rng(0)
    victim = victim_of(estimator, train, validation, signs)
    for _ in range(8):
        poison = rng.normal(0, 3, (2, 3))[[0, 0, 1]]
        expected = real_loss(estimator, train + Labelled(poison, signs), validation)
        assert victim.retrain(poison)[0] == pytest.approx(expected, rel=1e-3)
        assert np.isfinite(victim.gradient()).all()


def regression(rows, features, outputs=()):
    rng = np.random.default_rng(0)
    return rng.normal(1, 1, (rows, features)), rng.normal(size=(rows, *outputs))


ROWS, WIDE = two_classes(40, 4), two_classes(12, 20)
BINARY, FEW = (ROWS.x, ROWS.labels(np.arange(2))), (WIDE.x, WIDE.labels(np.arange(2)))
LEARNERS = [
    *((learner, BINARY, "features") for learner in (*SVMS[:2], *SVMS[8:11])),
    *((learner, FEW, "features") for learner in (SVMS[0], SVMS[8], SVMS[10])),
    (LogisticRegression(C=3, class_weight="balanced", **NEWTON), BINARY, "features"),
    (LogisticRegression(C=np.inf, **NEWTON), BINARY, "features"),
    (LogisticRegression(fit_intercept=False, **NEWTON), BINARY, "features"),
    (LogisticRegression(solver="liblinear", dual=True, **LIBLINEAR), BINARY, "features"),
    (LogisticRegression(**NEWTON), (ROWS.x, np.arange(40) % 3), "features"),
    (LinearRegression(), regression(20, 3), "features"),
    (LinearRegression(fit_intercept=False), regression(20, 3), "responses"),
    (LinearRegression(), regression(6, 10), "both"),
    (Ridge(4.0), regression(20, 3, [2]), "both"),
]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("learner", "data", "change"), LEARNERS, ids=lambda v: name(v)[:60])
def test_the_weights_jacobian_matches_real_retraining(learner, data, change, scaled):
    (x, y), rng = data, np.random.default_rng(1)
    problem = TeachingProblem(
        learner, x, y, 0 * weights_of(clone(learner).fit(x, y)), change, scaled, 0
    )
    jacobian = problem.jacobian(problem.attempt(x, y))
    step_x = 1e-4 * rng.normal(size=x.shape) * (change != "responses")
    step_y = 0 if change == "features" else 1e-4 * rng.normal(size=y.shape)
    ends = [problem.attempt(x + sign * step_x, y + sign * step_y).miss for sign in (1, -1)]
    difference = (ends[0] - ends[1]) / 2
    predicted = jacobian.times(
        step_x, step_y if change == "features" else step_y.reshape(len(x), -1)
    )
    assert np.linalg.norm(predicted - difference) < 0.01 * np.linalg.norm(difference)

    mix = rng.normal(size=len(difference))
    back_x, back_y = jacobian.transposed(mix)
    along = np.sum(back_x * step_x) + np.sum(np.ravel(back_y) * np.ravel(step_y))
    assert along == pytest.approx(mix @ predicted)
    assert np.allclose(jacobian.gram() @ mix, jacobian.times(back_x + 0 * x, back_y))
