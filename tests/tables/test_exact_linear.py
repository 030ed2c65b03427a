"""Exact answers on linear models and 1-NN equal closed forms, brute force or another solver."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import P, linear_distance
from scipy import optimize
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
from sklearn.svm import SVC, LinearSVC
from table_cases import (
    NORMS,
    SCALE,
    assert_possible,
    blobs,
    encoded,
    fit,
    least_on_table,
    small_table,
)

import feint
from feint import attacks

every_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)


def as_layer(model, features):
    """An affine model's weights, read off its outputs."""
    scoring = getattr(model, "decision_function", None) or model.predict_joint_log_proba
    scores = scoring(np.vstack([np.zeros(features), np.eye(features)])).reshape(features + 1, -1)
    layer = torch.nn.Linear(features, scores.shape[1]).double()
    layer.weight.data, layer.bias.data = (
        torch.tensor(scores[1:] - scores[0]).T,
        torch.tensor(scores[0]),
    )
    return layer


def assert_exact(result, least, tolerance=1e-4):
    assert np.allclose(result.distance, least, rtol=tolerance, atol=1e-12)
    assert (result.lower_bound <= least * (1 + 1e-9) + 1e-12).all()
    assert np.allclose(result.lower_bound, least, rtol=2 * tolerance, atol=1e-12)


@pytest.mark.parametrize(
    ("norm", "least"), [(feint.L1, 1.75), (feint.L2, 1.4), (feint.Linf, 1), (feint.L0, 1)]
)
def test_the_worked_example(norm, least):
    model = LogisticRegression().fit([[0, 0], [1, 1]], [-1, 1])
    model.coef_, model.intercept_ = np.array([[3.0, 4.0]]), np.zeros(1)
    result = feint.attack(model, np.ones((1, 2)), [1], norm(domain=None))
    assert_exact(result, least, 1e-7)
    assert result.optimal.all() and result.prediction.tolist() == [-1]


def test_a_tie_at_eps_is_never_certified():
    model = LogisticRegression().fit([[0, 0], [1, 1]], [0, 1])
    model.coef_, model.intercept_ = np.array([[3.0, 4.0]]), np.zeros(1)
    x = np.array([[1.0, 1.0], [-1.0, -1.0]])
    # A score of 0 is class 0.
    assert feint.attack(model, x, [1, 0], feint.Linf(1, domain=None)).status.tolist() == [
        "broken",
        "survived",
    ]


@every_norm
@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (LogisticRegression(), 4),
        (make_pipeline(StandardScaler(), LinearSVC()), 3),
        (make_pipeline(RobustScaler(), PCA(4), SGDClassifier(random_state=0)), 2),
        (RidgeClassifier(), 2),
        (LinearDiscriminantAnalysis(), 3),
        (make_pipeline(StandardScaler(), SVC(kernel="linear")), 2),
        (MultinomialNB(), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_within_the_box_and_in_raw_units(model, classes, norm):
    x, y = blobs(classes, features=6)
    labels = np.array(["ham", "phish", "spam", "virus"])
    fit(model, x, labels[y])
    x = x[:25]
    own = np.searchsorted(model.classes_, model.predict(x))
    least = linear_distance(as_layer(model, 6), x, own, norm.name)
    assert_exact(feint.attack(model, x, labels[own], norm()), least, 1e-5)
    eps = 1 if norm is feint.L0 else float(np.sort(least)[10:12].mean())
    report = feint.evaluate(model, x, labels[own], norm(eps))
    assert report.certified_accuracy == report.robust_accuracy == (least > eps).mean()
    assert ((model.predict(report.result.adversarial) != labels[own]) == (least <= eps)).all()


def test_a_bounded_steep_feature_and_an_unbounded_gentle_one():
    model = LogisticRegression().fit([[0, 0], [1, 1]], [0, 1])
    model.coef_, model.intercept_ = np.array([[10.0, 0.01]]), np.array([1.0])
    domain = ([0, -np.inf], [1, np.inf])
    for norm, least in ((feint.Linf, 100), (feint.L1, 100.5), (feint.L0, 1)):
        assert_exact(feint.attack(model, np.array([[0.5, 0.0]]), [1], norm(domain=domain)), least)


def test_in_float32_the_proof_leaves_room_for_rounding():
    x, y = blobs(features=40, count=300, dtype=np.float32)
    x = 1000 + x
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)
    result = feint.attack(model, x[:40], None, feint.Linf(domain=None))
    assert result.adversarial.dtype == np.float32 and result.success.all()
    assert (result.lower_bound < result.distance).all() and result.lower_bound.any()
    towards = np.sign(model[-1].coef_) * (1 - 2 * result.label[:, None])
    corners = (x[:40] + towards * result.lower_bound[:, None]).astype(np.float32)
    corners = np.where(
        np.abs(corners - x[:40]) > result.lower_bound[:, None],
        np.nextafter(corners, x[:40]),
        corners,
    )
    assert (model.predict(corners) == result.label).all()


@every_norm
@pytest.mark.parametrize(
    ("model", "classes", "target"),
    [
        (LogisticRegression(), 2, None),
        (LinearSVC(), 3, None),
        (LogisticRegression(), 4, 2),
        (SVC(kernel="linear"), 4, None),
    ],
    ids=["binary", "three", "targeted", "duels"],
)
def test_a_table_with_integers_categories_and_gaps(model, classes, target, norm):
    table, y = small_table(classes, seed=classes, missing=True)
    model = fit(encoded(model), table, y)
    x = table[:40][model.predict(table[:40]) != target][:10]
    columns = feint.Columns.of(table, scale=SCALE, cost=0.45)
    result = feint.attack(model, x, None, norm(domain=columns), attacks.Exact(), target=target)
    assert_exact(result, least_on_table(model.predict, x, norm.name, 0.45, target))
    assert_possible(result.adversarial, x)


@pytest.mark.parametrize("norm", [feint.L1, feint.L2, feint.Linf])
def test_whole_and_continuous_columns_together(norm):
    random = np.random.default_rng(0)
    x = pd.DataFrame(
        {"a": random.integers(0, 6, 200), "b": random.integers(0, 9, 200), "c": random.random(200)}
    )
    model = LogisticRegression().fit(x, x @ [1, -0.6, 3] + random.normal(size=200) > 1.5)
    (wa, wb, wc), bias, least = model.coef_[0], model.intercept_[0], []
    for a, b, c in x[:30].to_numpy():
        side, sizes = np.sign(wa * a + wb * b + wc * c + bias), [np.inf]
        for i, j in itertools.product(range(6), range(9)):
            edge = -(wa * i + wb * j + bias) / wc
            moved = min(c, edge) if side * wc > 0 else max(c, edge)
            if 0 <= moved <= 1:
                sizes.append(np.linalg.norm([(i - a) / 4, (j - b) / 6, moved - c], P[norm.name]))
        least.append(min(sizes))
    columns = feint.Columns.of(x, scale={"a": 4, "b": 6, "c": 1}, bounds={"c": (0, 1)})
    assert_exact(feint.attack(model, x[:30], None, norm(domain=columns)), np.array(least))


def test_numbered_categories_that_the_pipeline_encodes():
    table, y = small_table(seed=1)
    steps = make_column_transformer((OneHotEncoder(), ["route", "links"]), remainder="passthrough")
    model = fit(make_pipeline(steps, LogisticRegression()), table, y)
    result = feint.attack(
        model, table[:15], None, feint.L1(domain=feint.Columns.of(table, scale=SCALE))
    )
    assert_exact(result, least_on_table(model.predict, table[:15], "L1"))


def test_the_threshold_moves_the_boundary():
    x, y = blobs(features=4)
    model = LogisticRegression(C=10).fit(x, y)
    layer = as_layer(model, 4)
    layer.bias.data -= np.log(0.8 / 0.2)
    own = (model.predict_proba(x[:20])[:, 1] > 0.8).astype(int)
    result = feint.attack(model, x[:20], own, feint.L2(), threshold=0.8)
    assert_exact(result, linear_distance(layer, x[:20], own, "L2"))


def nearest_in(rates, needs, point):
    """The L2 distance to rates @ x >= needs within [0, 1], by SLSQP."""
    walls = {"type": "ineq", "fun": lambda x: rates @ x - needs, "jac": lambda x: rates}
    found = optimize.minimize(
        lambda x: (((x - point) ** 2).sum(), 2 * (x - point)),
        point,
        jac=True,
        bounds=[(0, 1)] * len(point),
        constraints=walls,
        tol=1e-13,
    )
    return np.sqrt(found.fun) if (rates @ found.x - needs).min() > -1e-7 else np.inf


def test_a_target_must_overtake_every_class():
    x, y = blobs(5, features=4, count=300)
    model = LogisticRegression(C=100).fit(x, y)
    x = x[model.predict(x) != 3][:15]
    rates = np.delete(model.coef_[3] - model.coef_, 3, 0)
    needs = np.delete(model.intercept_ - model.intercept_[3], 3)
    least = np.array([nearest_in(rates, needs, point) for point in x])
    assert_exact(feint.attack(model, x, None, feint.L2(), target=3), least)


@pytest.mark.parametrize("break_ties", [False, True])
def test_one_against_one_follows_the_votes(break_ties):
    x, y = blobs(4, features=2, count=60, seed=3)
    model = SVC(kernel="linear", C=3, break_ties=break_ties).fit(x, y)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 301)] * 2), -1).reshape(-1, 2)
    labels = model.predict(grid)
    for norm in (feint.L2, feint.Linf):
        result = feint.attack(model, x[:12], None, norm())
        least = np.array(
            [
                np.linalg.norm(grid[labels != label] - point, P[norm.name], axis=1).min()
                for point, label in zip(x[:12], result.label, strict=True)
            ]
        )
        assert (result.lower_bound <= least).all() and (result.distance <= least + 1e-3).all()
        assert break_ties or result.optimal.all()


@pytest.mark.parametrize("target", [None, 2])
def test_one_nearest_neighbour(target):
    x, y = blobs(3, features=3, count=45, seed=1)
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(1)).fit(x[:30], y[:30])
    weights, train, least = model[0].scale_ ** -2, x[:30], []
    x = x[30:][model.predict(x[30:]) != target][:7]
    for point, label in zip(x, model.predict(x), strict=True):
        takes = y[:30] != label if target is None else y[:30] == target
        holders = train[~takes]
        least.append(
            min(
                nearest_in(2 * (z - holders) * weights, (z**2 - holders**2) @ weights, point)
                for z in train[takes]
            )
        )
    assert_exact(feint.attack(model, x, None, feint.L2(), target=target), np.array(least))
    eps = float(np.sort(least)[2:4].mean())
    result = feint.attack(model, x, None, feint.L2(eps), target=target)
    assert (
        result.status.tolist() == np.where(np.array(least) <= eps, "broken", "certified").tolist()
    )


@pytest.mark.parametrize(
    "method",
    [attacks.APGD(30), attacks.Square(300), attacks.HopSkipJump(5), attacks.CoordinateSearch(200)],
    ids=lambda m: m.name,
)
def test_no_attack_breaks_a_certified_sample(method):
    x, y = blobs(3, features=5)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)
    certified = feint.attack(model, x[:40], y[:40], feint.Linf(0.08)).status == "certified"
    result = feint.attack(model, x[:40], y[:40], feint.Linf(0.08), method)
    assert (
        certified.sum() > 5 and result.counts["broken"] > 5 and not result.success[certified].any()
    )
