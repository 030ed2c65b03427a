"""`feint demo`, `feint report` and `feint trace`."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feint.cli.options import number, with_groups
from feint.cli.replies import Reply
from feint.errors import InputError

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


@with_groups
def demo(
    out: Annotated[
        Path | None, Option(help="Where the picture goes. By default, a new feint-demo.png here.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds training and attack.")] = 0,
    as_object: Json = False,
) -> Reply:
    """Attack an ordinary and an adversarially trained network on small digits.

    \b
    Example:
      feint demo --out digits.png
    """
    from feint.cli.demo import run_demo

    return run_demo(out, seed, as_object)


@with_groups
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A stored run, or the folder that has it.")],
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A second one, to set beside it.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="PAGE", help="An .html file, or a folder, for the page.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a page of Feint's.")] = False,
    no_examples: Annotated[
        bool, Option("--no-examples", help="Keep every value of the inputs out of all output.")
    ] = False,
    as_object: Json = False,
) -> Reply:
    """Show a stored run, or two side by side, and write its page.

    \b
    Examples:
      feint report results --out shareable.html --no-examples
      feint report results hardened --out comparison.html
    """
    from feint.cli.folder import RUN
    from feint.cli.output import printed
    from feint.report import comparison, html, saving
    from feint.search.privacy import without_examples

    paths = [path.expanduser() for path in (run, other) if path is not None]
    names = tuple(map(str, paths))
    runs = [saving.load(path / RUN if path.is_dir() else path) for path in paths]
    if no_examples:
        runs = list(map(without_examples, runs))
    if len(runs) == 1:
        text = printed(runs[0], as_object)
    elif as_object:
        text = json.dumps(comparison.as_json(*runs))
    else:
        text = comparison.as_text(runs[0], runs[1], names)
    if out is None:
        return Reply(text)
    path = _page_path(out.expanduser(), overwrite)
    return Reply(text, path, partial(_write_page, path, html.page(*runs, names=names), overwrite))


def _page_path(out: Path, overwrite: bool) -> Path:
    from feint.cli.folder import PAGE
    from feint.files.drafts import check_free
    from feint.report.html import is_page

    if out.suffix.lower() not in (".html", ".htm"):
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError:
            raise InputError(f"--out must be an .html file or a folder, not {out}.") from None
        out /= PAGE
    check_free(out, is_page if overwrite else None)
    return out


def _write_page(path: Path, text: str, overwrite: bool) -> None:
    from feint.cli.folder import PAGE
    from feint.files.locks import LOCK, locked
    from feint.report.html import write_page

    with ExitStack() as stack:
        # A run that is at work in the folder will need this name.
        if path.name == PAGE and (path.parent / LOCK).exists():
            stack.enter_context(locked(path.parent))
        write_page(path, text, overwrite=overwrite)


@with_groups
def trace(
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="One for each output.")],
    at: Annotated[str, Option(help="The point: a=2,b=5, or 2,5 in alphabetical order.")],
    mode: Annotated[str, Option(help="auto, forward, reverse, numerical or symbolic.")] = "auto",
    as_object: Json = False,
) -> Reply:
    """Differentiate formulas at a point, and show the working.

    \b
    Example:
      feint trace "ln(a) + a*b - sin(b)" --at a=2,b=5 --mode reverse
    """
    from feint import autodiff
    from feint.core.json_values import SCHEMA, plain

    pairs = [part.rpartition("=") for part in at.split(",")]
    point = {name.strip(): number("--at", value) for name, _, value in pairs}
    if ("" in point and len(point) > 1) or ("" not in point and len(point) < len(pairs)):
        raise InputError(f"--at must name each input once, or none of them: {at!r}.")
    values = tuple(number("--at", value) for *_, value in pairs) if "" in point else point
    done = autodiff.trace(formulas if len(formulas) > 1 else formulas[0], values, mode)  # type: ignore[arg-type]
    if not as_object:
        return Reply(repr(done))
    names = ("value", "jacobian", "inputs", "outputs", "mode", "passes", "table")
    facts = {"schema": SCHEMA, "kind": "trace"} | {name: getattr(done, name) for name in names}
    return Reply(json.dumps(plain(facts)))
