"""A report in words."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from feint.report import tables
from feint.report.ranges import Range
from feint.threats.block import budget_in_levels
from feint.threats.tabular.columns import FREE

if TYPE_CHECKING:
    from feint.report.report import Report


def verdict(report: "Report") -> str:
    """The answer in one sentence."""
    opening = f"Under {threat_in_words(report)}"
    if report.median_distance_range is not None:
        return f"{opening}, {_distance_clause(report, report.median_distance_range)}."
    shares = report.range_at(report.threat.budgets[-1] or 0)
    doubt = _doubt(report, shares)
    if report.result.target is not None:
        clause = f"at least {shares.low:.1%} of the samples reach the target"
    else:
        noun = "accuracy" if report.result.settings["labelled"] else "stability"
        clause = f"{noun} is at most {shares.high:.1%}"
    if doubt:
        clause += f" ({doubt})"
    if report.certified_accuracy:
        clause += f", and proven to be at least {report.certified_accuracy:.1%}{_scales(report)}"
    return f"{opening}, {clause}."


def _distance_clause(report: "Report", medians: Range) -> str:
    undecided = _undecided_samples(report.result.counts["undecided"])
    if math.isinf(medians.low):
        return f"at least half of the samples have no example at any distance{_scales(report)}"
    if report.median_distance is None or math.isnan(report.median_distance):
        return "no example was found for a correctly classified sample"
    if math.isinf(medians.high):
        return f"the median distance has no upper bound, since nothing was found for {undecided}"
    goal = "change a prediction" if report.result.target is None else "reach the target"
    clause = f"it takes a median distance of at most {_size(report, medians.high)} to {goal}"
    if medians.low < medians.high:
        clause += f" ({medians.low:.4g} with {undecided} taken as 0)"
    return clause


def _doubt(report: "Report", shares: Range) -> str | None:
    """The other end of a share's range, if undecided samples leave one."""
    count = round((shares.high - shares.low) * report.samples)
    if not count:
        return None
    counts = f"{_undecided_samples(count)} {'counts' if count == 1 else 'count'}"
    if report.result.target is None:
        return f"{shares.low:.1%} if {counts} as wrong"
    return f"{shares.high:.1%} if {counts} as reaching it"


def _undecided_samples(count: int) -> str:
    return "the undecided sample" if count == 1 else f"the {count:,} undecided samples"


def _scales(report: "Report") -> str:
    """What a proof's inferred scales came from. Other rows would prove something else."""
    source = report.result.settings.get("scales_from")
    return f", on scales from {source}" if source else ""


def rows(report: "Report") -> list[tuple[str, str]]:
    """The figures behind the verdict, each with its name."""
    result, labelled = report.result, report.result.settings["labelled"]
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items() if count)
    lines = [("Samples", f"{len(result):,}: {counts}")]
    if labelled:
        lines.append(("Clean accuracy", f"{report.clean_accuracy:.1%}"))
    name = "Robust accuracy" if labelled else "Stability"
    if result.target is not None:
        name = "Success rate"
    single = isinstance(report.threat.eps, float)
    for row, eps in enumerate(
        _milestones(report) if report.threat.eps is None else report.threat.budgets
    ):
        shares = report.range_at(eps or 0)
        text = f"at most {shares.high:.1%}"
        if result.target is not None:
            text = f"at least {shares.low:.1%}"
        if not single:
            text += f" at eps {_size(report, eps or 0)}"
        remarks = ["95% interval {:.1%} to {:.1%}".format(*shares.interval(report.samples))]
        if doubt := _doubt(report, shares):
            remarks.insert(0, doubt)
        text += f" ({'; '.join(remarks)})"
        lines.append(("" if row else name, text))
    if report.certified_accuracy:
        proven = f"at least {report.certified_accuracy:.1%}, by proof"
        lines.append(("Certified", proven + _scales(report)))
    if report.threat.eps is None and result.lower_bound.any():
        optimal = result.optimal[result.status == "broken"]
        proven = f"{optimal.sum():,} of {len(optimal):,} distances"
        lines.append(("Proven least", proven + _scales(report)))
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
