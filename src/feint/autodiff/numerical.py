"""Finite differences, which need nothing but the function's values."""

import math
from typing import Literal, NamedTuple

import numpy as np

from feint.autodiff.problem import Problem
from feint.errors import InputError

Scheme = Literal["central", "forward"]

# Truncation and round-off balance near 1e-5 and 1e-8. Powers of two add to x more exactly.
_BALANCED_STEPS = {"central": 2.0**-17, "forward": 2.0**-26}


class Differences(NamedTuple):
    """The step for each input, and the outputs (in rows) at both ends of each step."""

    scheme: Scheme
    value: np.ndarray
    steps: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def jacobian(self) -> np.ndarray:
        """(f(x + h) - f(x - h)) / 2h, or (f(x + h) - f(x)) / h."""
        with np.errstate(over="ignore"):
            return (self.high - self.low) / (self.steps * (2 if self.scheme == "central" else 1))

    @property
    def passes(self) -> int:
        """How many values of the function the quotients use."""
        return 2 * len(self.steps) if self.scheme == "central" else len(self.steps) + 1


def differences(problem: Problem, scheme: Scheme, h: float | None) -> Differences:
    """Step each input in turn. Without `h`, steps grow with inputs that are larger than 1.

    >>> differences(Problem("x^2", at=3), "forward", h=0.5).jacobian
    array([[6.5]])
    """
    if scheme not in _BALANCED_STEPS:
        raise InputError(f"Unknown scheme {scheme!r}. Use 'central' or 'forward'.")
    if h is not None and not (isinstance(h, int | float | np.floating) and 0 < h < math.inf):
        raise InputError(f"h is {h!r}. Use a positive number, or leave it out.")
    value = problem.evaluate(problem.point)
    steps = [float(h or _BALANCED_STEPS[scheme] * _scale(x)) for x in problem.point]
    high = [_moved(problem, place, step, len(value)) for place, step in enumerate(steps)]
    low = [
        _moved(problem, place, -step, len(value)) if scheme == "central" else value
        for place, step in enumerate(steps)
    ]
    return Differences(scheme, value, np.array(steps), np.column_stack(low), np.column_stack(high))


def _scale(x: float) -> float:
    return 2.0 ** math.floor(math.log2(max(abs(x), 1)))


def _moved(problem: Problem, place: int, step: float, output_count: int) -> np.ndarray:
    point = list(problem.point)
    point[place] += step
    move = f"A step of {step:.3g} from {problem.inputs[place]} = {problem.point[place]:g}"
    if point[place] == problem.point[place]:
        raise InputError(f"{move} is lost in rounding. Use a larger h.")
    try:
        outputs = problem.evaluate(point)
    except InputError as error:
        raise InputError(
            f"{move} leaves the function's domain. Use a smaller h, or mode='auto'."
        ) from error
    if len(outputs) != output_count:
        raise InputError(f"{move} changes the number of outputs. Always return equally many.")
    return outputs
