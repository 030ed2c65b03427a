"""Two runs side by side."""

import io
from typing import Any

from feint.core.json_values import SCHEMA
from feint.core.terminal import printable
from feint.report import as_json as single
from feint.report.as_json import summarised
from feint.report.saving import kind_of
from feint.search.privacy import Withheld, without_examples
from feint.search.result import Result


def side_by_side(first: Any, second: Any) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value in both runs."""
    columns: list[dict[str, str]] = []
    for run in (first, second):
        figures, last = dict[str, str](), ""
        for name, value in summarised(run).figures:
            last, value = printable(name) or last, printable(value)
            figures[last] = f"{figures[last]}\n{value}" if last in figures else value
        columns.append(figures)
    return [(name, *(side.get(name, "") for side in columns)) for name in columns[0] | columns[1]]  # type: ignore[misc]


def differences(first: Any, second: Any) -> list[str]:
    """Why two runs' figures may not be comparable."""
    if kind_of(first) != kind_of(second):
        return ["The runs are of different kinds."]
    a, b = (getattr(run, "result", run) for run in (first, second))
    if not isinstance(a, Result):
        return []
    withheld = any(isinstance(side.threat.domain, Withheld) for side in (a, b))
    if withheld:
        a, b = without_examples(a), without_examples(b)
    other_threat = a.threat != b.threat or (a.target is None) != (b.target is None)
    notes = {
        "The threats differ.": other_threat,
        "The domains were withheld, and may differ.": withheld and not other_threat,
        "The samples differ.": a.label.tolist() != b.label.tolist(),
        "The methods or efforts differ.": any(
            a.settings.get(name) != b.settings.get(name) for name in ("method", "effort", "queries")
        ),
    }
    return [note for note, applies in notes.items() if applies]


def as_json(first: Any, second: Any) -> dict[str, Any]:
    runs = [single.as_json(run) for run in (first, second)]
    return {
        "schema": SCHEMA,
        "kind": "comparison",
        "runs": runs,
        "findings": differences(first, second),
    }


def as_text(first: Any, second: Any, names: tuple[str, ...]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(printable(name), ratio=1, overflow="fold") for name in names]
    table = Table("", *columns, box=box.ASCII2, expand=True)
    views = [summarised(run) for run in (first, second)]
    table.add_row("Verdict", *(printable(view.verdict) for view in views))
    for row in side_by_side(first, second):
        table.add_row(*row)
    if any(view.findings for view in views):
        table.add_row("Findings", *("\n".join(map(printable, view.findings)) for view in views))
    Console(
        file=(text := io.StringIO()), width=110, markup=False, emoji=False, highlight=False
    ).print(table)
    return (text.getvalue() + " ".join(differences(first, second))).rstrip()
