"""What teaching gives back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from feint.core.arrays import Data
from feint.core.outcome import Outcome, PageParts, Terms, stored
from feint.core.plotting import BLUE, GREY, ORANGE
from feint.poison.display import counted, side_by_side


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Teaching(Outcome):
    """A changed training set, and the weights that a clone of the estimator learns from it.

    Attributes:
        x, y: The whole changed set, in the types that went in.
        history: The `distance` from the target weights and the size of the `change` at each
            step, from the clean set to this one. Both are Euclidean.
        model: A clone of the estimator, trained on x and y.
        weights: Each weight's `clean`, `target` and `taught` value. A free intercept's target
            is NaN.
        row_changes: How far each row has moved.
    """

    kind = "teaching"
    terms = Terms("poisoning", targeted=True, white_box=True)

    x: Data = stored("x")
    y: Any = stored("y")
    history: pd.DataFrame = stored("history", shareable=True)
    model: Any = None
    weights: pd.DataFrame = stored("weights", shareable=True)
    row_changes: np.ndarray = stored("row_changes", shareable=True)

    @property
    def distance(self) -> float:
        """How far the taught weights are from the target."""
        return float(self.history["distance"].iloc[-1])

    @property
    def clean_distance(self) -> float:
        return float(self.history["distance"].iloc[0])

    @property
    def closed(self) -> float:
        """The share of the clean distance that is gone."""
        return 1 - self.distance / self.clean_distance if self.clean_distance else 1.0

    @property
    def change(self) -> float:
        """The Euclidean size of the whole change."""
        return float(self.history["change"].iloc[-1])

    @property
    def verdict(self) -> str:
        changed = {"both": "features and responses"}.get(what := self.settings["change"], what)
        return (
            f"A change of size {self.change:.4g} to the {changed} of "
            f"{counted(len(self.row_changes), 'training row')} closes {self.closed:.1%} of the "
            "distance to the attacker's weights."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        rows = self.row_changes
        return [
            ("Distance", f"{self.clean_distance:.4g} before, {self.distance:.4g} after retraining"),
            ("Change", f"{self.change:.4g} in all"),
            ("Change per row", f"{np.median(rows):.3g} in the median, {rows.max():.3g} at most"),
        ]

    def json_figures(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot, plot_shows_samples=False)

    def plot(self) -> Figure:
        """The weights before and after, distance against change, and each row's move."""
        figure, (weights, steps, rows) = side_by_side([1.1, 1, 1], 3.2)
        wanted = self.weights.dropna()
        weights.axline((wanted["target"].iloc[0],) * 2, slope=1, color=GREY, linewidth=0.8)
        weights.plot(wanted["target"], wanted["clean"], "o", color=BLUE, mfc="none", label="clean")
        weights.plot(wanted["target"], wanted["taught"], ".", color=ORANGE, label="taught")
        weights.set(xlabel="target weight", ylabel="learned weight")
        weights.legend(fontsize=8)
        steps.plot(
            self.history["change"], self.history["distance"], ".-", color=BLUE, clip_on=False
        )
        steps.set(xlabel="change, step by step", ylabel="distance to the target", ylim=(0, None))
        rows.plot(np.sort(self.row_changes)[::-1], color=ORANGE)
        rows.set(xlabel="rows, most changed first", ylabel="change", ylim=(0, None))
        return figure
