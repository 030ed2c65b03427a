"""What it takes to reach each node of a forest."""

import numpy as np

from feint.models.estimators.forest import Forest


def _expand(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For spans of consecutive numbers: which span each number belongs to, and the numbers."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - counts.cumsum() + counts)[owner]


class Paths:
    """A node stands for the edge into it, with all that its path asks of that edge's attribute.

    Attributes:
        attribute: The attribute that the node's parent splits.
        previous: The nearest node above with the same attribute, or -1.
        low, high: For a number, the cells that lead here. There may be none.
        takes_missing: Whether a missing value does.
        options: For a choice, the row of `option_sets` that says which options do; else -1.
        set_attribute: The choice that each of `option_sets` is about.
    """

    def __init__(self, forest: Forest) -> None:
        self.forest, count = forest, len(forest.left)
        self.parent = np.full(count, -1)
        self.tree = np.repeat(np.arange(len(forest)), np.diff([*forest.roots, count]))
        self.attribute, self.previous = np.full(count, -1), np.full(count, -1)
        levels, nodes = [], forest.roots
        while len(inner := nodes[forest.left[nodes] >= 0]):
            nodes = np.append(forest.left[inner], forest.right[inner])
            self.parent[nodes] = np.tile(inner, 2)
            levels.append(nodes)
        edges = np.flatnonzero(self.parent >= 0)
        self.attribute[edges] = forest.attribute[self.parent[edges]]
        above = self.parent[nodes := edges]
        while len(nodes):
            same = self.attribute[above] == self.attribute[nodes]
            self.previous[nodes[same]] = above[same]
            going = ~same & (self.parent[above] >= 0)
            nodes, above = nodes[going], self.parent[above[going]]
        self._narrow(levels, edges)

    def _narrow(self, levels: list[np.ndarray], edges: np.ndarray) -> None:
        forest, count = self.forest, len(self.parent)
        self.low, self.high = forest.first[self.attribute], forest.first[self.attribute + 1] - 1
        self.takes_missing = np.ones(count, bool)
        chosen = edges[self.attribute[edges] >= len(forest.numbers)]
        place = np.full(count, -1)
        place[chosen] = np.arange(len(chosen))
        widths = (self.high - self.low + 1)[chosen, None]
        sets = np.arange(widths.max(initial=0)) < widths
        for nodes in levels:
            parent, left = self.parent[nodes], np.arange(len(nodes)) < len(nodes) // 2
            before = np.where(self.previous[nodes] >= 0, self.previous[nodes], nodes)
            cut, split = forest.cut[parent].clip(max=forest.first[-1]), forest.subset[parent] >= 0
            low, high = self.low[before], self.high[before]
            self.low[nodes] = np.where(left | split, low, np.maximum(low, cut + 1))
            self.high[nodes] = np.where(left & ~split, np.minimum(high, cut), high)
            is_default = forest.missing_left[parent] == left
            self.takes_missing[nodes] = self.takes_missing[before] & is_default
            own = np.flatnonzero(place[nodes] >= 0)
            sends_left = np.broadcast_to((cut[own] >= 0)[:, None], (len(own), sets.shape[1])).copy()
            shared = min(sets.shape[1], forest.subsets.shape[1])
            subset = forest.subset[parent[own][split[own]]]
            sends_left[split[own], :shared] = forest.subsets[subset, :shared]
            sets[place[nodes[own]]] = sets[place[before[own]]] & (sends_left == left[own, None])
        keys = np.column_stack([self.attribute[chosen], np.packbits(sets, 1)])
        _, first, which = np.unique(keys, True, True, axis=0)
        self.option_sets, self.set_attribute = sets[first], self.attribute[chosen][first]
        self.options = np.full(count, -1)
        self.options[chosen] = which.reshape(-1)
        turns = np.diff(np.pad(self.option_sets, ((0, 0), (1, 1))).astype(np.int8))
        owner, starts = np.nonzero(turns > 0)
        offset = forest.first[self.set_attribute[owner]]
        self._spans = (offset + starts, offset + np.nonzero(turns < 0)[1] - 1)
        self._first_span = np.searchsorted(owner, np.arange(len(first) + 1))

    def spans(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cells that lead to nodes, as spans: each one's place in `nodes`, and its ends."""
        sets = self.options[nodes]
        plain = np.flatnonzero((sets < 0) & (self.low[nodes] <= self.high[nodes]))
        chosen = np.flatnonzero(sets >= 0)
        starts = self._first_span[sets[chosen]]
        owner, span = _expand(starts, self._first_span[sets[chosen] + 1] - starts)
        return (
            np.append(plain, chosen[owner]),
            np.append(self.low[nodes[plain]], self._spans[0][span]),
            np.append(self.high[nodes[plain]], self._spans[1][span]),
        )

    def above(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every edge on the way to the leaves, with its leaf's place. The deepest come first."""
        places, parts = np.arange(len(leaves)), [(leaves[:0], leaves[:0])]
        while (inner := self.parent[leaves] >= 0).any():
            places, leaves = places[inner], leaves[inner]
            parts.append((places, leaves))
            leaves = self.parent[leaves]
        places, edges = map(np.concatenate, zip(*parts, strict=True))
        return places, edges

    def lead(
        self, leaves: np.ndarray, own: np.ndarray | int, rival: np.ndarray | int
    ) -> np.ndarray:
        """How much each leaf adds to one class's lead over another."""
        value = self.forest.value
        if value.ndim == 2:
            return value[leaves, own] - value[leaves, rival]
        label = self.forest.label[self.tree[leaves]]
        return value[leaves] * ((label == own).astype(float) - (label == rival))

    def concerns(self, own: np.ndarray, rival: np.ndarray) -> np.ndarray:
        """For each pair of classes, whether each tree adds to either."""
        label = self.forest.label
        return (label < 0) | (label == own[:, None]) | (label == rival[:, None])

    def concerning(self, pairs: list[tuple[int, int]]) -> np.ndarray:
        """Whether each tree adds to any class of the pairs."""
        return np.isin(self.forest.label, [-1, *np.ravel(pairs)])

    def limit(self, leaves: np.ndarray, own: int, rival: int) -> float:
        """A sum of leads above this, from among these leaves, cannot make the rival win."""
        forest = self.forest
        level = forest.base[rival] - forest.base[own]
        if forest.value.ndim == 1 or (forest.value[leaves][:, [own, rival]] * 1024 % 1).any():
            return level + forest.slack
        # Whole votes add up exactly, and a tie goes to the first class.
        steps = np.floor(level * 1024) if rival < own else np.ceil(level * 1024) - 1
        return (steps + 0.5) / 1024
