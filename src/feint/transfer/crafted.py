"""What `craft` gives back."""

from typing import Any

import numpy as np

from feint.core.findings import Finding
from feint.core.intervals import Rate
from feint.core.outcome import PageParts, Terms
from feint.search.result import Result

_BLIND = Finding(
    "transfer_only", "An attacker who sees the victim does better: use evaluate for that."
)


class Crafted(Result):
    """A result whose `adversarial` holds a perturbation of every sample, successful or not.

    Statuses, predictions and scores are the victim's, or without one the first surrogate's.
    `details["size"]` is the size of each perturbation. `cost` counts the passes of all models.
    """

    kind = "transfer"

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
        return self._rate.share if self.settings["victim"] else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `transfer_rate`."""
        return self._rate.interval if self.settings["victim"] else None

    @property
    def _rate(self) -> Rate:
        return Rate.of(self.success[self.eligible])

    @property
    def verdict(self) -> str:
        hits, count = self.success[self.eligible].sum(), self.eligible.sum()
        judge = "victim" if self.settings["victim"] else "surrogate"
        verb = "fools" if self.target is None else "reaches the target on"
        return (
            f"{self.settings['method']} under {self.threat} {verb} the {judge} on {hits} of the "
            f"{count} samples that it got right."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        if self.settings["victim"] and self.eligible.any():
            return [*self.clean_figures, ("Transfer rate", str(self._rate))]
        return self.clean_figures

    @property
    def caveats(self) -> list[Finding]:
        return [_BLIND]

    @property
    def terms(self) -> Terms:
        return Terms(targeted=self.target is not None)

    def json_figures(self) -> dict[str, Any]:
        return super().json_figures() | {"transfer_rate": self.transfer_rate}

    def page_parts(self) -> PageParts:
        return PageParts()
