"""Plots of the studies."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from feint.autodiff.binding import Function
from feint.autodiff.studies import LOGISTIC_MAP, difference_errors, expression_swell

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_difference_errors(function: Function, at: Any, h: Iterable[float] | None = None) -> Figure:
    """Plot `difference_errors`: round-off on the left of each valley, truncation on the right."""
    from feint.core.plotting import BLUE, ORANGE, new_figure

    errors = difference_errors(function, at, h).sort_index()
    figure, axes = new_figure()
    axes.set(xscale="log", xlabel="Step h", ylabel="Largest absolute error")
    axes.set_title("Error of finite differences")
    if (errors > 0).any(axis=None):
        axes.set_yscale("log", nonpositive="mask")
    axes.plot(errors["forward"], "o-", markersize=3, color=ORANGE, label="Forward difference")
    axes.plot(errors["central"], "s-", markersize=3, color=BLUE, label="Central difference")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def plot_expression_swell(
    step: Function = LOGISTIC_MAP, depth: int = 8, *, at: float = 0.3
) -> Figure:
    """Plot `expression_swell`: the size of the symbolic derivative beside that of the tape."""
    from feint.core.plotting import BLUE, ORANGE, new_figure

    sizes = expression_swell(step, depth, at=at)
    figure, axes = new_figure()
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Times the step is applied", ylabel="Operations")
    axes.set_title(f"Expression swell of {step}" if isinstance(step, str) else "Expression swell")
    if (sizes > 0).all(axis=None):
        axes.set_yscale("log")
    axes.plot(sizes["derivative"], "o-", color=ORANGE, label="Symbolic derivative")
    axes.plot(sizes["tape"], "s-", color=BLUE, label="Tape")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure
