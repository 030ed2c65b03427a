"""The plot of accuracy against eps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from feint.core.intervals import Range
from feint.core.plotting import new_figure
from feint.report.accuracies import Accuracies


def draw_curve(report: Accuracies, axes: Axes | None, label: str | None) -> Figure:
    axes = axes or new_figure()[1]
    least, most = report.curve, report.curve_high
    # The solid line is the end that the axis names: at most, or with a target at least.
    curve, other = (most, least) if report.result.target is None else (least, most)
    ends = np.array(
        [Range(*pair).as_rate(report.samples).interval for pair in zip(least, most, strict=True)]
    ).T
    if report.threat.eps is None:
        (line,) = axes.step(curve.index, curve, where="post", label=label)
        colour, (low, high) = line.get_color(), ends
        axes.fill_between(curve.index, low, high, step="post", color=colour, alpha=0.15, lw=0)
    else:
        errors = np.abs(ends - curve.to_numpy())
        line = axes.errorbar(curve.index, curve, errors, marker="o", capsize=3, label=label)[0]
    if has_undecided := (least < most).any():
        counted_as = "wrong" if report.result.target is None else "reaching the target"
        axes.plot(
            other,
            linestyle="--",
            marker=line.get_marker(),
            drawstyle=line.get_drawstyle(),
            color=line.get_color(),
            label=f"undecided samples as {counted_as}",
        )
    rate = "accuracy, at most" if report.result.settings["labelled"] else "stability, at most"
    axes.set(xlabel=f"eps under {report.threat.name}", ylim=(0, 1.02))
    axes.set_ylabel(
        f"{rate if report.result.target is None else 'success rate, at least'} (95% interval)"
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    if label is not None or has_undecided:
        axes.legend()
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
