"""Rewrites trees that take a number, such as a sparse matrix's 0, for a missing value.

Such a split can send that number one way and both of its neighbours the other. It becomes a few
plain splits, with a copy of a subtree for each stretch of values that leads there.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from feint.models.estimators.ensembles import Tree, TreeEnsemble
from feint.models.estimators.libraries import Unsupported

_MOST_NODES = 400_000

Ranges = dict[int, tuple[float, float]]  # the least and greatest value of some features


def against_order(tree: Tree, blank: float) -> np.ndarray:
    """Whether each node sends the blank value another way than its threshold would."""
    differs = tree.missing_left != (blank <= tree.threshold)
    return differs & tree.takes_blank & (tree.left >= 0)


def with_plain_splits(ensemble: TreeEnsemble, blank: float, ranges: Ranges) -> TreeEnsemble:
    """`ranges` names the features to rewrite. They must never be NaN."""
    trees, room = [], _MOST_NODES
    for tree in ensemble.trees:
        if np.isin(tree.feature[against_order(tree, blank)], list(ranges)).any():
            tree = _Rewriter(tree, blank, ranges, room).tree()
            room -= len(tree.left)
        trees.append(tree)
    return replace(ensemble, trees=trees)


class _Rewriter:
    def __init__(self, tree: Tree, blank: float, ranges: Ranges, room: int) -> None:
        self._old, self._blank, self._ranges, self._room = tree, blank, ranges, room
        self._against = against_order(tree, blank)
        # For each new node: the old one that it comes from, its threshold, and its children.
        self._nodes: list[list[Any]] = []

    def tree(self) -> Tree:
        self._copy(0, {})
        old = self._old
        source, threshold, left, right = map(np.array, zip(*self._nodes, strict=True))
        return replace(
            old,
            left=left,
            right=right,
            feature=old.feature[source],
            threshold=threshold,
            missing_left=old.missing_left[source],
            value=old.value[source],
            members={at: old.members[own] for at, own in enumerate(source) if own in old.members},
            takes_blank=old.takes_blank[source] & ~np.isin(old.feature[source], list(self._ranges)),
        )

    def _add(self, source: int, threshold: float) -> int:
        if len(self._nodes) >= self._room:
            raise Unsupported(f"too many splits that take {self._blank:g} for a missing number")
        self._nodes.append([source, threshold, -1, -1])
        return len(self._nodes) - 1

    def _copy(self, node: int, narrowed: Ranges) -> int:
        old, feature = self._old, int(self._old.feature[node])
        if old.left[node] >= 0 and feature in self._ranges:
            stretches = self._stretches(node, *narrowed.get(feature, self._ranges[feature]))
            return self._chain(node, stretches, narrowed)
        new = self._add(node, old.threshold[node])
        if old.left[node] >= 0:
            children = (old.left[node], old.right[node])
            self._nodes[new][2:] = [self._copy(child, narrowed) for child in children]
        return new

    def _chain(self, node: int, stretches: list[tuple[float, float, int]], narrowed: Ranges) -> int:
        (low, high, child), *rest = stretches
        inside = narrowed | {int(self._old.feature[node]): (low, high)}
        if not rest:
            return self._copy(child, inside)
        new = self._add(node, high)
        self._nodes[new][2:] = self._copy(child, inside), self._chain(node, rest, narrowed)
        return new

    def _stretches(self, node: int, low: float, high: float) -> list[tuple[float, float, int]]:
        """The runs of values from `low` to `high` that go one way, each with its child."""
        old, threshold = self._old, float(self._old.threshold[node])
        ends = {threshold, math.nextafter(self._blank, -math.inf), self._blank}
        stretches: list[tuple[float, float, int]] = []
        for end in [*sorted(end for end in ends if low <= end < high), high]:
            turned = self._against[node] and end == self._blank
            child = old.left[node] if (end <= threshold) != turned else old.right[node]
            if stretches and stretches[-1][2] == child:
                low = stretches.pop()[0]
            stretches.append((low, end, child))
            low = math.nextafter(end, math.inf)
        return stretches
