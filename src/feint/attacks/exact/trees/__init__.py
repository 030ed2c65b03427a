"""Exact attacks on trees and their ensembles.

Each stage takes the samples that the last one left: local search finds examples, each tree's best
leaf gives bounds, and branching and then a mixed-integer program close the gap between them.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from feint.attacks.exact.trees import branching
from feint.attacks.exact.trees.climbing import climb
from feint.attacks.exact.trees.paths import Paths
from feint.attacks.exact.trees.program import TreeProgram
from feint.attacks.exact.trees.samples import Reached, Samples
from feint.attacks.search import Search

_MOST_COSTS = 2**23
_MOST_REACHED = 2**22
_RIVALS = 9
_SCOUTING_STEPS, _CLIMBING_STEPS = 8, 24
_BRANCHINGS = 2000
_RADII = 24
_PROGRAM_ROUNDS = 30
# Work for programs: once per block, and for each of its samples with an eps and without.
_BLOCK_WORK, _DECIDING_WORK, _SHRINKING_WORK = 5000, 100, 15


def solve(search: Search, work: float) -> Tensor:
    paths, rows = Paths(search.model.structure), search.open_rows()
    solver, searched = _Solver(search, paths, work), torch.zeros_like(search.searched)
    for some in rows.split(max(1, _MOST_COSTS // int(paths.forest.first[-1]))):
        if search.budget.late:
            break
        solver.solve(Samples(search, paths, some))
        searched[some] = solver.searched
        search.progress.advance(len(some) / len(rows))
    return searched


class _Solver:
    def __init__(self, search: Search, paths: Paths, work: float) -> None:
        self._search, self._paths, self._forest, self._work = search, paths, paths.forest, work
        seed = torch.randint(2**62, (), generator=search.generator)
        self._random = np.random.default_rng(int(seed))
        self._allowance, self._waiting = work * _BLOCK_WORK, len(search.open_rows())
        self._brancher = lru_cache(4)(lambda own, rival: branching.Brancher(paths, own, rival))
        self._classes = len(self._forest.base)
        self.searched = False

    def solve(self, samples: Samples) -> None:
        self._samples = samples
        # Per sample and rival: no example by that rival costs this much or less.
        self._ruled_out = np.full((len(samples), self._classes), -1.0)
        self._ruled_out[np.arange(len(samples)), samples.label] = math.inf
        if samples.target is not None:
            self._ruled_out[np.arange(self._classes) != samples.target[:, None]] = math.inf
        self._nearness = -self._forest.scores(self._forest.leaves(samples.origin))
        branches = not samples.adds_up and (samples.target is None or self._classes == 2)
        if len(self._forest) == 1:
            self._nearest_leaves()
        else:
            if branches and samples.fixed:
                self._branch()
            self._climb(_RIVALS, _SCOUTING_STEPS * (1 if self._classes > 2 else 2))
            if samples.fixed:
                self._bound()
            if branches and not samples.fixed:
                self._branch()
            for turn in range(math.ceil(2 * self._work**0.5)):
                self._climb(2, _CLIMBING_STEPS, borrow=turn % 2 == 0)
        self.searched = not self._search.budget.late
        if len(self._forest) > 1:
            self._bound(with_programs=True)
        samples.finish()

    def _open(self) -> np.ndarray:
        """Whether each rival of each sample could still give a better example."""
        samples = self._samples
        least = self._ruled_out.min(1)
        samples.prove(
            np.flatnonzero(least >= 0), least[least >= 0].clip(max=samples.budget[least >= 0])
        )
        return samples.open[:, None] & (self._ruled_out < samples.budget[:, None])

    def _reach(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Reached]]:
        size = max(1, _MOST_REACHED // len(self._forest.left))
        while len(chosen) and not self._search.budget.late:
            some, chosen = chosen[:size], chosen[size:]
            reached = self._samples.reach(some, self._samples.budget[some])
            size = max(size, min(4 * size, _MOST_REACHED * size // (8 * len(reached.node))))
            yield some, reached

    def _nearest_leaves(self) -> None:
        """A single tree: its cheapest leaf that meets the goal."""
        samples, forest = self._samples, self._forest
        for some, (sample, node, cost, *_) in self._reach(np.arange(len(samples))):
            leaf = np.flatnonzero(forest.left[node] < 0)
            scores = forest.scores(node[leaf, None])
            leaf = leaf[samples.meets_goal(sample[leaf], scores, might=True)]
            leaf = leaf[np.lexsort((cost[leaf], sample[leaf]))]
            while len(leaf):
                first = np.diff(sample[leaf], prepend=-1) != 0
                own, nodes = sample[leaf[first]], node[leaf[first], None]
                accepted = samples.submit(own, samples.nearest_point(own, nodes))
                leaf = leaf[~first & ~np.isin(sample[leaf], own[accepted])]
            answered = some[~self._search.budget.starved[samples.rows[some]].numpy()]
            answered = answered[samples.open[answered] | (not samples.fixed)]
            samples.prove(answered, samples.budget[answered])

    def _climb(self, rivals: int, steps: int, borrow: bool = False) -> None:
        open_ = self._open()
        order = np.where(open_, self._nearness, math.inf).argsort(1, kind="stable")[:, :rivals]
        sample, place = np.nonzero(np.take_along_axis(open_, order, 1))
        rival = order[sample, place]
        samples = self._samples
        starts = samples.borrowed(sample, rival, self._random) if borrow else samples.origin[sample]
        nearness = climb(samples, sample, rival, starts, steps, self._random)
        if rivals == _RIVALS:
            self._nearness[:] = 1e300
        self._nearness[sample, rival] = np.minimum(self._nearness[sample, rival], nearness)

    def _branch(self) -> None:
        """Asks, rival by rival, whether there is an example below the best so far."""
        samples, nodes = self._samples, math.ceil(self._work * _BRANCHINGS)
        for own in np.unique(samples.label[self._open().any(1)]).tolist():
            rivals = [
                r for r in range(self._classes) if r != own and branching.fits(self._paths, own, r)
            ]
            chosen = np.flatnonzero(self._open()[:, rivals].any(1) & (samples.label == own))
            for some, (sample, node, cost, *_) in self._reach(chosen):
                leaf = self._forest.left[node] < 0
                for rival in rivals:
                    self._shrink(some, (sample[leaf], node[leaf], cost[leaf]), own, rival, nodes)

    def _shrink(
        self, chosen: np.ndarray, leaves: tuple[np.ndarray, ...], own: int, rival: int, nodes: int
    ) -> None:
        samples, (sample, leaf, cost) = self._samples, leaves
        for turn in range(_RADII):
            if not len(chosen := chosen[self._open()[chosen, rival]]):
                return
            radius = samples.budget[chosen]
            if turn % 3 == 2:  # Small steps down could go on for long.
                radius = (radius + self._ruled_out[chosen, rival].clip(0)) / 2
            lane = np.full(len(samples), -1)
            lane[chosen] = np.arange(len(chosen))
            within = (lane[sample] >= 0) & (cost <= radius[lane[sample]])
            reached = (lane[sample[within]], leaf[within])
            none, solved, points = self._brancher(own, rival).search(
                samples, chosen, radius, reached, nodes
            )
            self._ruled_out[chosen[none], rival] = radius[none]
            solved[solved] = samples.submit(chosen[solved], points)
            chosen = chosen[none | solved]

    def _bound(self, with_programs: bool = False) -> None:
        samples = self._samples
        self._allowance += (
            with_programs
            * self._work
            * len(samples)
            * (_DECIDING_WORK if samples.fixed else _SHRINKING_WORK)
        )
        chosen = np.flatnonzero(self._open().any(1))
        self._waiting -= with_programs * (len(samples) - len(chosen))
        for some, reached in self._reach(chosen):
            order = reached.sample.argsort(kind="stable")
            place = np.empty_like(order)
            place[order] = np.arange(len(order))
            for sample, entries in zip(
                some, np.split(order, np.searchsorted(reached.sample[order], some[1:])), strict=True
            ):
                own = Reached(*(part[entries] for part in reached))
                own.above[:] = np.where(own.above < 0, -1, place[own.above] - place[entries[0]])
                for rival in self._nearness[sample].argsort(kind="stable").tolist():
                    if self._is_open(sample, rival):
                        self._bound_by_leaves(sample, own, rival)
                    if with_programs and self._is_open(sample, rival):
                        self._run_programs(sample, own, rival)
                self._waiting -= with_programs
        self._open()

    def _is_open(self, sample: int, rival: int) -> bool:
        samples = self._samples
        still = self._search.judge.open[samples.rows[sample]]
        return bool(self._ruled_out[sample, rival] < samples.budget[sample] and still)

    def _pairs(self, sample: int, rival: int) -> list[tuple[int, int]]:
        """The classes that the rival must overtake."""
        if self._samples.target is None:
            return [(int(self._samples.label[sample]), rival)]
        return [(own, rival) for own in range(self._classes) if own != rival]

    def _rule_out(self, sample: int, rival: int, budget: float) -> None:
        self._ruled_out[sample, rival] = max(self._ruled_out[sample, rival], budget)

    def _bound_by_leaves(self, sample: int, reached: Reached, rival: int) -> None:
        """No example is cheaper than the cost at which each tree's best leaf would be enough."""
        paths, is_leaf = self._paths, self._forest.left[reached.node] < 0
        leaves, cost = reached.node[is_leaf], reached.cost[is_leaf]
        order = np.lexsort((cost, paths.tree[leaves]))
        leaves, cost = leaves[order], cost[order]
        first, by_cost = np.diff(paths.tree[leaves], prepend=-1) != 0, cost.argsort(kind="stable")
        for pair in self._pairs(sample, rival):
            lead = paths.lead(leaves, *pair)
            # Each tree's least lead so far, by ranks that fall from one tree to the next.
            values, rank = np.unique(lead, return_inverse=True)
            drop = len(values) * first.cumsum()
            least = values[np.minimum.accumulate(rank - drop) + drop]
            falls = np.where(first, 0, np.diff(least, prepend=0))
            total = least[first].sum() + falls[by_cost].cumsum()
            enough = np.flatnonzero(
                total <= paths.limit(leaves, *pair) + 1e-12 * np.abs(lead).sum()
            )
            budget = self._samples.budget[sample]
            self._rule_out(
                sample,
                rival,
                cost[by_cost[enough[0]]] * (1 - 1e-12) - 1e-300 if len(enough) else budget,
            )

    def _run_programs(self, sample: int, reached: Reached, rival: int) -> None:
        samples, program, one = self._samples, None, np.array([sample])
        share = self._allowance / min(4, self._waiting)
        sound = True
        for turn in range(_PROGRAM_ROUNDS):
            budget = samples.budget[sample]
            if not self._is_open(sample, rival) or self._search.budget.late:
                return
            if program is None:
                pairs = self._pairs(sample, rival)
                concerned = self._paths.concerns(*np.array(pairs).T).any(0)
                if (
                    _effort(
                        int((reached.is_fork & concerned[self._paths.tree[reached.node]]).sum())
                    )
                    > share
                ):
                    return
                program = TreeProgram(samples, sample, reached, pairs)
            effort = _effort(program.size)
            leaves, bound, nodes = program.solve(1 + int(30 * max(0, share / effort - 1)))
            share, self._allowance = (
                left - effort * (1 + nodes / 30) for left in (share, self._allowance)
            )
            if sound and bound > 0:
                self._rule_out(sample, rival, min(bound * (1 - 1e-12), budget))
            if leaves is None:
                return
            if (
                samples.submit(one, samples.nearest_point(one, leaves[None]))[0]
                and samples.budget[sample] < budget
            ):
                reached, program, sound = samples.reach(one, samples.budget[one]), None, True
            elif self._search.budget.starved[samples.rows[sample]] or share < effort:
                return
            elif turn == _PROGRAM_ROUNDS - 2:  # So many ties leave the proof open.
                program.require_lead(2 * self._forest.slack + 1e-4)
                sound = False
            else:
                program.forbid(leaves)


def _effort(size: int) -> float:
    """The work of a program's first node. A unit is about a millisecond."""
    return 5 + (size / 40) ** 1.6
