"""Figures that need neither a display nor pyplot."""

import io

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f6fb2", "#c8570f", "#6b7280"


class NotebookFigure(Figure):
    """A figure that notebooks show even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def blank_figure(width: float, height: float) -> Figure:
    """A figure of the given size in inches."""
    figure = NotebookFigure(figsize=(width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def new_figure(width: float = 6.4, height: float = 4.0) -> tuple[Figure, Axes]:
    """A figure of the given size in inches, and its only axes."""
    figure = blank_figure(width, height)
    return figure, open_axes(figure.add_subplot())


def open_axes(axes: Axes) -> Axes:
    """The axes, without their top and right frame."""
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def literal(text: object) -> str:
    """The user's text, such that Matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")
