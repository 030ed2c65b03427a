"""The types in a skops file that Feint accepts without trust, although skops does not know them.

None runs code when it is loaded. Trees are followed without bounds checks, so their indices are
checked here before anything predicts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

_TREE = "sklearn.tree._tree.Tree"
_PREDICTOR = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
_VOUCHED = (
    *(_TREE, _PREDICTOR, "collections.OrderedDict", "numpy.dtype"),
    *("sklearn.neighbors._kd_tree.KDTree", "sklearn.neighbors._ball_tree.BallTree"),
    *(
        "sklearn.metrics._dist_metrics.EuclideanDistance64",
        "sklearn.metrics._scorer._PassthroughScorer",
    ),
    *(f"sklearn.model_selection._split.{name}" for name in ("KFold", "StratifiedKFold")),
    *(f"sklearn.neural_network._stochastic_optimizers.{name}Optimizer" for name in ("Adam", "SGD")),
    *("xgboost.core.Booster", "xgboost.sklearn.XGBClassifier"),
    *("lightgbm.basic.Booster", "lightgbm.sklearn.LGBMClassifier"),
)


def unvouched(types: list[str]) -> list[str]:
    return [name for name in types if name not in _VOUCHED]


def check_indices(model: Any) -> Any:
    """Raises `ValueError` if a tree points outside itself or its input."""
    for part, width in list(_parts(model, None, set())):
        name = f"{type(part).__module__}.{type(part).__name__}"
        if name == _TREE:
            if not 0 < part.node_count <= part.capacity:
                raise ValueError("a tree has more nodes than it stores")
            _check(
                part.children_left != -1,
                part.children_left,
                part.children_right,
                part.feature,
                width,
            )
        elif name == _PREDICTOR:
            nodes = part.nodes
            if nodes["is_categorical"].any():
                raise ValueError("its splits of categories cannot be checked without trust")
            _check(
                nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"], width
            )
        elif getattr(part, "_fit_method", None) in ("kd_tree", "ball_tree"):
            # The index is only a faster way through the stored points, so it is built anew.
            metric = {"metric": part.effective_metric_, **part.effective_metric_params_}
            part._tree = type(part._tree)(part._fit_X, part.leaf_size, **metric)
    return model


def _check(inner: Any, left: Any, right: Any, feature: Any, width: int | None) -> None:
    places, count = np.flatnonzero(inner), len(inner)
    onward = all(((side[places] > places) & (side[places] < count)).all() for side in (left, right))
    if not (count and onward and ((feature[places] >= 0) & (feature[places] < (width or 0))).all()):
        raise ValueError("a tree's nodes point outside it")


def _parts(value: Any, width: int | None, seen: set[Any]) -> Iterator[tuple[Any, int | None]]:
    """Every object inside, with the least number of features that an estimator around it takes."""
    if (id(value), width) in seen:
        return
    seen.add((id(value), width))
    own = getattr(value, "__dict__", {})
    if "n_features_in_" in own:
        width = min(own["n_features_in_"], width or own["n_features_in_"])
    yield value, width
    if isinstance(value, np.ndarray):
        value = list(value.flat) if value.dtype == object else ()
    inside = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    for part in (*inside, *own.values()):
        if not isinstance(part, type):
            yield from _parts(part, width, seen)
