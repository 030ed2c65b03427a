"""Any library's trees in one form, and the readers for scikit-learn's."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from feint.models.estimators.libraries import Unsupported, dense, known_as
from feint.models.estimators.links import Link, Mean, Softmax


@dataclass(frozen=True)
class Tree:
    """One entry per node, from the root. A value goes left if it is at most the threshold.

    Attributes:
        left: -1 at a leaf.
        takes_blank: Whether the node takes the ensemble's blank value for missing.
        value: A row of scores per node, or one number that adds to the score of class `label`.
        members: For each node that splits categories, the codes that go left.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    takes_blank: np.ndarray
    value: np.ndarray
    label: int = -1
    members: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TreeEnsemble:
    """Trees whose leaves add up to a score for each class. The highest score wins.

    Attributes:
        prepare: Turns a pipeline's output into the numbers that thresholds are compared with.
        link: Turns the scores into the library's probabilities.
        raw: The library's own sums, with one column for two classes. `None` if the trees vote
            with probabilities, and so have no base score.
        precision: The dtype in which the library adds up.
        categorical: The features that are split as categories.
        categories: The values that some of those were fitted on, by feature.
        blank: A value that the library takes for missing, given a pipeline's output.
    """

    trees: list[Tree]
    prepare: Callable[[Any], np.ndarray]
    link: Link
    raw: Callable[[Any], np.ndarray] | None = None
    precision: type = np.float64
    categorical: list[int] = field(default_factory=list)
    categories: dict[int, list[Any]] = field(default_factory=dict)
    blank: Callable[[Any], float] = lambda _: math.nan

    @cached_property
    def roots(self) -> np.ndarray:
        return np.cumsum([0, *(len(tree.left) for tree in self.trees)])[:-1]

    @property
    def codes(self) -> dict[int, list[int]]:
        """The codes that any split names, by feature."""
        codes = defaultdict(set)
        for tree in self.trees:
            for node, members in tree.members.items():
                codes[int(tree.feature[node])].update(members)
        return {feature: sorted(members) for feature, members in codes.items()}

    def joined(self, name: str) -> np.ndarray:
        """A field of all trees' nodes."""
        parts = [np.asarray(getattr(tree, name)) for tree in self.trees]
        if name in ("left", "right"):
            leaves = [np.asarray(tree.left) < 0 for tree in self.trees]
            pairs = zip(parts, self.roots, leaves, strict=True)
            parts = [np.where(leaf, -1, part.astype(np.int64) + root) for part, root, leaf in pairs]
        return np.concatenate(parts)


def in_float32(features: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return dense(features).astype(np.float32).astype(float)


def _tree(estimator: Any, value: Callable[[np.ndarray], np.ndarray], label: int = -1) -> Tree:
    if not known_as(estimator):
        raise Unsupported(f"its member {type(estimator).__name__}")
    tree = estimator.tree_
    splits = (tree.children_left, tree.children_right, tree.feature, tree.threshold)
    if np.any(getattr(estimator, "is_categorical_", None)):
        raise Unsupported("its splits of categories")
    missing = (tree.missing_go_to_left.astype(bool), np.zeros(tree.node_count, bool))
    return Tree(*splits, *missing, value(tree.value[:, 0]), label)


def _forest(core: Any) -> TreeEnsemble:
    members = getattr(core, "estimators_", [core])
    trees = [_tree(member, lambda shares: shares) for member in members]
    return TreeEnsemble(trees, in_float32, Mean(len(trees)))


def _gradient_boosting(core: Any) -> TreeEnsemble:
    if core.init_ != "zero" and (core.init is not None or not known_as(core.init_)):
        raise Unsupported("its initial estimator")
    link = _link(core, {"log_loss": Softmax(), "exponential": Softmax(2)})
    stages, binary = core.estimators_, core.estimators_.shape[1] == 1
    trees = [
        _tree(member, lambda value: core.learning_rate * value[:, 0], label + binary)
        for (_, label), member in np.ndenumerate(stages)
    ]
    return TreeEnsemble(trees, in_float32, link, core.decision_function)


def _link(core: Any, by_loss: dict[str, Link]) -> Link:
    if not isinstance(core.loss, str) or core.loss not in by_loss:
        raise Unsupported(f"the loss {core.loss}")
    return by_loss[core.loss]


def _histogram_boosting(core: Any) -> TreeEnsemble:
    def read(predictor: Any, label: int) -> Tree:
        nodes, leaf = predictor.nodes, predictor.nodes["is_leaf"].astype(bool)
        bits = np.unpackbits(predictor.raw_left_cat_bitsets.view(np.uint8), 1, bitorder="little")
        splitting = np.flatnonzero(nodes["is_categorical"].astype(bool) & ~leaf).tolist()
        return Tree(
            np.where(leaf, -1, nodes["left"].astype(np.int64)),
            nodes["right"],
            nodes["feature_idx"],
            nodes["num_threshold"],
            nodes["missing_go_to_left"].astype(bool),
            np.zeros(len(nodes), bool),
            nodes["value"],
            label + (core.n_trees_per_iteration_ == 1),
            {node: np.flatnonzero(bits[nodes["bitset_idx"][node]]) for node in splitting},
        )

    if not hasattr(core, "_preprocess_X"):
        raise Unsupported("this version of scikit-learn")
    trees = [read(tree, label) for stage in core._predictors for label, tree in enumerate(stage)]
    categories = {}
    if core.is_categorical_ is not None:
        known = core._preprocessor.named_transformers_["encoder"].categories_
        places = np.flatnonzero(core.is_categorical_).tolist()
        categories = {place: list(values) for place, values in zip(places, known, strict=True)}
    return TreeEnsemble(
        trees,
        lambda features: dense(core._preprocess_X(features, reset=False)),
        _link(core, {"log_loss": Softmax()}),
        core.decision_function,
        categorical=list(categories),
        categories=categories,
    )


READERS: dict[str, Callable[[Any], TreeEnsemble]] = {
    "DecisionTreeClassifier": _forest,
    "ExtraTreeClassifier": _forest,
    "RandomForestClassifier": _forest,
    "ExtraTreesClassifier": _forest,
    "GradientBoostingClassifier": _gradient_boosting,
    "HistGradientBoostingClassifier": _histogram_boosting,
}
