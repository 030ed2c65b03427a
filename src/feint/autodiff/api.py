"""The `trace` call, which joins the modes."""

from typing import Any, Literal, get_args

import numpy as np

from feint.autodiff import modes, numerical
from feint.autodiff.problem import Function, Problem
from feint.autodiff.result import Trace
from feint.errors import InputError

Mode = Literal["auto", "forward", "reverse", "numerical", "symbolic"]


def trace(
    function: Function,
    at: Any,
    mode: Mode = "auto",
    *,
    scheme: numerical.Scheme | None = None,
    h: float | None = None,
) -> Trace:
    """Differentiate a function from R^n to R^m at a point, and keep the working.

    Args:
        function: A function written with Python's operators and NumPy's elementary functions,
            or a formula such as "ln(x) + x*y", or a list of formulas.
        at: A number, a tuple with one number or array for each argument, a dict by name, or a
            vector for a function of one argument. Without names, a formula takes its inputs
            in alphabetical order.
        mode: "forward" takes a pass for each input and "reverse" one for each output. "auto"
            picks the one with fewer passes, and forward on a tie. "numerical" takes finite
            differences, so it serves any function. "symbolic" also returns formulas.
        scheme: For numerical mode: "central" (the default) or "forward" differences.
        h: For numerical mode: the step. The default balances truncation and round-off.

    Raises:
        InputError: If the point is outside the function's domain, a derivative does not exist
            there, or the function does something that cannot be traced.

    >>> result = trace(lambda a, b: np.log(a) + a * b - np.sin(b), at=(2, 5))
    >>> result.mode, result.passes, round(result.value, 3), result.jacobian.round(3)
    ('reverse', 1, 11.652, array([[5.5  , 1.716]]))
    >>> trace("x^2 * y", at={"x": 3, "y": 1}, mode="symbolic").formulas
    Matrix([[2*x*y, x**2]])
    """
    if mode not in get_args(Mode):
        raise InputError(f"Unknown mode {mode!r}. Use one of: {', '.join(get_args(Mode))}.")
    if mode != "numerical" and (scheme is not None or h is not None):
        raise InputError("`scheme` and `h` apply to finite differences. Add mode='numerical'.")
    problem = Problem(function, at)
    if mode == "numerical":
        result = _by_differences(problem, scheme or "central", h)
    else:
        result = _by_tape(problem, mode)
    if not np.isfinite(result.jacobian).all():
        raise InputError(
            "A derivative is too large for a 64-bit float, although the function's value is not. "
            "Rescale the function or choose another point."
        )
    return result


def _by_differences(problem: Problem, scheme: numerical.Scheme, h: float | None) -> Trace:
    found = numerical.differences(problem, scheme, h)
    value = found.value.item() if problem.scalar else found.value
    inputs = tuple(problem.inputs)
    return Trace(value, found.jacobian, "numerical", found.passes, inputs, _differences=found)


def _by_tape(problem: Problem, mode: Mode) -> Trace:
    tape = problem.record()
    tape.require_derivatives()
    if mode == "auto":
        mode = "forward" if len(tape.inputs) <= len(tape.outputs) else "reverse"

    formulas = None
    if mode == "forward":
        jacobian, passes = modes.forward_jacobian(tape), len(tape.inputs)
    elif mode == "reverse":
        jacobian, passes = modes.reverse_jacobian(tape), len(tape.outputs)
    else:
        from feint.autodiff import symbolic

        formulas, jacobian = symbolic.differentiate(tape, problem.inputs)
        passes = jacobian.size
    values = np.array([tape.nodes[place].value for place in tape.outputs])
    value = values.item() if problem.scalar else values
    return Trace(value, jacobian, mode, passes, tuple(problem.inputs), formulas, _tape=tape)
