"""Pictures of stickers and of drive-by tests."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from feint.core.arrays import Data, as_array
from feint.core.plotting import BLUE, GREY, ORANGE, new_figure

_CONDITIONS = {"yaw": "Angle (degrees)", "distance": "Relative distance", "light": "Relative light"}


def plot_stickers(
    views: pd.DataFrame, examples: np.ndarray, layer: Tensor, outline: Data, coverage: float
) -> Figure:
    figure, grid = _sheet(8, 4.2, 6, [1, 1.7])
    counted = views[views["counted"]]
    for column, example in enumerate(examples):
        view = counted.iloc[column]
        _show_frame(
            figure.add_subplot(grid[0, column]), example, view["prediction"], view["success"]
        )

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
    figure, grid = _sheet(8, 3.8, len(examples), [1, 2])
    for column, (example, row) in enumerate(zip(examples, rows, strict=True)):
        frame, axes = frames.iloc[row], figure.add_subplot(grid[0, column])
        _show_frame(axes, example, frame["prediction"], frame["success"])
        axes.set_xlabel(f"frame {frame['frame']}", fontsize=8)

    axes = _rate_axes(figure.add_subplot(grid[1, :]), "Frame")
    axes.set_ylabel("Probability")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for role, name, colour in (("label", label, BLUE), ("target", target, ORANGE)):
        if name is not None:
            text, belief = f"{role.capitalize()}: {_short(name)}", frames[f"{role}_probability"]
            axes.plot(frames["frame"], belief, ".-", color=colour, label=text)
    for entry in figure.legend(loc="outside lower right", ncols=2, frameon=False).get_texts():
        entry.set_parse_math(False)
    return figure


def _sheet(width: float, height: float, columns: int, rows: list[float]) -> tuple[Figure, GridSpec]:
    figure, axes = new_figure(width, height)
    axes.remove()
    return figure, figure.add_gridspec(2, columns, height_ratios=rows)


def _show_frame(axes: Axes, image: np.ndarray, prediction: Any, success: bool) -> None:
    axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)), interpolation="nearest")
    colour = ORANGE if success else BLUE
    axes.set_title(_short(prediction), color=colour, fontsize=9, parse_math=False)
    axes.set(xticks=[], yticks=[])


def _rate_axes(axes: Axes, title: str) -> Axes:
    axes.set(xlabel=title, ylim=(-0.04, 1.04))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _short(name: Any) -> str:
    text = str(name)
    return text if len(text) <= 16 else text[:15] + "…"
