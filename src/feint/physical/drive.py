"""What `drive_by` gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from feint.core.intervals import clopper_pearson
from feint.core.outcome import Outcome
from feint.physical.stickers import misreading
from feint.search.privacy import keeping, require_examples
from feint.search.result import Cost

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class DriveBy(Outcome):
    """What a model made of a film.

    Attributes:
        frames: One row for each frame classified: its place in the film, the `prediction`, its
            `confidence`, the probability of the label, and whether it is a `success`. Rates are
            over the `counted` ones: those that were right when clean, or all if that is unknown.
        examples: Evenly spaced frames as the model saw them, as uint8 (N, H, W, C).
        example_rows: Their rows in `frames`.
    """

    label: Any
    target: Any
    frames: "pd.DataFrame"
    examples: np.ndarray
    example_rows: np.ndarray
    findings: list[str]
    cost: Cost
    settings: dict[str, Any]

    @property
    def success_rate(self) -> float:
        """The share of counted frames that meet the goal. It is NaN if none counts."""
        return float(self._successes.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval if frames were independent. Those of one film are not."""
        return clopper_pearson(int(self._successes.sum()), len(self._successes))

    @property
    def predictions(self) -> np.ndarray:
        return self.frames["prediction"].to_numpy()

    @property
    def longest_run(self) -> int:
        """The most successes in a row, which matters to a system that votes over time."""
        success = self.frames["success"] & self.frames["counted"]
        return int(success.groupby((~success).cumsum()).sum().max())

    @property
    def verdict(self) -> str:
        if self._successes.empty:
            return f"The model reads no clean frame as {self.label!r}, so there is no rate."
        pasted = " The stickers were pasted in: this is not a field result."
        return (
            f"The model {misreading(self.label, self.target)} in {self._successes.sum()} of "
            f"{len(self._successes)} frames ({self.success_rate:.1%})."
            + (pasted if self.settings["pasted"] else "")
        )

    @property
    def figures(self) -> list[tuple[str, str]]:
        (low, high), frames = self.interval, self.frames
        figures = [
            ("Success", f"{self.success_rate:.1%} (95% interval {low:.1%} to {high:.1%})"),
            ("Longest run", f"{self.longest_run} in a row"),
            ("Classified", f"{len(frames):,} frames, one in every {self.settings['every']}"),
        ]
        if "clean_prediction" in frames:
            figures.append(("Right when clean", f"{frames['counted'].mean():.1%}"))
        return [*figures, ("Cost", str(self.cost))]

    def without_examples(self) -> Self:
        return keeping(self, "label", "target", "frames")

    def plot(self) -> "Figure":
        """Some frames, and the model's belief along the film."""
        from feint.physical.plots import plot_drive

        require_examples(self, "the plot")
        return plot_drive(self)

    @property
    def _successes(self) -> "pd.Series":
        return self.frames["success"][self.frames["counted"]]
