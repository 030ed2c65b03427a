"""A user's function and point, seen as a map from n numbers to m numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feint.autodiff.binding import Function, bind
from feint.autodiff.tape import Node, Tape
from feint.autodiff.variable import REAL_TYPES, Variable, array
from feint.errors import InputError


class Problem:
    """A function with its arguments laid out as one flat point.

    >>> problem = Problem(lambda w, b: w.sum() + b, at=([1, 2], 3))
    >>> problem.inputs, problem.point
    (['w[0]', 'w[1]', 'b'], [1.0, 2.0, 3.0])
    """

    def __init__(self, function: Function, at: Any) -> None:
        self._call, arguments = bind(function, at)
        arrays = {name: _numbers(name, value) for name, value in arguments.items()}
        self._shapes = {name: values.shape for name, values in arrays.items()}
        self.point = [float(value) for values in arrays.values() for value in values.flat]
        self.inputs = [
            f"{name}{list(index)}" if index else name
            for name, shape in self._shapes.items()
            for index in np.ndindex(shape)
        ]
        if not self.point:
            raise InputError("`at` is empty. Give a value for at least one input.")
        # Whether the function returns a bare number; known after the first run.
        self.scalar = False

    def record(self) -> Tape:
        """Run the function once on variables, and return what it did."""
        tape = Tape(self.point)
        try:
            outputs = self._run([Variable(tape, place) for place in tape.inputs])
        except TypeError as error:
            raise InputError(
                f"The function failed on variables: {error}. Use Python's operators and "
                "NumPy's elementary functions, build arrays that mix variables and constants "
                "with autodiff.array, or pass mode='numerical'."
            ) from error
        except ArithmeticError as error:
            raise _failure(error) from error
        tape.outputs = [
            each.place_on(tape) if isinstance(each, Variable) else tape.append(Node.given(each))
            for each in outputs
        ]
        return tape

    def evaluate(self, point: Sequence[float]) -> np.ndarray:
        """Run the function on plain floats."""
        try:
            with np.errstate(all="ignore"):
                return np.array(self._run(point))
        except InputError:
            raise
        except (ArithmeticError, ValueError) as error:
            raise _failure(error) from error

    def _run(self, point: Sequence[Any]) -> list[Any]:
        remaining = iter(point)
        arguments = {}
        for name, shape in self._shapes.items():
            items = [next(remaining) for _ in range(math.prod(shape))]
            arguments[name] = array(items).reshape(shape) if shape else items[0]
        returned = self._call(arguments)
        self.scalar = not isinstance(returned, list | tuple) and np.ndim(returned) == 0
        outputs = _flatten(returned)
        if not outputs:
            raise InputError("The function returned no outputs. Return at least one number.")
        return outputs


def _failure(error: Exception) -> InputError:
    return InputError(f"The function failed: {error}. Choose a point inside its domain.")


def _flatten(returned: Any) -> list[Any]:
    if isinstance(returned, Variable):
        return [returned]
    if isinstance(returned, REAL_TYPES) and _is_finite(returned):
        return [float(returned)]
    if isinstance(returned, (*REAL_TYPES, complex)):
        raise InputError(
            f"The function returned {returned}: the point is outside its domain. "
            "Choose a point where it is real and finite."
        )
    if isinstance(returned, list | tuple):
        return [output for part in returned for output in _flatten(part)]
    if hasattr(returned, "tolist"):
        return _flatten(returned.tolist())
    raise InputError(
        f"The function returned a {type(returned).__name__}. "
        "Return a number, or a tuple, list or array of numbers."
    )


def _numbers(name: str, value: Any) -> np.ndarray:
    items = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    for item in items.flat:
        if not (isinstance(item, REAL_TYPES) and _is_finite(item)):
            raise InputError(f"`at` gives {item!r} for {name}. Use finite real numbers.")
    return items.astype(float)


def _is_finite(number: Any) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:  # An integer beyond the range of floats.
        return False
