"""One sample's problem as a mixed-integer program (Kantchelian, Tygar and Joseph, 2016).

A unit of flow goes down each tree. A binary for each cut says whether the example lies left of
it, and an edge carries flow only if the example is in the cells that lead there. Only the nodes
within the sample's budget take part.
"""

import math

import numpy as np

from feint.certify.milp import Program
from feint.certify.trees.reach import Reached, reach
from feint.certify.trees.samples import Samples

# The budget is this large in the program, so that the solver's absolute tolerances are small.
_SCALE = 1e3
_TOLERANCE = 1e-5
_ROUNDS = 30
_SMALL_FOREST = 1000
_NODES_PER_ROOT = 80


class Allowance:
    """The work that a block's programs may take. A unit is about a millisecond.

    With an eps or a target, a program often decides a sample. Otherwise it mostly confirms what
    local search found, so it gets less.

    Attributes:
        waiting: How many samples may still want a share.
        small: Programs whose first node takes less than this are always run.
    """

    def __init__(self, work: float, deciding: bool, samples: int) -> None:
        per_block, per_sample = (5000, 100) if deciding else (100, 5)
        self.left, self._per_sample = work * per_block, work * per_sample
        self.waiting, self.small = samples, 25 * min(work, 1)

    def earn(self, samples: int, still_open: int) -> None:
        self.left += self._per_sample * samples
        self.waiting -= samples - still_open

    def share(self) -> float:
        return self.left / min(4, self.waiting)


def run_programs(
    samples: Samples, sample: int, reached: Reached, rival: int, allowance: Allowance
) -> None:
    """Solves, has the judge check the answer, and goes on below it or without it."""
    paths, budget, one = samples.paths, samples.search.budget, np.array([sample])
    pairs, program, share, sound = samples.pairs(sample, rival), None, allowance.share(), True
    concerned = paths.concerning(pairs)
    for turn in range(_ROUNDS):
        before = samples.budget[sample]
        effort = 5 + ((reached.is_fork & concerned[paths.tree[reached.node]]).sum() / 34) ** 1.6
        # On a small model it is worth being sure, and without an example a sample is undecided.
        lacking = not samples.fixed and not samples.search.judge.found[samples.rows[sample]]
        small = allowance.small * (40 if lacking or len(paths.tree) <= _SMALL_FOREST else 1)
        spare = max(share, 8 * effort if effort < small else 0)
        if effort > spare or not samples.is_open(sample, rival) or budget.late:
            return
        program = program or _TreeProgram(samples, sample, reached, pairs)
        leaves, bound, nodes = program.solve(1 + int(_NODES_PER_ROOT * (spare / effort - 1)))
        spent = effort * (1 + nodes / _NODES_PER_ROOT)
        share, allowance.left = share - spent, allowance.left - spent
        if sound and bound > 0:
            samples.rule_out(sample, rival, bound * (1 - 1e-12))
        if leaves is None or budget.starved[samples.rows[sample]]:
            return
        samples.submit(one, samples.nearest_point(one, leaves[None]))
        if samples.budget[sample] < before:
            reached, program, sound = reach(samples, one, samples.budget[one]), None, True
        elif turn < _ROUNDS - 2:  # A tie, which the model gave to the other side.
            program.forbid(leaves)
        else:  # So many ties leave the proof open, but there may still be an example.
            program.forbid_ties()
            sound = False


class _TreeProgram:
    """Asks for a point within the budget at which each (own, rival) pair's rival leads."""

    def __init__(
        self, samples: Samples, sample: int, reached: Reached, pairs: list[tuple[int, int]]
    ) -> None:
        self._samples, self._sample, self._budget = samples, sample, samples.budget[sample]
        paths, self._program = samples.paths, Program(samples.search.budget)
        wanted = paths.concerning(pairs)[paths.tree[reached.node]]
        self._add_flows(reached, wanted)
        leads = [paths.lead(self._leaves, *pair) for pair in pairs]
        # The solver's tolerances are absolute, so leads are in units of the largest.
        self._lead_unit = max(np.abs(lead).max(initial=0) for lead in leads) or 1.0
        self._leads = [lead / self._lead_unit for lead in leads]
        self._limits = [paths.limit(self._leaves, *pair) / self._lead_unit for pair in pairs]
        self._require_lead(-_TOLERANCE)

    def _add_flows(self, reached: Reached, wanted: np.ndarray) -> None:
        program, paths = self._program, self._samples.paths
        own = np.flatnonzero(wanted & (reached.is_fork | (reached.above < 0)))
        flow = np.full(len(wanted), -1)
        flow[own] = program.variables(len(own), low=reached.above[own] < 0)
        is_leaf = wanted & (paths.forest.left[reached.node] < 0)
        # A leaf that is no fork carries the flow of the fork above it.
        plain = np.flatnonzero(is_leaf & (flow < 0))
        flow[plain] = flow[reached.above[plain]]
        self._leaves, self._leaf_flows = reached.node[is_leaf], flow[is_leaf]
        forks = np.flatnonzero(wanted & reached.is_fork)
        inner = np.setdiff1d(flow[own], self._leaf_flows)
        rows = np.searchsorted(inner, flow[reached.above[forks]])
        terms = ((np.arange(len(inner)), inner, -1), (rows, flow[forks], 1))
        program.constrain(len(inner), *terms, low=0, high=0)
        self._add_cuts(reached.node[forks], flow[forks])

    def _add_cuts(self, edges: np.ndarray, flows: np.ndarray) -> None:
        """Variable k is 1 if the example lies before `starts[k]`, counted through all attributes.

        So it is the attribute's rank more than a binary, and each step up marks a chosen stretch.
        """
        samples, program, first = self._samples, self._program, self._samples.forest.first
        owner, low, high = samples.paths.spans(edges)
        used = np.unique(samples.paths.attribute[edges])
        marks = np.concatenate([low, high + 1, first[used], first[used + 1], first[-1:]])
        marks = np.unique(marks)
        attribute = np.searchsorted(first, marks, "right") - 1
        rank = np.searchsorted(used, attribute)
        loose = np.isin(attribute, used) & (marks != first[attribute])
        before = program.variables(len(marks), rank, rank + loose, loose)
        stretches = np.flatnonzero(np.isin(attribute[:-1], used))
        costs = np.minimum.reduceat(samples.costs[self._sample], marks)[stretches]
        affordable, every = costs <= self._budget, np.arange(len(stretches))
        steps = ((every, before[stretches + 1], 1), (every, before[stretches], -1))
        program.constrain(len(stretches), *steps, low=0, high=affordable)
        program.constrain(
            len(edges),
            (np.arange(len(edges)), flows, 1),
            (owner, before[np.searchsorted(marks, high + 1)], -1),
            (owner, before[np.searchsorted(marks, low)], 1),
            high=0,
        )
        self._unit = max(costs[affordable].sum(), 1e-300)
        self._unit = min(self._unit, max(self._budget, 1e-300)) / _SCALE
        prices = np.where(affordable, costs, 0) / self._unit
        variables = np.append(before[stretches + 1], before[stretches])
        self._cost = (variables, np.append(prices, -prices))
        if samples.adds_up:
            program.constrain(1, (0, *self._cost), high=_SCALE * (1 + _TOLERANCE / 100))

    def forbid_ties(self) -> None:
        self._require_lead(2 * self._samples.forest.slack / self._lead_unit + 10 * _TOLERANCE)

    def _require_lead(self, margin: float) -> None:
        """Each rival must lead by `margin` more than it might need to."""
        for lead, limit in zip(self._leads, self._limits, strict=True):
            self._program.constrain(1, (0, self._leaf_flows, lead), high=limit - margin)

    def forbid(self, leaves: np.ndarray) -> None:
        """Rules out one set of leaves."""
        flows = self._leaf_flows[np.isin(self._leaves, leaves)]
        self._program.constrain(1, (0, flows, 1), high=len(flows) - 1)

    def solve(self, nodes: int) -> tuple[np.ndarray | None, float, int]:
        """The leaves of a solution, a bound below its least cost, and the nodes that it took."""
        least = self._samples.adds_up and not self._samples.fixed
        objective: tuple[np.ndarray, np.ndarray]
        if least:
            objective, gap = self._cost, _TOLERANCE
        else:  # Any solution will do, and the lead steers the search towards one.
            objective, gap = (self._leaf_flows, np.sum(self._leads, 0)), 1e9
        values, bound, spent = self._program.solve(*objective, nodes, gap)
        if bound < math.inf:
            bound = max(0, bound - _TOLERANCE) * self._unit if least else 0
        leaves = None if values is None else self._leaves[values[self._leaf_flows] > 0.5]
        return leaves, bound, spent
