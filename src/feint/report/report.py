"""What `evaluate` gives back."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from feint import checks
from feint.errors import InputError
from feint.intervals import clopper_pearson
from feint.report import summary, tables
from feint.result import STATUSES, Cost, Result
from feint.store import write_result
from feint.summarised import Summarised
from feint.threats.norms import Threat

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Report(Summarised):
    """A model's accuracy under a threat. Accuracies are shares in [0, 1].

    Attributes:
        result: The outcome for each sample.
    """

    result: Result

    @property
    def threat(self) -> Threat:
        return self.result.threat

    @property
    def findings(self) -> list[str]:
        """What Feint noticed about the model, and what it did about it."""
        return self.result.findings

    @property
    def cost(self) -> Cost:
        return self.result.cost

    @property
    def samples(self) -> int:
        """How many samples the rates are over."""
        return int(self.result.counted.sum())

    @property
    def clean_accuracy(self) -> float:
        return self._share(self.result.clean_correct)

    @property
    def robust_accuracy(self) -> float | None:
        """The share that survived or is certified: an upper bound.

        With a list of eps it is that at the largest. It is `None` with a target or without eps.
        """
        return self._share(self._robust) if self._has_accuracy else None

    @property
    def certified_accuracy(self) -> float | None:
        """The share that is proven robust: a lower bound. `None` where `robust_accuracy` is."""
        return self._share(self.result.status == "certified") if self._has_accuracy else None

    @property
    def median_distance(self) -> float | None:
        """The median of the distances found for correctly classified samples. `None` with eps."""
        if self.threat.eps is not None:
            return None
        result = self.result
        right = (result.clean_correct >= 0.5) & np.isin(result.status, ("broken", "certified"))
        return float(np.median(result.distance[right])) if right.any() else math.nan

    def accuracy_at(self, eps: float) -> float:
        """The accuracy, at most, at any eps if the threat had none, or else at one of its own."""
        if self.result.target is not None:
            raise InputError("A targeted run has no accuracy under attack; use success_rate_at.")
        result, place = self.result, self._place(eps)
        if "correct_at_eps" in result.details:
            right = result.details["correct_at_eps"][:, place]
        elif place is None:
            right = (result.status != "undecided") * result.clean_correct
        else:
            right = self._robust
        if result.settings["random_model"] and place is not None:
            return self._share(right)
        return self._share(right * ~self._broken_at(eps))

    def success_rate_at(self, eps: float) -> float:
        """The share with an example within eps. The same values are allowed as in `accuracy_at`."""
        self._place(eps)
        return self._share(self._broken_at(eps))

    @property
    def curve(self) -> "pd.Series":
        """Accuracy, or with a target the success rate, at each eps where it is known to change."""
        import pandas as pd

        result = self.result
        name = "accuracy" if result.target is None else "success_rate"
        if self.threat.eps is not None:
            rate = self.accuracy_at if result.target is None else self.success_rate_at
            budgets = np.atleast_1d(self.threat.eps)
            return pd.Series([rate(eps) for eps in budgets], budgets, name=name).rename_axis("eps")
        weight = result.clean_correct if result.target is None else np.ones(len(result))
        steps = pd.Series(weight[result.success], result.distance[result.success], dtype=float)
        broken = steps.groupby(level=0).sum().reindex(np.union1d(steps.index, [0]), fill_value=0)
        share = broken.cumsum() / self.samples
        if result.target is None:
            share = (self._share(weight * (result.status != "undecided")) - share).clip(lower=0)
        return share.rename(name).rename_axis("eps")

    def plot(self, axes: "Axes | None" = None, label: str | None = None) -> "Figure":
        """Draws `curve`, on new axes or given ones. Keep it with `.savefig(path)`."""
        from feint.report.curve import draw_curve

        return draw_curve(self, axes, label)

    @property
    def success_rate(self) -> float:
        return self.result.success_rate

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval of `robust_accuracy`.

        With a target it is that of `success_rate`, and without eps that of `clean_accuracy`.
        It covers the choice of samples, not what a stronger attack might find.
        """
        share = self.robust_accuracy
        if share is None:
            share = self.clean_accuracy if self.threat.eps is None else self.success_rate
        return clopper_pearson(share * self.samples, self.samples)

    @property
    def by_class(self) -> "pd.DataFrame":
        """The rates and the count of each status, with a row per label."""
        import pandas as pd

        result = self.result
        rates: dict[str, np.ndarray] = {"clean_accuracy": result.clean_correct}
        if self._has_accuracy:
            rates["robust_accuracy"] = self._robust
        else:
            rates["success_rate"] = result.success
        columns = {name: values.astype(float) for name, values in rates.items()}
        totals = {"samples": "sum"} | dict.fromkeys(rates, "mean")
        if self.threat.eps is None:
            columns["median_distance"] = np.where(
                result.status == "broken", result.distance, np.nan
            )
            totals["median_distance"] = "median"
        counts = {status: result.status == status for status in STATUSES if status != "skipped"}
        frame = pd.DataFrame({"label": result.label, "samples": 1} | columns | counts)
        return frame[result.counted].groupby("label").agg(totals | dict.fromkeys(counts, "sum"))

    @property
    def columns(self) -> "pd.DataFrame | None":
        """For a table, a row per column, with those that attacks lean on most first.

        `may_fall` and `may_rise` are in the column's own units. `changed` is the share of the
        examples that change it, and `reliance` its share of what makes them work.
        """
        return tables.column_table(self.result)

    @property
    def violations(self) -> "pd.DataFrame | None":
        """Given `harmful`: the share of harmful samples that pass (`integrity`), and of benign
        ones that are blocked (`availability`), untouched and under attack.
        """
        return tables.violation_table(self.result)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the report, examples included, for `feint.load`."""
        write_result(Path(path).expanduser(), "evaluation", self.result)

    @property
    def verdict(self) -> str:
        return summary.verdict(self)

    @property
    def figures(self) -> list[tuple[str, str]]:
        return summary.rows(self)

    @property
    def _has_accuracy(self) -> bool:
        return self.result.target is None and self.threat.eps is not None

    @property
    def _robust(self) -> np.ndarray:
        """Per sample, the share of calls that are right under attack."""
        if "correct_at_eps" in self.result.details:
            return self.result.details["correct_at_eps"][:, -1]
        return self.result.correct * (self.result.status != "undecided")

    def _place(self, eps: float) -> int | None:
        """Which of the threat's own values eps is; `None` if the threat has none."""
        checks.positive("eps", eps, or_zero=True)
        if self.threat.eps is None:
            return None
        for place, budget in enumerate(self.threat.budgets):
            if math.isclose(eps, budget or 0, rel_tol=1e-6):
                return place
        raise InputError(
            f"This run was under {self.threat}, so it does not know the figure at eps {eps:g}. "
            "Evaluate without eps for the whole curve, or with a list that holds this value."
        )

    def _broken_at(self, eps: float) -> np.ndarray:
        # On a grid, eps stands for whole levels however its float was rounded.
        slack = 1 + 1e-6 * (self.result.settings["levels"] > 1)
        return self.result.success & (self.result.distance <= eps * slack)

    def _share(self, values: np.ndarray) -> float:
        return float(values[self.result.counted].mean(dtype=np.float64))
