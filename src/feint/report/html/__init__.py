"""One self-contained HTML page for a run, or for two side by side."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from feint.core.outcome import Outcome
from feint.core.terminal import printable_lines
from feint.errors import InputError
from feint.files.drafts import replacing
from feint.report.comparison import differences, side_by_side
from feint.report.html.examples import examples_of, figure_uri
from feint.report.report import Report, result_of
from feint.report.saving import check_outcome
from feint.search.breakdowns import amount

_MOST_ROWS = 1000
_SHARES = ("accuracy", "rate", "accuracy_high", "rate_high", "changed", "reliance", "agreement")
_NOT_SETTINGS = ("command", "seed", "versions", "class_names", "sample_names", "examples")


def page(*runs: Outcome, examples: bool = True, names: tuple[str, ...] = ()) -> str:
    """The HTML for one run or two. Without `examples`, it holds no input data."""
    if len(runs) not in (1, 2):
        raise InputError(f"A page shows one run, or two side by side, not {len(runs)}.")
    for run in runs:
        check_outcome(run)
    names, alone = names or ("First run", "Second run"), len(runs) == 1
    views = [
        _view(run if examples else run.without_examples(), alone) | {"name": name}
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
        differences=[] if alone else differences(*runs),
        comparison=[] if alone else side_by_side(*runs),
        curves=None if alone else _curves(runs, names),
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


def write_page(path: Path, text: str, *, overwrite: bool) -> None:
    """Its last line shows that Feint wrote it, and that nobody has edited it."""
    # A file name may hold bytes that are no text.
    content = text.encode(errors="replace")
    with replacing(path, is_page if overwrite else None) as file:
        file.write(content + _seal(content))


def is_page(path: Path) -> bool:
    content, length = path.read_bytes(), len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


def _seal(content: bytes) -> bytes:
    return f"\n<!-- Written by Feint. SHA-256: {hashlib.sha256(content).hexdigest()} -->\n".encode()


def _curves(runs: tuple[Outcome, ...], names: tuple[str, ...]) -> str | None:
    """The curves of both reports on one pair of axes, if they measure the same thing."""
    from feint.core.plotting import literal

    pairs = zip(runs, names, strict=True)
    drawn = [(run, name) for run, name in pairs if isinstance(run, Report) and run.has_curve]
    if len({(run.threat.name, run.terms.targeted) for run, _ in drawn}) != 1:
        return None
    axes = None
    for run, name in drawn:
        # Matplotlib hides labels that begin with "_".
        figure = run.plot(axes, " " + literal(name))
        axes = figure.axes[0]
    return figure_uri(figure)


def _view(run: Outcome, alone: bool) -> dict[str, Any]:
    parts, result, settings = run.page_parts(), result_of(run), run.settings
    plot = parts.plot
    if parts.plot_shows_samples and not run.has_examples:
        plot = None
    if isinstance(run, Report) and not alone:  # The two curves share one plot.
        plot = None
    gallery = [] if result is None else examples_of(result)
    return {
        "verdict": run.verdict,
        "terms": run.terms.meanings,
        "figures": run.figures,
        "findings": run.shown_findings,
        "plot": plot and figure_uri(plot()),
        "plot_title": parts.plot_title,
        "tables": {title: _table(frame) for title, frame in parts.tables.items()},
        "gallery": gallery,
        "holds_data": gallery or parts.tables_show_samples or (plot and parts.plot_shows_samples),
        "command": settings.get("command"),
        "threat": None if result is None else repr(result.threat),
        "seed": settings.get("seed"),
        "versions": settings.get("versions", {}),
        "settings": {
            name.replace("_", " "): value
            for name, value in settings.items()
            if name not in _NOT_SETTINGS and isinstance(value, str | int | float)
        },
    }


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
