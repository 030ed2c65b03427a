"""Models and data on which a careless proof goes wrong. Each has a known example."""

import time

import numpy as np
import pandas as pd
import pytest
import xgboost
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from table_cases import NORMS, TREES, blobs, fit

import feint
from feint.attacks import Exact
from feint.certify.milp import Program
from feint.search.budget import Budget


def linear(weights, bias):
    model = LogisticRegression()
    model.coef_, model.intercept_ = np.array(weights, float), np.array(bias, float)
    model.classes_, model.n_features_in_ = np.arange(max(2, len(bias))), model.coef_.shape[1]
    return model


def proven_exactly(result, least):
    assert result.optimal.all() and not any("audit" in finding for finding in result.findings)
    assert result.distance == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize(("norm", "least"), [(feint.Linf, 1), (feint.L2, 2**0.5), (feint.L1, 2)])
def test_an_unbounded_column_of_weight_zero_beside_whole_numbers(norm, least):
    x = pd.DataFrame({0: [0], 1: [0.0], 2: [0.0]})
    result = feint.attack(linear([[1, 1, 0]], [-2]), x, None, norm(domain=None))
    proven_exactly(result, [least])


@pytest.mark.parametrize("norm", NORMS[:3], ids=lambda norm: norm.name)
@pytest.mark.parametrize(
    "core", [LogisticRegression(), SVC(kernel="linear")], ids=["target", "ovo"]
)
def test_one_step_of_a_wide_integer_column_is_tiny(core, norm):
    x = pd.DataFrame({"bytes": np.arange(60) * 10**9})
    model = fit(make_pipeline(StandardScaler(), core), x, np.arange(60) // 20)
    line = pd.DataFrame({"bytes": np.arange(0, 60 * 10**9, 10**5)})
    edge = line.bytes[model.predict(line) == 1].min()
    target = 1 if isinstance(core, LogisticRegression) else None
    threat = norm(domain=feint.Columns.of(x, scale=10**10))
    result = feint.attack(model, x[:3], None, threat, target=target)
    proven_exactly(result, (edge - x.bytes[:3]) / 10**10)


def test_a_badly_scaled_program_proves_nothing_and_a_tiny_factor_still_counts():
    def bound(factor, most):
        program = Program(Budget(1, "cpu", None, None, 1))
        variable = program.variables(1, high=most)
        program.constrain(1, (0, variable, factor), low=1e-5)
        return program.solve(variable, [1.0], 10).bound

    assert bound(1e-3, 1e-3) == np.inf and bound(1e-3, 1) == pytest.approx(1e-2)
    assert bound(1e-10, 1e6) <= 1e5 and bound(1e-20, 1e16) == bound(np.nan, 1) == -np.inf


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("scaled", [False, True])
def test_splits_beyond_the_whole_numbers_of_a_float(dtype, scaled):
    size = 1e20 if dtype != np.int64 else 2**62
    train = pd.DataFrame({"wei": np.array([0, 1, size / 2, size]).astype(dtype)})
    model = make_pipeline(*[MaxAbsScaler()] * scaled, DecisionTreeClassifier())
    result = feint.attack(model.fit(train, [0, 0, 0, 1]), train[:2], None, feint.L1(domain=None))
    proven_exactly(result, [0.75 * size] * 2)


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)
def test_a_sample_that_lies_on_a_split_at_zero(norm):
    train = pd.DataFrame({"a": [-10.5, 10.5] * 20})
    model = HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=1).fit(train, train.a > 0)
    threat = norm(1, domain=feint.Columns.of(train))
    assert feint.attack(model, pd.DataFrame({"a": [0.0]}), None, threat).status == "broken"


def test_a_split_on_whether_an_unbounded_column_is_missing():
    x = pd.DataFrame({"a": [np.nan, 1.0, 3.0, 5.0] * 3})
    model = make_pipeline(SimpleImputer(add_indicator=True), DecisionTreeClassifier())
    model.fit(x, x.a.isna())
    result = feint.attack(model, x[:2], None, feint.L0(1, domain=None), Exact())
    assert result.status.tolist() == ["certified"] * 2


def test_a_scaler_whose_mean_dwarfs_the_range_that_is_allowed():
    x = np.array([[1e20], [3e20]])
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, [0, 1])
    proven_exactly(feint.attack(model, x, None, feint.L2(domain=None)), [1e20, 1e20])


@pytest.mark.parametrize("core", [LogisticRegression(), DecisionTreeClassifier(random_state=0)])
def test_a_step_that_writes_in_place_changes_nothing(core):
    x, y = blobs()
    threat, before, results = feint.Linf(0.1, domain=feint.Columns.of(x + 5)), x + 5, []
    for copy in (True, False):
        model = make_pipeline(StandardScaler(copy=copy), core).fit(x + 5, y)
        results.append(feint.attack(model, given := x + 5, y, threat))
        assert np.array_equal(given, before)
    assert results[0].counts["certified"] and np.array_equal(*(r.status for r in results))


@pytest.mark.parametrize("threshold", [0.05, 0.5, 0.95])
def test_a_threshold_follows_the_link_of_the_modified_huber_loss(threshold):
    x, y = blobs()
    model = fit(SGDClassifier(loss="modified_huber", random_state=0), x, y)
    least = np.abs(model.decision_function(x) - (2 * threshold - 1)) / np.linalg.norm(model.coef_)
    proven_exactly(feint.attack(model, x, None, feint.L2(domain=None), threshold=threshold), least)


def test_lightgbm_takes_zero_for_missing_in_numbers_but_not_in_categories():
    random = np.random.default_rng(0)
    code = random.integers(0, 4, 400)
    amount = np.where(random.random(400) < 0.3, 0, random.uniform(1, 10, 400))
    x = pd.DataFrame({"shop": pd.Categorical.from_codes(code, list("abcd")), "amount": amount})
    options = {"zero_as_missing": True, "min_data_per_group": 1, "cat_smooth": 1}
    model = TREES["lightgbm"]().set_params(**options).fit(x, (code == 0) & (amount > 3))
    rows = x[(code > 0) & (amount > 5)][:10]
    result = feint.attack(model, rows, None, feint.Linf(0.01, domain=feint.Columns.of(x)), Exact())
    assert (result.adversarial["shop"] == "a").all() and result.success.all()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (LGBMClassifier(n_estimators=3, pred_early_stop=True, verbose=-1), "pred_early_stop"),
        (make_pipeline(MinMaxScaler(clip=True), LogisticRegression()), "clip of MinMaxScaler"),
        (KNeighborsClassifier(1, metric="minkowski", metric_params={"w": [1, 9, 1]}), "metric"),
        (make_pipeline(KNNImputer(missing_values=0), LogisticRegression()), "filled in"),
        (MultinomialNB(class_prior=[0, 1]), "not finite"),
    ],
)
def test_a_setting_that_no_proof_models_is_named(model, reason):
    x, y = blobs()
    with pytest.raises(feint.InputError, match=reason):
        feint.attack(fit(model, x, y), x[:3], None, feint.L2(0.1), Exact())


def test_a_link_a_member_or_a_method_of_the_users_own_gets_no_proof():
    x, y = blobs()

    class Own(DecisionTreeClassifier):
        pass

    forest = RandomForestClassifier(2, random_state=0).fit(x, y)
    forest.estimators_[1] = Own().fit(x, y)
    patched = fit(LogisticRegression(), x, y)
    patched._predict_proba_lr = lambda data: np.ones((len(data), 2)) / 2
    histogram = fit(HistGradientBoostingClassifier(max_iter=2), x, y)
    histogram.loss = histogram._loss
    for model in (forest, patched, histogram):
        with pytest.raises(feint.InputError, match="Exact serves"):
            feint.attack(model, x[:3], None, feint.L2(0.1), Exact())


def test_floats_that_are_not_their_levels_own_get_no_proof_from_trees():
    levels = np.random.default_rng(0).choice([0, 3, 7, 12], (200, 3))
    y, threat = (levels >= 7).sum(1) >= 2, feint.L0(1, domain=feint.Pixels())
    exact, off = (levels / 255).astype("f4"), levels.astype("f4") * np.float32(1 / 255)
    reports = [
        feint.evaluate(fit(TREES["xgboost"](), x, y), x[:20], y[:20], threat, effort="quick")
        for x in (exact, off)
    ]
    assert reports[0].certified_accuracy == reports[0].robust_accuracy > 0
    assert reports[1].robust_accuracy == reports[0].robust_accuracy
    assert not reports[1].certified_accuracy and reports[1].findings[0].code == "off_grid"


def test_categories_that_the_dtype_cannot_hold_forbid_a_certificate():
    x = pd.DataFrame({"shop": pd.Categorical(list("abc") * 9), "n": np.arange(27.0)})
    model = fit(TREES["histogram"](), x, x["shop"] == "c")
    rows = x[:2].assign(shop=pd.Categorical(["a", "b"]))
    result = feint.attack(model, rows, None, feint.Linf(0.1, domain=feint.Columns.of(x)))
    assert not result.lower_bound.any() and "nothing is proven" in result.findings[-1]


def test_several_labels_are_refused_in_a_booster_and_behind_a_threshold():
    x, _ = blobs()
    tags = (x[:, :2] > 0.5).astype(int)
    booster = TREES["xgboost"]().fit(x, tags).get_booster()
    one_vs_rest = OneVsRestClassifier(LogisticRegression()).fit(x, tags)
    for model, options in ((booster, {}), (one_vs_rest, {"threshold": 0.3})):
        with pytest.raises(feint.InputError, match="several labels"):
            feint.attack(model, x[:9], None, feint.Linf(0.1), **options)


@pytest.mark.parametrize("objective", ["binary:logistic", "binary:logitraw", "binary:hinge"])
def test_an_xgboost_file_predicts_as_the_classifier_that_saved_it(objective, tmp_path):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"shop": random.choice(list("abcd"), 300), "n": random.random(300)})
    y = (x["shop"].isin(["b", "d"]) + x["n"] + random.normal(size=300) / 2 > 1).astype(int)
    x, options = x.astype({"shop": "category"}), {"early_stopping_rounds": 2, "n_jobs": 1}
    model = xgboost.XGBClassifier(objective=objective, enable_categorical=True, **options)
    model.fit(x[:200], y[:200], eval_set=[(x[200:], y[200:])], verbose=False)
    model.save_model(tmp_path / "model.json")
    rows = x[x["shop"] != "a"]
    narrow = rows.assign(shop=rows["shop"].cat.remove_unused_categories())
    result = feint.verify(tmp_path / "model.json", narrow, narrow, None, feint.Linf(0.1))
    assert np.array_equal(result.clean_prediction, model.predict(rows))


def test_every_rival_counts_when_there_are_many():
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(80, 5)), np.zeros(80)
    weights[-1], bias[-1] = 300 * weights[-1], -30  # Far behind, and quick to catch up
    x, model = random.normal(size=(20, 5)) / 30, linear(weights, bias)
    scores, label = model.decision_function(x), model.predict(x)
    speeds = np.linalg.norm(weights[None] - weights[label, None], axis=2)
    gaps = scores.max(1, keepdims=True) - scores
    least = np.divide(gaps, speeds, np.full_like(gaps, np.inf), where=speeds > 0).min(1)
    proven_exactly(feint.attack(model, x, None, feint.L2(domain=None)), least)


def slow_cases():
    random = np.random.default_rng(0)
    train = random.random((3000, 20))
    many = linear(random.normal(size=(3000, 20)), np.zeros(3000))
    yield many, feint.L2(), {}
    yield many, feint.Linf(), {"target": 0}
    yield KNeighborsClassifier(1).fit(train, train[:, :9].sum(1) > 4.5), feint.L2(), {}
    yield SVC(kernel="linear").fit(train[:300], np.arange(300) % 12), feint.L1(), {}
    yield RandomForestClassifier(20).fit(train, train[:, :9].sum(1) > 4.5), feint.L1(0.5), {}


def test_every_solver_stops_when_time_is_up_and_says_so(monkeypatch):
    x, ticks = np.random.default_rng(1).random((100, 20)), []

    def clock():
        """Each look at it takes a second, so the test does not depend on the machine."""
        ticks.append(1)
        return len(ticks)

    cases = list(slow_cases())
    monkeypatch.setattr(time, "monotonic", clock)
    for model, threat, options in cases:
        ticks.clear()
        result = feint.attack(model, x, None, threat, Exact(), time_limit=40, **options)
        assert any("time limit ran out" in finding for finding in result.findings)
        assert len(ticks) < 500 and not result.optimal.all() and not result.counts["survived"]


def test_a_column_that_the_pipeline_drops_needs_no_bound():
    x, y = blobs()
    x = pd.DataFrame(x, columns=list("abc"))
    model = make_pipeline(make_column_transformer((StandardScaler(), ["a"])), LogisticRegression())
    edge = -model.fit(x, y)[-1].intercept_[0] / model[-1].coef_[0, 0] * x.a.std(ddof=0) + x.a.mean()
    for norm in NORMS[:3]:
        proven_exactly(feint.attack(model, x, None, norm(domain=None)), (x.a - edge).abs())


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e19), (np.float64, 1e154)])
@pytest.mark.parametrize("most", [4, np.inf])
def test_scores_that_overflow_get_no_proof(dtype, size, most):
    """Two infinite scores tie, so the first class wins where the copy has the second ahead."""
    model = LogisticRegression().fit(np.array([[0], [1], [2]], dtype), [0, 1, 2])
    model.coef_ = np.array([[2], [3], [-1]], dtype) * dtype(size)
    model.intercept_ = np.zeros(3, dtype)
    x = np.array([[0.1]], dtype) * dtype(size)
    with np.errstate(over="ignore"):
        assert model.predict(np.vstack([x, 30 * x])).tolist() == [1, 0]
        threat = feint.Linf(3 * size, domain=(size / 20, most * size))
        result = feint.attack(model, x, [1], threat)
    assert result.status[0] != "certified"
    assert result.lower_bound[0] < 0.8 * size
    assert result.findings[0].code == "scores_overflow"
