import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, make_blobs
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC

from feint import InputError, Pixels, load, poison, save
from feint.poison.svm_attack import loss as validation_loss

QUICK = {"starts": 2, "steps": 12}
LINEAR = SVC(kernel="linear")
X, Y = make_blobs(150, centers=[[-1, 0, 0], [1, 1, 0]], cluster_std=0.7, random_state=0)


class OwnPipeline(Pipeline):
    pass


class Sampler(StandardScaler):
    fit_resample = None


def sets(x=X, y=Y, size=24):
    parts = {"train": slice(size), "validation": slice(size, 90), "test": slice(90, None)}
    return {name: (x[part], y[part]) for name, part in parts.items()}


def hinge(model, x, y):
    signs = np.where(y == model.classes_[1], 1, -1)
    return np.maximum(0, 1 - signs * model.decision_function(x)).mean()


def retrained(estimator, train, x, y):
    return clone(estimator).fit(np.vstack([train[0], x]), np.append(train[1], y))


@pytest.mark.parametrize("points", [1, 4])
@pytest.mark.parametrize(
    "estimator",
    [
        LINEAR,
        SVC(C=5, class_weight="balanced"),
        SVC(kernel="poly", coef0=1),
        LinearSVC(random_state=0),
        make_pipeline(StandardScaler(copy=False), SVC()),
        make_pipeline(MinMaxScaler(), "passthrough", make_pipeline(PCA(2), clone(LINEAR))),
        OwnPipeline([("scale", StandardScaler()), ("svm", clone(LINEAR))]),
    ],
    ids=["linear", "rbf", "poly", "liblinear", "scaled", "nested", "subclass"],
)
def test_every_figure_is_that_of_the_users_own_estimator(estimator, points):
    result = poison.svm(estimator, **sets(), points=points, **QUICK)
    data = sets(X.copy())
    model = retrained(estimator, data["train"], result.x, result.y)
    clean = retrained(estimator, data["train"], X[:0], Y[:0])
    assert result.x.shape == (points, 3)
    assert (result.x >= X[:24].min(0)).all() and (result.x <= X[:24].max(0)).all()
    assert result.error == pytest.approx(1 - model.score(X[90:].copy(), Y[90:]))
    assert result.clean_error == pytest.approx(1 - clean.score(X[90:].copy(), Y[90:]))
    assert np.allclose(*(m.decision_function(X.copy()) for m in (model, result.model)))
    loss = result.history["loss"]
    assert loss.iloc[-1] == pytest.approx(hinge(model, *data["validation"]))
    assert loss.iloc[-1] > max(loss.iloc[0], hinge(clean, X[24:90].copy(), Y[24:90]))


@pytest.fixture(scope="module")
def plane():
    frame = pd.DataFrame(X[:, :2], columns=["$a_$", "b"])
    data = sets(frame, pd.Series(np.array(["$_$", "spam"])[Y], name="kind"))
    return data, poison.svm(LINEAR, **data, domain=(-4, 4), steps=40)


def test_one_point_is_as_harmful_as_the_best_of_a_grid(plane):
    data = sets(X[:, :2])
    grid = np.linspace(-4, 4, 7)
    best = max(
        hinge(retrained(LINEAR, data["train"], [[a, b]], label), *data["validation"])
        for a in grid
        for b in grid
        for label in (0, 1)
    )
    assert plane[1].history["loss"].iloc[-1] >= 0.99 * best


def test_frames_and_text_labels_come_back_as_they_went_in(plane):
    data, result = plane
    assert result.x.columns.equals(data["train"][0].columns)
    assert result.y.name == "kind" and result.y.dtype == data["train"][1].dtype
    x, y = (pd.concat(parts) for parts in zip(data["train"], (result.x, result.y), strict=True))
    assert result.error == pytest.approx(1 - clone(LINEAR).fit(x, y).score(*data["test"]))


def test_the_picture_shows_the_real_loss_and_needs_no_model(plane, tmp_path):
    data, result = plane
    place = [[result.surface.columns[3], result.surface.index[15]]]
    model = retrained(LINEAR, data["train"], place, result.y)
    expected = hinge(model, data["validation"][0].to_numpy(), data["validation"][1])
    assert result.surface.iloc[15, 3] == pytest.approx(expected, rel=0.01)
    assert np.allclose(result.path[-1], result.x) and len(result.path) == len(result.history)
    save(result, tmp_path / "run.feint")
    stored = load(tmp_path / "run.feint")
    figure = stored.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 4 and f"{result.error:.1%}" in repr(stored)
    assert json.loads(json.dumps(result.settings, allow_nan=False)) == result.settings


def test_poison_beats_random_flips_on_whole_number_images():
    x, y = load_digits(return_X_y=True)
    rows = np.isin(y, (3, 8))
    images = torch.tensor(x[rows], dtype=torch.uint8).reshape(-1, 8, 8)
    data = sets(images, torch.tensor(y[rows], dtype=torch.int32), 40)
    result = poison.svm(LINEAR, **data, domain=(0, 16.5), starts=2, steps=60)
    assert (result.x.dtype, result.y.dtype) == (torch.uint8, torch.int32)
    assert result.x.shape == (1, 8, 8) and result.x.max() <= 16
    model = retrained(LINEAR, (x[rows][:40], y[rows][:40]), result.x.flatten(1), result.y)
    assert result.error == pytest.approx(1 - model.score(x[rows][90:], y[rows][90:]))
    assert result.error > max(result.clean_error, result.flip_error) + 0.05
    assert len(result.plot().axes) == 2


def test_a_pipeline_may_pick_columns_of_mixed_types_by_name():
    frame = pd.DataFrame({"a": X[:, 0], "n": (3 * X[:, 1]).astype(int), "flag": X[:, 2] > 0})
    columns = make_column_transformer((StandardScaler(), ["a", "n"]), remainder="passthrough")
    data = sets(frame)
    data["test"] = (frame[90:][["flag", "n", "a"]], Y[90:])
    result = poison.svm(make_pipeline(columns, SVC()), **data, points=2, starts=1, steps=4)
    assert result.x.dtypes.equals(frame.dtypes)
    assert result.error == pytest.approx(1 - result.model.score(frame[90:], Y[90:]))


def test_columns_go_by_name_or_if_a_name_repeats_by_place():
    plain = poison.svm(LINEAR, **sets(), **QUICK)
    data = sets(pd.DataFrame(X, columns=["a", "b", "c"]))
    data["validation"] = data["validation"][0][["c", "a", "b"]].assign(city="Ulm"), Y[24:90]
    assert np.array_equal(poison.svm(LINEAR, **data, **QUICK).x, plain.x)
    twins = poison.svm(LINEAR, **sets(pd.DataFrame(X, columns=["a", "b", "a"])), **QUICK)
    assert np.array_equal(twins.x, plain.x) and list(twins.x) == ["a", "b", "a"]


def test_float32_poison_stays_within_bounds_that_float32_cannot_hold():
    low, high = [-0.1, 0.3, -np.inf], [0.1, 0.3000001, np.inf]
    result = poison.svm(LINEAR, **sets(X.astype(np.float32)), domain=(low, high), points=3, **QUICK)
    assert result.x.dtype == np.float32 and (result.x >= low).all() and (result.x <= high).all()
    assert "rows_outside_domain" in [finding.code for finding in result.findings]


def test_large_sets_fit_the_scaler_once_and_are_still_judged_exactly(monkeypatch):
    estimator = make_pipeline(StandardScaler(), SVC())
    exact = poison.svm(estimator, **sets(), **QUICK)
    monkeypatch.setattr(validation_loss, "_REFIT_WORK", 0)
    result = poison.svm(estimator, **sets(), **QUICK)
    model = retrained(estimator, sets()["train"], result.x, result.y)
    assert result.history["loss"].iloc[-1] == pytest.approx(hinge(model, *sets()["validation"]))
    assert result.history["loss"].iloc[-1] > 0.9 * exact.history["loss"].iloc[-1]


def test_the_caller_is_left_as_found_and_a_seed_repeats():
    estimator, x = LinearSVC(dual=True).fit(X, Y), X.copy()
    x.flags.writeable = False
    before = pickle.dumps((estimator, np.random.get_state()))
    first, again, other = (
        poison.svm(estimator, train=(x[:24], Y[:24]), validation=(x, Y), seed=seed, **QUICK)
        for seed in (0, 0, 1)
    )
    assert pickle.dumps((estimator, np.random.get_state())) == before
    assert first.history.equals(again.history) and not first.history.equals(other.history)
    assert "validation error" in first.verdict and first.findings[0].code == "not_held_out"
    assert first.cost.retrainings > first.cost.gradients > first.cost.forwards == 0


CODES = np.arange(150)[:, None] % np.array([2, 3, 4])


def named(train, validation):
    """Sets with these columns, which are letters."""
    names = {"train": train, "validation": validation}
    return {name: (pd.DataFrame(X, columns=list(own)), Y) for name, own in names.items()}


@pytest.mark.parametrize(
    ("estimator", "changes", "message"),
    [
        (LINEAR, sets(y=np.arange(150) % 3), "binary SVM.*3 classes"),
        (LINEAR, sets(y=0 * Y), "1 class"),
        (LINEAR, {"test": (X, Y + 1)}, "test holds the label 2"),
        (LINEAR, {"validation": (X[:, :2], Y)}, "2 features"),
        (LINEAR, {"validation": (X, Y[1:])}, "one label per sample"),
        (LINEAR, {"validation": X}, "pair"),
        (LINEAR, {"train": (sparse.csr_array(X), Y)}, "sparse"),
        (LINEAR, {"train": (np.where(X > 2, np.nan, X), Y)}, "NaN"),
        (LINEAR, {"train": (pd.DataFrame({"city": ["a", "b"]}), [0, 1])}, "'city'"),
        (LINEAR, {"validation": (X, np.where(Y, 1, np.nan))}, "lacks a label"),
        (LINEAR, named("abc", "abd"), "lacks the columns 'c'"),
        (LINEAR, named("aab", "aba"), "a name repeats"),
        (LINEAR, {"domain": Pixels()}, "must be .low, high."),
        (LINEAR, {**sets(CODES), "domain": (0.2, 0.8)}, "holds no value"),
        (OwnPipeline([("more", Sampler()), ("svm", SVC())]), {}, "Sampler resamples"),
        (LINEAR, {"points": 0}, "points"),
        (LINEAR, {"domain": (1, 0)}, "low bound"),
        (LINEAR, {"domain": ([0, 0], [1, 1])}, "shape"),
        (SVC(kernel="sigmoid"), {}, "kernel"),
        (SVC(C=-1), {}, "cannot be trained"),
        (SVC, {}, "instance"),
        (LinearSVC(penalty="l1"), {}, "L1"),
        (LogisticRegression(), {}, "LogisticRegression"),
        (GridSearchCV(SVC(), {}), {}, "best_estimator_"),
        (make_pipeline(OneHotEncoder(sparse_output=False), SVC()), sets(CODES), "Encode"),
    ],
)
def test_bad_input_is_named(estimator, changes, message):
    with pytest.raises(InputError, match=message):
        poison.svm(estimator, **{**sets(), **QUICK, **changes})
