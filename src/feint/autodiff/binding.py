"""Matching the values in `at` to the inputs of a function or formula."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feint.autodiff.formula import Formula
from feint.errors import InputError

Function = Callable[..., Any] | str | Sequence[str]
Binding = tuple[Callable[[dict[str, Any]], Any], Mapping[str, Any]]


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
    at = at.tolist() if hasattr(at, "tolist") else at
    return list(at) if isinstance(at, list | tuple | range) else [at]
