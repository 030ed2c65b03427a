"""Exact attacks on one nearest neighbour, under L2 (Wang, Liu, Yi, Zhou and Hsieh, 2019).

A training point z takes over where it is nearer than every point of the classes to beat, which
is a polytope. Points are tried in the order of a quick bound, until that passes the best so far.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.exact.examples import has_answer, submit_nearest
from feint.attacks.exact.polytope import Box, Move, nearest
from feint.attacks.search import Search
from feint.threats.block import Lattice

_SCREENS = 12
_WALLS_PER_ROUND = 6
_ROUNDS = 100
_CANDIDATES = 2000


def solve(search: Search, work: float) -> Tensor:
    model: Any = search.model
    block, rows, settled = search.judge.block, search.open_rows(), torch.zeros_like(search.searched)
    copy, lattice = model.structure, block.lattice
    features = model.features(block.for_model(block.inputs)) - copy.centre
    slopes = torch.from_numpy(model.front.slopes(copy.points.numpy()))
    for row in rows.tolist():
        if not search.budget.late:
            settled[row] = _Sample(search, row, features[row], slopes, lattice, work).solve()
            search.progress.advance(1 / len(rows))
    return settled


class _Sample:
    """The squared distance to point i is own[i] - 2 pulls[i] @ delta, and a part that all share."""

    def __init__(
        self,
        search: Search,
        row: int,
        features: Tensor,
        slopes: Tensor,
        lattice: Lattice,
        work: float,
    ) -> None:
        model: Any = search.model
        copy, goal, block = model.structure, search.goal, search.judge.block
        self._search, self._row, self._work = search, torch.tensor([row]), work
        self._box = Box.of(lattice, row)
        self._own = (copy.squares - 2 * copy.points @ features).numpy()
        self._pulls = block.rates(self._row.expand(len(slopes)), slopes).numpy()
        taking = goal[self._row].met_by(copy.labels).numpy()
        self._takers, self._holders = np.flatnonzero(taking), np.flatnonzero(~taking)
        self._holders = self._holders[self._own[self._holders].argsort()]
        self._holder_pulls = self._pulls[self._holders]
        # Libraries expand the square around the origin, so errors grow with the distance from it.
        lengths = (copy.squares.sqrt() + copy.centre.norm()).numpy()
        sizes = lengths + float((features + copy.centre).norm())
        self._noise = (model.front.rounding + 2**-52 * len(features)) * sizes**2

    def solve(self) -> bool:
        """Says whether every point that could give a better example was tried."""
        judge, bound, tries = self._search.judge, math.inf, self._work * _CANDIDATES
        floors, screens = self._screen(), self._holders[:_SCREENS]
        for at in floors.argsort(kind="stable"):
            cutoff = min(judge.block.radius * (1 + 1e-9), float(judge.size[self._row]) * (1 - 1e-5))
            if floors[at] > cutoff or tries <= 0 or not judge.open[self._row]:
                bound = min(bound, floors[at])
                break
            tries -= 1
            delta, floor = self._nearest(self._takers[at], screens, cutoff, None)
            bound = min(bound, max(floor, floors[at]))
            if delta is not None and np.linalg.norm(delta) <= cutoff:
                solver = partial(self._nearest, self._takers[at], screens, cutoff)
                submit_nearest(self._search, self._row, solver, self._box)
        judge.prove(self._row, torch.tensor([bound * (1 - 1e-7)], dtype=torch.float64))
        return has_answer(self._search, self._row)

    def _screen(self) -> np.ndarray:
        """For each point that would do: the distance to the farthest of a few of its walls."""
        near, takers = self._holders[:_SCREENS], self._takers
        squares = np.einsum("ij,ij->i", self._pulls, self._pulls)
        products = (self._pulls @ self._pulls[near].T)[takers]
        sums = squares[takers, None] + squares[near]
        lengths = np.sqrt((sums * (1 + 1e-12) - 2 * products).clip(1e-300))
        needs = (self._own - self._noise)[takers, None] - (self._own + self._noise)[near]
        return (needs / (2 * lengths)).max(1).clip(0)

    def _nearest(
        self, taker: int, walls: np.ndarray, cutoff: float, overshoot: float | None
    ) -> Move:
        """Adds the walls that the answer breaks, until it breaks none."""
        clearance = float(self._search.judge.clearance[self._row])
        needs = self._own[taker] - self._own
        if not overshoot:
            needs = needs - self._noise - self._noise[taker]
        else:
            needs = needs + overshoot * (clearance + 1e-7 * needs[self._holders[0]])
        for _ in range(_ROUNDS):
            rates = 2 * (self._pulls[taker] - self._pulls[walls])
            delta, floor = nearest(2, rates, needs[walls], self._box, cutoff, self._work)
            if delta is None:
                break
            missing = needs[self._holders] - 2 * (
                self._pulls[taker] @ delta - self._holder_pulls @ delta
            )
            broken = np.flatnonzero((missing > 0) & ~np.isin(self._holders, walls))
            if not len(broken):
                return delta, floor
            worst = broken[np.argsort(-missing[broken])[:_WALLS_PER_ROUND]]
            walls = np.append(walls, self._holders[worst])
        return None, floor
