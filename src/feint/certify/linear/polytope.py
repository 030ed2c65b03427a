"""The least move of one sample into a polytope: rates @ delta >= needs, within its lattice."""

import heapq
import math
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from feint.certify.linear.halfspace import BELOW_ROUNDING
from feint.certify.milp import WIDEST, Program
from feint.search.budget import Budget
from feint.threats.block import Lattice

Move = tuple[np.ndarray | None, float]  # a perturbation, and a bound below the least size

_NEWTON_STEPS = 60
_NODES = 2000
_SOLVER_TOLERANCE = 1e-5
# One program looks this many lengths far. If that is not enough, the next begins there.
_HORIZON = 1e3
_HORIZONS = 16


@dataclass(frozen=True)
class LatticeRow:
    """One row of a lattice."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    groups: list[slice]

    @classmethod
    def of(cls, lattice: Lattice, row: int) -> "LatticeRow":
        low, high, step = (part[row].numpy() for part in lattice[:3])
        return cls(low, high, step, lattice.groups)


class Limits(NamedTuple):
    """A factor on the count of nodes, and the budget that knows when time is up."""

    work: float
    budget: Budget


def nearest(
    p: float, rates: np.ndarray, needs: np.ndarray, box: LatticeRow, cutoff: float, limits: Limits
) -> Move:
    """The perturbation is `None` if none was found within `cutoff`."""
    if not (np.isfinite(rates).all() and (needs < math.inf).all()):
        return None, 0.0
    if (needs <= 0).all():
        return np.zeros(len(box.low)), 0.0
    movable = (rates * (box.high > box.low)).any(1)
    if (needs[~movable] > 0).any():
        return None, math.inf
    binding = movable & (needs > -math.inf)
    rates, needs, nodes = rates[binding], needs[binding], math.ceil(limits.work * _NODES)
    if p == 2:
        delta, bound = _branch(rates, needs, box, cutoff, nodes // 10 + 1, limits.budget)
        return delta, bound * BELOW_ROUNDING
    return _programs(p, rates, needs, box, cutoff, nodes, limits.budget)


def project(rates: np.ndarray, needs: np.ndarray, box: LatticeRow, cutoff: float) -> Move:
    """Under L2, without steps: Newton's method on the dual, every value of which is a bound.

    At multipliers u >= 0, the best point is clip(u @ rates).
    """
    from scipy import optimize  # It is slow to import, and few evaluations need it.

    lengths = np.linalg.norm(rates, axis=1).clip(1e-300)
    rates, needs = rates / lengths[:, None], needs / lengths
    unit = needs.max()
    if unit <= 0 and not box.low.clip(0).any() and not box.high.clip(None, 0).any():
        return np.zeros(rates.shape[1]), 0.0
    farthest = np.square(np.maximum(-box.low, box.high)).sum()

    def dual(prices: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        wanted = prices @ rates
        delta = wanted.clip(box.low, box.high)
        return delta @ delta + 2 * (prices @ needs - wanted @ delta), delta, wanted

    def proven() -> float:
        """The dual's value, less what rounding may have added to it."""
        terms = prices @ (np.abs(needs) + np.abs(rates) @ np.abs(delta))
        sure = value - 2**-50 * sum(rates.shape) * terms
        if sure > farthest * (1 + 1e-9):
            return math.inf
        return math.sqrt(sure) if sure > 0 else 0.0

    prices, damping = np.zeros(len(needs)), 1e-3
    value, delta, wanted = dual(prices)
    for turn in range(_NEWTON_STEPS):
        missing = needs - rates @ delta
        if missing.max() <= 1e-10 * abs(unit) and delta @ delta <= value * (1 + 1e-8):
            return delta, proven()
        if value > min(cutoff**2, farthest * (1 + 1e-9)):
            return None, proven()
        free = rates[:, (wanted == delta) & (box.high > box.low)] if turn else rates
        factor = np.linalg.cholesky(free @ free.T + damping * np.eye(len(needs)))
        goal = factor.T @ prices + np.linalg.solve(factor, missing)
        trial = optimize.nnls(factor.T, goal, maxiter=100 * len(needs))[0]
        if (tried := dual(trial))[0] >= value * (1 - 1e-14):
            prices, (value, delta, wanted), damping = trial, tried, max(damping / 30, 1e-12)
        else:
            damping *= 30
    near = (needs - rates @ delta).max() <= 1e-7 * abs(unit)
    return delta if near else None, proven()


def _branch(
    rates: np.ndarray, needs: np.ndarray, box: LatticeRow, cutoff: float, nodes: int, budget: Budget
) -> Move:
    """Under L2: best-first branching on the features that land between steps."""
    if not (box.step * (box.high > box.low)).any():
        return project(rates, needs, box, cutoff)
    for group in box.groups:
        shares = np.zeros(rates.shape[1])
        shares[group] = np.divide(-1, box.step[group], where=box.step[group] > 0, out=shares[group])
        if shares.any():
            rates, needs = np.vstack([rates, shares]), np.append(needs, -1)
    order, best, bound, step = count(), None, math.inf, np.where(box.step > 0, box.step, np.nan)
    heap = [(0.0, 0.0, next(order), box)]
    while heap and nodes and (cutoff >= heap[0][1] or best is None) and not budget.late:
        _, floor, _, node = heapq.heappop(heap)
        delta, floor = project(rates, needs, node, cutoff) if floor <= cutoff else (None, floor)
        nodes -= 1
        if delta is None:
            bound = min(bound, floor)
            continue
        steps = np.nan_to_num(delta / step)
        if (off := np.abs(steps - steps.round())).max() < 1e-6:
            bound = min(bound, floor)
            if floor <= cutoff:
                best, cutoff = np.where(box.step > 0, steps.round() * box.step, delta), floor
            continue
        # The coarsest steps go first, and the fine ones then make up for them.
        at = (box.step * (off >= 1e-6)).argmax()
        low, high = node.low.copy(), node.high.copy()
        low[at], high[at] = np.ceil(steps[at]) * step[at], np.floor(steps[at]) * step[at]
        for child in (replace(node, low=low), replace(node, high=high)):
            # Until there is an example, the search dives.
            priority = floor if best is not None else nodes - 1e9
            heapq.heappush(heap, (priority, floor, next(order), child))
    return best, min([bound, *(entry[1] for entry in heap)])


def _programs(
    p: float,
    rates: np.ndarray,
    needs: np.ndarray,
    box: LatticeRow,
    cutoff: float,
    nodes: int,
    budget: Budget,
) -> Move:
    """Under Linf, L1 and L0. Each variable is a feature's move in one direction."""
    room, rates = np.append(box.high, -box.low), np.hstack([rates, -rates])
    useful = np.flatnonzero((room > 0) & (rates > 0).any(0))
    if not len(useful):
        return None, math.inf
    groups = [(useful >= group.start) & (useful < group.stop) for group in box.groups]
    room, step = room[useful], np.tile(box.step, 2)[useful]
    problem = _Problem(p, rates[:, useful], needs, step, groups)
    # Moves past the cutoff are left out, so a proof says nothing about them.
    cutoff = cutoff * (1 + 1e-9) if p else math.inf
    room = np.minimum(room, cutoff)
    # The solver's tolerances are absolute, so lengths are in units of about the answer.
    speed = np.abs(problem.rates[:, room > step]).sum(1)
    length = (needs[speed > 0] / speed[speed > 0]).max(initial=0) or step.max() or 1.0
    sizes, proven = None, 0.0
    for _ in range(_HORIZONS):
        horizon = _HORIZON * length
        near = np.minimum(room, horizon) if p else np.where(np.isinf(room), horizon, room)
        found, bound = problem.solve(near, length, nodes, budget)
        sizes, is_complete = sizes if found is None else found, (near == room).all()
        proven = max(proven, bound if is_complete else min(bound, horizon) if p else 0)
        if is_complete or bound < (horizon if p else math.inf):
            break
        length = horizon
    if sizes is None:
        return None, min(proven, cutoff)
    delta = np.zeros(2 * len(box.low))
    delta[useful] = sizes
    return delta[: len(box.low)] - delta[len(box.low) :], min(proven, cutoff)


@dataclass(frozen=True)
class _Problem:
    """The least sizes >= 0 with rates @ sizes >= needs, in multiples of any `step`."""

    p: float
    rates: np.ndarray
    needs: np.ndarray
    step: np.ndarray
    groups: list[np.ndarray]

    def solve(self, room: np.ndarray, length: float, nodes: int, budget: Budget) -> Move:
        p, step, at = self.p, self.step, np.arange(len(room))
        # Steps too many to count are taken for a smooth move, which can only lower the bound.
        integer = (step > 0) & (room <= WIDEST * step)
        unit = np.where(integer, step, np.minimum(room, length) if p else room)
        most = np.where(integer, np.floor(room / unit + 1e-9), room / unit)
        program, factors = Program(budget), self.rates * unit * (most > 0)
        moves = program.variables(len(at), high=most, integer=integer)
        scale = np.abs(self.needs).clip(self.needs.max())
        scale = np.maximum(scale, 2 * np.abs(factors).max(1) / WIDEST)
        terms = (np.arange(len(scale))[:, None], moves, factors / scale[:, None])
        program.constrain(len(scale), terms, low=self.needs / scale)
        for group in self.groups:
            program.constrain(1, (0, moves[group], 1), high=1)
        lengths = unit * (most > 0) / length
        if p == 1:
            paid, prices = moves, lengths
        elif p:
            paid, prices = program.variables(1, high=2 * _HORIZON), np.ones(1)
            program.constrain(len(at), (at, moves, lengths), (at, paid, -1), high=0)
        else:
            paid, prices, length = program.variables(len(at), integer=True), np.ones(len(at)), 1.0
            program.constrain(len(at), (at, moves, 1), (at, paid, -most), high=0)
        values, bound, _ = program.solve(paid, prices, nodes)
        bound = max(0, bound * (1 - _SOLVER_TOLERANCE) - _SOLVER_TOLERANCE / 10) * length
        if values is None:
            return None, bound
        sizes = np.where(integer, values[moves].round(), values[moves]) * unit
        return sizes if p else sizes * values[paid].round(), bound
