"""What `substitute` gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from torch import nn

from feint.core.arrays import Data
from feint.core.intervals import clopper_pearson
from feint.core.outcome import Outcome
from feint.search.privacy import keeping
from feint.search.result import Cost

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Substitute(Outcome):
    """A network that imitates an oracle, with all that the oracle said.

    Attributes:
        model: The trained network, in eval mode. It takes float tensors shaped as the seeds.
        classes: The label of each of its outputs.
        queries: How many inputs the oracle answered.
        x, y: Every labelled input, in the type of the seeds, and its label.
        history: For each round, the `inputs` labelled so far, how many were `new`, the signed
            `step` that made those, and the network's `agreement` on them before it learnt them.
    """

    model: nn.Module
    classes: np.ndarray
    queries: int
    x: Data
    y: np.ndarray
    history: pd.DataFrame
    findings: list[str]
    cost: Cost
    settings: dict[str, Any]

    @property
    def verdict(self) -> str:
        return (
            f"The substitute learnt from {len(self.y):,} labelled inputs, which took "
            f"{self.queries:,} of {self.settings['queries']:,} queries."
        )

    @property
    def figures(self) -> list[tuple[str, str]]:
        lines = [
            ("Rounds", str(len(self.history))),
            ("Classes seen", str(len(set(self.y.tolist())))),
        ]
        if len(self.history) > 1:
            share, count = self.history.iloc[-1][["agreement", "new"]]
            low, high = clopper_pearson(round(share * count), int(count))
            text = (
                f"{share:.1%} (95% interval {low:.1%} to {high:.1%}) on the last round's synthetic "
                "inputs, before it learnt them. That says little about real inputs."
            )
            lines.append(("Agreement", text))
        return [*lines, ("Cost", str(self.cost))]

    def without_examples(self) -> Self:
        return keeping(self, "classes", "queries", "y", "history")

    def plot(self) -> "Figure":
        """The agreement on each round's new inputs, before the network learnt them."""
        from feint.core.plotting import BLUE, new_figure

        figure, axes = new_figure(5.5, 3.2)
        known = self.history["inputs"] - self.history["new"]
        axes.plot(known, 100 * self.history["agreement"], "o-", color=BLUE, clip_on=False)
        axes.set(xlabel="Inputs learnt", ylabel="Agreement on the next round's (%)")
        axes.set(xlim=(0, None), ylim=(0, 100))
        return figure
