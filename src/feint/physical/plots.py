"""Pictures of stickers and of drive-by tests."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from feint.core.arrays import Data, as_array
from feint.core.gallery import draw_picture
from feint.core.plotting import BLUE, GREY, ORANGE, blank_figure, literal, open_axes

_CONDITIONS = {"yaw": "Angle (degrees)", "distance": "Relative distance", "light": "Relative light"}


def plot_stickers(
    views: pd.DataFrame, examples: np.ndarray, layer: Tensor, outline: Data, coverage: float
) -> Figure:
    figure = blank_figure(8, 4.2)
    grid = figure.add_gridspec(2, 6, height_ratios=[1, 1.7])
    counted = views[views["counted"]]
    for column, example in enumerate(examples):
        _draw_view(figure.add_subplot(grid[0, column]), example, counted.iloc[column])

    picture = layer.movedim(0, 2).numpy()
    backdrop = np.where(as_array(outline), 0.8, 1.0)[..., None]
    axes = figure.add_subplot(grid[1, :2])
    axes.imshow(picture[..., :3] + backdrop * (1 - picture[..., 3:]), interpolation="nearest")
    axes.set_title(f"Stickers on {coverage:.0%} of the object", fontsize=10)
    axes.set_axis_off()

    panels = grid[1, 2:].subgridspec(1, len(_CONDITIONS))
    for column, (name, title) in enumerate(_CONDITIONS.items()):
        axes = _rate_axes(figure.add_subplot(panels[column]), title)
        fifths = (counted[name].rank(pct=True) * 5).apply(np.ceil)
        means = counted[[name, "success", "random_success"]].groupby(fifths).mean()
        axes.plot(means[name], means["success"], "o-", color=ORANGE, label="Stickers")
        axes.plot(means[name], means["random_success"], "o-", color=GREY, label="Random colours")
        if column:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel("Simulated success")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower right", ncols=2, frameon=False
    )
    return figure


def plot_drive(
    frames: pd.DataFrame, examples: np.ndarray, rows: np.ndarray, label: Any, target: Any
) -> Figure:
    figure = blank_figure(8, 3.8)
    grid = figure.add_gridspec(2, len(examples), height_ratios=[1, 2])
    for column, (example, row) in enumerate(zip(examples, rows, strict=True)):
        frame = frames.iloc[row]
        _draw_view(figure.add_subplot(grid[0, column]), example, frame, f"frame {frame['frame']}")

    axes = _rate_axes(figure.add_subplot(grid[1, :]), "Frame")
    axes.set_ylabel("Probability")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for role, name, colour in (("label", label, BLUE), ("target", target, ORANGE)):
        if name is not None:
            text = literal(f"{role.capitalize()}: {_short(name)}")
            axes.plot(frames["frame"], frames[f"{role}_probability"], ".-", c=colour, label=text)
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return figure


def _draw_view(axes: Axes, image: np.ndarray, row: pd.Series, caption: str = "") -> None:
    colour = ORANGE if row["success"] else BLUE
    draw_picture(axes, image, _short(row["prediction"]), caption, colour)


def _rate_axes(axes: Axes, title: str) -> Axes:
    axes.set(xlabel=title, ylim=(-0.04, 1.04))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return open_axes(axes)


def _short(name: Any) -> str:
    text = str(name)
    return text if len(text) <= 16 else text[:15] + "…"
