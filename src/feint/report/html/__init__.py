"""One self-contained HTML page for a run, or for two side by side."""

import math
import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint.core.terminal import printable_lines
from feint.errors import InputError
from feint.report.as_json import summarised
from feint.report.comparison import differences, side_by_side
from feint.report.curve import draw_curve
from feint.report.html.examples import class_name, examples_of
from feint.report.html.files import write_page
from feint.report.html.pictures import figure_uri
from feint.report.report import Report
from feint.report.saving import kind_of
from feint.report.tables import amount
from feint.report.terms import terms_of
from feint.search.privacy import has_examples, without_examples
from feint.search.result import Result

_MOST_ROWS = 1000
_SHARES = ("accuracy", "rate", "accuracy_high", "rate_high", "changed", "reliance", "agreement")
# The plots of these kinds show no samples.
_ABSTRACT = ("evaluation", "transfer matrix", "loss slice", "substitute", "teaching")
_NOT_SETTINGS = ("command", "seed", "versions", "class_names", "sample_names", "examples")


def page(*runs: Any, examples: bool = True, names: tuple[str, ...] = ()) -> str:
    """The HTML for one run or two. Without `examples`, it holds no input data."""
    if len(runs) not in (1, 2):
        raise InputError(f"A page shows one run, or two side by side, not {len(runs)}.")
    names = names or ("First run", "Second run")
    views = [
        _view(run, examples, len(runs) == 1) | {"name": name}
        for run, name in zip(runs, names, strict=False)
    ]
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    text = environment.get_template("page.html").render(
        runs=views,
        holds_data=any(view["holds_data"] for view in views),
        differences=differences(*runs) if len(runs) == 2 else [],
        comparison=side_by_side(*runs) if len(runs) == 2 else [],
        curves=_curves(runs, names) if len(runs) == 2 else None,
    )
    return printable_lines(text)


def save_page(
    run: Any, path: str | os.PathLike[str], *, examples: bool = True, overwrite: bool = False
) -> None:
    """Writes the page for a report or any other outcome, or for a pair of them.

    Args:
        examples: `False` keeps every value of the inputs off the page.
        overwrite: Replaces a page that Feint wrote, and no other file.
    """
    text = page(*(run if isinstance(run, tuple | list) else [run]), examples=examples)
    write_page(Path(path).expanduser(), text, overwrite=overwrite)


def _has_curve(run: Any) -> bool:
    return isinstance(run, Report) and not isinstance(run.threat.eps, float)


def _curves(runs: tuple[Any, ...], names: tuple[str, ...]) -> str | None:
    drawn = [(run, name) for run, name in zip(runs, names, strict=True) if _has_curve(run)]
    if len({(run.threat.name, run.result.target is None) for run, _ in drawn}) != 1:
        return None
    axes = None
    for run, name in drawn:
        # Matplotlib reads dollar signs as mathematics, and hides labels that begin with "_".
        axes = draw_curve(run, axes, " " + name.replace("$", r"\$")).axes[0]
    assert axes is not None
    return figure_uri(axes.figure)


def _view(run: Any, examples: bool, alone: bool) -> dict[str, Any]:
    kind = kind_of(run)
    if not examples:
        run = without_examples(run)
    view, inner = summarised(run), getattr(run, "result", run)
    examples = has_examples(inner)
    settings, plot, tables = inner.settings, None, {}
    has_plot = _has_curve(run) and alone if isinstance(inner, Result) else hasattr(run, "plot")
    if has_plot and (examples or kind in _ABSTRACT):
        plot = figure_uri(run.plot())
    if kind in ("evaluation", "attack"):
        report = Report(inner)
        by_class = report.by_class.rename(index=lambda label: class_name(inner, label))
        if kind == "attack":
            by_class = by_class.drop(columns=by_class.filter(like="robust_accuracy"))
        by_class = by_class.loc[
            :, (by_class != 0).any() | by_class.columns.str.contains("accuracy")
        ]
        tables = {"Harm": report.violations, "Columns": report.columns, "By class": by_class}
        tables = {title: _without_idle_ends(frame) for title, frame in tables.items()}
    elif kind == "transfer matrix":
        tables = {"Rates, with sources in rows": run.rates.map("{:.1%}".format, na_action="ignore")}
    gallery = examples_of(inner) if examples and isinstance(inner, Result) else []
    return {
        "verdict": view.verdict,
        "terms": terms_of(run),
        "figures": view.figures,
        "findings": view.findings,
        "plot": plot,
        "plot_title": "Against eps" if isinstance(inner, Result) else "Picture",
        "tables": {title: _table(frame) for title, frame in tables.items() if frame is not None},
        "gallery": gallery,
        "holds_data": bool(gallery)
        or (plot is not None and kind not in _ABSTRACT)
        or (examples and "Columns" in tables and tables["Columns"] is not None),
        "command": settings.get("command"),
        "threat": repr(inner.threat) if isinstance(inner, Result) else None,
        "seed": settings.get("seed"),
        "versions": settings.get("versions", {}),
        "settings": {
            name.replace("_", " "): value
            for name, value in settings.items()
            if name not in _NOT_SETTINGS and isinstance(value, str | int | float)
        },
    }


def _without_idle_ends(frame: Any) -> Any:
    """The table without the ends of ranges that no undecided sample has opened."""
    if frame is None:
        return None
    idle = [
        name + end
        for name in frame
        for end in ("_low", "_high")
        if name + end in frame and frame[name + end].equals(frame[name])
    ]
    return frame.drop(columns=idle)


def _table(frame: Any) -> dict[str, Any]:
    def text(column: str, value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if not isinstance(value, float):
            return str(value)
        if math.isnan(value):
            return ""
        return f"{value:.1%}" if column.endswith(_SHARES) else amount(value)

    names = [str(name) for name in frame.columns]
    rows = frame.iloc[:_MOST_ROWS].itertuples()
    return {
        "head": [
            frame.index.name or "",
            *(name.replace("_", " ") if name.islower() else name for name in names),
        ],
        "rows": [[str(row[0]), *map(text, names, row[1:])] for row in rows],
        "more": max(0, len(frame) - _MOST_ROWS),
    }
