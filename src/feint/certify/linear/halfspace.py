"""The least move that raises a linear function by a given amount, within a lattice.

Features are worked on as magnitudes: each moves in the direction that helps, by up to its room.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from feint.certify.base import FARTHEST
from feint.search.judge import best_per_row
from feint.threats.balls import Ball
from feint.threats.block import Lattice

# The judge measures a number of steps by other arithmetic than a solver does.
BELOW_ROUNDING = 1 - 1e-12
_BISECTIONS = 47
_SMALLEST = 1e-300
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
        move = self.on_steps(
            self.high.clamp(max=radius), lambda count: (count * (1 + 2**-50) + 1e-9).floor()
        )
        return self.one_per_group(move, self.forced + self.rate * move)

    @property
    def forced(self) -> Tensor:
        """A worth that puts an option first where a branch has taken it."""
        return 1e300 * self.low.sign()

    def at_price(self, p: float, price: Tensor) -> Tensor:
        """Lagrangian relaxation: at a price for gain, each feature picks its own best move."""
        reward = self.rate * price
        if p == 1:
            move = self.high.where(reward > 1, self.low)
        else:
            move = self.on_steps(reward / 2, torch.round).clamp_(self.low, self.high)
        if not self.groups:
            return move
        return self.one_per_group(move, self.forced + move * (reward - move ** (p - 1)))

    def dual(self, p: float, price: Tensor, move: Tensor) -> Tensor:
        """A bound on size ** p, from any price and its move."""
        value = (move**p).sum(1, keepdim=True) + price * (self.need - self.gain(move))
        return value[:, 0].nan_to_num(0, 0, 0).clamp(min=0)


def allowing_for(drift: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """A rate that gains at least rate . delta + drift . |delta|, with `either_way` where flagged.

    Where rounding outweighs the rate, a move in either direction may help.
    """
    return rate + drift.copysign(rate), drift > rate.abs()


def either_way(lattice: Lattice, flagged: Tensor) -> Lattice:
    room = lattice.high.maximum(-lattice.low)
    low, high = lattice.low.where(~flagged, -room), lattice.high.where(~flagged, room)
    return lattice._replace(low=low, high=high)


def least_move(
    ball: Ball, rate: Tensor, need: Tensor, lattice: Lattice, cutoff: Tensor, work: float
) -> tuple[Tensor, Tensor]:
    """A perturbation with rate . delta >= need for each row, and a bound below the least size.

    The bound is infinite where there is none. Rows need not be solved beyond their `cutoff`.
    """
    finite = rate.isfinite().all(1) & need.isfinite()
    rate, need = rate.where(finite[:, None], 0.0), need.where(finite, 0.0)[:, None].clamp(min=0)
    size = rate.abs()
    room = torch.where(rate > 0, lattice.high, -lattice.low).where(size > 0, 0.0)
    # Without bounds, any feature can do it alone. The steepest should be the one that does.
    alone = need / size * (1.5 + 1e-3 * size / size.amax(1, keepdim=True))
    alone = ((alone / lattice.step).ceil() * lattice.step).where(lattice.step > 0, alone)
    room = room.where(room < FARTHEST, room.minimum(alone))
    cut_short, room = (room > FARTHEST).any(1), room.clamp(max=FARTHEST)
    problems = _Problems(size, need, torch.zeros_like(room), room, lattice.step, lattice.groups)
    most = problems.farthest(math.inf)
    rows = (~(problems.gain(most) < need))[:, 0].nonzero()[:, 0]
    move, bound = torch.zeros_like(room), torch.full_like(cutoff, math.inf)
    if not ball.p:
        move[rows], bound[rows] = _fewest(problems[rows], most[rows])
        rows = rows[:0]
    elif not (lattice.step * room).any() and len(rows):
        move[rows], bound[rows], confirmed = _closed_form(ball, problems[rows])
        rows = rows[~confirmed]
    if len(rows) and ball.p == math.inf:
        move[rows], bound[rows] = _least_radius(problems[rows])
    elif len(rows):
        move[rows], bound[rows] = _branch(ball, problems[rows], cutoff[rows], work)
    if ball.p:
        bound *= BELOW_ROUNDING
    bound = bound.where(~cut_short, bound.clamp(max=FARTHEST if ball.p else 1))
    return move.copysign(rate), bound.where(need[:, 0] > 0, 0.0)


def _fewest(problems: _Problems, most: Tensor) -> tuple[Tensor, Tensor]:
    """Under L0: the features that gain most, until they gain enough."""
    gains, order = (problems.rate * most).sort(dim=1, descending=True, stable=True)
    taken = functional.pad(gains.cumsum(1)[:, :-1], (1, 0)) < problems.need
    return most * torch.empty_like(taken).scatter_(1, order, taken), taken.sum(1).double()


def _closed_form(ball: Ball, problems: _Problems) -> tuple[Tensor, Tensor, Tensor]:
    """Without steps. Also says whether a check of its own has confirmed each bound."""
    rate, need = problems.rate, problems.need
    move = ball.cheapest(-rate, need, problems.low, problems.high)
    size = ball.size(move)
    if ball.p == math.inf:
        bound = size * (1 - 1e-11)
        is_tight = (problems.gain(problems.farthest(bound[:, None])) < need)[:, 0]
    else:
        prices = (ball.p * move ** (ball.p - 1) / rate).where(move > 0, 0.0)
        price = prices.amax(1, keepdim=True)
        bound = problems.dual(ball.p, price, problems.at_price(ball.p, price)) ** (1 / ball.p)
        is_tight = bound >= size * (1 - 1e-7)
    is_enough = (problems.gain(move) >= need * (1 - 1e-10))[:, 0]
    return move, bound, (is_tight & is_enough) | (need[:, 0] == 0)


def _least_radius(problems: _Problems) -> tuple[Tensor, Tensor]:
    """Under Linf, where some radius gains enough."""
    below, above = _bisect(problems, problems.farthest, 2 * problems.high.amax(1, keepdim=True))
    too_little = problems.gain(problems.farthest(below)) < problems.need
    return problems.farthest(above), below.where(too_little, 0.0)[:, 0]


def _bisect(
    problems: _Problems, move_at: Callable[[Tensor], Tensor], above: Tensor
) -> tuple[Tensor, Tensor]:
    """Two close settings between which the gain becomes enough, if it does below `above`."""
    below = torch.full_like(above, _SMALLEST)
    for _ in range(_BISECTIONS):
        middle = below.sqrt() * above.sqrt()
        enough = problems.gain(move_at(middle)) >= problems.need
        below, above = below.where(enough, middle), middle.where(enough, above)
    return below, above


def _relax(p: float, problems: _Problems) -> tuple[Tensor, Tensor, Tensor]:
    """The moves at the prices just short of the need and just past it, and a bound on size ** p."""
    high, move_at = problems.high, partial(problems.at_price, p)
    dearest = ((2 * high + 2) / problems.rate).where(high > 0, 0.0).amax(1, keepdim=True)
    cheap, dear = _bisect(problems, move_at, (dearest * 2.0**40).clamp(1e-100, 1e100))
    short, past = move_at(cheap), move_at(dear)
    return short, past, problems.dual(p, cheap, short).maximum(problems.dual(p, dear, past))


def _branch(ball: Ball, roots: _Problems, cutoff: Tensor, work: float) -> tuple[Tensor, Tensor]:
    """Branch and bound under L1 and L2, on all rows at once."""
    p, count = ball.p, len(cutoff)
    best, best_size = torch.zeros_like(roots.rate), torch.full_like(cutoff, math.inf)
    bound, spent = best_size.clone(), torch.zeros_like(cutoff)
    allowance = work * _BRANCHING_VALUES * max(1, 100 / count) / roots.rate.shape[1]
    rows, nodes = torch.arange(count), roots
    while len(rows):
        short, past, floor = _relax(p, nodes)
        enough = nodes.need * (1 - 1e-12)
        hopeless = (nodes.gain(nodes.farthest(math.inf)) < enough)[:, 0]
        feasible = (nodes.gain(past) >= enough)[:, 0]
        floor = (floor ** (1 / p)).where(~hopeless, math.inf)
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
        going &= feasible & (spent[rows] < allowance)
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
