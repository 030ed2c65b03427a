"""Measurements and plots of where finite differences and symbolic derivatives fall short."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.autodiff.api import trace
from feint.autodiff.numerical import Scheme, differences
from feint.autodiff.problem import Function, Problem, bind
from feint.core import checks
from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LOGISTIC_MAP = "4*x*(1 - x)"


def difference_errors(
    function: Function, at: Any, h: Iterable[float] | None = None
) -> pd.DataFrame:
    """Return the largest absolute error in the Jacobian of both differences, for each step.

    The steps run from 1e-15 to 0.1 unless given. An entry is NaN where the step leaves the
    function's domain or is lost in rounding.

    >>> difference_errors("x^3", at=1, h=[0.5, 0.25])  # doctest: +NORMALIZE_WHITESPACE
          forward  central
    h
    0.50   1.7500   0.2500
    0.25   0.8125   0.0625
    """
    import pandas as pd

    steps = np.logspace(-15, -1, 57) if h is None else np.array(list(h), dtype=float)
    if not (steps.size and np.isfinite(steps).all() and (steps > 0).all()):
        raise InputError(f"h is {steps.tolist()}. Give one or more positive steps.")
    exact = trace(function, at).jacobian
    problem = Problem(function, at)

    def error(scheme: Scheme, step: float) -> float:
        try:
            return np.abs(differences(problem, scheme, step).jacobian - exact).max()
        except InputError:
            return np.nan

    rows = [(error("forward", step), error("central", step)) for step in steps]
    return pd.DataFrame(rows, index=pd.Index(steps, name="h"), columns=["forward", "central"])


def expression_swell(
    step: Function = LOGISTIC_MAP, depth: int = 8, *, at: float = 0.3
) -> pd.DataFrame:
    """Count operations as a function of one number is applied to its own result.

    For each depth, `tape` counts the operations that the function performs, and `derivative`
    those in SymPy's unsimplified derivative. The point `at` matters only for branches and
    for the function's domain.

    >>> expression_swell("sin(x)", depth=4)["derivative"].tolist()
    [1, 4, 8, 13]
    """
    import pandas as pd

    from feint.autodiff import symbolic

    checks.integer("depth", depth)
    if trace(step, at).jacobian.shape != (1, 1):
        raise InputError("A step is applied to its own result. Give it one input and one output.")
    call, (name,) = bind(step, at)

    def count(levels: int) -> tuple[int, int]:
        def nested(x: Any) -> Any:
            for _ in range(levels):
                x = call({name: x})
            return x

        tape = Problem(nested, at).record()
        formulas, _ = symbolic.differentiate(tape, ["x"])
        return len(tape.nodes) - 1, symbolic.count_operations(formulas[0])

    # Deepest first, so that a depth that is out of reach fails at once.
    rows = [count(levels) for levels in range(depth, 0, -1)][::-1]
    index = pd.RangeIndex(1, depth + 1, name="depth")
    return pd.DataFrame(rows, index=index, columns=["tape", "derivative"])


def plot_difference_errors(function: Function, at: Any, h: Iterable[float] | None = None) -> Figure:
    """Plot `difference_errors`: round-off on the left of each valley, truncation on the right."""
    errors = difference_errors(function, at, h).sort_index()
    figure, axes = _two_curves(errors, forward="Forward difference", central="Central difference")
    axes.set(xscale="log", xlabel="Step h", ylabel="Largest absolute error")
    axes.set_title("Error of finite differences")
    if (errors > 0).any(axis=None):
        axes.set_yscale("log", nonpositive="mask")
    return figure


def plot_expression_swell(
    step: Function = LOGISTIC_MAP, depth: int = 8, *, at: float = 0.3
) -> Figure:
    """Plot `expression_swell`: the size of the symbolic derivative beside that of the tape."""
    sizes = expression_swell(step, depth, at=at)
    figure, axes = _two_curves(sizes, derivative="Symbolic derivative", tape="Tape")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Times the step is applied", ylabel="Operations")
    axes.set_title(f"Expression swell of {step}" if isinstance(step, str) else "Expression swell")
    if (sizes > 0).all(axis=None):
        axes.set_yscale("log")
    return figure


def _two_curves(frame: pd.DataFrame, **labels: str) -> tuple[Figure, Axes]:
    from feint.core.plotting import BLUE, ORANGE, new_figure

    figure, axes = new_figure()
    for column, style, colour in zip(labels, ("o-", "s-"), (ORANGE, BLUE), strict=True):
        axes.plot(frame[column], style, markersize=4, color=colour, label=labels[column])
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure, axes
