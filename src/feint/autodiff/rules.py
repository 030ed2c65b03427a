"""The elementary operations, each with its derivative rule."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from feint.errors import InputError


@dataclass(frozen=True)
class Operation:
    """One elementary step of a computation.

    Attributes:
        name: The name of the NumPy or SciPy function that does the same.
        function: Computes the value from floats.
        partials: For each argument, the partial derivative as a function of all arguments.
        symbolic: Builds the SymPy expression, given the `sympy` module and the arguments.
            None for an operation that consists of linear pieces.
        notation: A format string, for operations that are not written as calls.

    >>> multiply = OPERATIONS["multiply"]
    >>> multiply.value((2.0, 5.0)), multiply.slope(0, (2.0, 5.0))
    (10.0, 5.0)
    """

    name: str
    function: Callable[..., float]
    partials: tuple[Callable[..., float], ...]
    symbolic: Callable[..., Any] | None
    notation: str | None = None

    def value(self, arguments: Sequence[float]) -> float:
        """Return the result, which is always a finite real number."""
        try:
            result = float(self.function(*arguments))
        except (ValueError, ZeroDivisionError):
            result = math.nan
        except OverflowError:
            result = math.inf
        if math.isnan(result):
            raise InputError(
                f"{self.write(arguments)} is not a real number: the point is outside the "
                "function's domain. Choose another point, or guard this step with `if`."
            )
        if math.isinf(result):
            raise InputError(
                f"{self.write(arguments)} is too large for a 64-bit float. "
                "Rescale the function or choose another point."
            )
        return result

    def slope(self, position: int, arguments: Sequence[float]) -> float:
        """Return the partial derivative in one argument, or NaN where there is none."""
        try:
            return self.partials[position](*arguments)
        except (ValueError, ArithmeticError):
            return math.nan

    def write(self, arguments: Sequence[float | str]) -> str:
        """Spell out the operation on numbers or names.

        >>> OPERATIONS["power"].write([-2.0, "v1"]), OPERATIONS["log"].write([-2.0])
        ('(-2)^v1', 'log(-2)')
        """
        words = [each if isinstance(each, str) else f"{each:.10g}" for each in arguments]
        if self.notation is None:
            return f"{self.name}({', '.join(words)})"
        return self.notation.format(*(f"({word})" if word[0] == "-" else word for word in words))

    def __reduce__(self) -> tuple[Callable[[str], "Operation"], tuple[str]]:
        # Lambdas cannot be pickled, so an operation travels by name.
        return _named, (self.name,)


def _named(name: str) -> Operation:
    return OPERATIONS[name]


def _power_by_base(base: float, exponent: float) -> float:
    # x^0 is constant, but the general rule would divide by zero at x = 0.
    return exponent * math.pow(base, exponent - 1) if exponent else 0.0


def _power_by_exponent(base: float, exponent: float) -> float:
    # 0^y is constant for y > 0, but the general rule would take log 0.
    return 0.0 if base == 0 and exponent > 0 else math.pow(base, exponent) * math.log(base)


def _sign(x: float) -> float:
    return float((x > 0) - (x < 0))


def _wins(a: float, b: float) -> float:
    """Return 1 if `a` is larger and 0 if `b` is. A tie is shared, as in PyTorch."""
    return 0.5 if a == b else float(a > b)


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def _logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


def _flat(*_: float) -> float:
    return 0.0


def _infix(
    name: str, function: Callable[..., Any], notation: str, *partials: Callable[..., float]
) -> Operation:
    """Describe an operator, which serves floats and SymPy expressions alike."""
    return Operation(name, function, partials, lambda _, *args: function(*args), notation)


def _shared(name: str, math_name: str, *partials: Callable[..., float]) -> Operation:
    """Describe a function that `math` and SymPy both have under `math_name`."""
    function = getattr(math, math_name)
    return Operation(name, function, partials, lambda s, *args: getattr(s, math_name)(*args))


_TABLE = [
    _infix("add", operator.add, "{} + {}", lambda a, b: 1.0, lambda a, b: 1.0),
    _infix("subtract", operator.sub, "{} - {}", lambda a, b: 1.0, lambda a, b: -1.0),
    _infix("multiply", operator.mul, "{} * {}", lambda a, b: b, lambda a, b: a),
    _infix("divide", operator.truediv, "{} / {}", lambda a, b: 1 / b, lambda a, b: -a / b / b),
    _infix("negative", operator.neg, "-{}", lambda x: -1.0),
    _infix("positive", operator.pos, "{}", lambda x: 1.0),
    _infix("square", lambda x: x * x, "{}^2", lambda x: 2 * x),
    _infix("reciprocal", lambda x: 1 / x, "1 / {}", lambda x: -1 / x / x),
    Operation(
        "power", math.pow, (_power_by_base, _power_by_exponent), lambda s, a, b: a**b, "{}^{}"
    ),
    _shared("sqrt", "sqrt", lambda x: 0.5 / math.sqrt(x)),
    _shared("exp", "exp", math.exp),
    _shared("log", "log", lambda x: 1 / x),
    _shared("sin", "sin", math.cos),
    _shared("cos", "cos", lambda x: -math.sin(x)),
    _shared("tan", "tan", lambda x: 1 + math.tan(x) ** 2),
    _shared("arcsin", "asin", lambda x: 1 / math.sqrt((1 - x) * (1 + x))),
    _shared("arccos", "acos", lambda x: -1 / math.sqrt((1 - x) * (1 + x))),
    _shared("arctan", "atan", lambda x: 1 / (1 + x * x)),
    _shared("sinh", "sinh", math.cosh),
    _shared("cosh", "cosh", math.sinh),
    _shared("tanh", "tanh", lambda x: 4 * _sigmoid(2 * x) * _sigmoid(-2 * x)),
    _shared("arcsinh", "asinh", lambda x: 1 / math.hypot(x, 1)),
    _shared("arccosh", "acosh", lambda x: 1 / math.sqrt(x - 1) / math.sqrt(x + 1)),
    _shared("arctanh", "atanh", lambda x: 1 / ((1 - x) * (1 + x))),
    _shared("erf", "erf", lambda x: 2 / math.sqrt(math.pi) * math.exp(-x * x)),
    _shared(
        "arctan2",
        "atan2",
        lambda a, b: b / math.hypot(a, b) ** 2,
        lambda a, b: -a / math.hypot(a, b) ** 2,
    ),
    Operation("deg2rad", math.radians, (lambda x: math.pi / 180,), lambda s, x: x * s.pi / 180),
    Operation("rad2deg", math.degrees, (lambda x: 180 / math.pi,), lambda s, x: x * 180 / s.pi),
    Operation("exp2", math.exp2, (lambda x: math.exp2(x) * math.log(2),), lambda s, x: 2**x),
    Operation("expm1", math.expm1, (math.exp,), lambda s, x: s.exp(x) - 1),
    Operation("log1p", math.log1p, (lambda x: 1 / (1 + x),), lambda s, x: s.log(1 + x)),
    Operation("log2", math.log2, (lambda x: 1 / x / math.log(2),), lambda s, x: s.log(x, 2)),
    Operation("log10", math.log10, (lambda x: 1 / x / math.log(10),), lambda s, x: s.log(x, 10)),
    Operation(
        "expit", _sigmoid, (lambda x: _sigmoid(x) * _sigmoid(-x),), lambda s, x: 1 / (1 + s.exp(-x))
    ),
    Operation(
        "hypot",
        math.hypot,
        (lambda a, b: a / math.hypot(a, b), lambda a, b: b / math.hypot(a, b)),
        lambda s, a, b: s.sqrt(a**2 + b**2),
    ),
    Operation(
        "logaddexp",
        _logaddexp,
        (lambda a, b: _sigmoid(a - b), lambda a, b: _sigmoid(b - a)),
        lambda s, a, b: s.log(s.exp(a) + s.exp(b)),
    ),
    Operation("absolute", abs, (_sign,), None, "|{}|"),
    Operation("maximum", max, (_wins, lambda a, b: _wins(b, a)), None),
    Operation("minimum", min, (lambda a, b: _wins(b, a), _wins), None),
    Operation(
        "remainder", operator.mod, (lambda a, b: 1.0, lambda a, b: -(a // b)), None, "{} % {}"
    ),
    Operation("floor_divide", operator.floordiv, (_flat, _flat), None, "{} // {}"),
    Operation("sign", _sign, (_flat,), None),
    Operation("floor", math.floor, (_flat,), None),
    Operation("ceil", math.ceil, (_flat,), None),
    Operation("rint", round, (_flat,), None),
]

OPERATIONS = {operation.name: operation for operation in _TABLE}
_SYNONYMS = {"fabs": "absolute", "float_power": "power", "radians": "deg2rad", "degrees": "rad2deg"}
OPERATIONS |= {synonym: OPERATIONS[name] for synonym, name in _SYNONYMS.items()}
