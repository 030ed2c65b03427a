"""A report in words."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from feint.intervals import clopper_pearson
from feint.report import tables
from feint.threats.block import budget_in_levels
from feint.threats.columns import FREE

if TYPE_CHECKING:
    from feint.report.report import Report


def verdict(report: "Report") -> str:
    """The answer in one sentence."""
    noun = "accuracy" if report.result.settings["labelled"] else "stability"
    threat = threat_in_words(report)
    if report.median_distance is not None:
        if math.isnan(report.median_distance):
            return f"Under {threat}, no example was found for a correctly classified sample."
        if math.isinf(report.median_distance):
            return f"Under {threat}, at least half of the samples have no example at any distance."
        goal = "change a prediction" if report.result.target is None else "reach the target"
        size = _size(report, report.median_distance)
        return f"Under {threat}, it takes a median distance of at most {size} to {goal}."
    if report.robust_accuracy is not None:
        proven = f", and proven to be at least {report.certified_accuracy:.1%}"
        proven *= bool(report.certified_accuracy)
        undecided = report.result.counts["undecided"]
        doubt = f", if the {undecided:,} undecided samples count as wrong" * bool(undecided)
        return f"Under {threat}, {noun} is at most {report.robust_accuracy:.1%}{doubt}{proven}."
    return f"Under {threat}, at least {report.success_rate:.1%} of the samples reach the target."


def rows(report: "Report") -> list[tuple[str, str]]:
    """The figures behind the verdict, each with its name."""
    result, labelled = report.result, report.result.settings["labelled"]
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items() if count)
    lines = [("Samples", f"{len(result):,}: {counts}")]
    if labelled:
        lines.append(("Clean accuracy", f"{report.clean_accuracy:.1%}"))
    name, bound, at = "Robust accuracy" if labelled else "Stability", "at most", report.accuracy_at
    if result.target is not None:
        name, bound, at = "Success rate", "at least", report.success_rate_at
    single = isinstance(report.threat.eps, float)
    for row, eps in enumerate(
        _milestones(report) if report.threat.eps is None else report.threat.budgets
    ):
        low, high = clopper_pearson((share := at(eps or 0)) * report.samples, report.samples)
        where = "" if single else f" at eps {_size(report, eps or 0)}"
        text = f"{bound} {share:.1%}{where} (95% interval {low:.1%} to {high:.1%})"
        lines.append(("" if row else name, text))
    if report.certified_accuracy:
        lines.append(("Certified", f"at least {report.certified_accuracy:.1%}, by proof"))
    if report.threat.eps is None and result.lower_bound.any():
        optimal = result.optimal[result.status == "broken"]
        lines.append(("Proven least", f"{optimal.sum():,} of {len(optimal):,} distances"))
    if (violations := report.violations) is not None:
        lines += tables.violation_figures(violations)
    if (columns := report.columns) is not None:
        lines += tables.column_figures(columns)
    if methods := Counter(result.method[result.status == "broken"].tolist()).most_common():
        lines.append(("Broken by", ", ".join(f"{name} ({count:,})" for name, count in methods)))
    return [*lines, ("Cost", str(result.cost))]


def _milestones(report: "Report") -> list[float]:
    """A few of the distances found, from small to large."""
    found = report.result.distance[report.result.status == "broken"]
    shares = (0.1, 0.25, 0.5, 0.75, 0.9)
    return np.unique(np.quantile(found, shares, method="lower")).tolist() if len(found) else []


def threat_in_words(report: "Report") -> str:
    name, eps = report.threat.name, report.threat.budgets[-1]
    return name if eps is None else f"{name} at eps {_size(report, eps)}"


def _size(report: "Report", eps: float) -> str:
    name, levels = report.threat.name, report.result.settings["levels"]
    if 0 < eps <= FREE:
        return "0 (free changes)"
    if levels == 1 or name == "L0":
        return f"{eps:.4g}"
    budget = budget_in_levels(eps, levels, per_feature=name == "Linf")
    return f"{eps:.4g} ({budget:.4g} of {levels} levels)"
