"""What `craft` gives back."""

import math

import numpy as np

from feint.core.intervals import clopper_pearson
from feint.core.terminal import printable
from feint.search.result import Result


class Crafted(Result):
    """A result whose `adversarial` holds a perturbation of every sample, successful or not.

    Statuses, predictions and scores are the victim's, or without one the first surrogate's.
    `details["size"]` is the size of each perturbation. `cost` counts the passes of all models.
    """

    @property
    def success(self) -> np.ndarray:
        """Whether the returned example meets the goal. Perturbing can mend a misclassified one."""
        met = (
            self.prediction != self.label if self.target is None else self.prediction == self.target
        )
        return super().success & (met | (self.status == "broken"))

    @property
    def eligible(self) -> np.ndarray:
        """Whether the judging model got the sample right before the attack."""
        return self.counted & (self.clean_correct > 0.5)

    @property
    def transfer_rate(self) -> float | None:
        """The share of the samples that the victim got right whose example now meets the goal.

        It is `None` without a victim, and NaN if the victim got none right.
        """
        if not self.settings["victim"]:
            return None
        return float(self.success[self.eligible].mean()) if self.eligible.any() else math.nan

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `transfer_rate`."""
        if not self.settings["victim"]:
            return None
        return clopper_pearson(int(self.success[self.eligible].sum()), int(self.eligible.sum()))

    def __repr__(self) -> str:
        hits, count = self.success[self.eligible].sum(), self.eligible.sum()
        judge = "victim" if self.settings["victim"] else "surrogate"
        verb = "fools" if self.target is None else "reaches the target on"
        lines = [
            f"{self.settings['method']} under {self.threat} {verb} the {judge} on {hits} of the "
            f"{count} samples that it got right."
        ]
        if self.interval is not None and count:
            low, high = self.interval
            lines.append(
                f"The transfer rate is {self.transfer_rate:.1%} (95% interval {low:.1%} to "
                f"{high:.1%}). An attacker who sees the victim does better: use feint.evaluate."
            )
        return "\n".join(map(printable, [*lines, *self.findings, f"Cost: {self.cost}."]))
