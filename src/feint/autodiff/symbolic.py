"""Symbolic mode: the tape becomes SymPy expressions, and SymPy differentiates them."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from feint.autodiff.tape import Node, Tape
from feint.errors import InputError

_MAX_WORK = 100_000
# Exact arithmetic on larger numbers can run without end: SymPy would expand (9*x)^(9^9).
_MAX_EXACT = 10_000
_NAMED_CONSTANTS = {math.pi: sympy.pi, math.e: sympy.E}


def expressions(tape: Tape, names: Sequence[str]) -> Any:
    """Return the outputs as a column of expressions in symbols with the given names."""
    if _work(tape) > _MAX_WORK:
        raise _too_large()
    results = tape.replay([sympy.Symbol(name) for name in names], _constant, _step)
    return sympy.Matrix([results[place] for place in tape.outputs])


def differentiate(tape: Tape, names: Sequence[str]) -> tuple[Any, np.ndarray]:
    """Return the Jacobian as a matrix of formulas, and its value at the tape's point."""
    point = {sympy.Symbol(name): sympy.Float(tape.nodes[i].value) for i, name in enumerate(names)}
    try:
        formulas = expressions(tape, names).jacobian(list(point))
        values = [_evaluate(formula, point) for formula in formulas]
    except RecursionError:
        raise _too_large() from None
    return formulas, np.reshape(values, formulas.shape)


def count_operations(expression: Any) -> int:
    """Count the operations in an expression as it is written out, repeats included.

    >>> x = sympy.Symbol("x")
    >>> count_operations(sympy.sin(x) * (1 + sympy.sin(x)))
    4
    """
    return sum(
        max(len(part.args) - 1, 1) for part in sympy.preorder_traversal(expression) if part.args
    )


def _work(tape: Tape) -> float:
    """Estimate the size of the largest derivative, before SymPy spends any time on it."""

    def grow(_: Node, operands: list[tuple[float, float]]) -> tuple[float, float]:
        size = 1 + sum(size for size, _ in operands)
        return size, size + sum(derivative for _, derivative in operands)

    sizes = tape.replay([(1.0, 1.0)] * len(tape.inputs), lambda _: (1.0, 0.0), grow)
    return max(len(tape.nodes) * 10, *(derivative for _, derivative in sizes))


def _too_large() -> InputError:
    return InputError(
        "Written out as formulas, this function's derivatives would be too large. "
        "Use fewer steps, or mode='auto', whose cost grows only with the number of operations."
    )


def _constant(value: float) -> Any:
    """Return an exact number where a simple one rounds to `value`."""
    if value in _NAMED_CONSTANTS:
        return _NAMED_CONSTANTS[value]
    if abs(value) <= _MAX_EXACT and float(simple := Fraction(value).limit_denominator(12)) == value:
        return sympy.Rational(simple.numerator, simple.denominator)
    return sympy.Float(value)


def _step(node: Node, operands: list[Any]) -> Any:
    if node.operation.symbolic is None:
        return _linear_piece(node, operands)
    result = node.operation.symbolic(sympy, *operands)
    factor, rest = result.as_coeff_Mul()
    if factor.is_Rational and max(abs(factor.p), factor.q) > _MAX_EXACT:
        return factor.evalf(17) * rest
    return result


def _linear_piece(node: Node, operands: list[Any]) -> Any:
    """Treat abs, maximum and the like as an `if`: keep the piece that holds at the point."""
    slopes = [node.operation.slope(position, node.arguments) for position in range(len(operands))]
    terms = [_constant(slope) * each for slope, each in zip(slopes, operands, strict=True) if slope]
    return sympy.Add(*terms) if terms else _constant(node.value)


def _evaluate(formula: Any, point: dict[Any, Any]) -> float:
    try:
        value = float(formula.xreplace(point))
    except (TypeError, ZeroDivisionError):
        value = math.nan
    if math.isnan(value):
        raise InputError(
            "SymPy's formula for a derivative is indeterminate at this point, as 0/0 is. "
            "Choose another point, or use mode='auto'."
        )
    return value
