"""A user's function and point, seen as a map from n numbers to m numbers."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feint.autodiff.formula import Formula
from feint.autodiff.tape import Node, Tape
from feint.autodiff.variable import REAL_TYPES, Variable, array
from feint.errors import InputError

Function = Callable[..., Any] | str | Sequence[str]
Binding = tuple[Callable[[dict[str, Any]], Any], Mapping[str, Any]]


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
    items = np.array(_listed(value), dtype=object)
    for item in items.flat:
        if not (isinstance(item, REAL_TYPES) and _is_finite(item)):
            raise InputError(f"`at` gives {item!r} for {name}. Use finite real numbers.")
    return items.astype(float)


def _is_finite(number: Any) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:  # An integer beyond the range of floats.
        return False


def bind(function: Function, at: Any) -> Binding:
    """Name the values in `at`, and say how to call the function with such named values."""
    if hasattr(at, "keys"):
        at = dict(at)  # A pandas Series names its values too.
        if not all(isinstance(name, str) and name for name in at):
            raise InputError(f"`at` has the keys {list(at)}. Use the inputs' names, or a list.")
    if callable(function):
        return _bind_callable(function, at)
    if isinstance(function, Sequence) and all(isinstance(each, str) for each in function):
        return _bind_formula(Formula(function), at)
    raise InputError(
        f"Cannot differentiate a {type(function).__name__}. "
        "Pass a function, a formula in a string, or a list of formulas."
    )


def _bind_formula(formula: Formula, at: Any) -> Binding:
    if not isinstance(at, dict):
        values = _spread(at)
        names = formula.names or ["x"]
        if len(values) != len(names):
            raise InputError(
                f"The formula's inputs are {', '.join(names)}, but `at` has {len(values)} "
                "value(s). Give one for each, in that order or in a dict."
            )
        at = dict(zip(names, values, strict=True))
    if missing := [name for name in formula.names if name not in at]:
        raise InputError(f"`at` has no value for {', '.join(missing)}. Give one for each input.")
    if arrays := [name for name, value in at.items() if np.array(value, dtype=object).ndim]:
        raise InputError(f"`at` gives an array for {arrays[0]}. A formula takes single numbers.")
    return formula, at


def _bind_callable(function: Callable[..., Any], at: Any) -> Binding:
    signature = _signature(function)
    if isinstance(at, dict):
        _require_fit(signature, **at)
        return lambda arguments: function(**arguments), at

    parameters = signature.parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [p for p in positional if p.default is p.empty]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    fits_as_arguments = isinstance(at, tuple) and len(at) <= len(positional)
    values = [at] if len(required) == 1 and not (variadic or fits_as_arguments) else _spread(at)
    _require_fit(signature, *values)
    names = [p.name for p in positional[: len(values)]]
    for number in range(len(names) + 1, len(values) + 1):
        names.append(f"x{number}" if f"x{number}" not in names else f"argument{number}")
    named = dict(zip(names, values, strict=True))
    return lambda arguments: function(*arguments.values()), named


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, np.ufunc):
        return inspect.signature((lambda x: x) if function.nin == 1 else (lambda x1, x2: x1))
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-in functions publish none.
        return inspect.signature(lambda *args, **kwargs: None)


def _require_fit(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"`at` does not fit the function's parameters ({', '.join(signature.parameters)}): "
            f"{error}. Give one value for each."
        ) from None


def _spread(at: Any) -> list[Any]:
    at = _listed(at)
    return list(at) if isinstance(at, list | tuple | range) else [at]


def _listed(value: Any) -> Any:
    """Arrays and tensors as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
