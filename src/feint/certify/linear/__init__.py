"""Exact attacks on linear classifiers."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.certify.base import EstimatorCertifier, Solved
from feint.certify.linear import one_vs_one
from feint.certify.linear.examples import (
    OVERSHOOTS,
    farthest_along,
    has_answer,
    submit_moves,
    submit_nearest,
    unanswered,
)
from feint.certify.linear.polytope import LatticeRow, Limits, nearest
from feint.certify.linear.scores import LinearScores
from feint.models.estimators.smooth import Linear
from feint.search.search import Search

# Trying the best rivals first soon gives a distance that rules most others out.
_SORTED_RIVALS = 32


class LinearCertifier(EstimatorCertifier[Linear]):
    kind = Linear

    def solve(self, search: Search, work: float) -> Solved:
        planes, rows = LinearScores(search, self.copy), search.open_rows()
        if (duels := self.copy.classifier.duels) is not None:
            solved = one_vs_one.solve(search, planes, duels, work)
        elif search.goal.target is not None and planes.count > 2:
            solved = _reach_target(search, search.goal.target, planes, work)
        else:
            solved = _pass_any_rival(search, planes, work)
        if planes.may_overflow(rows):
            search.judge.withdraw_proofs()
            solved.settled.fill_(False)
        return solved


def _pass_any_rival(search: Search, planes: LinearScores, work: float) -> Solved:
    rivals, rows = _Rivals(search, planes, work), search.open_rows()
    nearest_rival = search.goal.label.clone()
    bound, nearest_rival[rows] = rivals.bounds(rows)
    search.judge.prove(rows, bound)
    for overshoot in OVERSHOOTS:
        if len(rows := unanswered(search, rows)):
            submit_moves(search, rows, rivals.least_moves(rows, overshoot))
        if search.budget.late:
            break
    slopes = planes.slopes[nearest_rival] - planes.slopes[search.goal.label]
    return Solved(has_answer(search), farthest_along(search, slopes))


class _Rivals:
    """Takes each sample's rivals in turns: its best classes first, and then all."""

    def __init__(self, search: Search, planes: LinearScores, work: float) -> None:
        self._search, self._planes, self._work = search, planes, work
        best = planes.scores.topk(min(planes.count, _SORTED_RIVALS)).indices.T
        rest = torch.arange(planes.count if len(best) < planes.count else 0)
        self._turns = [*best, *rest[:, None].expand(-1, best.shape[1])]
        # For each turn so far, a bound on each sample's distance to that rival.
        self._floors: list[Tensor] = []

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A bound on each sample's distance, given rounding, and the rival that sets it."""
        self.least_moves(rows, None)
        bound, turn = torch.stack(self._floors)[:, rows].min(0)
        rival = torch.stack(self._turns[: len(self._floors)])[turn, rows]
        return bound if len(self._floors) == len(self._turns) else torch.zeros_like(bound), rival

    def least_moves(self, rows: Tensor, overshoot: float | None) -> Tensor:
        """The least move past any rival's boundary. Without an `overshoot`, it sets the floors."""
        search, ball, label = self._search, self._search.region.ball, self._search.goal.label
        best = torch.zeros_like(search.region.origin[rows])
        cutoff = torch.full((len(rows),), search.judge.block.radius, dtype=torch.float64)
        for turn, rival in enumerate(self._turns):
            if turn > 1 and search.budget.late:
                break
            if turn == len(self._floors):
                self._floors.append(torch.where(rival == label, math.inf, 0).double())
            floors = self._floors[turn] if overshoot is None else self._floors[turn].clone()
            lanes = ((floors[rows] <= cutoff) & (rival != label)[rows]).nonzero()[:, 0]
            if not len(lanes):
                continue
            some = rows[lanes]
            passing = self._planes.overtake(some, rival[some], label[some], overshoot)
            if ball.p:  # Without the box, the distance is a quick lower bound.
                dual = math.inf if ball.p == 1 else 1 / (1 - 1 / ball.p)
                quick = passing.need.clamp(min=0) / torch.linalg.vector_norm(passing.rate, dual, 1)
                floors[some] = quick.nan_to_num(0, math.inf)
                near = floors[some] <= cutoff[lanes]
                lanes, passing = lanes[near], passing[near]
            if not len(lanes):
                continue
            delta, floors[passing.rows] = passing.least_move(ball, cutoff[lanes], self._work)
            size = ball.size(delta).where(delta.any(1) | (passing.need <= 0), math.inf)
            better = size <= cutoff[lanes] * (1 + 1e-12)
            best[lanes[better]], cutoff[lanes[better]] = delta[better], size[better]
        return best


def _reach_target(search: Search, target: Tensor, planes: LinearScores, work: float) -> Solved:
    """The target must overtake every other class at once."""
    judge, ball, rows = search.judge, search.region.ball, search.open_rows()
    radius = torch.full((len(rows),), judge.block.radius, dtype=torch.float64)
    # Overtaking any one class gives a bound, and is often enough.
    hardest, limits = search.goal.label.clone(), Limits(work, search.budget)
    for other in range(planes.count):
        if search.budget.late:
            break
        relaxed = planes.overtake(rows, target[rows], torch.full_like(rows, other), None)
        floor = relaxed.least_move(ball, radius, work / 10)[1]
        hardest[rows[floor > judge.lower_bound[rows]]] = other
        judge.prove(rows, floor)
    for row in unanswered(search, rows).tolist():
        if search.budget.late:
            break
        others = torch.from_numpy(np.delete(np.arange(planes.count), int(target[row])))
        same, box = torch.full_like(others, row), LatticeRow.of(planes.lattice, row)
        walls = planes.walls(same, target[same], others)
        solver = partial(walls.nearest, ball.p, box, judge.block.radius, limits)
        submit_nearest(search, same[:1], solver, box)
        if judge.block.eps is None or not judge.found[row]:
            reach = min(judge.block.radius, float(judge.size[row])) * (1 + 1e-6)
            box = LatticeRow.of(planes.widest, row)
            bound = nearest(ball.p, *walls.relaxed(box, reach, ball.p), box, reach, limits)[1]
            judge.prove(same[:1], torch.tensor([min(bound, reach)], dtype=torch.float64))
        search.progress.advance(1 / len(rows))
    slopes = planes.slopes[target] - planes.slopes[hardest]
    return Solved(has_answer(search), farthest_along(search, slopes))
