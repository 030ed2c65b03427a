"""The demo's picture of inputs, perturbations and adversarial examples."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from feint.core import gallery
from feint.core.arrays import Data
from feint.core.images import ImageLayout
from feint.core.plotting import blank_figure
from feint.search.result import Result


def draw_gallery(x: Data, results: Mapping[str, Result], count: int = 8) -> Figure:
    """A panel per result, with its first broken samples as ink on paper."""
    figure = blank_figure(1.15 * count + 0.6, 4.1 * len(results))
    panels = figure.subfigures(len(results), squeeze=False)[:, 0]
    for panel, (title, result) in zip(panels, results.items(), strict=True):
        panel.suptitle(title)
        if not len(rows := np.flatnonzero(result.status == "broken")[:count]):
            continue
        before, after = gallery.pictures(
            ImageLayout.of(x.shape[1:]), x[rows], result.adversarial[rows]
        )
        change = gallery.perturbation(before, after)
        gallery.draw_gallery(
            panel,
            {"input": 1 - before, "perturbation": change, "adversarial": 1 - after},
            titles=[f"seen as {label}" for label in result.clean_prediction[rows]],
            captions=[f"seen as {label}" for label in result.prediction[rows]],
        )
    return figure
