"""Searches for the training set D that minimises ||w_D - w*|| + tradeoff ||D - D0||."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import brentq

from feint.core.progress import Progress
from feint.poison.implicit import hinge_duals
from feint.poison.teaching.problem import Attempt, TeachingProblem

_REACHED = 1e-4
_HALVINGS = 8
_STIFFNESS = (0.0, 0.01, 0.1, 1.0, 10.0, 100.0)
_COOLING = 1e-7  # Below this share of its first price, change follows the solver's noise.


def search(
    problem: TeachingProblem, clean: Attempt, tradeoff: float, steps: int, bar: Progress
) -> list[Attempt]:
    """The attempts that lead from the clean set to the best one."""
    path = [clean]

    def follow(name: str, share: float, attempts: Iterator[Attempt]) -> None:
        bar.stage(name, share)
        for attempt in attempts:
            if attempt.distance < np.inf:
                path.append(attempt)
            bar.advance(1 / steps)

    if not clean.distance:
        return path
    # The problem is not convex, so the whole way is tried even where its first step does not pay.
    if problem.objective.loss == "hinge":
        follow("Closing the gap", 0.7, close_gap(problem, clean, steps))
    elif tradeoff:
        follow("Going all the way", 0.5, gauss_newton(problem, clean, 0.0, steps))
    del path[1 + int(np.argmin([at.objective(tradeoff) for at in path])) :]
    follow("Descending", 0.7, gauss_newton(problem, path[-1], tradeoff, steps))
    if not tradeoff:
        follow("Correcting", 1, correct(problem, path[-1], _REACHED * clean.distance, steps))
    return path


def gauss_newton(
    problem: TeachingProblem, at: Attempt, tradeoff: float, steps: int
) -> Iterator[Attempt]:
    """Descends through training, retraining at each step (Mei and Zhu, 2015).

    The paper takes gradient steps. These are Gauss-Newton steps on the same derivative J: each
    heads for the exact optimum of the linearised problem,

        D - D0 = -J' (J J' + mu I)^-1 (w_D - w* - J (D - D0)),

    and is halved until retraining confirms a gain. Least squares in y takes one.
    """
    share = 1.0
    for _ in range(steps):
        jacobian = problem.jacobian(at)
        moved_x = at.x - problem.x
        moved_y = (at.y - problem.y).reshape(len(at.y), -1) if jacobian.responses else 0.0
        miss = at.miss - jacobian.times(moved_x, moved_y)
        mix, price = _linear_optimum(jacobian.gram(), miss, tradeoff)
        change_x, change_y = jacobian.transposed(-mix)
        for _ in range(_HALVINGS):
            trial = _moved(problem, at, share * (change_x - moved_x), share * (change_y - moved_y))
            if (gain := at.objective(price) - trial.objective(price)) > 0:
                break
            share /= 2
        else:
            return
        yield (at := trial)
        if gain < 1e-4 * at.objective(price):
            return
        share = min(2 * share, 1.0)


def correct(problem: TeachingProblem, at: Attempt, enough: float, steps: int) -> Iterator[Attempt]:
    """Closes the distance that is left because the learner's solver stops early.

    Such a solver barely moves along the objective's flat directions, as if its ridge were
    stronger. So each step tries the derivatives of stronger ridges too, and keeps the best.
    """

    def trials(at: Attempt) -> Iterator[Attempt]:
        for stiffness in _STIFFNESS if problem.objective.loss == "logistic" else _STIFFNESS[:1]:
            jacobian = problem.jacobian(at, stiffness * problem.costs.mean())
            change_x, change_y = jacobian.transposed(
                -_linear_optimum(jacobian.gram(), at.miss, 0)[0]
            )
            for share in (1, 1 / 2, 1 / 4, 1 / 16):
                yield _moved(problem, at, share * change_x, share * change_y)

    for _ in range(steps):
        if at.distance <= enough:
            return
        best = min(trials(at), key=lambda trial: trial.distance)
        if best.distance > 0.99 * at.distance:
            return
        yield (at := best)


def _moved(problem: TeachingProblem, at: Attempt, change_x: Any, change_y: Any) -> Attempt:
    y = at.y + change_y.reshape(at.y.shape) if np.ndim(change_y) else at.y
    return problem.attempt(at.x + change_x, y)


def _linear_optimum(
    gram: np.ndarray, miss: np.ndarray, tradeoff: float
) -> tuple[np.ndarray, float]:
    """The v that minimises ||miss - gram v|| + tradeoff sqrt(v' gram v), and a price of change.

    The price is the trade-off. Without one, it is low enough that closing all the distance pays.
    """
    values, axes = np.linalg.eigh(gram)
    movable = values > 1e-15 * max(values[-1], 0)
    if not movable.any():
        return np.zeros_like(miss), tradeoff
    parts = axes.T @ miss
    stuck, values, parts = np.sum(parts[~movable] ** 2), values[movable], parts[movable]
    dampings = np.zeros(1)
    if tradeoff:
        dampings = np.concatenate(
            [[0, np.inf], np.geomspace(values[0] / 1e4, values[-1] * 1e4, 999)]
        )
    mixes = parts / (values + dampings[:, None])
    distances = np.sqrt(stuck + np.sum((parts - values * mixes) ** 2, 1))
    changes = np.sqrt(mixes**2 @ values)
    best = np.argmin(distances + tradeoff * changes)
    price = tradeoff or 0.5 * changes[best] / (np.linalg.norm(mixes[best]) or 1.0)
    return axes[:, movable] @ mixes[best], price


def close_gap(problem: TeachingProblem, at: Attempt, steps: int) -> Iterator[Attempt]:
    """Leads a hinge-loss SVM to the target, where its derivative holds only up to the next kink.

    w* is trained on D exactly when some duals a close the duality gap,

        1/2 ||w* - sum a_i x_i||^2 + sum C_i max(0, 1 - m_i) - |a_i| (1 - m_i),

    where m_i is row i's margin under w*. The gap is convex in a, where retraining minimises it,
    and in D. This alternates between them, at an ever lower price of change.
    """
    signs = np.where(problem.y == at.model.classes_[1], 1.0, -1.0)
    weights, enough = problem.target[0, :-1], _REACHED * at.distance
    duals = hinge_duals(problem.objective, at.model, at.x, signs, problem.costs)
    # At this price, no row's margin moves by much more than 1/30.
    price = 30 * (weights @ weights) * np.abs(duals).max()
    for _ in range(steps if price else 0):
        yield (at := problem.attempt(_narrowest_gap(problem, signs, duals, price), problem.y))
        if not enough < at.distance < np.inf:
            return
        duals = hinge_duals(problem.objective, at.model, at.x, signs, problem.costs)
        price *= _COOLING ** (1 / steps)


def _narrowest_gap(
    problem: TeachingProblem, signs: np.ndarray, duals: np.ndarray, price: float
) -> np.ndarray:
    """The x that minimises the gap plus price/2 ||x - x0||^2, for given duals.

    Across w*, rows move in proportion to their duals. Along it, each moves towards the margin as
    far as its pull allows, and the pulls share one unknown.
    """
    weights, intercept = problem.target[0, :-1], problem.target[0, -1]
    length, sizes, scores = weights @ weights, np.abs(duals), problem.x @ weights
    missing = weights - duals @ problem.x
    along, spans = missing @ weights, length * problem.costs / price

    def margin_moves(intercept: float) -> tuple[np.ndarray, float]:
        shortfalls = 1 - signs * (scores + intercept)

        def moves(left: float) -> np.ndarray:
            least = (left - length) * sizes / price
            return shortfalls.clip(least, least + spans)

        left = _root(lambda left: left + sizes @ moves(left) - along, length)
        return moves(left), left

    def intercept_slope(intercept: float) -> float:
        moves, left = margin_moves(intercept)
        own = problem.objective.intercept_ridge * intercept - duals.sum()
        return own - signs @ (price * moves - left * sizes) / length

    if np.isnan(intercept):
        fixed = np.isinf(problem.objective.intercept_ridge)
        intercept = 0.0 if fixed else _root(intercept_slope, 1 + np.abs(scores).max())
    across = (missing - along / length * weights) / (duals @ duals + price)
    moves = margin_moves(intercept)[0]
    return problem.x + np.outer(signs * moves, weights / length) + np.outer(duals, across)


def _root(rising: Callable[[float], float], reach: float) -> float:
    for _ in range(60):
        if rising(-reach) <= 0 <= rising(reach):
            return brentq(rising, -reach, reach, xtol=1e-12 * reach, disp=False)
        reach *= 4
    return 0.0
