"""The plot of accuracy against eps."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from feint.canvas import new_figure
from feint.intervals import clopper_pearson

if TYPE_CHECKING:
    from feint.report.report import Report


def draw_curve(report: "Report", axes: Axes | None, label: str | None) -> Figure:
    axes = axes or new_figure()[1]
    curve, count = report.curve, report.samples
    low, high = zip(*(clopper_pearson(share * count, count) for share in curve), strict=True)
    if report.threat.eps is None:
        (line,) = axes.step(curve.index, curve, where="post", label=label)
        axes.fill_between(
            curve.index, low, high, step="post", color=line.get_color(), alpha=0.15, linewidth=0
        )
    else:
        axes.errorbar(
            curve.index,
            curve,
            np.abs(np.array([low, high]) - curve.to_numpy()),
            marker="o",
            capsize=3,
            label=label,
        )
    rate = "accuracy, at most" if report.result.settings["labelled"] else "stability, at most"
    axes.set(xlabel=f"eps under {report.threat.name}", ylim=(0, 1.02))
    axes.set_ylabel(
        f"{rate if report.result.target is None else 'success rate, at least'} (95% interval)"
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    if label is not None:
        axes.legend()
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
