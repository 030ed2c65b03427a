"""Tiny tables and models of awkward sizes, and a brute force that shares nothing with Feint."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from helpers import P
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import feint

ROWS, TESTED = 40, 3
BOOSTED = {"n_estimators": 3, "n_jobs": 1}
SMALL_LEAVES = {"min_child_samples": 2, "min_data_in_bin": 1, "num_leaves": 4, "verbose": -1}
LINEAR = {
    "logistic": lambda: LogisticRegression(max_iter=15),
    "ridge": RidgeClassifier,
    "huber": lambda: SGDClassifier(loss="modified_huber", max_iter=8, random_state=0),
    "lda": LinearDiscriminantAnalysis,
    "svc": lambda: SVC(kernel="linear", max_iter=200),
}
MODELS = LINEAR | {
    "tree": lambda: DecisionTreeClassifier(max_depth=3, random_state=0),
    "forest": lambda: RandomForestClassifier(3, max_depth=3, random_state=0),
    "extra": lambda: ExtraTreesClassifier(2, max_depth=3, random_state=0),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=2, learning_rate=1, max_depth=2),
    "histogram": lambda: HistGradientBoostingClassifier(
        max_iter=2, learning_rate=1, min_samples_leaf=3, max_depth=2
    ),
    "xgboost": lambda: XGBClassifier(max_depth=2, min_child_weight=0, learning_rate=1, **BOOSTED),
    "lightgbm": lambda: LGBMClassifier(learning_rate=1, **BOOSTED, **SMALL_LEAVES),
    "zero is missing": lambda: LGBMClassifier(
        learning_rate=1, zero_as_missing=True, **BOOSTED, **SMALL_LEAVES
    ),
    "neighbour": lambda: KNeighborsClassifier(1),
}
STEPS = {
    "none": lambda: [],
    "standard": lambda: [StandardScaler()],
    "in place": lambda: [StandardScaler(copy=False)],
    "range": lambda: [MinMaxScaler(copy=False)],
    "two scalers": lambda: [MinMaxScaler((1000, 1001)), RobustScaler()],
    "largest": lambda: [MaxAbsScaler()],
    "mixed": lambda: [StandardScaler(), PCA()],
}
DTYPES = ("float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class Spec:
    """A column, whose values lie within `size` above `offset`, or are partly `zeros`.

    A linear model's weight on it is set to 0 if it is `ignored`.
    """

    dtype: str
    size: float
    offset: float
    zeros: bool = False
    ignored: bool = False

    def values(self, shares):
        if self.dtype == "category":  # The last one is rare.
            codes = np.where(shares == shares.max(), 3, (3 * shares).astype(int))
            return np.array(list("abcd"), object)[codes]
        if self.dtype == "bool":
            return shares > 0.5
        kind = np.dtype(self.dtype)
        if kind.kind == "f":
            most = float(np.finfo(kind).max) / 64
            size = np.clip(self.size, 1e-3 if kind.itemsize == 2 else 0, most)
        else:
            most = min(np.iinfo(kind).max // 2, 2**51)
            size = np.clip(self.size, 4, most)
        offset = np.clip(self.offset * (size if abs(self.offset) < 1 else 1), -most, most)
        values = (abs(offset) if kind.kind == "u" else offset) + size * shares
        return np.where(self.zeros & (shares < 0.4), 0, values).astype(kind)


@dataclass(frozen=True)
class Case:
    columns: tuple[Spec, ...]
    form: str
    steps: str
    model: str
    classes: int
    norm: str
    domain: str
    threshold: float | None
    targeted: bool
    budget: float | None
    seed: int


def sample(*values):
    return st.sampled_from(values)


@st.composite
def cases(draw):
    form = draw(sample("array", "frame", "array", "frame", "sparse"))
    domain = draw(sample("columns", "open columns", "bounds", "none"))
    kinds = sample("float64", "float32", "int64") | sample(*DTYPES)
    if form == "frame" and "columns" in domain:
        kinds |= st.just("category")
    kinds = kinds if form == "frame" else st.just(draw(kinds))
    spec = st.builds(
        Spec,
        kinds,
        sample(1.0, 10.0) | st.integers(-12, 20).map(lambda power: 10.0**power),
        sample(0.0, 0.0, -0.5, 1.7e9, 1.7e12, -1e6),
        sample(False, False, True),
        sample(False, False, False, True),
    )
    model, classes = draw(sample(*MODELS)), draw(sample(2, 3))
    has_link = classes == 2 and model not in ("ridge", "svc", "neighbour")
    return Case(
        tuple(draw(st.lists(spec, min_size=1, max_size=3))),
        form,
        draw(sample("none", "largest") if form == "sparse" else sample("none", *STEPS)),
        model,
        classes,
        "L2" if model == "neighbour" else draw(sample(*P)),
        domain,
        draw(sample(None, 0.5, 0.05, 0.3, 0.95, 0.999)) if has_link else None,
        draw(sample(False, False, True)),
        draw(sample(None, 1.0, 1 + 1e-6, 1 - 1e-6, 0.5, 3.0)),
        draw(st.integers(0, 2**32 - 1)),
    )


class Trial:
    """A case's table, fitted model and threat. A point is a row of floats, with codes for text."""

    def __init__(self, case):
        self.case, random = case, np.random.default_rng(case.seed)
        shares = random.random((ROWS, len(case.columns)))
        parts = {f"c{at}": spec.values(shares[:, at]) for at, spec in enumerate(case.columns)}
        self.table = pd.DataFrame(parts)
        self.text = [spec.dtype == "category" for spec in case.columns]
        self.points = np.stack(
            [
                np.searchsorted(list("abcd"), values) if text else values.astype(float)
                for values, text in zip(parts.values(), self.text, strict=True)
            ],
            1,
        )
        scores = (shares - 0.5) @ random.normal(size=(len(parts), case.classes))
        y = (scores + 0.1 * random.normal(size=scores.shape)).argmax(1)
        y[-2 * case.classes :] = np.tile(np.arange(case.classes), 2)
        self.model = self._fitted(y)
        self._set_rules()

    def _fitted(self, y):
        case, core = self.case, MODELS[self.case.model]()
        steps = STEPS[case.steps]()
        if any(self.text):
            numbers = make_pipeline(*steps) if steps else "passthrough"
            names = self.table.columns[self.text].tolist()
            encoder = OneHotEncoder(handle_unknown="ignore")
            steps = [make_column_transformer((encoder, names), remainder=numbers)]
        model = make_pipeline(*steps, core) if steps else core
        model.fit(self.data(self.points), y)
        if case.model in LINEAR and case.model != "svc":
            for place, spec in enumerate(case.columns, -len(case.columns)):
                if spec.ignored and -place <= core.coef_.shape[-1]:
                    core.coef_[..., place] = 0
        return model

    def _set_rules(self):
        kinds = [np.dtype(object if text else kind) for kind, text in self._kinds()]
        self.low, self.high = self.points.min(0), self.points.max(0)
        self.whole = np.array([kind.kind != "f" for kind in kinds])
        self.scale, self.flag = np.ones(len(kinds)), np.array(self.text)
        self.domain = (self.low.copy(), self.high.copy())
        if "columns" in self.case.domain:
            numbers = self.table.columns[~self.flag]
            spans = np.where(self.high > self.low, self.high - self.low, 1)
            rules = {"scale": dict(zip(numbers, spans[~self.flag], strict=True)), "cost": 0.4}
            if self.case.domain == "open columns":
                rules["bounds"] = dict.fromkeys(numbers, (-np.inf, np.inf))
            self.domain = feint.Columns.of(self.table, **rules)
            self.whole |= [column.kind != "number" for column in self.domain.columns]
            self.flag |= [column.kind == "flag" for column in self.domain.columns]
            self.scale = spans
        if self.case.domain in ("none", "open columns"):
            self.domain = None if self.case.domain == "none" else self.domain
            for at, kind in enumerate(kinds):
                if kind.kind in "iu":
                    self.low[at], self.high[at] = np.iinfo(kind).min, min(np.iinfo(kind).max, 2**62)
                elif kind.kind == "f":
                    most = min(1e30, float(np.finfo(kind).max))
                    self.low[at], self.high[at] = -most, most
                elif kind.kind == "b":
                    self.low[at], self.high[at] = 0, 1
        if self.domain is None and self.case.form != "frame" and kinds[0] == np.uint8:
            self.domain = (0, 255)  # Without bounds, bytes are pixels.

    def _kinds(self):
        return zip(self.table.dtypes, self.text, strict=True)

    def data(self, points):
        """Points in the form that the model and Feint take."""
        if self.case.form != "frame":
            values = points.astype(self.table.dtypes.iloc[0])
            return sparse.csr_matrix(values) if self.case.form == "sparse" else values
        parts = [
            np.array(list("abcd"), object)[values.astype(int)] if text else values.astype(kind)
            for values, (kind, text) in zip(points.T, self._kinds(), strict=True)
        ]
        return pd.DataFrame(dict(zip(self.table.columns, parts, strict=True)))

    def points_of(self, data):
        if self.case.form != "frame":
            return (data.toarray() if self.case.form == "sparse" else data).astype(float)
        parts = [
            np.searchsorted(list("abcd"), values.to_numpy(str)) if text else values.to_numpy(float)
            for (_, values), text in zip(data.items(), self.text, strict=True)
        ]
        return np.stack(parts, 1).astype(float)

    def predict(self, points):
        if self.case.threshold is None:
            return self.model.predict(self.data(points))
        return 1 * (self.model.predict_proba(self.data(points))[:, 1] > self.case.threshold)

    def sizes(self, points, origins):
        moves = np.abs(points - origins)
        changes = (moves > 0) * (1 if self.case.norm == "L0" else 0.4)
        moves = np.where(self.flag, changes, moves / self.scale)
        return np.linalg.norm(moves, P[self.case.norm], axis=-1)

    def possible(self, points):
        """The nearest points that can exist."""
        points = np.where(self.whole, points.round(), points).clip(self.low, self.high)
        for at, (kind, text) in enumerate(self._kinds()):
            if not text:
                points[..., at] = points[..., at].astype(kind)
        return points

    def least(self, origins, meets):
        """The least distance among a grid's examples, once each is drawn in by bisection."""
        width, spans = len(self.low), np.ptp(self.points, axis=0)
        ladder = np.array([1e-3, 0.1, 0.3, 1, 30, 1e6])[:, None] * np.maximum(spans, 1e-30)
        bests = []
        for origin in origins:
            values = np.vstack([origin, self.points[TESTED : TESTED + 18 // width], 0 * origin])
            values = np.vstack([values, origin + ladder, origin - ladder, self.points.max(0)])
            axes = [np.unique(axis) for axis in self.possible(values).T]
            bests.append(np.array(list(itertools.product(*axes))))
        owner = np.repeat(np.arange(len(origins)), [len(grid) for grid in bests])
        grid = np.vstack(bests)
        met = meets(owner, self.predict(grid))
        owner, grid = owner[met], grid[met]
        order = np.lexsort((self.sizes(grid, origins[owner]), owner))
        rank = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
        owner, outer = owner[order[rank < 6]], grid[order[rank < 6]]
        inner = np.where(self.flag, outer, origins[owner])
        shares, every = np.linspace(0, 1, 129)[:, None, None], np.arange(len(owner))
        for _ in range(5 * bool(len(owner))):
            line = self.possible(inner + shares * (outer - inner))
            line[-1] = outer
            met = meets(np.tile(owner, len(line)), self.predict(line.reshape(-1, width)))
            first = met.reshape(len(line), -1).argmax(0)
            first = np.where(met.reshape(len(line), -1).any(0), first, len(line) - 1)
            inner, outer = line[(first - 1).clip(0), every], line[first, every]
        least = np.full(len(origins), np.inf)
        np.minimum.at(least, owner, self.sizes(outer, origins[owner]))
        return least
