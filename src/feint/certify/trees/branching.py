"""Branch and bound under Linf, on many samples at once.

A run asks whether one sample has an example within a radius. A state is the set of leaves that a
box can reach, as bits. Each tree's best leaf bounds what the tree can give. If the best leaves
share a point, that point is an example. If not, the box is split where they disagree most.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from feint.certify.trees.paths import Paths
from feint.certify.trees.reach import Reached, reach_in_groups
from feint.certify.trees.samples import Samples
from feint.models.estimators.splits import MISSING

_MOST_WORDS = 2**23
_BATCH_VALUES = 2**20
# A run gives up after working on this many values.
_BRANCHING_VALUES = 5e6
_RADII = 48
_ONE = np.uint64(1)


class _States(NamedTuple):
    """`live` holds the bits, `best` each tree's best slot, and `bound` the sum of their leads."""

    run: np.ndarray
    live: np.ndarray
    depth: np.ndarray
    bound: np.ndarray
    best: np.ndarray


def branch(samples: Samples, work: float) -> None:
    """Asks, rival by rival, whether there is an example below the best so far."""
    paths = samples.paths
    for own in np.unique(samples.label[samples.open_rivals().any(1)]).tolist():
        chosen = np.flatnonzero(samples.open_rivals().any(1) & (samples.label == own))
        for some, reached in reach_in_groups(samples, chosen):
            reached = reached.pick(paths.forest.left[reached.node] < 0)
            every = np.flatnonzero(np.bincount(reached.node))
            for rival in np.flatnonzero(samples.open_rivals()[some].any(0)).tolist():
                concerned = paths.concerning([(own, rival)])
                leaves = every[concerned[paths.tree[every]]]
                words = concerned.sum() + len(leaves) // 64
                if 0 < words * min(len(leaves), paths.forest.first[-1]) <= _MOST_WORDS:
                    brancher = _Brancher(paths, leaves, own, rival, work)
                    _shrink(samples, some, reached, rival, brancher)


def _shrink(
    samples: Samples, chosen: np.ndarray, leaves: Reached, rival: int, brancher: "_Brancher"
) -> None:
    for turn in range(_RADII):
        if not len(chosen := chosen[samples.open_rivals()[chosen, rival]]):
            return
        radius = samples.budget[chosen]
        if turn % 3 == 2:  # Small steps down could go on for long.
            radius = (radius + samples.ruled_out[chosen, rival].clip(0)) / 2
        run = np.full(len(samples), -1)
        run[chosen] = np.arange(len(chosen))
        run = run[leaves.sample]
        within = (run >= 0) & (leaves.cost <= radius[run])
        none, solved, points = brancher.search(
            samples, chosen, radius, (run[within], leaves.node[within])
        )
        samples.ruled_out[chosen[none], rival] = radius[none]
        solved[solved] = samples.submit(chosen[solved], points)
        chosen = chosen[none | solved]


class _Brancher:
    """Leaves of the trees that concern two classes. A tree has whole words, best leaf first."""

    def __init__(self, paths: Paths, leaves: np.ndarray, own: int, rival: int, work: float) -> None:
        self._paths = paths
        leaves = leaves[np.lexsort((paths.lead(leaves, own, rival), paths.tree[leaves]))]
        _, starts, tree, counts = np.unique(paths.tree[leaves], True, True, True)
        words = np.append(0, (-(-counts // 64)).cumsum())
        self._first_word, self._words = words[:-1], int(words[-1])
        slots = 64 * words[tree] + np.arange(len(leaves)) - starts[tree]
        self._slot = np.full(len(paths.tree), -1)
        self._slot[leaves] = slots
        self._leaf = np.zeros(64 * self._words + 1, int)
        self._lead = np.full(64 * self._words + 1, np.inf)
        self._leaf[slots], self._lead[slots] = leaves, paths.lead(leaves, own, rival)
        self._limit = paths.limit(leaves, own, rival)
        self._grain = 1000 / max(1e-12, np.ptp(self._lead[slots]))
        self._tabulate(leaves, slots)
        self._nodes = work * _BRANCHING_VALUES / (self._steps.shape[1] + 8 * self._words)

    def _tabulate(self, leaves: np.ndarray, slots: np.ndarray) -> None:
        """A branch is going left of a cut, going right of it, or taking an option.

        `_steps` and `_keeps` say which leaves each rules out: as steps along them, and as bits.
        """
        paths, first = self._paths, self._paths.forest.first
        places, edges = paths.above(leaves)
        last = np.unique(places * len(first) + paths.attribute[edges], return_index=True)[1]
        slot, edges = slots[places[last]], edges[last]
        plain, numbers = paths.options[edges] < 0, len(paths.forest.numbers)
        start, stop = first[paths.attribute[edges]], first[paths.attribute[edges] + 1]
        low, high = paths.low[edges].clip(start, stop), paths.high[edges].clip(start - 1, stop - 1)
        cuts = np.unique(
            np.append((low - 1)[plain & (low > start)], high[plain & (high < stop - 1)])
        )
        self._cuts, self._options = len(cuts), np.arange(first[numbers], first[-1])
        self._cut_attribute = np.searchsorted(first, cuts, "right") - 1
        self._first_option = first[numbers:-1] - first[numbers]

        def place(cells: np.ndarray) -> np.ndarray:
            return np.searchsorted(cuts, cells[plain])

        shift = 2 * len(cuts) - first[numbers]
        owner, span_low, span_high = paths.spans(edges[~plain])
        spans = [
            (slot[plain], place(start), place(low), 1),
            (slot[plain], len(cuts) + place(np.maximum(high, start)), len(cuts) + place(stop), 1),
            (slot[~plain], shift + start[~plain], shift + stop[~plain], 1),
            (slot[~plain][owner], shift + span_low, shift + span_high + 1, -1),
        ]
        entries = [
            (who, at, np.full(len(who), sign * way, np.int32))
            for who, begin, end, sign in spans
            for at, way in ((begin, 1), (end, -1))
        ]
        who, at, steps = map(np.concatenate, zip(*entries, strict=True))
        shape = (len(self._leaf), 2 * len(cuts) + len(self._options) + 1)
        self._steps = sparse.csr_array((steps, (who, at)), shape)
        self._steps.eliminate_zeros()
        # Along the branches, a leaf's bit flips at each of its steps.
        who, at = self._steps.nonzero()
        flips = np.zeros((shape[1], self._words), np.uint64)
        np.bitwise_xor.at(flips, (at, who // 64), _ONE << (who % 64).astype(np.uint64))
        self._keeps = ~np.bitwise_xor.accumulate(flips, 0)
        self._twin = np.arange(len(self._options))
        for begin, end in pairwise([*self._first_option, len(self._twin)]):
            keeps = self._keeps[2 * len(cuts) :][begin:end]
            _, kinds = np.unique(keeps, axis=0, return_inverse=True)
            self._twin[begin:end] = begin + kinds.reshape(-1)

    def search(
        self,
        samples: Samples,
        sample: np.ndarray,
        radius: np.ndarray,
        reached: tuple[np.ndarray, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which runs have no example within their radius, which have one, and those points.

        `reached` holds runs and the leaves within their radius.
        """
        run, slot = reached[0], self._slot[reached[1]]
        bits = np.zeros((len(sample), 64 * self._words), bool)
        bits[run[slot >= 0], slot[slot >= 0]] = True
        live = np.packbits(bits, 1, "little").view(np.uint64)
        pool = self._hopeful(np.arange(len(sample)), live, 0)
        present = samples.origin[sample][:, self._cut_attribute] != MISSING
        options = self._distinct(samples.costs[sample][:, self._options] <= radius[:, None])
        spent, solved = np.zeros(len(sample), int), np.zeros(len(sample), bool)
        given_up, leaves = solved.copy(), np.zeros((len(sample), len(self._first_word)), int)
        batch = max(8, _BATCH_VALUES // self._steps.shape[1])
        while len(pool.run):
            # Each run goes depth first. The fewer runs are left, the more states each takes.
            order = np.lexsort((pool.bound, -pool.depth, pool.run))
            run = pool.run[order]
            rank = np.arange(len(run)) - np.searchsorted(run, run)
            taken = np.flatnonzero(rank <= spent[run] // 8)[:batch]
            run, live, depth, _, best = (part[order[taken]] for part in pool)
            order = np.delete(order, taken)
            spent += np.bincount(run, minlength=len(spent))
            state, branch, agreed = self._branches(live, best, present[run], options[run])
            solved[run[agreed]], leaves[run[agreed]] = True, self._leaf[best[agreed]]
            children = self._hopeful(
                run[state], live[state] & self._keeps[branch], depth[state] + 1
            )
            pairs = zip(pool, children, strict=True)
            pool = _States(*(np.concatenate([old[order], new]) for old, new in pairs))
            ended = (spent > self._nodes) | samples.search.budget.late
            given_up[pool.run[ended[pool.run]]] = True
            if not (kept := ~(solved | given_up)[pool.run]).all():
                pool = _States(*(part[kept] for part in pool))
        return ~(solved | given_up), solved, samples.nearest_point(sample[solved], leaves[solved])

    def _distinct(self, options: np.ndarray) -> np.ndarray:
        """Of the options that no tree tells apart, each run needs one."""
        run, option = np.nonzero(options)
        first = np.unique(run * options.shape[1] + self._twin[option], return_index=True)[1]
        distinct = np.zeros_like(options)
        distinct[run[first], option[first]] = True
        return distinct

    def _first(self, live: np.ndarray) -> np.ndarray:
        """The slot of each tree's best leaf, or the last slot if it has none."""
        slots = np.bitwise_count(~live & (live - _ONE)) + np.arange(0, 64 * self._words, 64)
        slots[live == 0] = len(self._leaf) - 1
        if self._words == len(self._first_word):
            return slots
        return np.minimum.reduceat(slots, self._first_word, 1)

    def _hopeful(self, run: np.ndarray, live: np.ndarray, depth: np.ndarray | int) -> _States:
        """The states whose best leaves could make the rival win."""
        best = self._first(live)
        bound = self._lead[best].sum(1)
        parts = (run, live, np.broadcast_to(depth, len(run)), bound, best)
        return _States(*(part[bound <= self._limit] for part in parts))

    def _branches(
        self, live: np.ndarray, best: np.ndarray, present: np.ndarray, options: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The states to split with their branches, and the states whose best leaves agree."""
        rest, every, cuts = live.copy(), np.arange(len(live)), self._cuts
        rest[every[:, None], best // 64] ^= _ONE << (best % 64).astype(np.uint64)
        regret = self._lead[self._first(rest)] - self._lead[best]
        unsure = np.isfinite(regret)
        weights = (regret[unsure] * self._grain).astype(np.int32) + 1
        rows = np.append(0, unsure.sum(1).cumsum())
        wishes = sparse.csr_array((weights, best[unsure], rows), (len(live), len(self._leaf)))
        loss = (wishes @ self._steps).toarray().cumsum(1, dtype=np.int32)
        conflict = np.minimum(loss[:, :cuts], loss[:, cuts : 2 * cuts]) * present
        if len(self._options):
            by_option = np.where(options, loss[:, 2 * cuts : -1], 2**30)
            conflict = np.hstack([conflict, np.minimum.reduceat(by_option, self._first_option, 1)])
        conflict = np.pad(conflict, ((0, 0), (0, 1)))
        where = conflict.argmax(1)
        agreed = conflict[every, where] == 0
        split = np.flatnonzero(~agreed & (where < cuts))
        choice = np.searchsorted(self._first_option, np.arange(len(self._options)), "right") - 1
        state, option = np.nonzero(options & (choice == (where - cuts)[:, None]) & ~agreed[:, None])
        branch = np.concatenate([where[split], where[split] + cuts, option + 2 * cuts])
        return np.concatenate([split, split, state]), branch, agreed
