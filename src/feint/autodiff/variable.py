"""Stand-ins for numbers and arrays, which write what is done with them on a tape."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from feint.autodiff.rules import OPERATIONS, Operation
from feint.autodiff.tape import Node, Tape
from feint.errors import InputError

# float comes first because checking an abstract class is slow.
REAL_TYPES = (float, int, numbers.Real, np.bool_)

_NUMPY_TESTS = {
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
    *("isfinite", "isinf", "isnan"),
}


def apply(operation: Operation, *operands: Any) -> "Variable | float":
    """Carry out an operation, and record it if any operand is a variable."""
    tape = None
    arguments: list[float] = []
    sources: list[int | None] = []
    for operand in operands:
        if isinstance(operand, Variable):
            tape = tape or operand.tape
            arguments.append(operand.value)
            sources.append(operand.place_on(tape))
        elif isinstance(operand, REAL_TYPES) and not math.isnan(operand):
            arguments.append(float(operand))
            sources.append(None)
        else:
            raise InputError(f"{operation.name} got {operand!r}. Use real numbers only.")
    value = operation.value(arguments)
    if tape is None:
        return value
    return Variable(tape, tape.append(Node(value, operation, tuple(arguments), tuple(sources))))


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    operation = OPERATIONS[name]

    def method(*operands: Any) -> Any:
        ordered = operands[::-1] if reflected else operands
        if isinstance(operands[-1], np.ndarray):
            return _elementwise(operation, ordered)
        return apply(operation, *ordered)

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: compare(_inspect(self), _inspect(other))


def _inspect(operand: Any) -> Any:
    """Return a variable's bare value, noting that the function may branch on it."""
    if not isinstance(operand, Variable):
        return operand
    operand.tape.compared = True
    return operand.value


class Variable:
    """A real number that records every operation on it.

    >>> tape = Tape([3.0])
    >>> x = Variable(tape, 0)
    >>> x * x + 1
    Variable(10.0)
    >>> [node.operation.name for node in tape.nodes[1:]]
    ['multiply', 'add']
    """

    __slots__ = ("place", "tape", "value")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape = tape
        self.place = place
        self.value = tape.nodes[place].value

    def place_on(self, tape: Tape) -> int:
        """Return this variable's place, after checking that it belongs to `tape`."""
        if tape is not self.tape:
            raise InputError(
                "A variable of another trace reached this one. Do not nest traces or keep "
                "variables between them; for higher derivatives, differentiate the "
                "`.formulas` of mode='symbolic'."
            )
        return self.place

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("absolute")
    __floor__, __ceil__ = _method("floor"), _method("ceil")

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    # This also leaves variables unhashable, so no cache can mix up two of equal value.
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __round__(self, digits: int = 0) -> Any:
        return np.rint(self * 10**digits) / 10**digits if digits else np.rint(self)

    def __bool__(self) -> bool:
        return bool(_inspect(self))

    def __float__(self) -> NoReturn:
        raise InputError(
            "A variable was turned into a plain number, which would lose its derivative. "
            "float(), int(), the math module and storing into a float array all do that. "
            "Use NumPy's functions (np.sin for math.sin) and arrays with dtype=object, "
            "or pass mode='numerical'."
        )

    __int__ = __float__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _run_ufunc(ufunc, method, inputs, options)

    def conjugate(self) -> "Variable":
        """Return the variable itself. NumPy's variance and norms ask for this."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variable":
        return self

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return f"Variable({self.value})"


# On a plain array of objects, np.exp(a) calls each element's exp(), and so on.
for _name in OPERATIONS:
    setattr(Variable, _name, _method(_name))


class VariableArray(np.ndarray):
    """An array of variables and constants.

    A plain array of objects would fail in np.exp at the first constant, such as the zeros
    that np.maximum(x, 0) leaves.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _run_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _wrap(super().__array_function__(func, types, args, kwargs))


def array(items: Any) -> np.ndarray:
    """Like `np.array`, for a mixture of variables and constants inside a traced function.

    >>> from feint.autodiff import trace
    >>> trace(lambda x: np.exp(array([x, 1.0])).sum(), at=0).jacobian
    array([[1.]])
    """
    built = np.array(items)
    return built.view(VariableArray) if built.dtype == object else built


def _wrap(result: Any) -> Any:
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(VariableArray) if result.ndim else result.item()
    return result


def _objects(operands: Any) -> list[np.ndarray]:
    """Return plain arrays, which NumPy will not hand back to `__array_ufunc__`."""
    return [np.asarray(operand, dtype=object) for operand in operands]


def _elementwise(operation: Operation, operands: Any) -> Any:
    if not any(isinstance(operand, np.ndarray | list | tuple) for operand in operands):
        return apply(operation, *operands)
    return _wrap(np.frompyfunc(partial(apply, operation), len(operands), 1)(*_objects(operands)))


def _run_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    name = ufunc.__name__
    (out,) = options.pop("out", (None,))[:1]
    # These say only how to store the result, and NumPy's own mean and variance pass them.
    options = {key: value for key, value in options.items() if key not in ("casting", "subok")}
    if options.get("dtype", object) in (object, None):
        options.pop("dtype", None)

    if method == "__call__" and name in _NUMPY_TESTS:
        values = [np.vectorize(_inspect, otypes=[float])(each) for each in _objects(inputs)]
        result = ufunc(*values, **options)
    elif method == "__call__" and name in OPERATIONS and not options:
        result = _elementwise(OPERATIONS[name], inputs)
    elif method in ("reduce", "accumulate", "outer") or name in ("matmul", "clip", "conjugate"):
        # NumPy builds these from Python's operators, which variables record.
        result = _wrap(getattr(ufunc, method)(*_objects(inputs), **options))
    else:
        called = name if method == "__call__" else f"{name}.{method}"
        if options:
            called += f" with {', '.join(options)}"
        raise InputError(
            f"There is no derivative rule for {called}. Write it with elementary functions, or "
            "pass mode='numerical'."
        )
    if out is None:
        return result
    np.asarray(out)[...] = result
    return out
