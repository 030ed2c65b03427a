"""The least move of one sample into a polytope: rates @ delta >= needs, within its lattice."""

import heapq
import math
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from scipy import optimize

from feint.attacks.exact.programs import Program
from feint.threats.block import Lattice

Move = tuple[np.ndarray | None, float]  # a perturbation, and a bound below the least size

_NEWTON_STEPS = 60
_NODES = 2000
_SOLVER_TOLERANCE = 1e-5
# HiGHS cannot be trusted with a wider range of factors.
_WIDEST = 1e6


@dataclass(frozen=True)
class Box:
    """One row of a lattice."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    groups: list[slice]

    @classmethod
    def of(cls, lattice: Lattice, row: int) -> "Box":
        low, high, step = (part[row].numpy() for part in lattice[:3])
        return cls(low, high, step, lattice.groups)


def nearest(
    p: float, rates: np.ndarray, needs: np.ndarray, box: Box, cutoff: float, work: float
) -> Move:
    """The perturbation is `None` if none was found within `cutoff`."""
    nodes = math.ceil(work * _NODES)
    if p == 2:
        return _branch(rates, needs, box, cutoff, nodes // 10 + 1)
    return _program(p, rates, needs, box, cutoff, nodes)


def project(rates: np.ndarray, needs: np.ndarray, box: Box, cutoff: float) -> Move:
    """Under L2, without steps: Newton's method on the dual, every value of which is a bound.

    At multipliers u >= 0, the best point is clip(u @ rates).
    """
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

    prices, damping = np.zeros(len(needs)), 1e-3
    value, delta, wanted = dual(prices)
    for turn in range(_NEWTON_STEPS):
        missing = needs - rates @ delta
        if missing.max() <= 1e-10 * abs(unit) and delta @ delta <= value * (1 + 1e-8):
            return delta, math.sqrt(value)
        if value > min(cutoff**2, farthest * (1 + 1e-9)):
            return None, math.sqrt(value) if value <= farthest else math.inf
        free = rates[:, (wanted == delta) & (box.high > box.low)] if turn else rates
        factor = np.linalg.cholesky(free @ free.T + damping * np.eye(len(needs)))
        goal = factor.T @ prices + np.linalg.solve(factor, missing)
        trial = optimize.nnls(factor.T, goal, maxiter=100 * len(needs))[0]
        if (tried := dual(trial))[0] >= value * (1 - 1e-14):
            prices, (value, delta, wanted), damping = trial, tried, max(damping / 30, 1e-12)
        else:
            damping *= 30
    near = (needs - rates @ delta).max() <= 1e-7 * abs(unit)
    return delta if near else None, math.sqrt(max(value, 0))


def _branch(rates: np.ndarray, needs: np.ndarray, box: Box, cutoff: float, nodes: int) -> Move:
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
    while heap and nodes and (cutoff >= heap[0][1] or best is None):
        _, floor, _, node = heapq.heappop(heap)
        delta, floor = project(rates, needs, node, cutoff) if floor <= cutoff else (None, floor)
        nodes -= 1
        steps = None if delta is None else np.nan_to_num(delta / step)
        if delta is None or steps is None or (off := np.abs(steps - steps.round())).max() < 1e-6:
            bound = min(bound, floor)
            if delta is not None and floor <= cutoff:
                best, cutoff = (
                    np.where(box.step > 0, np.nan_to_num(delta / step).round() * box.step, delta),
                    floor,
                )
            continue
        # The coarsest steps go first, and the fine ones then make up for them.
        at = (box.step * (off >= 1e-6)).argmax()
        low, high = node.low.copy(), node.high.copy()
        low[at], high[at] = np.ceil(steps[at]) * step[at], np.floor(steps[at]) * step[at]
        for child in (replace(node, low=low), replace(node, high=high)):
            # Until there is an example, the search dives.
            heapq.heappush(
                heap, (floor if best is not None else nodes - 1e9, floor, next(order), child)
            )
    return best, min([bound, *(entry[1] for entry in heap)])


def _program(
    p: float, rates: np.ndarray, needs: np.ndarray, box: Box, cutoff: float, nodes: int
) -> Move:
    """Under Linf, L1 and L0. Each variable is a feature's move in one direction."""
    room, rates = np.append(box.high, -box.low), np.hstack([rates, -rates])
    useful = np.flatnonzero((room > 0) & (rates > 0).any(0))
    if needs.max() <= 0 or not len(useful):
        return (np.zeros(len(box.low)), 0.0) if needs.max() <= 0 else (None, math.inf)
    room, rates, step = room[useful], rates[:, useful], np.tile(box.step, 2)[useful]
    # The solver's tolerances are absolute, so lengths are in units of about the answer.
    reach = np.where(step > 0, 0, np.abs(rates)).sum(1)
    length = (needs[reach > 0] / reach[reach > 0]).max(initial=0)
    length = length or step.max() or 1.0
    trusted = bool(p or np.isfinite(room).all())
    room = (
        np.minimum(room, cutoff * (1 + 1e-9))
        if p
        else np.where(np.isinf(room), _WIDEST * length, room)
    )
    unit = np.where(step > 0, step, length if p else room)
    program, at = Program(), np.arange(len(useful))
    most = np.where(step > 0, np.floor(room / unit + 1e-9), room / unit)
    moves = program.variables(len(at), high=most, whole=step > 0)
    scale = np.abs(needs).clip(needs.max())[:, None]
    rows = np.arange(len(needs))[:, None]
    program.constrain(len(needs), (rows, moves, rates * unit / scale), low=needs / scale[:, 0])
    for group in box.groups:
        program.constrain(1, (0, moves[(useful >= group.start) & (useful < group.stop)], 1), high=1)
    if p == 1:
        paid, prices = moves, unit / length
    elif p:
        paid, prices = program.variables(1, high=math.inf), np.ones(1)
        program.constrain(len(at), (at, moves, unit / length), (at, paid, -1), high=0)
    else:
        paid, prices, length = program.variables(len(at), whole=True), np.ones(len(at)), 1.0
        program.constrain(len(at), (at, moves, 1), (at, paid, -most), high=0)
    values, bound, _ = program.solve(paid, prices, nodes)
    bound = max(0, bound * (1 - _SOLVER_TOLERANCE) - _SOLVER_TOLERANCE / 10) * length * trusted
    # Moves past the cutoff were left out, so the proof says nothing about them.
    bound = min(bound, cutoff * (1 + 1e-9)) if p else bound
    if values is None:
        return None, bound
    sizes = np.where(step > 0, values[moves].round(), values[moves]) * unit
    delta = np.zeros(2 * len(box.low))
    delta[useful] = sizes if p else sizes * values[paid].round()
    return delta[: len(box.low)] - delta[len(box.low) :], bound
