"""Words and figures that the outcomes share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feint.core.intervals import clopper_pearson
from feint.core.plotting import new_figure


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(value: float, count: int) -> str:
    low, high = clopper_pearson(value * count, count)
    return f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"


def plain(text: object) -> str:
    """The user's text, such that Matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def side_by_side(widths: Sequence[float], height: float = 3.9) -> tuple[Figure, list[Axes]]:
    """A figure with a row of panels, whose widths are in units of a usual one."""
    figure, whole = new_figure(3.2 * sum(widths), height)
    whole.remove()
    panels = list(figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
