"""Exact attacks on one nearest neighbour, under L2 (Wang, Liu, Yi, Zhou and Hsieh, 2019).

A training point z takes over where it is nearer than every point of the classes to beat, which
is a polytope. Points are tried in the order of a quick bound, until that passes the best so far.
"""

import math
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from feint.certify.base import EstimatorCertifier, Solved, block_of
from feint.certify.linear.examples import farthest_along, has_answer, submit_nearest
from feint.certify.linear.polytope import LatticeRow, Limits, Move, nearest
from feint.models.base import Model
from feint.models.estimators.agreement import distance_noise
from feint.models.estimators.copies import Copy
from feint.models.estimators.smooth import Neighbours
from feint.search.search import Search
from feint.threats.balls import Ball

_SCREENS = 12
_CONSTRAINTS_PER_ROUND = 6
_ROUNDS = 100
_CANDIDATES = 2000


class NeighboursCertifier(EstimatorCertifier[Neighbours]):
    kind = Neighbours

    @classmethod
    def of(cls, model: Model, ball: Ball) -> Self | None:
        return super().of(model, ball) if ball.p == 2 else None

    def solve(self, search: Search, work: float) -> Solved:
        copy, block, rows = self.copy, block_of(search), search.open_rows()
        features = copy.features(block.for_model(block.inputs)) - copy.classifier.centre
        gradients = torch.from_numpy(copy.preprocessor.gradients(copy.classifier.points.numpy()))
        steepest = torch.zeros_like(search.region.origin)
        for row in rows.tolist():
            if not search.budget.late:
                sample = _Sample(search, copy, row, features[row], gradients, work)
                taker, holder = sample.solve()
                steepest[row] = gradients[taker] - gradients[holder]
                search.progress.advance(1 / len(rows))
        return Solved(has_answer(search), farthest_along(search, steepest))


class _Sample:
    """The squared distance to point i is own[i] - 2 rates[i] @ delta, and a part that all share."""

    _noise: np.ndarray

    def __init__(
        self,
        search: Search,
        copy: Copy[Neighbours],
        row: int,
        features: Tensor,
        gradients: Tensor,
        work: float,
    ) -> None:
        neighbours, goal, block = copy.classifier, search.goal, block_of(search)
        self._search, self._copy, self._row = search, copy, torch.tensor([row])
        self._limits, self._features = Limits(work, search.budget), features
        self._box = LatticeRow.of(block.lattice, row)
        self._widest = LatticeRow.of(block.widest_lattice, row)
        self._own = (neighbours.squares - 2 * neighbours.points @ features).numpy()
        self._rates = block.rates(self._row.expand(len(gradients)), gradients).numpy()
        taking = goal[self._row].met_by(neighbours.labels).numpy()
        self._takers, self._holders = np.flatnonzero(taking), np.flatnonzero(~taking)
        self._holders = self._holders[self._own[self._holders].argsort()]
        self._holder_rates = self._rates[self._holders]

    def solve(self) -> tuple[int, int]:
        """Gives the training point that is likeliest to take over, and the one that holds now."""
        judge = self._search.judge
        if math.isinf(judge.block.radius):
            # Rounding grows with the move, so a proof needs an example to limit that.
            self._noise = self._noise_within(0.0)
            self._sweep(until_example=True)
        reach = min(judge.block.radius, float(judge.size[self._row])) * (1 + 1e-6)
        self._noise = self._noise_within(reach)
        bound, taker = self._sweep(until_example=False)
        judge.prove(self._row, torch.tensor([min(bound * (1 - 1e-7), reach)], dtype=torch.float64))
        return taker, int(self._holders[0])

    def _noise_within(self, reach: float) -> np.ndarray:
        """How far rounding can move each squared distance, after any move up to `reach`."""
        neighbours, preprocessor = self._copy.classifier, self._copy.preprocessor
        block = block_of(self._search)
        # An example's columns move by their lattice's moves times this.
        units = block.rates(self._row, torch.ones(1, len(self._box.low), dtype=torch.float64))
        room = np.maximum(-self._widest.low, self._widest.high).clip(max=reach) * units[0].numpy()
        room = room[: block.inputs.shape[1]]
        point = block.for_model(block.inputs[self._row]).double().numpy()
        with np.errstate(invalid="ignore"):
            before, after = (preprocessor.feature_magnitudes(point, move) for move in (0, room))
        moved = np.linalg.norm(after - before) + preprocessor.longest_jump
        spread = neighbours.squares.sqrt().numpy() + float(self._features.norm()) + moved
        return distance_noise(neighbours, preprocessor, np.linalg.norm(after), spread)

    def _sweep(self, until_example: bool) -> tuple[float, int]:
        """Tries the points in order. Gives a bound on the distance, and the point that sets it."""
        judge, tries = self._search.judge, self._limits.work * _CANDIDATES
        floors, screens, least = self._screen(), self._holders[:_SCREENS], (math.inf, 0)
        if np.isnan(floors).any():
            return 0.0, 0
        for at in floors.argsort(kind="stable"):
            taker = int(self._takers[at])
            cutoff = min(judge.block.radius * (1 + 1e-9), float(judge.size[self._row]) * (1 - 1e-5))
            is_done = not judge.open[self._row] or (until_example and judge.found[self._row])
            if floors[at] > cutoff or tries <= 0 or is_done or self._search.budget.late:
                return min(least, (floors[at], taker))
            tries -= 1
            delta, floor = self._nearest(taker, screens, cutoff, None)
            least = min(least, (max(floors[at], floor), taker))
            if delta is not None and np.linalg.norm(delta) <= cutoff:
                solver = partial(self._nearest, taker, screens, cutoff)
                submit_nearest(self._search, self._row, solver, self._box)
        return least

    def _screen(self) -> np.ndarray:
        """For each point that would do: a bound on its distance, from a few of its constraints."""
        near, takers = self._holders[:_SCREENS], self._takers
        squares = np.einsum("ij,ij->i", self._rates, self._rates)
        products = (self._rates @ self._rates[near].T)[takers]
        sums = squares[takers, None] + squares[near]
        lengths = np.sqrt((sums * (1 + 1e-12) - 2 * products).clip(1e-300))
        needs = (self._own - self._noise)[takers, None] - (self._own + self._noise)[near]
        return (needs / (2 * lengths)).max(1).clip(0)

    def _nearest(
        self, taker: int, constraints: np.ndarray, cutoff: float, overshoot: float | None
    ) -> Move:
        """Adds the constraints that the answer breaks, until it breaks none.

        Without an `overshoot` it bounds the distance, on the widest lattice and given rounding.
        """
        tolerance = float(self._search.judge.tolerance[self._row])
        needs = self._own[taker] - self._own
        if not overshoot:
            needs = needs - self._noise - self._noise[taker]
        else:
            needs = needs + overshoot * (tolerance + 1e-7 * needs[self._holders[0]])
        box = self._widest if overshoot is None else self._box
        for _ in range(_ROUNDS):
            rates = 2 * (self._rates[taker] - self._rates[constraints])
            delta, floor = nearest(2, rates, needs[constraints], box, cutoff, self._limits)
            if delta is None:
                break
            gain = 2 * (self._rates[taker] @ delta - self._holder_rates @ delta)
            missing = needs[self._holders] - gain
            broken = np.flatnonzero((missing > 0) & ~np.isin(self._holders, constraints))
            if not len(broken):
                return delta, floor
            worst = broken[np.argsort(-missing[broken])[:_CONSTRAINTS_PER_ROUND]]
            constraints = np.append(constraints, self._holders[worst])
        return None, floor
