"""Formulas in strings. They are parsed and interpreted here, and never run as Python."""

import ast
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feint.autodiff.rules import OPERATIONS, Operation
from feint.autodiff.variable import apply
from feint.errors import InputError

_CONSTANTS = {"pi": math.pi, "e": math.e}
_MODULES = ("np", "numpy", "math")
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
_ALIASES = {
    "ln": "log",
    "abs": "absolute",
    "max": "maximum",
    "min": "minimum",
    "pow": "power",
    "round": "rint",
    "sigmoid": "expit",
} | {"a" + name.removeprefix("arc"): name for name in OPERATIONS if name.startswith("arc")}

# In postfix order: push a number, push an input's value, or apply an operation.
Instruction = float | str | Operation


class Formula:
    """One or more formulas, callable with their inputs by name.

    >>> formula = Formula("x^2 + ln(y), -x")
    >>> formula.names, formula({"x": 3, "y": 1})
    (['x', 'y'], [9.0, -3.0])
    """

    def __init__(self, text: str | Sequence[str]) -> None:
        trees = [_parse(each) for each in ([text] if isinstance(text, str) else text)]
        self._scalar = isinstance(text, str) and not isinstance(trees[0], ast.Tuple | ast.List)
        self._program = _postfix(output for tree in trees for output in _outputs(tree))
        names = {each for each in self._program if isinstance(each, str)}
        self.names = sorted(names - set(_CONSTANTS), key=_natural_order)

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        known = {**_CONSTANTS, **inputs}
        stack: list[Any] = []
        for instruction in self._program:
            if isinstance(instruction, Operation):
                count = len(instruction.partials)
                stack[-count:] = [apply(instruction, *stack[-count:])]
            else:
                stack.append(known[instruction] if isinstance(instruction, str) else instruction)
        return stack[0] if self._scalar else stack


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """Sort x2 before x10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def _parse(text: str) -> ast.expr:
    # Python's ^ binds more loosely than +, so it must be replaced before parsing.
    source = " ".join(text.split()).replace("^", "**")
    try:
        return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"Cannot read the formula {_shorten(text)}: {getattr(error, 'msg', error)}. Write "
            "an expression such as 'ln(x) + 2*x*y^2', with * in every product."
        ) from None
    except (RecursionError, MemoryError):
        raise InputError(
            "The formula is too long or too deeply nested to parse. Write it as a Python "
            "function with a loop."
        ) from None


def _outputs(tree: ast.expr) -> list[ast.expr]:
    return tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]


def _postfix(trees: Iterable[ast.expr]) -> list[Instruction]:
    program = []
    pending = list(trees)
    while pending:
        instruction, operands = _read(pending.pop())
        program.append(instruction)
        pending += operands
    return program[::-1]


def _read(tree: ast.expr) -> tuple[Instruction, list[ast.expr]]:
    """Return what the root of a tree does, and its operands."""
    match tree:
        case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
            if number > 1e308:
                raise InputError("A number in the formula is too large. Keep it under 1e308.")
            return float(number), []
        case ast.Name(id=name):
            return name, []
        case ast.Attribute() if (constant := _plain_name(tree)) in _CONSTANTS:
            return _CONSTANTS[constant], []
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return OPERATIONS[_OPERATORS[type(op)]], [operand]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return OPERATIONS[_OPERATORS[type(op)]], [left, right]
        case ast.Call(func=func, args=arguments, keywords=[]) if name := _plain_name(func):
            return _function(name, len(arguments)), arguments
    raise InputError(
        f"A formula cannot hold this {type(tree).__name__} expression. Use only real numbers, "
        "names, + - * / ^ and calls such as sin(x), or pass a Python function."
    )


def _plain_name(tree: ast.expr) -> str:
    """Return 'sin' for `sin` or `np.sin`, and '' for anything that is not such a name."""
    match tree:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MODULES:
            return name
    return ""


def _function(name: str, count: int) -> Operation:
    operation = OPERATIONS.get(_ALIASES.get(name, name))
    if operation is None:
        calls = {each.name for each in OPERATIONS.values() if each.notation is None}
        raise InputError(
            f"The formula calls {_shorten(name)}, which is not a known function. Write * for a "
            f"product, or use one of: {', '.join(sorted(calls | set(_ALIASES)))}."
        )
    if count != len(operation.partials):
        example = f"{name}({', '.join('ab'[: len(operation.partials)])})"
        raise InputError(f"The formula gives {name} {count} argument(s). Call it as {example}.")
    return operation


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
