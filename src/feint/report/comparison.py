"""Two runs side by side."""

import io
from typing import Any

from feint.core.findings import Finding
from feint.core.json_values import SCHEMA
from feint.core.outcome import Outcome
from feint.core.terminal import printable
from feint.report.report import result_of
from feint.search.privacy import Withheld


def side_by_side(first: Outcome, second: Outcome) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value in both runs."""
    columns: list[dict[str, str]] = []
    for run in (first, second):
        figures, last = dict[str, str](), ""
        for name, value in run.figures:
            last, value = printable(name) or last, printable(value)
            figures[last] = f"{figures[last]}\n{value}" if last in figures else value
        columns.append(figures)
    left, right = columns
    return [(name, left.get(name, ""), right.get(name, "")) for name in left | right]


def differences(first: Outcome, second: Outcome) -> list[Finding]:
    """Why two runs' figures may not be comparable."""
    if first.kind != second.kind:
        return [Finding("other_kind", "The runs are of different kinds.")]
    a, b = result_of(first), result_of(second)
    if a is None or b is None:
        return []
    notes = []
    if withheld := any(isinstance(side.threat.domain, Withheld) for side in (a, b)):
        a, b = a.without_examples(), b.without_examples()
    if a.threat != b.threat or (a.target is None) != (b.target is None):
        notes.append(Finding("other_threat", "The threats differ."))
    elif withheld:
        notes.append(Finding("withheld_domains", "The domains were withheld, and may differ."))
    if a.label.tolist() != b.label.tolist():
        notes.append(Finding("other_samples", "The samples differ."))
    if any(a.settings.get(key) != b.settings.get(key) for key in ("method", "effort", "queries")):
        notes.append(Finding("other_method", "The methods or efforts differ."))
    return notes


def as_json(first: Outcome, second: Outcome) -> dict[str, Any]:
    findings = differences(first, second)
    return {
        "schema": SCHEMA,
        "kind": "comparison",
        "runs": [first.to_json(), second.to_json()],
        "findings": findings,
        "finding_codes": [finding.code for finding in findings],
    }


def as_text(first: Outcome, second: Outcome, names: tuple[str, ...]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(printable(name), ratio=1, overflow="fold") for name in names]
    table = Table("", *columns, box=box.ASCII2, expand=True)
    table.add_row("Verdict", printable(first.verdict), printable(second.verdict))
    for row in side_by_side(first, second):
        table.add_row(*row)
    findings = ["\n".join(map(printable, run.shown_findings)) for run in (first, second)]
    if any(findings):
        table.add_row("Findings", *findings)
    text = io.StringIO()
    Console(file=text, width=110, markup=False, emoji=False, highlight=False).print(table)
    return (text.getvalue() + " ".join(differences(first, second))).rstrip()
