"""Exact answers on trees equal brute force, for every norm and every library's split rule."""

import itertools

import numpy as np
import pytest
import xgboost
from helpers import P
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    QuantileTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier
from table_cases import (
    NORMS,
    SCALE,
    TREES,
    assert_possible,
    blobs,
    encoded,
    fit,
    least_on_table,
    small_table,
)

import feint
from feint.attacks import Exact

every_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)


def breakpoints(predict_scores, x):
    """Per feature, the neighbouring floats between which the model's scores change anywhere."""
    lines = np.random.default_rng(0).random((40, x.shape[1])).astype(x.dtype)
    lines = np.vstack([lines, x])
    found = []
    for feature in range(x.shape[1]):

        def signature(value, feature=feature):
            points = lines.copy()
            points[:, feature] = value
            return predict_scores(points).tobytes()

        ends = [x.dtype.type(0), x.dtype.type(1)]
        spans, points = [(*ends, *map(signature, ends))], []
        while spans:
            low, high, at_low, at_high = spans.pop()
            middle = low + (high - low) / 2
            if at_low != at_high and middle in (low, high):
                points += [low, high]
            elif at_low != at_high or high - low > 0.3:
                at_middle = signature(middle)
                spans += [(low, middle, at_low, at_middle), (middle, high, at_middle, at_high)]
        found.append(np.array(points, x.dtype))
    return found


def least_by_breakpoints(model, x, cuts, norm):
    distances = []
    for point, label in zip(x, model.predict(x), strict=True):
        axes = [np.append(values, own) for values, own in zip(cuts, point, strict=True)]
        grid = np.array(list(itertools.product(*axes)), x.dtype)
        moves = grid[model.predict(grid) != label].astype(float) - point
        distances.append(np.linalg.norm(moves, P[norm], axis=1).min(initial=np.inf))
    return np.array(distances)


def assert_exact(result, least):
    assert np.allclose(result.distance, least, rtol=2e-5, atol=1e-12)
    assert (result.lower_bound <= least + 1e-12).all()
    assert (result.optimal | (result.status == "certified")).all()


@pytest.mark.parametrize(
    ("kind", "dtype", "scaled"),
    [(kind, float, False) for kind in TREES if kind != "pure forest"]
    + [("forest", np.float32, True), ("xgboost", np.float32, False), ("xgboost", float, True)]
    + [("lightgbm", np.float32, True)],
)
def test_splits_are_crossed_by_the_least_float(kind, dtype, scaled):
    x, y = blobs(features=2, count=60, dtype=dtype)
    model = fit(make_pipeline(*[StandardScaler()] * scaled, TREES[kind]()), x, y)
    cuts, x = breakpoints(model.predict_proba, x), x[:6]
    for norm in NORMS:
        assert_exact(
            feint.attack(model, x, None, norm()), least_by_breakpoints(model, x, cuts, norm.name)
        )
    # The ball is closed, and one float less is outside it.
    least = least_by_breakpoints(model, x[:1], cuts, "Linf")[0]
    statuses = [
        feint.attack(model, x[:1], None, feint.Linf(eps)).status[0]
        for eps in (least, np.nextafter(least, 0))
    ]
    assert statuses == ["broken", "certified"]


@pytest.mark.parametrize(
    ("kind", "classes", "target"),
    [(kind, 2 + at % 2, None) for at, kind in enumerate(TREES)]
    + [(kind, 3, 1) for kind in ("tree", "forest", "boosting")],
)
def test_a_table_with_integers_categories_and_gaps(kind, classes, target):
    table, y = small_table(classes, seed=classes, missing=True)
    model = fit(encoded(TREES[kind]()), table, y)
    x = table[:30][model.predict(table[:30]) != target][:8]
    for norm, cost in zip(NORMS, (0.5, None, 0.3, None), strict=True):
        columns = feint.Columns.of(table, scale=SCALE, cost=cost)
        least = least_on_table(model.predict, x, norm.name, cost, target)
        result = feint.attack(model, x, None, norm(domain=columns), target=target)
        assert_exact(result, least)
        assert_possible(result.adversarial, x)
        eps = float(
            np.sort(least)[3] if norm in (feint.Linf, feint.L0) else np.sort(least)[3] + 1e-3
        )
        result = feint.attack(model, x, None, norm(min(eps, 3), domain=columns), target=target)
        assert (
            result.status.tolist() == np.where(least <= min(eps, 3), "broken", "certified").tolist()
        )


@pytest.mark.parametrize("kind", ["histogram", "xgboost", "lightgbm"])
@pytest.mark.parametrize("bare", [False, True])
def test_native_categories_and_missing_values(kind, bare):
    table, y = small_table(seed=5, missing=True)
    table["route"] = table["route"].astype("category")
    model = TREES[kind]()
    options = {
        "xgboost": {"enable_categorical": True, "max_cat_to_onehot": 1},
        "lightgbm": {"min_data_per_group": 3, "cat_smooth": 1, "max_cat_to_onehot": 1},
    }
    fit(model.set_params(**options.get(kind, {})), table, y)
    given = model
    if bare and kind != "histogram":
        given = model.get_booster() if kind == "xgboost" else model.booster_
    x = table[:16].copy()
    if not bare:  # The same categories in another order must mean the same.
        x["route"] = x["route"].cat.reorder_categories(["web", "direct", "relay", "list"])
    for norm in (feint.Linf, feint.L1):
        result = feint.attack(
            given, x, None, norm(domain=feint.Columns.of(table, scale=SCALE, cost=0.25))
        )
        assert_exact(result, least_on_table(model.predict, x, norm.name, 0.25))
        assert_possible(result.adversarial, x)
        assert (result.adversarial["route"] != x["route"])[x["route"].notna()].any()


@pytest.mark.parametrize(("kind", "threshold"), list(zip(TREES, [0.25, 0.7] * 4, strict=True)))
def test_proofs_follow_the_threshold(kind, threshold):
    table, y = small_table(seed=3)
    model = fit(encoded(TREES[kind]()), table, y)
    columns = feint.Columns.of(table, scale=SCALE, cost=0.5)
    for norm in (feint.Linf, feint.L1):
        least = least_on_table(
            lambda rows: model.predict_proba(rows)[:, 1] > threshold, table[:8], norm.name, 0.5
        )
        result = feint.attack(model, table[:8], None, norm(domain=columns), threshold=threshold)
        assert_exact(result, least)


@every_norm
def test_frozen_and_one_way_columns_in_a_grid_search(norm):
    table, y = small_table(seed=7)
    steps = make_column_transformer((OrdinalEncoder(), ["route"]), remainder=MinMaxScaler())
    grid = {"randomforestclassifier__max_depth": [3, 4]}
    model = fit(
        GridSearchCV(make_pipeline(steps, TREES["forest"]()), grid, cv=2),
        table,
        np.array(["ham", "spam"])[y],
    )
    columns = feint.Columns.of(
        table, scale=SCALE, frozen="route", rise=["links", "signed"], fall="age"
    )

    def allowed(rows, row):
        same = rows["route"] == row["route"]
        return (
            same & (rows.links >= row.links) & (rows.signed >= row.signed) & (rows.age <= row.age)
        )

    least = least_on_table(model.predict, table[:20], norm.name, allowed=allowed)
    assert np.isinf(least).any() and np.isfinite(least).any()
    assert_exact(feint.attack(model, table[:20], None, norm(domain=columns)), least)


def test_early_stopping_dart_and_averaged_trees():
    table, y = small_table(seed=2)
    x = table.assign(route=table["route"].str.len())
    stopped = xgboost.XGBClassifier(
        n_estimators=40, learning_rate=1, early_stopping_rounds=3, n_jobs=1
    )
    stopped.fit(x[:60], y[:60], eval_set=[(x[60:], y[60:])], verbose=False)
    assert stopped.best_iteration + 1 < stopped.get_booster().num_boosted_rounds()
    dart = xgboost.XGBClassifier(n_estimators=5, booster="dart", rate_drop=0.5, n_jobs=1)
    averaged = LGBMClassifier(
        boosting_type="rf", n_estimators=5, subsample=0.7, subsample_freq=1, verbose=-1, sigmoid=2
    )
    threat = feint.Linf(0.3, domain=feint.Columns.of(x, frozen=["route", "signed"], scale=SCALE))
    for model in (stopped, fit(dart, x, y), fit(averaged, x, y)):
        least = least_on_table(
            lambda rows, model=model: (
                model.predict_proba(rows.assign(route=rows["route"].str.len()))[:, 1] > 0.6
            ),
            table[:20],
            "Linf",
            allowed=lambda rows, row: (rows.route == row.route) & (rows.signed == row.signed),
        )
        result = feint.attack(model, x[:20], None, threat, threshold=0.6)
        assert result.status.tolist() == np.where(least <= 0.3, "broken", "certified").tolist()


class Contrary(DecisionTreeClassifier):
    def predict(self, x):
        return np.where(np.asarray(x)[:, 0] > 0.8, 1, super().predict(x))


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(QuantileTransformer(n_quantiles=20), TREES["tree"]()),
        make_pipeline(PCA(), TREES["forest"]()),
        GradientBoostingClassifier(n_estimators=3, init=LogisticRegression()),
        LGBMClassifier(n_estimators=3, linear_tree=True, verbose=-1),
        Contrary(max_depth=2),
    ],
    ids=["quantiles", "PCA", "init", "linear leaves", "subclass"],
)
def test_what_the_proof_does_not_model_forbids_a_certificate(model):
    x, y = blobs()
    report = feint.evaluate(fit(model, x, y), x[:10], None, feint.Linf(0.3), effort="quick")
    assert not report.certified_accuracy and not report.result.lower_bound.any()
    assert report.result.counts["broken"] and "black-box" in " ".join(report.findings)
    with pytest.raises(feint.InputError, match="Exact serves"):
        feint.attack(model, x[:10], None, feint.Linf(0.1), Exact())


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_zeros_that_count_as_missing_never_give_a_false_certificate(library):
    table, y = small_table(seed=4)
    y = np.where(table["links"] == 0, 1, table["links"] > 4)
    model = TREES[library]().set_params(
        **{"zero_as_missing": True} if library == "lightgbm" else {}
    )
    steps = make_column_transformer(
        (OneHotEncoder(), ["route"]), remainder="passthrough", sparse_threshold=1
    )
    table = table.astype({"signed": int})
    model = fit(make_pipeline(steps, model), table, y)
    threat = feint.Linf(0.25, domain=feint.Columns.of(table, scale=SCALE))
    least = least_on_table(model.predict, table[:20], "Linf")
    result = feint.attack(model, table[:20], None, threat)
    assert (result.success == (least <= 0.25)).all()


def test_at_the_limit_of_work_the_bounds_still_hold():
    x, y = blobs(features=5, count=300)
    model = RandomForestClassifier(7, max_depth=5, random_state=0).fit(x, y)
    full, cut = (feint.attack(model, x[:4], None, feint.L2(), Exact(work)) for work in (50, 1e-4))
    assert full.optimal.all() and not cut.optimal.all() and cut.success.all()
    assert (cut.lower_bound <= full.distance).all() and (cut.lower_bound > 0).all()
    assert (cut.distance >= full.lower_bound).all() and "limit of work" in cut.findings[0]


def test_eight_bit_images_and_several_budgets():
    x, y = blobs(features=2, count=200)
    x = (x * 255).round().astype(np.uint8)
    model = fit(TREES["xgboost"](), x / 255, y)
    grid = np.array(list(itertools.product(range(256), repeat=2)))
    labels = model.predict(grid / 255)
    least = np.array(
        [
            np.abs(grid[labels != model.predict(row[None] / 255)] - row).max(1).min()
            for row in x[:20]
        ]
    )
    threat = feint.Linf([4 / 255, 20 / 255, 60 / 255], domain=feint.Pixels())
    report = feint.evaluate(model, x[:20], None, threat)
    assert report.curve.tolist() == [(least > levels).mean() for levels in (4, 20, 60)]
    assert report.certified_accuracy == (least > 60).mean()
