"""Exact attacks on trees and their ensembles.

Each stage takes the samples that the last one left: local search finds examples, each tree's best
leaf gives bounds, and branching and then a mixed-integer program close the gap between them.
"""

import math

import numpy as np
import torch

from feint.certify.base import EstimatorCertifier, Solved
from feint.certify.trees.branching import branch
from feint.certify.trees.climbing import climb, worst_points
from feint.certify.trees.paths import Paths
from feint.certify.trees.program import Allowance, run_programs
from feint.certify.trees.reach import bound_by_leaves, reach_each, reach_in_groups
from feint.certify.trees.samples import Samples
from feint.models.estimators.forest import Forest
from feint.search.search import Search

_MOST_COSTS = 2**23
_RIVALS = 9
_SCOUTING_STEPS, _CLIMBING_STEPS = 8, 24


class TreeCertifier(EstimatorCertifier[Forest]):
    kind = Forest

    def solve(self, search: Search, work: float) -> Solved:
        forest, rows = self.copy.classifier, search.open_rows()
        paths, solver = Paths(forest), _Solver(search, len(forest.base), work)
        settled = torch.zeros_like(search.judge.open)
        worst, refused = search.judge.block.inputs.clone(), []
        for some in rows.split(max(1, _MOST_COSTS // int(forest.first[-1]))):
            if search.budget.late:
                break
            samples = Samples(search, paths, some)
            settled[some] = _nearest_leaves(samples) if len(forest) == 1 else solver.solve(samples)
            samples.finish()
            proven = np.flatnonzero(search.judge.certified[some].numpy())
            worst[some[proven]] = samples.examples(proven, worst_points(samples, proven))
            refused += samples.refused
            search.progress.advance(len(some) / len(rows))
        return Solved(settled, worst, refused)


def _nearest_leaves(samples: Samples) -> bool:
    """A single tree: its cheapest leaf that meets the goal. Says whether time sufficed."""
    forest, budget = samples.forest, samples.search.budget
    for some, (sample, node, cost, *_) in reach_in_groups(samples, np.arange(len(samples))):
        leaf = np.flatnonzero(forest.left[node] < 0)
        leaf = leaf[samples.meets_goal(sample[leaf], forest.scores(node[leaf, None]), might=True)]
        leaf = leaf[np.lexsort((cost[leaf], sample[leaf]))]
        while len(leaf):
            first = np.diff(sample[leaf], prepend=-1) != 0
            own, nodes = sample[leaf[first]], node[leaf[first], None]
            accepted = samples.submit(own, samples.nearest_point(own, nodes))
            leaf = leaf[~first & ~np.isin(sample[leaf], own[accepted])]
        answered = some[~budget.starved[samples.rows[some]].numpy()]
        samples.ruled_out[answered] = samples.budget[answered, None]
    return not budget.late


class _Solver:
    def __init__(self, search: Search, classes: int, work: float) -> None:
        self._search, self._work = search, work
        seed = torch.randint(2**62, (), generator=search.generator)
        self._random = np.random.default_rng(int(seed))
        targeted = search.goal.target is not None and classes > 2
        deciding = targeted or search.judge.block.eps is not None
        self._allowance = Allowance(work, deciding, len(search.open_rows()))

    def solve(self, samples: Samples) -> bool:
        """Says whether there was time for the local search."""
        forest = samples.forest
        nearness = -forest.scores(forest.leaves(samples.origin))
        binary = nearness.shape[1] == 2
        branches = not samples.adds_up and (samples.target is None or binary)
        if branches and samples.fixed:
            branch(samples, self._work)
        nearness = self._climb(samples, nearness, _RIVALS, _SCOUTING_STEPS * (2 if binary else 1))
        if samples.fixed:
            self._bound(samples, nearness, None)
        elif branches:
            branch(samples, self._work)
        for turn in range(math.ceil((4 if samples.fixed else 3) * self._work**0.5)):
            again = self._climb(samples, nearness, 2, _CLIMBING_STEPS, borrow=turn % 2 == 0)
            nearness = np.minimum(nearness, again)
        searched = not self._search.budget.late
        self._allowance.earn(len(samples), int(samples.open_rivals().any(1).sum()))
        self._bound(samples, nearness, self._allowance)
        return searched

    def _climb(
        self, samples: Samples, nearness: np.ndarray, rivals: int, steps: int, borrow: bool = False
    ) -> np.ndarray:
        """Climbs towards each sample's nearest open rivals, and says how near those came."""
        if not (open_rivals := samples.open_rivals()).any():
            return np.full_like(nearness, 1e300)
        order = np.where(open_rivals, nearness, math.inf).argsort(1, kind="stable")[:, :rivals]
        sample, place = np.nonzero(np.take_along_axis(open_rivals, order, 1))
        rival, reached = order[sample, place], np.full_like(nearness, 1e300)
        starts = samples.origin[sample]
        if borrow:
            starts = samples.starting_points(sample, rival, self._random)
        reached[sample, rival] = climb(samples, sample, rival, starts, steps, self._random)
        return reached

    def _bound(self, samples: Samples, nearness: np.ndarray, allowance: Allowance | None) -> None:
        for sample, reached in reach_each(samples, np.flatnonzero(samples.open_rivals().any(1))):
            for rival in nearness[sample].argsort(kind="stable").tolist():
                if samples.is_open(sample, rival):
                    bound_by_leaves(samples, sample, reached, rival)
                if allowance is not None and samples.is_open(sample, rival):
                    run_programs(samples, sample, reached, rival, allowance)
            if allowance is not None:
                allowance.waiting -= 1
