"""Small tables and models, and answers by brute force that share nothing with Feint."""

import itertools
import warnings

import numpy as np
import pandas as pd
from helpers import P
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import feint

NORMS = [feint.Linf, feint.L2, feint.L1, feint.L0]
TREES = {
    "tree": lambda: DecisionTreeClassifier(max_depth=5, random_state=0),
    "forest": lambda: RandomForestClassifier(4, max_leaf_nodes=10, random_state=0),
    "pure forest": lambda: RandomForestClassifier(2, random_state=0),
    "extra": lambda: ExtraTreesClassifier(3, max_depth=4, random_state=0),
    "boosting": lambda: GradientBoostingClassifier(
        n_estimators=4, max_depth=2, learning_rate=0.7, random_state=0
    ),
    "histogram": lambda: HistGradientBoostingClassifier(
        max_iter=4, max_depth=3, min_samples_leaf=3, learning_rate=0.7
    ),
    "xgboost": lambda: XGBClassifier(n_estimators=4, max_depth=3, learning_rate=0.7, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(
        n_estimators=4, num_leaves=6, min_child_samples=3, learning_rate=0.7, verbose=-1, n_jobs=1
    ),
}

# Every column of the small table takes few values, so all rows that can exist can be listed.
VALUES = {
    "links": list(range(7)),
    "age": list(range(-2, 4)),
    "signed": [False, True],
    "route": ["direct", "list", "relay", "web"],
}
SCALE = {"links": 5.0, "age": 3.0}


def fit(model, x, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.fit(x, y)


def blobs(classes=2, features=3, count=120, seed=0, dtype=float):
    random = np.random.default_rng(seed)
    x = random.random((count, features)).astype(dtype)
    scores = (x - 0.5) @ random.normal(size=(features, classes))
    scores += 0.15 * random.normal(size=scores.shape)
    y = (scores / scores.std(0)).argmax(1)
    y[:classes] = np.arange(classes)
    return x, y


def small_table(classes=2, count=200, seed=0, missing=False):
    random = np.random.default_rng(seed)
    x = pd.DataFrame({name: random.choice(values, count) for name, values in VALUES.items()})
    x.index = x.index * 3 + 7
    numbers = pd.get_dummies(x, dtype=float).astype(float)
    scores = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    scores = scores @ random.normal(size=(scores.shape[1], classes))
    y = (scores / scores.std(0) + 0.3 * random.normal(size=scores.shape)).argmax(1)
    if missing:
        x["age"] = x["age"].where(random.random(count) > 0.2)
        x["route"] = x["route"].where(random.random(count) > 0.2)
    return x, y


def encoded(model, **options):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    steps = make_column_transformer(
        (OneHotEncoder(), ["route"]),
        (numbers, ["links", "age"]),
        remainder="passthrough",
        **options,
    )
    return make_pipeline(steps, model)


def sizes(rows, row, norm, cost=None):
    """The size of each row's difference from one, by the rules in the manual."""
    cost = 1 if norm == "L0" else float(norm != "Linf") if cost is None else cost
    moves = []
    for name in VALUES:
        if pd.isna(row[name]):
            moves.append(np.where(rows[name].isna(), 0, np.inf))
        elif name in SCALE:
            moves.append((rows[name] - row[name]).abs().fillna(np.inf) / SCALE[name])
        else:
            moves.append(np.where(rows[name].isna(), np.inf, cost * (rows[name] != row[name])))
    moves = np.array(moves, float).T
    return np.where(np.isinf(moves).any(1), np.inf, np.linalg.norm(moves, P[norm], axis=1))


def every_row(like):
    options = [values + [np.nan] * like[name].hasnans for name, values in VALUES.items()]
    return pd.DataFrame(itertools.product(*options), columns=list(VALUES)).astype(like.dtypes)


def least_on_table(predict, x, norm, cost=None, target=None, allowed=lambda rows, row: True):
    rows = every_row(x)
    labels, distances = predict(rows), []
    for (_, row), label in zip(x.iterrows(), predict(x), strict=True):
        meets = (labels != label if target is None else labels == target) & allowed(rows, row)
        distances.append(sizes(rows, row, norm, cost)[meets].min(initial=np.inf))
    return np.array(distances)


def assert_possible(examples, x):
    assert list(examples.columns) == list(x.columns) and examples.index.equals(x.index)
    assert (examples.dtypes == x.dtypes).all() and examples.isna().equals(x.isna())
    for name, values in VALUES.items():
        assert examples[name].dropna().isin(values).all()
