"""XGBoost's and LightGBM's trees, and their bare boosters as classifiers."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse, special

from feint.errors import InputError
from feint.models.estimators.ensembles import Tree, TreeEnsemble, in_float32
from feint.models.estimators.libraries import Unsupported, dense
from feint.models.estimators.links import Softmax
from feint.threats.tabular.frames import is_frame

# LightGBM takes anything this small for 0.
_LIGHTGBM_ZERO = float(np.float32(1e-35))
# Its JSON shows this for any threshold from here to infinity.
_LIGHTGBM_LARGEST = 1e300


class BoosterClassifier:
    """A `Booster`, with the calls that its library's classifier has."""

    def __init__(self, booster: Any) -> None:
        self.booster, self.is_xgboost = booster, hasattr(booster, "save_config")
        if self.is_xgboost:
            learner = json.loads(booster.save_config())["learner"]
            self._objective, names = learner["objective"]["name"], booster.feature_names
            count = int(learner["learner_model_param"]["num_class"])
            if int(learner["learner_model_param"]["num_target"]) > 1:
                raise InputError("The booster gives several labels per sample; Feint needs one.")
        else:
            head = booster.dump_model(num_iteration=1)
            self._objective, count = head.get("objective", "custom"), head["num_class"]
            names = None if head["feature_names"][0] == "Column_0" else head["feature_names"]
        if not self._objective.startswith(("binary", "multi", "cross_entropy")):
            raise InputError(
                f"The booster's objective is {self._objective}, which makes it a regressor or a "
                "ranker. Feint attacks classifiers only."
            )
        self.classes_, self.feature_names_in_ = np.arange(max(2, count)), names

    def raw(self, features: Any) -> np.ndarray:
        return self._run(features, raw=True)

    def predict_proba(self, features: Any) -> np.ndarray:
        raw = self._objective in ("binary:logitraw", "binary:hinge", "multi:softmax")
        scores = self._run(features, raw)
        if raw:
            scores = special.expit(scores) if scores.ndim == 1 else special.softmax(scores, 1)
        return np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores

    def predict(self, features: Any) -> np.ndarray:
        return self.predict_proba(features).argmax(1)

    def _run(self, features: Any, raw: bool) -> np.ndarray:
        if not self.is_xgboost:
            return self.booster.predict(features, raw_score=raw)
        from xgboost import DMatrix

        if is_frame(features):  # The names have been checked, and XGBoost forbids some.
            features = features.set_axis(range(features.shape[1]), axis=1)
        data = DMatrix(features, enable_categorical=True)
        return self.booster.predict(data, output_margin=raw, validate_features=False)


def named_categories(core: Any, frame: Any) -> dict[int, list[Any]]:
    """The categories of each of a frame's columns that had the category dtype in training."""
    if isinstance(core, BoosterClassifier):
        booster = core.booster
    else:
        booster = core.get_booster() if hasattr(core, "get_booster") else core.booster_
    if hasattr(booster, "save_config"):
        return _xgboost_categories(booster)
    # LightGBM keeps the lists in order, and the places of those that it splits as categories.
    lists = booster.pandas_categorical or []
    listed = booster.params.get("categorical_feature", booster.params.get("categorical_column"))
    text = {at for at, kind in enumerate(frame.dtypes) if kind.kind not in "fiub"}
    for places in (text, text | {at for at in listed or () if isinstance(at, int)}):
        if len(places) == len(lists):
            return dict(zip(sorted(places), lists, strict=True))
    return {}


def _xgboost_categories(booster: Any) -> dict[int, list[Any]]:
    if "c" not in (booster.feature_types or ()):
        return {}
    stored = booster.get_categories(export_to_arrow=True).to_arrow() or []
    return {at: values.to_pylist() for at, (_, values) in enumerate(stored) if values is not None}


def _coded(features: Any, categories: list[Any]) -> Any:
    """A frame with each categorical column as its places among the `categories` of training."""
    import pandas as pd

    if not is_frame(features):
        return features
    features = features.copy(deep=False)
    places = [
        at for at, kind in enumerate(features.dtypes) if isinstance(kind, pd.CategoricalDtype)
    ]
    if categories and len(categories) != len(places):
        raise InputError(
            f"The model was trained on {len(categories)} columns of the category dtype, and x has "
            f"{len(places)}. Give x the dtypes of the training data."
        )
    for place, known in zip(places, categories or [None] * len(places), strict=True):
        column = features.iloc[:, place].cat
        codes = (column if known is None else column.set_categories(known).cat).codes
        features.isetitem(place, codes.astype(float).where(codes >= 0))
    return features


def _split_as_categories(trees: list[Tree]) -> list[int]:
    return sorted({int(tree.feature[node]) for tree in trees for node in tree.members})


def _xgboost(
    booster: Any, rounds: int | None, missing: float, raw: Callable[..., Any]
) -> TreeEnsemble:
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, kind = learner["objective"]["name"], learner["gradient_booster"]
    if kind["name"] == "gblinear":
        raise Unsupported("the linear booster")
    if objective not in ("binary:logistic", "multi:softprob", "multi:softmax"):
        raise Unsupported(f"the objective {objective}")
    model = kind.get("gbtree", kind)["model"]
    count = len(model["trees"]) if rounds is None else model["iteration_indptr"][rounds]
    weights = kind.get("weight_drop") or model.get("weight_drop") or [1] * count
    trees = [
        _xgboost_tree(tree, label + (objective == "binary:logistic"), weight)
        for tree, label, weight in zip(
            model["trees"][:count], model["tree_info"], weights, strict=False
        )
    ]
    categories = _xgboost_categories(booster)

    def blank(features: Any) -> float:
        if sparse.issparse(features) and missing != 0 and not math.isnan(missing):
            raise Unsupported("two values that stand for missing")
        return 0.0 if sparse.issparse(features) else float(np.float32(missing))

    def prepare(features: Any) -> np.ndarray:
        if sparse.issparse(features) and missing != 0:
            return _stored_apart_from_absent(features)
        return in_float32(_coded(features, list(categories.values())))

    categorical = _split_as_categories(trees)
    return TreeEnsemble(trees, prepare, Softmax(), raw, np.float32, categorical, categories, blank)


def _stored_apart_from_absent(matrix: Any) -> np.ndarray:
    """A stored value is not missing even if float32 makes it 0, so it gets the next float."""
    stored = matrix.tocsr().astype(float)
    rounded = in_float32(stored.data)
    stored.data = np.where(rounded == 0, np.copysign(math.ulp(0), rounded), rounded)
    return stored.toarray()


def _xgboost_tree(tree: dict[str, Any], label: int, weight: float) -> Tree:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise Unsupported("leaves that hold vectors")
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    conditions = np.array(tree["split_conditions"], np.float32)
    missing_left, members = np.array(tree["default_left"], bool), {}
    spans = zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    )
    for node, start, size in spans:
        # XGBoost lists the categories that go right.
        members[node] = tree["categories"][start : start + size]
        left[node], right[node], missing_left[node] = right[node], left[node], ~missing_left[node]
    # x < t in float32 is x <= the float32 before t.
    thresholds = np.nextafter(conditions, np.float32(-np.inf)).astype(float)
    value = weight * conditions.astype(float)
    features = np.array(tree["split_indices"])
    blank = np.ones(len(left), bool)
    return Tree(left, right, features, thresholds, missing_left, blank, value, label, members)


def _lightgbm(booster: Any, raw: Callable[..., Any]) -> TreeEnsemble:
    model = booster.dump_model()
    objective, *settings = model.get("objective", "custom").split()
    if objective not in ("binary", "multiclass"):
        raise Unsupported(f"the objective {objective}")
    link = dict(part.split(":") for part in settings)
    if unknown := link.keys() - {"sigmoid", "num_class"}:
        raise Unsupported(f"its objective's setting {min(unknown)}")
    classes = model["num_tree_per_iteration"]
    rounds = len(model["tree_info"]) // classes if model["average_output"] else 1
    thresholds = re.findall("^threshold=(.*)", booster.model_to_string(), re.MULTILINE)
    trees = [
        _lightgbm_tree(
            tree["tree_structure"], at % classes + (classes == 1), rounds, thresholds[at]
        )
        for at, tree in enumerate(model["tree_info"])
    ]
    has_blanks = np.zeros(booster.num_feature(), bool)
    for tree in trees:
        has_blanks[tree.feature[tree.takes_blank]] = True

    def prepare(features: Any) -> np.ndarray:
        whole = isinstance(features, np.ndarray) and features.dtype.kind != "f"
        values = (in_float32 if whole else dense)(_coded(features, booster.pandas_categorical))
        is_zero = np.abs(values) <= _LIGHTGBM_ZERO
        if sparse.issparse(features):  # A stored value stays as it is, unless it counts as missing.
            is_zero &= has_blanks
        return np.where(is_zero, 0, values)

    return TreeEnsemble(
        trees,
        prepare,
        Softmax(float(link.get("sigmoid", 1))),
        lambda features: raw(features) / rounds,
        categorical=_split_as_categories(trees),
        blank=lambda _: 0.0,
    )


def _lightgbm_tree(root: dict[str, Any], label: int, rounds: int, thresholds: str) -> Tree:
    nodes, rows, members = [root], [], {}
    for place, node in enumerate(nodes):
        if "leaf_coeff" in node:
            raise Unsupported("linear models in the leaves")
        if "leaf_value" in node:
            rows.append((-1, -1, 0, 0.0, False, node["leaf_value"] / rounds, False))
            continue
        threshold, missing_left = node["threshold"], node["default_left"]
        kind = (node["decision_type"], node["missing_type"])
        if kind[0] == "==":
            members[place] = [int(code) for code in str(threshold).split("||")]
            threshold, missing_left = 0.0, False
        elif kind not in (("<=", "None"), ("<=", "Zero"), ("<=", "NaN")):
            raise Unsupported(f"splits of the kind {kind}")
        elif kind[1] == "None":  # NaN then counts as 0.
            missing_left = threshold >= 0
        if abs(threshold) >= _LIGHTGBM_LARGEST:
            threshold = float(thresholds.split()[node["split_index"]])
        split = (len(nodes), len(nodes) + 1, node["split_feature"], threshold)
        rows.append((*split, missing_left, 0.0, kind == ("<=", "Zero")))
        nodes += [node["left_child"], node["right_child"]]
    left, right, feature, limit, missing, value, blank = map(np.array, zip(*rows, strict=True))
    return Tree(left, right, feature, limit.astype(float), missing, blank, value, label, members)


def _xgboost_classifier(core: Any) -> TreeEnsemble:
    rounds = core.best_iteration + 1 if hasattr(core, "best_iteration") else None
    return _xgboost(
        core.get_booster(),
        rounds,
        core.missing,
        lambda data: core.predict(data, output_margin=True),
    )


def _lightgbm_classifier(core: Any) -> TreeEnsemble:
    return _lightgbm(core.booster_, lambda data: core.predict(data, raw_score=True))


def _bare(core: BoosterClassifier) -> TreeEnsemble:
    if core.is_xgboost:
        return _xgboost(core.booster, None, math.nan, core.raw)
    return _lightgbm(core.booster, core.raw)


READERS: dict[str, Callable[[Any], TreeEnsemble]] = {
    "XGBClassifier": _xgboost_classifier,
    "XGBRFClassifier": _xgboost_classifier,
    "LGBMClassifier": _lightgbm_classifier,
    "BoosterClassifier": _bare,
}
