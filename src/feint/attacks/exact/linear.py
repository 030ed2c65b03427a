"""Exact attacks on linear classifiers."""

import math
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from feint.attacks.exact import duels
from feint.attacks.exact.examples import (
    OVERSHOOTS,
    Solved,
    farthest_along,
    has_answer,
    submit_moves,
    submit_nearest,
    unanswered,
)
from feint.attacks.exact.halfspace import least_move
from feint.attacks.exact.planes import Planes
from feint.attacks.exact.polytope import Box, Limits, nearest
from feint.attacks.search import Search

# Trying the best rivals first soon gives a distance that rules most others out.
_SORTED_RIVALS = 32


def solve(search: Search, work: float) -> Solved:
    planes, rows = Planes(search), search.open_rows()
    if planes.duels is not None:
        return duels.solve(search, planes, work)
    if search.goal.target is not None and planes.count > 2:
        return _reach_target(search, planes, work)
    floors = torch.from_numpy(np.zeros(planes.scores.shape))
    order = planes.scores.topk(min(planes.count, _SORTED_RIVALS)).indices
    _nearest_rival(search, planes, rows, order, None, floors, work)
    search.judge.prove(rows, floors.amin(1)[rows])
    for overshoot in OVERSHOOTS:
        if len(rows := unanswered(search, rows)):
            delta = _nearest_rival(search, planes, rows, order, overshoot, floors, work)
            submit_moves(search, rows, delta)
        if search.budget.late:
            break
    slopes = planes.slopes[floors.argmin(1)] - planes.slopes[search.goal.label]
    return Solved(has_answer(search), farthest_along(search, slopes))


def _nearest_rival(
    search: Search,
    planes: Planes,
    rows: Tensor,
    order: Tensor,
    overshoot: float | None,
    floors: Tensor,
    work: float,
) -> Tensor:
    """The least move past any rival's boundary. `order` has each sample's best classes.

    Without an `overshoot` rounding counts for the attacker, and `floors` gets each rival's bound.
    """
    ball, label = search.region.ball, search.goal.label[rows]
    best = torch.zeros_like(search.attempt[rows])
    cutoff = torch.full((len(rows),), search.judge.block.radius, dtype=torch.float64)
    floors[rows, label] = math.inf
    rest = range(planes.count) if order.shape[1] < planes.count else ()
    rivals = chain(order[rows].T, (torch.full_like(rows, other) for other in rest))
    for turn, rival in enumerate(rivals):
        if turn > 1 and search.budget.late:
            break
        lanes = ((floors[rows, rival] <= cutoff) & (rival != label)).nonzero()[:, 0]
        if not len(lanes):
            continue
        rate, need, lattice = planes.overtake(rows[lanes], rival[lanes], label[lanes], overshoot)
        if ball.p:  # Without the box, the distance is a quick lower bound.
            dual = math.inf if ball.p == 1 else 1 / (1 - 1 / ball.p)
            quick = (need.clamp(min=0) / torch.linalg.vector_norm(rate, dual, 1)).nan_to_num(
                0, math.inf
            )
            if overshoot is None:
                floors[rows[lanes], rival[lanes]] = quick
            near = quick <= cutoff[lanes]
            lanes, rate, need, lattice = lanes[near], rate[near], need[near], lattice.of(near)
        if not len(lanes):
            continue
        delta, bound = least_move(ball, rate, need, lattice, cutoff[lanes], work)
        if overshoot is None:
            floors[rows[lanes], rival[lanes]] = bound
        size = ball.size(delta).where(delta.any(1) | (need <= 0), math.inf)
        better = size <= cutoff[lanes] * (1 + 1e-12)
        best[lanes[better]], cutoff[lanes[better]] = delta[better], size[better]
    return best


def _reach_target(search: Search, planes: Planes, work: float) -> Solved:
    """The target must overtake every other class at once."""
    judge, ball, rows, target = (
        search.judge,
        search.region.ball,
        search.open_rows(),
        search.goal.target,
    )
    assert target is not None
    radius = torch.full((len(rows),), judge.block.radius, dtype=torch.float64)
    # Overtaking any one class gives a bound, and is often enough.
    hardest, limits = search.goal.label.clone(), Limits(work, search.budget)
    for other in range(planes.count):
        if search.budget.late:
            break
        relaxed = planes.overtake(rows, target[rows], torch.full_like(rows, other), None)
        floor = least_move(ball, *relaxed, radius, work / 10)[1]
        hardest[rows[floor > judge.lower_bound[rows]]] = other
        judge.prove(rows, floor)
    for row in unanswered(search, rows).tolist():
        if search.budget.late:
            break
        others = torch.from_numpy(np.delete(np.arange(planes.count), int(target[row])))
        same, box = torch.full_like(others, row), Box.of(planes.lattice, row)
        walls = planes.walls(same, target[same], others)
        solver = partial(walls.nearest, ball.p, box, judge.block.radius, limits)
        submit_nearest(search, same[:1], solver, box)
        if judge.block.eps is None or not judge.found[row]:
            reach = min(judge.block.radius, float(judge.size[row])) * (1 + 1e-6)
            box = Box.of(planes.widest, row)
            bound = nearest(ball.p, *walls.relaxed(box, reach, ball.p), box, reach, limits)[1]
            judge.prove(same[:1], torch.tensor([min(bound, reach)], dtype=torch.float64))
        search.progress.advance(1 / len(rows))
    slopes = planes.slopes[target] - planes.slopes[hardest]
    return Solved(has_answer(search), farthest_along(search, slopes))
