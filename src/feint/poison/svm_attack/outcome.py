"""What poisoning an SVM gives back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feint.core.arrays import Data, as_array
from feint.core.intervals import Rate
from feint.core.outcome import Outcome, PageParts, Terms, stored
from feint.core.plotting import BLUE, GREY, ORANGE, literal
from feint.poison.display import counted, side_by_side


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PoisonedSVM(Outcome):
    """The poison, and what it does to a retrained clone of the estimator.

    Attributes:
        x, y: The points to add, in the type and dtype of the training set.
        history: The mean hinge `loss` and the `error` on the validation set at each step, from
            the best label-flipped start to the poison.
        model: A clone of the estimator, trained on the training set and the poison.
        clean_error, error: The share of errors without and with the poison.
        flip_errors: The same when as many random training labels are flipped, for each draw.
        held_out: Whether those errors are on a test set, and not on the validation set.
        path: With two features, the poison at each step, shaped (steps, points, 2).
        surface: With two features, the validation loss for each place of the first point.
        clean_boundary, boundary: With two features, the scores without and with the poison.
        train_x, train_y: With two features, the clean training set.
    """

    kind = "poisoned SVM"
    terms = Terms("poisoning", "availability", white_box=True)

    x: Data = stored("x")
    y: Any = stored("y", shareable=True)
    history: pd.DataFrame = stored("history", shareable=True)
    model: Any = None
    clean_error: float = stored("clean_error", shareable=True)
    error: float = stored("error", shareable=True)
    flip_errors: np.ndarray = stored("flip_errors", shareable=True)
    train_size: int = stored("train_size", shareable=True)
    test_size: int = stored("test_size", shareable=True)
    held_out: bool = stored("held_out", shareable=True)
    path: np.ndarray | None = stored("path", default=None)
    surface: pd.DataFrame | None = stored("surface", default=None)
    clean_boundary: pd.DataFrame | None = stored("clean_boundary", default=None)
    boundary: pd.DataFrame | None = stored("boundary", default=None)
    train_x: np.ndarray | None = stored("train_x", default=None)
    train_y: np.ndarray | None = stored("train_y", default=None)

    @property
    def flip_error(self) -> float:
        """The mean error after random label flips."""
        return float(np.mean(self.flip_errors))

    @property
    def verdict(self) -> str:
        return (
            f"Adding {counted(len(self.y), 'poison point')} to {self.train_size:,} training points "
            f"takes the {self._measured} error from {self.clean_error:.1%} to {self.error:.1%}; "
            f"as many random label flips give {self.flip_error:.1%}."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        first, last = self.history["loss"].iloc[[0, -1]]
        steps, flips = counted(len(self.history) - 1, "step"), self.flip_errors
        spread = f"{flips.min():.1%} to {flips.max():.1%} in {len(flips)} draws"
        return [
            ("Clean error", str(Rate(self.clean_error, self.test_size))),
            ("Poisoned error", str(Rate(self.error, self.test_size))),
            ("Random flips", f"{self.flip_error:.1%} ({spread})"),
            ("Measured on", counted(self.test_size, f"{self._measured} sample")),
            ("Validation loss", f"{first:.4g} at the start, {last:.4g} after {steps}"),
        ]

    @property
    def _measured(self) -> str:
        return "test" if self.held_out else "validation"

    def json_figures(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("clean_error", "error", "flip_errors")}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot)

    def plot(self) -> Figure:
        """The loss and error per step. With two features, also the loss surface, the poison's
        path, and the boundary before and after."""
        figure, panels = side_by_side([1, 1] if self.surface is None else [1.9, 1, 1])
        losses, errors = panels[-2:]
        losses.plot(self.history["loss"], ".-", color=BLUE, markersize=3)
        losses.set(xlabel="step", ylabel="validation hinge loss")
        errors.plot(self.history["error"], ".-", color=BLUE, markersize=3, label="validation")
        for error, name, colour, style in (
            (self.error, "poisoned", ORANGE, "-"),
            (self.flip_error, "random flips", GREY, ":"),
            (self.clean_error, "clean", GREY, "--"),
        ):
            errors.axhline(error, color=colour, linestyle=style, label=f"{self._measured}, {name}")
        errors.set(xlabel="step", ylabel="error", ylim=(0, None))
        errors.yaxis.set_major_formatter("{x:.0%}")
        for axes in (losses, errors):
            axes.locator_params("x", integer=True)
        errors.legend(fontsize=8)
        if self.surface is not None:
            self._draw_plane(figure, panels[0], self.surface)
        return figure

    def _draw_plane(self, figure: Figure, axes: Axes, surface: pd.DataFrame) -> None:
        assert self.path is not None and self.train_x is not None and self.train_y is not None
        shades = axes.contourf(surface.columns, surface.index, surface, 14, cmap="Greys", alpha=0.5)
        figure.colorbar(shades, ax=axes, label="loss with the first poison point here")
        for label, colour in zip(np.unique(self.train_y), (BLUE, ORANGE), strict=True):
            rows = self.train_x[self.train_y == label]
            axes.scatter(rows[:, 0], rows[:, 1], s=9, color=colour, label=literal(f"class {label}"))
            for path in self.path[:, as_array(self.y) == label].swapaxes(0, 1):
                axes.plot(*path.T, "o-", color=colour, markevery=[0], markerfacecolor="white")
                axes.plot(*path[-1], "*", color=colour, markersize=15, mec="black", clip_on=False)
        for scores, name, style in (
            (self.clean_boundary, "clean", "--"),
            (self.boundary, "poisoned", "-"),
        ):
            assert scores is not None
            axes.contour(scores.columns, scores.index, scores, [0], colors="k", linestyles=style)
            axes.plot([], [], style, color="black", label=name)
        axes.plot([], [], "*", color="white", markersize=11, mec="black", label="poison")
        axes.set(xlabel=literal(surface.columns.name), ylabel=literal(surface.index.name))
        axes.legend(fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
