"""What `evaluate` gives back."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from feint.core.findings import Finding
from feint.core.intervals import Range
from feint.core.outcome import Cost, Outcome, PageParts, Terms
from feint.files.store import write_outcome
from feint.report.accuracies import Accuracies
from feint.search.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Report(Accuracies, Outcome):
    """A model's accuracy under a threat. Accuracies are shares in [0, 1].

    Attributes:
        result: The outcome for each sample. The findings, cost and settings are its own.
    """

    kind = "evaluation"

    findings: list[Finding] = field(init=False)
    cost: Cost = field(init=False)
    settings: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        for name in ("findings", "cost", "settings"):
            object.__setattr__(self, name, getattr(self.result, name))

    def annotated(self, findings: Iterable[Finding] = (), **settings: Any) -> Self:
        return replace(self, result=self.result.annotated(findings, **settings))

    def without_examples(self) -> Self:
        return replace(self, result=self.result.without_examples())

    def save(self, path: str | os.PathLike[str], *, examples: bool = True) -> None:
        """Stores the report for `feint.load`, as `feint.save` does."""
        result = self.result if examples else self.result.without_examples()
        write_outcome(Path(path).expanduser(), self.kind, result)

    @property
    def has_curve(self) -> bool:
        """Whether the figures are known at more than one eps."""
        return not isinstance(self.threat.eps, float)

    def plot(self, axes: "Axes | None" = None, label: str | None = None) -> "Figure":
        """Draws `curve` and `curve_high`, on new or given axes. Keep it with `.savefig(path)`."""
        from feint.report.curve import draw_curve

        return draw_curve(self, axes, label)

    @property
    def verdict(self) -> str:
        result = self.result
        if (medians := self.median_distance_range) is not None:
            return f"Under {result.threat_in_words}, {self._distance_clause(medians)}."
        shares = self.range_at(self.threat.budgets[-1] or 0)
        if result.target is not None:
            clause = f"at least {shares.low:.1%} of the samples reach the target"
        else:
            noun = "accuracy" if self.settings["labelled"] else "stability"
            clause = f"{noun} is at most {shares.high:.1%}"
        if doubt := self._doubt(shares):
            clause += f" ({doubt})"
        if proven := self.certified_accuracy:
            clause += f", and proven to be at least {proven:.1%}{result.scales_in_words}"
        return f"Under {result.threat_in_words}, {clause}."

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        name = "Robust accuracy" if self.settings["labelled"] else "Stability"
        if self.result.target is not None:
            name = "Success rate"
        budgets = self._milestones() if self.threat.eps is None else self.threat.budgets
        rates = [("" if row else name, self._rate_at(eps or 0)) for row, eps in enumerate(budgets)]
        return [*self.result.clean_figures, *rates, *self.result.search_figures]

    @property
    def terms(self) -> Terms:
        return self.result.terms

    def json_figures(self) -> dict[str, Any]:
        figures = self.result.json_figures() | {
            "interval": self.interval,
            "robust_accuracy": self.robust_accuracy,
            "robust_range": self.robust_range,
            "certified_accuracy": self.certified_accuracy,
            "median_distance": self.median_distance,
            "median_distance_range": self.median_distance_range,
            "by_class": self.by_class,
            "violations": self.violations,
            "columns": self.columns,
        }
        if self.has_curve:
            figures["curve"] = self.curve.to_frame().join(self.curve_high)
        return figures

    def page_parts(self) -> PageParts:
        parts = self.result.page_tables(self.by_class)
        if not self.has_curve:
            return parts
        return parts._replace(plot=self.plot, plot_shows_samples=False, plot_title="Against eps")

    def _distance_clause(self, medians: Range) -> str:
        result = self.result
        undecided = _undecided_samples(result.counts["undecided"])
        if math.isinf(medians.low):
            scales = result.scales_in_words
            return f"at least half of the samples have no example at any distance{scales}"
        if self.median_distance is None or math.isnan(self.median_distance):
            return "no example was found for a correctly classified sample"
        if math.isinf(medians.high):
            return (
                f"the median distance has no upper bound, since nothing was found for {undecided}"
            )
        goal = "change a prediction" if result.target is None else "reach the target"
        size = result.size_in_words(medians.high)
        clause = f"it takes a median distance of at most {size} to {goal}"
        if medians.low < medians.high:
            clause += f" ({medians.low:.4g} with {undecided} taken as 0)"
        return clause

    def _rate_at(self, eps: float) -> str:
        shares, targeted = self.range_at(eps), self.result.target is not None
        text = f"at least {shares.low:.1%}" if targeted else f"at most {shares.high:.1%}"
        if self.has_curve:
            text += f" at eps {self.result.size_in_words(eps)}"
        remarks = shares.as_rate(self.samples).interval_in_words
        if doubt := self._doubt(shares):
            remarks = f"{doubt}; {remarks}"
        return f"{text} ({remarks})"

    def _doubt(self, shares: Range) -> str | None:
        """The other end of a share's range, if undecided samples leave one."""
        count = round((shares.high - shares.low) * self.samples)
        if not count:
            return None
        counts = f"{_undecided_samples(count)} {'counts' if count == 1 else 'count'}"
        if self.result.target is None:
            return f"{shares.low:.1%} if {counts} as wrong"
        return f"{shares.high:.1%} if {counts} as reaching it"

    def _milestones(self) -> list[float]:
        """A few of the distances found, from small to large."""
        found = self.result.distance[self.result.status == "broken"]
        shares = (0.1, 0.25, 0.5, 0.75, 0.9)
        return np.unique(np.quantile(found, shares, method="lower")).tolist() if len(found) else []


def result_of(run: Outcome) -> Result | None:
    """What a run says of each sample, if it is a report or a result."""
    if isinstance(run, Report):
        return run.result
    return run if isinstance(run, Result) else None


def _undecided_samples(count: int) -> str:
    return "the undecided sample" if count == 1 else f"the {count:,} undecided samples"
