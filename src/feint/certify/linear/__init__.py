"""Exact attacks on linear classifiers."""

import math
from collections.abc import Callable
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
from feint.certify.linear.polytope import LatticeRow, Limits
from feint.certify.linear.scores import LinearScores, Overtaking
from feint.core.findings import Finding
from feint.models.estimators.smooth import Linear
from feint.search.search import Search

# Trying the best rivals first soon gives a distance that rules most others out.
_SORTED_RIVALS = 32

OVERFLOW = Finding(
    "scores_overflow",
    "The model's scores can overflow within the threat, where classes tie whichever was ahead, so "
    "nothing is proven. Narrow the threat's domain, or scale the features.",
)


class LinearCertifier(EstimatorCertifier[Linear]):
    kind = Linear

    def solve(self, search: Search, work: float) -> Solved:
        scores, rows = LinearScores(search, self.copy), search.open_rows()
        if (voting := self.copy.classifier.voting) is not None:
            solved = one_vs_one.solve(search, scores, voting, work)
        elif search.goal.target is not None and scores.count > 2:
            solved = _reach_target(search, search.goal.target, scores, work)
        else:
            solved = _pass_any_rival(search, scores, work)
        if scores.may_overflow(rows):
            search.judge.withdraw_proofs()
            search.findings.append(OVERFLOW)
            return solved._replace(settled=torch.zeros_like(solved.settled))
        return solved


def _pass_any_rival(search: Search, scores: LinearScores, work: float) -> Solved:
    rivals, rows = _Rivals(search, scores, work), search.open_rows()
    nearest_rival = search.goal.label.clone()
    bound, nearest_rival[rows] = rivals.bounds(rows)
    search.judge.prove(rows, bound)
    # The last try is for a sample whose boundary is at eps exactly.
    for overshoot in (*OVERSHOOTS, 0.0):
        if len(rows := unanswered(search, rows)):
            submit_moves(search, rows, rivals.least_moves(rows, overshoot))
        if search.budget.late:
            break
    gradients = scores.gradients[nearest_rival] - scores.gradients[search.goal.label]
    return Solved(has_answer(search), farthest_along(search, gradients))


class _Rivals:
    """Takes each sample's rivals in turns: its best classes first, and then all."""

    def __init__(self, search: Search, scores: LinearScores, work: float) -> None:
        self._search, self._scores, self._work = search, scores, work
        best = scores.values.topk(min(scores.count, _SORTED_RIVALS)).indices.T
        rest = torch.arange(scores.count if len(best) < scores.count else 0)
        self._turns = [*best, *rest[:, None].expand(-1, best.shape[1])]
        # For each turn so far, a bound on each sample's distance to that rival.
        self._floors: list[Tensor] = []

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A bound on each sample's distance, given rounding, and the rival that sets it."""
        self._sweep(rows, self._scores.may_overtake, sets_floors=True)
        bound, turn = torch.stack(self._floors)[:, rows].min(0)
        rival = torch.stack(self._turns[: len(self._floors)])[turn, rows]
        return bound if len(self._floors) == len(self._turns) else torch.zeros_like(bound), rival

    def least_moves(self, rows: Tensor, overshoot: float) -> Tensor:
        """The least move past any rival's boundary."""
        overtake = partial(self._scores.overtake, overshoot=overshoot)
        return self._sweep(rows, overtake, sets_floors=False)

    def _sweep(
        self, rows: Tensor, overtake: Callable[..., Overtaking], *, sets_floors: bool
    ) -> Tensor:
        search, ball, label = self._search, self._search.region.ball, self._search.goal.label
        best = torch.zeros_like(search.region.origin[rows])
        cutoff = torch.full((len(rows),), search.judge.block.radius, dtype=torch.float64)
        for turn, rival in enumerate(self._turns):
            if turn > 1 and search.budget.late:
                break
            if turn == len(self._floors):
                self._floors.append(torch.where(rival == label, math.inf, 0).double())
            floors = self._floors[turn] if sets_floors else self._floors[turn].clone()
            places = ((floors[rows] <= cutoff) & (rival != label)[rows]).nonzero()[:, 0]
            if not len(places):
                continue
            some = rows[places]
            passing = overtake(some, rival[some], label[some])
            if ball.p:  # Without the box, the distance is a quick lower bound.
                speed = torch.linalg.vector_norm(passing.rate, ball.dual, 1)
                quick = passing.need.clamp(min=0) / speed
                floors[some] = quick.nan_to_num(0, math.inf)
                near = floors[some] <= cutoff[places]
                places, passing = places[near], passing[near]
            if not len(places):
                continue
            delta, floors[passing.rows] = passing.least_move(ball, cutoff[places], self._work)
            size = ball.size(delta).where(delta.any(1) | (passing.need <= 0), math.inf)
            better = size <= cutoff[places] * (1 + 1e-12)
            best[places[better]], cutoff[places[better]] = delta[better], size[better]
        return best


def _reach_target(search: Search, target: Tensor, scores: LinearScores, work: float) -> Solved:
    """The target must overtake every other class at once."""
    judge, ball, rows = search.judge, search.region.ball, search.open_rows()
    radius = torch.full((len(rows),), judge.block.radius, dtype=torch.float64)
    # Overtaking any one class gives a bound, and is often enough.
    hardest, limits = search.goal.label.clone(), Limits(work, search.budget)
    for other in range(scores.count):
        if search.budget.late:
            break
        relaxed = scores.may_overtake(rows, target[rows], torch.full_like(rows, other))
        floor = relaxed.least_move(ball, radius, work / 10)[1]
        hardest[rows[floor > judge.lower_bound[rows]]] = other
        judge.prove(rows, floor)
    for row in unanswered(search, rows).tolist():
        if search.budget.late:
            break
        others = torch.from_numpy(np.delete(np.arange(scores.count), int(target[row])))
        same, box = torch.full_like(others, row), LatticeRow.of(scores.lattice, row)
        constraints = scores.constraints(same, target[same], others)
        solver = partial(constraints.nearest, ball.p, box, judge.block.radius, limits)
        submit_nearest(search, same[:1], solver, box)
        if judge.block.eps is None or not judge.found[row]:
            cutoff = min(judge.block.radius, float(judge.size[row]))
            bound = constraints.bound(ball.p, LatticeRow.of(scores.widest, row), cutoff, limits)
            judge.prove(same[:1], torch.tensor([bound], dtype=torch.float64))
        search.progress.advance(1 / len(rows))
    gradients = scores.gradients[target] - scores.gradients[hardest]
    return Solved(has_answer(search), farthest_along(search, gradients))
