"""Samples as pictures, for plots and pages alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.arrays import as_array
from feint.core.images import ImageLayout

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase


def pictures(layout: ImageLayout, *groups: Any) -> np.ndarray:
    """Groups of equally many samples, shaped (group, sample, H, W, 1 or 3), from 0 to 1.

    The samples at one place in all groups share a scale, so that they can be compared.
    """
    places = zip(*map(as_array, groups), strict=True)
    return np.stack([layout.pictures(_one_unit(samples)) for samples in places], axis=1)


def _one_unit(samples: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([each / 255 if each.dtype == np.uint8 else each for each in samples])


def perturbation(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The change between pictures, each at full contrast.

    In grey ones, red is up, blue is down and white is no change. In colour, that is mid grey.

    >>> perturbation(np.zeros((1, 2, 1)), np.array([[[0.0], [0.01]]])).round(1).tolist()
    [[[1.0, 1.0, 1.0], [0.8, 0.2, 0.1]]]
    """
    change = after - before
    peak = np.abs(change).max(axis=(-3, -2, -1), keepdims=True)
    change = change / np.where(peak > 0, peak, 1)
    if change.shape[-1] == 3:
        return 0.5 + change / 2
    return 1 - change.clip(0) * [0.2, 0.8, 0.9] + change.clip(None, 0) * [0.9, 0.6, 0.3]


def draw_picture(
    axes: "Axes", picture: np.ndarray, title: str = "", caption: str = "", colour: str = "black"
) -> None:
    """Draws (H, W, 1 or 3), from 0 to 1 or in uint8. One that is a single row becomes a curve."""
    if picture.dtype == np.uint8:
        picture = picture / 255
    if len(picture) == 1:
        axes.plot(picture[0], linewidth=0.8)
        axes.set_ylim(-0.05, 1.05)
    else:
        axes.imshow(np.broadcast_to(picture, (*picture.shape[:2], 3)), interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    # Labels are the user's, and Matplotlib would read their dollar signs as mathematics.
    axes.set_title(title, color=colour, fontsize=9, parse_math=False)
    axes.set_xlabel(caption, fontsize=9, parse_math=False)


def draw_gallery(
    figure: "FigureBase",
    rows: Mapping[str, np.ndarray],
    titles: Sequence[str] = (),
    captions: Sequence[str] = (),
) -> None:
    """Fills a figure with named rows of pictures. Titles stand above columns, captions below."""
    count = max(map(len, rows.values()))
    grid = figure.subplots(len(rows), count, squeeze=False)
    for line, (name, row) in zip(grid, rows.items(), strict=True):
        for axes, picture in zip(line, row, strict=True):
            draw_picture(axes, picture)
        line[0].set_ylabel(name, fontsize=9)
    for axes, title in zip(grid[0], titles, strict=False):
        axes.title.set_text(title)
    for axes, caption in zip(grid[-1], captions, strict=False):
        axes.xaxis.label.set_text(caption)
