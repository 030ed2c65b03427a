"""Pictures of base, poison and target, and of where they lie in feature space."""

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from feint.core.plotting import BLUE, GREY, ORANGE, new_figure
from feint.poison.display import plain

_MARKS = {"base": ("s", BLUE, 30), "target": ("*", ORANGE, 190), "poison": ("o", "black", 14)}
_TINTS = ("#9cc3e4", "#efb68f", "#a9d3a4", "#c9b3dc", "#d8cf8e", "#c2c6cc")


def places(
    goals: Tensor,
    bases: Tensor,
    poisons: Tensor,
    aims: np.ndarray,
    train: tuple[Tensor, np.ndarray] | None,
) -> pd.DataFrame:
    """Features on a plane: the main direction from bases to targets, and the widest across it."""
    groups = {"base": bases, "poison": poisons, "target": goals}
    if train is not None:
        groups["train"] = train[0]
    points = torch.cat(list(groups.values())).cpu().float().nan_to_num(0, 0, 0)
    points -= points.mean(0)
    first = _main_direction(points[2 * len(bases) + aims] - points[: len(bases)])
    second = _main_direction(points - (points @ first).outer(first))
    kinds = [kind for kind, group in groups.items() for _ in group]
    labels = [] if train is None else list(map(str, train[1]))
    return pd.DataFrame(
        {
            "kind": kinds,
            "label": [""] * (len(kinds) - len(labels)) + labels,
            "along": (points @ first).numpy(),
            "across": (points @ second).numpy(),
        }
    )


def _main_direction(rows: Tensor) -> Tensor:
    direction = torch.svd_lowrank(rows, q=min(6, *rows.shape))[2][:, 0]
    return direction if rows[0] @ direction >= 0 else -direction


def draw(
    columns: list[list[np.ndarray]],
    titles: list[str],
    captions: list[str],
    places: pd.DataFrame,
    channel_axis: int | None,
) -> Figure:
    """Columns of base, poison and target, each between its title and caption, beside `places`."""
    width = 1.2 * len(columns) + 0.4
    figure, whole = new_figure(width + 5, 4.3)
    whole.remove()
    ((left, right),) = figure.subfigures(1, 2, squeeze=False, width_ratios=[width, 5])
    grid = left.subplots(3, len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for panels, samples in zip(grid.T, columns, strict=True):
        _show(panels, samples, channel_axis)
    for axes, title in zip(grid[0], titles, strict=False):
        axes.set_title(plain(title), fontsize=9)
    for axes, caption in zip(grid[2], captions, strict=False):
        axes.set_xlabel(plain(caption), fontsize=9)
    for axes, name in zip(grid[:, 0], ("base", "poison", "target"), strict=True):
        axes.set_ylabel(name, fontsize=9)
    _draw_places(right.subplots(), places)
    return figure


def _show(column: np.ndarray, samples: list[np.ndarray], channel_axis: int | None) -> None:
    """Draws images as images, and other samples as curves, on one scale."""
    stack = np.stack([x / 255 if x.dtype == np.uint8 else x.astype(float) for x in samples])
    low, high = min(stack.min(), 0), max(stack.max(), 1)
    if stack.ndim == 4:
        stack = np.moveaxis(stack, 1 + (channel_axis or 0), -1)
        stack = stack if stack.shape[-1] == 3 else stack.mean(-1)
    elif stack.ndim != 3:
        stack = stack.reshape(len(stack), -1)
    for axes, sample in zip(column, (stack - low) / (high - low), strict=True):
        if sample.ndim == 1:
            axes.plot(sample, color=BLUE, linewidth=0.8)
            axes.set_ylim(-0.05, 1.05)
        else:
            axes.imshow(sample, cmap="gray", vmin=0, vmax=1)


def _draw_places(axes: Axes, places: pd.DataFrame) -> None:
    spots = {kind: rows[["along", "across"]].to_numpy() for kind, rows in places.groupby("kind")}
    classes = places[places["kind"] == "train"].groupby("label")
    for index, (label, rows) in enumerate(classes):
        few = len(classes) <= len(_TINTS)
        name = plain(f"class {label}") if few else None if index else "training set"
        axes.scatter(rows["along"], rows["across"], 9, _TINTS[index if few else -1], label=name)
    for base, poison in zip(spots["base"], spots["poison"], strict=True):
        axes.plot(*zip(base, poison, strict=True), color=GREY, linewidth=0.6, zorder=1)
    for kind, (marker, colour, size) in _MARKS.items():
        axes.scatter(spots[kind][:, 0], spots[kind][:, 1], size, colour, marker=marker, label=kind)
    axes.set(xlabel="features, from bases to targets", ylabel="features, across")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8, ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
