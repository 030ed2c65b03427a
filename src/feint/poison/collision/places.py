"""Where bases, poisons and targets lie on a plane through feature space."""

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from feint.core.plotting import BLUE, GREY, ORANGE, literal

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


def draw_places(axes: Axes, places: pd.DataFrame) -> None:
    spots = {kind: rows[["along", "across"]].to_numpy() for kind, rows in places.groupby("kind")}
    classes = places[places["kind"] == "train"].groupby("label")
    if len(classes) > len(_TINTS):
        axes.scatter(
            spots["train"][:, 0], spots["train"][:, 1], 9, _TINTS[-1], label="training set"
        )
    else:
        for tint, (label, rows) in zip(_TINTS, classes, strict=False):
            axes.scatter(rows["along"], rows["across"], 9, tint, label=literal(f"class {label}"))
    for base, poison in zip(spots["base"], spots["poison"], strict=True):
        axes.plot(*zip(base, poison, strict=True), color=GREY, linewidth=0.6, zorder=1)
    for kind, (marker, colour, size) in _MARKS.items():
        axes.scatter(spots[kind][:, 0], spots[kind][:, 1], size, colour, marker=marker, label=kind)
    axes.set(xlabel="features, from bases to targets", ylabel="features, across")
    axes.legend(fontsize=8, ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
