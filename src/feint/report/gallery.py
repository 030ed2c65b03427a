"""Pictures of inputs, perturbations and adversarial examples."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from feint.core.arrays import Data, as_array
from feint.search.result import Result

_ROWS = ("input", "perturbation", "adversarial")


def draw_gallery(x: Data, results: Mapping[str, Result], count: int = 8) -> Figure:
    """A panel per result, with its first broken samples. Images are grey, in [0, 1]."""
    figure = Figure(figsize=(1.15 * count + 0.6, 4.1 * len(results)), layout="constrained")
    panels = figure.subfigures(len(results), squeeze=False)[:, 0]
    for panel, (title, result) in zip(panels, results.items(), strict=True):
        panel.suptitle(title)
        grid = panel.subplots(
            len(_ROWS), count, subplot_kw={"xticks": [], "yticks": []}, squeeze=False
        )
        broken = np.flatnonzero(result.status == "broken")[:count]
        for column, row in zip(grid.T, broken, strict=False):
            clean, example = (as_array(images[row]).squeeze() for images in (x, result.adversarial))
            peak = np.abs(example - clean).max()
            column[0].imshow(clean, cmap="gray_r", vmin=0, vmax=1)
            column[1].imshow(example - clean, cmap="RdBu_r", vmin=-peak, vmax=peak)
            column[2].imshow(example, cmap="gray_r", vmin=0, vmax=1)
            column[0].set_title(f"seen as {result.clean_prediction[row]}", fontsize=9)
            column[2].set_xlabel(f"seen as {result.prediction[row]}", fontsize=9)
        for axes in grid[:, len(broken) :].flat:
            axes.set_visible(False)
        for axes, name in zip(grid[:, 0], _ROWS, strict=True):
            axes.set_ylabel(name, fontsize=9)
    return figure
