"""The least move that raises a linear function by a given amount, within a lattice.

Features are worked on as magnitudes: each moves in the direction that helps, by up to its room.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.judge import best_per_row
from feint.threats.balls import Ball
from feint.threats.block import Lattice

_BISECTIONS = 44
_GAP = 1e-5
# Branching stops after this many values, per sample, have been worked on.
_BRANCHING_VALUES = 20_000


@dataclass(frozen=True)
class _Problems:
    """Minimise the size of m, with rate . m >= need and low <= m <= high, in multiples of step."""

    rate: Tensor
    need: Tensor
    low: Tensor
    high: Tensor
    step: Tensor
    groups: list[slice]

    def __getitem__(self, rows: Tensor) -> "_Problems":
        names = ("rate", "need", "low", "high", "step")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def gain(self, move: Tensor) -> Tensor:
        return (self.rate * move).sum(1, keepdim=True)

    def one_per_group(self, move: Tensor, worth: Tensor) -> Tensor:
        for group in self.groups:
            best = worth[:, group].argmax(1, keepdim=True)
            move[:, group] *= torch.zeros_like(move[:, group]).scatter_(1, best, 1.0)
        return move

    def on_steps(self, move: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return (rounding(move / self.step) * self.step).where(self.step > 0, move)

    def farthest(self, radius: Tensor | float) -> Tensor:
        """The move of most gain in which no feature exceeds the radius."""
        move = self.on_steps(self.high.clamp(max=radius), lambda count: (count + 1e-9).floor())
        return self.one_per_group(move, self.rate * move)


def least_move(
    ball: Ball, rate: Tensor, need: Tensor, lattice: Lattice, cutoff: Tensor, work: float
) -> tuple[Tensor, Tensor]:
    """A perturbation with rate . delta >= need for each row, and a bound below the least size.

    The bound is infinite where there is none. Rows need not be solved beyond their `cutoff`.
    """
    need, size = need[:, None].clamp(min=0), rate.abs()
    room = torch.where(rate > 0, lattice.high, -lattice.low) * size.sign()
    # Without bounds, any feature can do it alone. The steepest should be the one that does.
    alone = need / size * (1.5 + 1e-3 * size / size.amax(1, keepdim=True))
    alone = ((alone / lattice.step).ceil() * lattice.step).where(lattice.step > 0, alone)
    room = room.where(room.isfinite(), alone.clamp(max=1e300))
    problems = _Problems(size, need, torch.zeros_like(room), room, lattice.step, lattice.groups)
    most = problems.farthest(math.inf)
    rows = (problems.gain(most) >= need)[:, 0].nonzero()[:, 0]
    move, bound = torch.zeros_like(room), torch.full_like(cutoff, math.inf)
    if len(rows):
        some = problems[rows]
        if not ball.p or not (some.step * some.high).any():
            move[rows] = ball.cheapest(-some.rate, some.need, some.low, most[rows])
            bound[rows] = ball.size(move[rows])
        elif ball.p == math.inf:
            below, above = _bisect(some, some.farthest, most[rows].amax(1, keepdim=True) * 2)
            move[rows], bound[rows] = some.farthest(above), below[:, 0]
        else:
            move[rows], bound[rows] = _branch(ball, some, cutoff[rows], work)
    return move.copysign(rate), bound.where(need[:, 0] > 0, 0.0)


def _bisect(
    problems: _Problems, move_at: Callable[[Tensor], Tensor], above: Tensor
) -> tuple[Tensor, Tensor]:
    """Two close settings, of which the first gains too little and the second enough."""
    below = above * 2.0**-300
    for _ in range(_BISECTIONS):
        middle = below.sqrt() * above.sqrt()
        enough = problems.gain(move_at(middle)) >= problems.need
        below, above = below.where(enough, middle), middle.where(enough, above)
    return below, above


def _relax(p: float, problems: _Problems) -> tuple[Tensor, Tensor, Tensor]:
    """Lagrangian relaxation: at a price for gain, each feature picks its own best move.

    Returns the moves just short of the need and just past it, and a bound on size ** p.
    """
    rate, low, high = problems.rate, problems.low, problems.high
    forced = 1e300 * low.sign()

    def move_at(price: Tensor) -> Tensor:
        pull = rate * price
        if p == 1:
            move = high.where(pull > 1, low)
        else:
            move = problems.on_steps(pull / 2, torch.round).clamp_(low, high)
        if not problems.groups:
            return move
        return problems.one_per_group(move, forced + move * (pull - move ** (p - 1)))

    dearest = ((2 * high + 2) / rate).where(high > 0, 0.0).amax(1, keepdim=True)
    prices = _bisect(problems, move_at, (dearest * 2.0**40).clamp(1e-100, 1e100))
    short, past = map(move_at, prices)
    duals = [
        (move**p).sum(1, keepdim=True) + price * (problems.need - problems.gain(move))
        for move, price in zip((short, past), prices, strict=True)
    ]
    return short, past, torch.maximum(*duals)[:, 0].clamp(min=0)


def _branch(ball: Ball, roots: _Problems, cutoff: Tensor, work: float) -> tuple[Tensor, Tensor]:
    """Branch and bound under L1 and L2, on all rows at once."""
    p, count = ball.p, len(cutoff)
    best, best_size = torch.zeros_like(roots.rate), torch.full_like(cutoff, math.inf)
    bound, spent = best_size.clone(), torch.zeros_like(cutoff)
    allowance = work * _BRANCHING_VALUES * max(1, 100 / count) / roots.rate.shape[1]
    rows, nodes = torch.arange(count), roots
    while len(rows):
        short, past, floor = _relax(p, nodes)
        feasible = (nodes.gain(past) >= nodes.need * (1 - 1e-12))[:, 0]
        floor = (floor ** (1 / p)).where(feasible, math.inf)
        share = (nodes.need - nodes.gain(short)) / nodes.gain(past - short)
        between = short.lerp(past, share.nan_to_num(1).clamp(0, 1))
        move = nodes.on_steps(between, lambda count: (count - 1e-9).ceil())
        for group in nodes.groups:
            move[:, group] = past[:, group]
        size = ball.size(move).where(feasible, math.inf)
        better = best_per_row(rows, size)
        better = better[size[better] < best_size[rows[better]]]
        best[rows[better]], best_size[rows[better]] = move[better], size[better]

        spent.index_add_(0, rows, torch.ones_like(floor))
        jump, feature = ((past - short) * nodes.rate * nodes.step.sign()).max(1)
        going = (jump > 0) & (floor < best_size[rows] * (1 - _GAP)) & (floor <= cutoff[rows])
        going &= spent[rows] < allowance
        bound.scatter_reduce_(0, rows[~going], floor[~going], "amin")
        rows, nodes, place = rows[going].repeat(2), nodes[going], feature[going, None]
        step, last = nodes.step.gather(1, place), past[going].gather(1, place)
        below = ((between[going].gather(1, place) / step).floor() * step).minimum(last - step)
        nodes = replace(
            nodes[torch.arange(len(place)).repeat(2)],
            low=torch.cat([nodes.low, nodes.low.scatter(1, place, (below + step).minimum(last))]),
            high=torch.cat([nodes.high.scatter(1, place, below.clamp(min=0)), nodes.high]),
        )
        for group in nodes.groups:
            taken = nodes.low[:, group]
            nodes.high[:, group] = taken.where(taken.any(1, keepdim=True), nodes.high[:, group])
    return best, bound.minimum(best_size)
