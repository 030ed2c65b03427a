"""An ensemble's splits, taken back through its preprocessing to the user's own columns.

Each column is cut into cells, within which no tree can tell values apart. A category has a cell
for each option. The cuts are found by bisection on the pipeline itself, so they are right to
the last bit of the column's dtype, whatever is scaled or rounded on the way.
"""

import numpy as np

from feint.models.estimators.ensembles import Ensemble
from feint.models.estimators.front import Front
from feint.models.estimators.grid import Grid, last
from feint.models.estimators.names import Unmodelled

MISSING = -1
_PROBE_VALUES = 2**16


class Splits:
    """Nodes of all trees, in flat arrays. A point is a cell for each attribute, or `MISSING`.

    An attribute is a column that is a number, or a whole choice. Cells are numbered through all
    attributes: those of attribute a run from `first[a]` up to `first[a + 1]`.

    Attributes:
        numbers: The column of each attribute that is a number. The choices follow them.
        least, most: The ends of each number's cells, in exact values.
        attribute, cut: A node sends the cells of its attribute up to `cut` left.
        subset: For a node that splits a choice, its row of `subsets`, which says which options
            go left; otherwise -1.
    """

    def __init__(self, ensemble: Ensemble, front: Front) -> None:
        if front.mixes:
            raise Unmodelled("trees on mixtures of columns")
        self._ensemble, self._front, self.choices = ensemble, front, front.choices
        self.roots, self.numbers = ensemble.roots, np.flatnonzero(front.plain)
        self.left, self.right = ensemble.joined("left"), ensemble.joined("right")
        self._feature, self._threshold = ensemble.joined("feature"), ensemble.joined("threshold")
        self._default = ensemble.joined("missing_left")
        self._members = {
            node + root: codes
            for tree, root in zip(ensemble.trees, self.roots.tolist(), strict=True)
            for node, codes in tree.members.items()
        }
        self._blank = ensemble.blank(front.transform(front.base[None]))
        self._map_splits()

    def _prepared(self, values: np.ndarray) -> np.ndarray:
        return self._ensemble.prepare(self._front.transform(values))

    def _sends_left(self, nodes: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The library's own rule, on its own features, with a row of them for each node."""
        left = features <= self._threshold[nodes, None]
        for at in np.flatnonzero(np.isin(nodes, list(self._members))):
            left[at] = np.isin(features[at], self._members[nodes[at]])
        missing = np.isnan(features) | (features == self._blank)
        return np.where(missing, self._default[nodes, None], left)

    def _map_splits(self) -> None:
        front, count = self._front, len(self.left)
        nodes, start = np.flatnonzero(self.left >= 0), self._prepared(front.base[None])[0]
        source = self._sources(start)[self._feature[nodes]]
        self.attribute, self.subset = np.zeros(count, np.int64), np.full(count, -1)
        self.attribute[nodes] = source.clip(0)

        # A feature that depends on no attribute sends everything one way.
        self.missing_left = np.zeros(count, bool)
        self.missing_left[nodes] = self._sends_left(nodes, start[self._feature[nodes], None])[:, 0]
        edges = np.where(self.missing_left, np.inf, -np.inf)
        numeric = nodes[(source >= 0) & (source < len(self.numbers))]
        edges[numeric] = self._edges(numeric)
        lacking = np.where(front.gaps & front.plain, np.nan, front.base)
        features = self._prepared(lacking[None])[0, self._feature[numeric], None]
        self.missing_left[numeric] = self._sends_left(numeric, features)[:, 0]
        self._make_cells(numeric, edges)

        width = np.diff(self.first)[source[source >= len(self.numbers)]].max(initial=0)
        subsets = [np.zeros((0, width), bool)]
        for at, choice in enumerate(self.choices, len(self.numbers)):
            if len(own := nodes[source == at]):
                rows = np.tile(front.base, (len(choice.options), 1))
                rows[:, choice.columns] = choice.options
                left = self._sends_left(own, self._prepared(rows).T[self._feature[own]])
                distinct, place = np.unique(left, axis=0, return_inverse=True)
                self.subset[own] = sum(map(len, subsets)) + place.reshape(-1)
                subsets.append(np.pad(distinct, ((0, 0), (0, width - left.shape[1]))))
        self.subsets = np.vstack(subsets)

    def _sources(self, start: np.ndarray) -> np.ndarray:
        """The attribute that each feature depends on, or -1."""
        front = self._front
        owners = np.full(len(front.plain), -1)
        owners[self.numbers] = np.arange(len(self.numbers))
        options = [
            at for at, one in enumerate(self.choices, len(self.numbers)) for _ in one.options
        ]
        owners = np.concatenate([owners, options, owners[front.gaps & front.plain]]).astype(int)
        sources = np.full(len(start), -1)
        for end in (front.low, front.high):
            done = 0
            for rows in front.probes(end):
                features = self._prepared(rows)
                probe, feature = np.nonzero(
                    (features != start) & ~(np.isnan(features) & np.isnan(start))
                )
                sources[feature] = owners[done + probe]
                done += len(rows)
        return sources

    def _edges(self, nodes: np.ndarray) -> np.ndarray:
        """The greatest value of each node's column that goes left, or an infinity."""
        front = self._front
        feature, threshold = self._feature[nodes], self._threshold[nodes]
        if np.isin(nodes, list(self._members)).any():
            raise Unmodelled("a column that it takes for categories and the threat for a number")
        column = self.numbers[self.attribute[nodes]]
        _, first, back = np.unique(np.stack([column, feature, threshold]), True, True, axis=1)
        column, feature, threshold = column[first], feature[first], threshold[first]
        # Each row of a probe tests one split of every column.
        row = np.arange(len(column)) - np.searchsorted(column, column)
        probe = np.tile(front.base, (row.max(initial=0) + 1, 1))
        kinds = [front.precision[place] for place in column]

        def features(values: np.ndarray) -> np.ndarray:
            """`values` has a row for each of several tries."""
            probes = np.repeat(probe[None], len(values), 0)
            probes[:, row, column] = values
            prepared = self._prepared(probes.reshape(-1, probe.shape[1]))
            return prepared.reshape(len(values), len(probe), -1)[:, row, feature]

        grid = Grid(kinds)
        low, high = grid.rank(front.low[column]), grid.rank(front.high[column])
        at_low, at_high = features(grid.value(np.stack([low, high])))
        if (at_low > at_high).any():
            raise Unmodelled("a step that reverses a column")
        back = back.reshape(-1)
        # A blank value breaks the order of a column, unless it goes the way of its neighbours.
        holds_blank = ((at_low <= self._blank) & (self._blank <= at_high))[back]
        if (holds_blank & (self._default[nodes] != (self._blank <= threshold[back]))).any():
            raise Unmodelled(f"{self._blank:g} standing for a missing number")
        tries = int(np.clip(_PROBE_VALUES // probe.size, 1, 255))
        edges = last(lambda ranks: features(grid.value(ranks)) <= threshold, low, high, tries)
        edges = grid.value(edges)
        return np.select([at_high <= threshold, at_low > threshold], [np.inf, -np.inf], edges)[back]

    def _make_cells(self, nodes: np.ndarray, edges: np.ndarray) -> None:
        self.cut = np.where(edges > 0, np.iinfo(np.int64).max, MISSING - 1)
        nodes = nodes[np.isfinite(edges[nodes])]
        nodes = nodes[self.attribute[nodes].argsort(kind="stable")]
        spans = np.searchsorted(self.attribute[nodes], np.arange(len(self.numbers) + 1))
        first, least, most = [0], [np.empty(0)], [np.empty(0)]
        for at, column in enumerate(self.numbers):
            own, kind = nodes[spans[at] : spans[at + 1]], self._front.precision[column]
            cuts, place = np.unique(edges[own], return_inverse=True)
            self.cut[own] = first[-1] + place
            grid = Grid([kind])
            after = grid.value(grid.rank(cuts[:, None]) + 1)[:, 0]
            least.append(np.append(-np.inf, after))
            most.append(np.append(cuts, np.inf))
            first.append(first[-1] + len(cuts) + 1)
        for choice in self.choices:
            first.append(first[-1] + len(choice.options))
        self.first = np.array(first)
        self.least, self.most = (np.append(np.concatenate(ends), np.nan) for ends in (least, most))
