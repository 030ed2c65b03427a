"""A report in words, for terminals and notebooks."""

import textwrap
from collections import Counter
from html import escape
from typing import TYPE_CHECKING

from feint.threats.block import budget_in_levels

if TYPE_CHECKING:
    from feint.report.report import Report

_WIDTH = 88


def verdict(report: "Report") -> str:
    """The answer in one sentence."""
    noun = "accuracy" if report.result.settings["labelled"] else "stability"
    threat = _threat(report)
    if report.robust_accuracy is not None:
        return f"Under {threat}, {noun} is at most {report.robust_accuracy:.1%}."
    return f"Under {threat}, at least {report.success_rate:.1%} of the samples reach the target."


def rows(report: "Report") -> list[tuple[str, str]]:
    """The figures behind the verdict, each with its name."""
    result, labelled = report.result, report.result.settings["labelled"]
    interval = "95% interval {:.1%} to {:.1%}".format(*report.interval)
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items() if count)
    lines = [("Samples", f"{len(result):,}: {counts}")]
    if labelled:
        lines.append(("Clean accuracy", f"{report.clean_accuracy:.1%}"))
    if report.robust_accuracy is not None:
        name = "Robust accuracy" if labelled else "Stability"
        lines.append((name, f"at most {report.robust_accuracy:.1%} ({interval})"))
    else:
        lines.append(("Success rate", f"at least {report.success_rate:.1%} ({interval})"))
    if methods := Counter(result.method[result.status == "broken"].tolist()).most_common():
        lines.append(("Broken by", ", ".join(f"{name} ({count:,})" for name, count in methods)))
    return [*lines, ("Cost", str(result.cost))]


def as_text(report: "Report") -> str:
    def wrap(head: str, text: str) -> str:
        return textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head))

    lines = [wrap("", verdict(report)), ""]
    lines += [wrap(f"  {name:<17}", value) for name, value in rows(report)]
    if report.findings:
        lines += ["", "Findings", *(wrap("  - ", finding) for finding in report.findings)]
    return "\n".join(lines)


def as_html(report: "Report") -> str:
    left = 'style="text-align: left"'
    table = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>"
        for name, value in rows(report)
    )
    findings = "".join(f"<li>{escape(finding)}</li>" for finding in report.findings)
    return (
        f"<div><p><strong>{escape(verdict(report))}</strong></p><table>{table}</table>"
        + (f"<p>Findings</p><ul>{findings}</ul>" if findings else "")
        + "</div>"
    )


def _threat(report: "Report") -> str:
    threat, levels = report.threat, report.result.settings["levels"]
    if threat.eps is None:
        return threat.name
    eps = threat.eps
    text = f"{threat.name} at eps {eps:.4g}"
    if levels > 1 and threat.name != "L0":
        budget = budget_in_levels(eps, levels, per_feature=threat.name == "Linf")
        text += f" ({budget:.4g} of {levels} levels)"
    return text
