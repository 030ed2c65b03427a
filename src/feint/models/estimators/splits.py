"""An ensemble's splits, taken back through its preprocessing to the user's own columns.

Each column is cut into cells, within which no tree can tell values apart. A category has a cell
for each option. The cuts are found by bisection on the pipeline itself, so they are right to
the last bit of the column's dtype, whatever is scaled or rounded on the way.
"""

from itertools import pairwise

import numpy as np

from feint.models.estimators.blanks import with_plain_splits
from feint.models.estimators.ensembles import TreeEnsemble
from feint.models.estimators.grid import Grid, last
from feint.models.estimators.libraries import Unsupported
from feint.models.estimators.preprocessor import AffinePreprocessor, differs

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

    def __init__(self, ensemble: TreeEnsemble, preprocessor: AffinePreprocessor) -> None:
        if preprocessor.mixes:
            raise Unsupported("trees on mixtures of columns")
        self._ensemble, self._preprocessor, self.choices = (
            ensemble,
            preprocessor,
            preprocessor.choices,
        )
        self.numbers = np.flatnonzero(preprocessor.plain)
        self._low, self._high = self._probed_range()
        self._blank = ensemble.blank(preprocessor.transform(preprocessor.base[None]))
        self._start = self._prepared(preprocessor.base[None])[0]
        self._source = self._sources()
        self._ensemble = ensemble = self._without_blanks()
        self.roots, self._takes_blank = ensemble.roots, ensemble.joined("takes_blank")
        self.left, self.right = ensemble.joined("left"), ensemble.joined("right")
        self._feature, self._threshold = ensemble.joined("feature"), ensemble.joined("threshold")
        self._default = ensemble.joined("missing_left")
        self._members = {
            node + root: codes
            for tree, root in zip(ensemble.trees, self.roots.tolist(), strict=True)
            for node, codes in tree.members.items()
        }
        self._map_splits()

    @property
    def cell_columns(self) -> np.ndarray:
        """The column of each number's cell."""
        return np.repeat(self.numbers, np.diff(self.first[: len(self.numbers) + 1]))

    def _probed_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns' ranges, short of where a step would overflow. `_edges` checks the rest."""
        preprocessor, grid = self._preprocessor, Grid(self._preprocessor.precision)
        farthest = float(preprocessor.narrowest.max) ** 0.7 if preprocessor.has_steps else np.inf
        farthest = np.maximum(farthest, np.abs(preprocessor.base))
        self._is_cut_short = np.stack([preprocessor.low < -farthest, preprocessor.high > farthest])
        ends = np.stack([preprocessor.low, preprocessor.high]).clip(-farthest, farthest)
        low, high = np.where(preprocessor.plain, grid.value(grid.rank(ends)), preprocessor.base)
        return low, high

    def _without_blanks(self) -> TreeEnsemble:
        preprocessor, source = self._preprocessor, self._source
        if np.isnan(self._blank):
            return self._ensemble
        low, high = self._prepared(np.stack([self._low, self._high]))
        number = np.flatnonzero((source >= 0) & (source < len(self.numbers)))
        column = self.numbers[source[number]]
        holds_blank = (low[number] <= self._blank) & (self._blank <= high[number])
        low[number[self._is_cut_short[0, column]]] = -np.inf
        high[number[self._is_cut_short[1, column]]] = np.inf
        chosen = number[holds_blank & ~preprocessor.gaps[column]].tolist()
        ranges = {feature: (low[feature], high[feature]) for feature in chosen}
        return with_plain_splits(self._ensemble, self._blank, ranges)

    def _prepared(self, values: np.ndarray, *, wide: bool = False) -> np.ndarray:
        return self._ensemble.prepare(self._preprocessor.transform(values, wide=wide))

    def _sends_left(self, nodes: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The library's own rule, on its own features, with a row of them for each node."""
        left = features <= self._threshold[nodes, None]
        for at in np.flatnonzero(np.isin(nodes, list(self._members))):
            if (features[at] % 1 > 0).any():
                raise Unsupported("categories whose codes are not whole numbers")
            left[at] = np.isin(features[at], self._members[nodes[at]])
        missing = np.isnan(features) | ((features == self._blank) & self._takes_blank[nodes, None])
        return np.where(missing, self._default[nodes, None], left)

    def _map_splits(self) -> None:
        preprocessor, count = self._preprocessor, len(self.left)
        nodes, start = np.flatnonzero(self.left >= 0), self._start
        source = self._source[self._feature[nodes]]
        self.attribute, self.subset = np.zeros(count, np.int64), np.full(count, -1)
        self.attribute[nodes] = source.clip(0)

        # A feature that depends on no attribute sends everything one way.
        self.missing_left = np.zeros(count, bool)
        self.missing_left[nodes] = self._sends_left(nodes, start[self._feature[nodes], None])[:, 0]
        edges = np.where(self.missing_left, np.inf, -np.inf)
        numeric = nodes[(source >= 0) & (source < len(self.numbers))]
        edges[numeric] = self._edges(numeric)
        lacking = np.where(preprocessor.gaps & preprocessor.plain, np.nan, preprocessor.base)
        features = self._prepared(lacking[None])[0, self._feature[numeric], None]
        self.missing_left[numeric] = self._sends_left(numeric, features)[:, 0]
        self._make_cells(numeric, edges)

        width = np.diff(self.first)[source[source >= len(self.numbers)]].max(initial=0)
        subsets = [np.zeros((0, width), bool)]
        for at, choice in enumerate(self.choices, len(self.numbers)):
            if len(own := nodes[source == at]):
                rows = np.tile(preprocessor.base, (len(choice.options), 1))
                rows[:, choice.columns] = choice.options
                left = self._sends_left(own, self._prepared(rows).T[self._feature[own]])
                distinct, place = np.unique(left, axis=0, return_inverse=True)
                self.subset[own] = sum(map(len, subsets)) + place.reshape(-1)
                subsets.append(np.pad(distinct, ((0, 0), (0, width - left.shape[1]))))
        self.subsets = np.vstack(subsets)

    def _sources(self) -> np.ndarray:
        """The attribute that each feature depends on, or -1."""
        preprocessor = self._preprocessor
        owners = np.full(len(preprocessor.plain) + 1, -1)
        owners[self.numbers] = np.arange(len(self.numbers))
        sources = owners[preprocessor.sources(lambda values: self._prepared(values, wide=True))[0]]
        self._follows_number = sources >= 0
        options = [
            at for at, one in enumerate(self.choices, len(self.numbers)) for _ in one.options
        ]
        owners = np.append(options, owners[:-1][preprocessor.gaps & preprocessor.plain]).astype(int)
        done = 0
        for rows in preprocessor.jumps():
            probe, feature = np.nonzero(differs(self._prepared(rows), self._start))
            sources[feature] = owners[done + probe]
            done += len(rows)
        return sources

    def _edges(self, nodes: np.ndarray) -> np.ndarray:
        """The greatest value of each node's column that goes left, or an infinity."""
        preprocessor = self._preprocessor
        feature, threshold = self._feature[nodes], self._threshold[nodes]
        if np.isin(nodes, list(self._members)).any():
            raise Unsupported("a column that it takes for categories and the threat for a number")
        column = self.numbers[self.attribute[nodes]]
        _, first, back = np.unique(np.stack([column, feature, threshold]), True, True, axis=1)
        column, feature, threshold = column[first], feature[first], threshold[first]
        # Each row of a probe tests one split of every column.
        row = np.arange(len(column)) - np.searchsorted(column, column)
        probe = np.tile(preprocessor.base, (row.max(initial=0) + 1, 1))
        kinds = [preprocessor.precision[place] for place in column]

        def features(values: np.ndarray) -> np.ndarray:
            """`values` has a row for each of several tries."""
            probes = np.repeat(probe[None], len(values), 0)
            probes[:, row, column] = values
            prepared = self._prepared(probes.reshape(-1, probe.shape[1]))
            return prepared.reshape(len(values), len(probe), -1)[:, row, feature]

        grid = Grid(kinds)
        low, high = grid.rank(self._low[column]), grid.rank(self._high[column])
        at_low, at_high = features(grid.value(np.stack([low, high])))
        if (at_low > at_high).any():
            raise Unsupported("a step that reverses a column")
        unreached = np.stack([at_low > threshold, at_high <= threshold]) & np.isfinite(threshold)
        if (unreached & self._is_cut_short[:, column] & self._follows_number[feature]).any():
            raise Unsupported("a split at a value too large for its steps")
        back = back.reshape(-1)
        # A blank value breaks the order of a column, unless it goes the way of its neighbours.
        holds_blank = ((at_low <= self._blank) & (self._blank <= at_high))[back]
        holds_blank &= self._takes_blank[nodes]
        if (holds_blank & (self._default[nodes] != (self._blank <= threshold[back]))).any():
            raise Unsupported(f"{self._blank:g} standing for a missing number")
        tries = int(np.clip(_PROBE_VALUES // probe.size, 1, 255))
        edges = last(lambda ranks: features(grid.value(ranks)) <= threshold, low, high, tries)
        edges = grid.value(edges)
        return np.select([at_high <= threshold, at_low > threshold], [np.inf, -np.inf], edges)[back]

    def _make_cells(self, nodes: np.ndarray, edges: np.ndarray) -> None:
        self.cut = np.where(edges > 0, np.iinfo(np.int64).max, MISSING - 1)
        nodes = nodes[np.isfinite(edges[nodes])]
        nodes = nodes[self.attribute[nodes].argsort(kind="stable")]
        spans = np.searchsorted(self.attribute[nodes], np.arange(len(self.numbers) + 1))
        grid = Grid(
            [self._preprocessor.precision[at] for at in self.numbers[self.attribute[nodes]]]
        )
        after = grid.value(grid.rank(edges[nodes]) + 1)
        first, least, most = [0], [np.empty(0)], [np.empty(0)]
        for start, stop in pairwise(spans.tolist()):
            own = nodes[start:stop]
            cuts, once, place = np.unique(edges[own], True, True)
            self.cut[own] = first[-1] + place
            least.append(np.append(-np.inf, after[start:stop][once]))
            most.append(np.append(cuts, np.inf))
            first.append(first[-1] + len(cuts) + 1)
        for choice in self.choices:
            first.append(first[-1] + len(choice.options))
        self.first = np.array(first)
        self.least, self.most = (np.append(np.concatenate(ends), np.nan) for ends in (least, most))
