"""Words and figures that the outcomes share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feint.core.plotting import blank_figure, open_axes


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def side_by_side(widths: Sequence[float], height: float = 3.9) -> tuple[Figure, list[Axes]]:
    """A figure with a row of panels, whose widths are in units of a usual one."""
    figure = blank_figure(3.2 * sum(widths), height)
    (panels,) = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)
    return figure, list(map(open_axes, panels))
