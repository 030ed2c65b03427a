"""`feint demo`, `feint report` and `feint trace`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from feint.cli.options import number, with_groups
from feint.errors import InputError

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def demo(
    out: Annotated[
        Path | None, Option(help="Where the picture goes. By default, a new feint-demo.png here.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds training and attack.")] = 0,
    as_object: Json = False,
) -> None:
    """Attack an ordinary and an adversarially trained network on small digits.

    \b
    Example:
      feint demo --out digits.png
    """
    from feint.cli.demo import run_demo

    run_demo(out, seed, as_object)


@with_groups
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A stored run, or the folder that has it.")],
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A second one, to set beside it.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="PAGE", help="An .html file, or a folder, for the page.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a page that is there.")] = False,
    no_examples: Annotated[
        bool, Option("--no-examples", help="Keep samples off the page.")
    ] = False,
    as_object: Json = False,
) -> tuple[str, int]:
    """Show a stored run, or two side by side, and write its page.

    \b
    Examples:
      feint report results --out shareable.html --no-examples
      feint report results hardened --out comparison.html
    """
    from feint.report import as_json, comparison, page, saving

    paths = [path.expanduser() for path in (run, other) if path is not None]
    names = tuple(map(str, paths))
    runs = [saving.load(path / "run.feint" if path.is_dir() else path) for path in paths]
    if out is not None:
        out = out.expanduser()
        if out.suffix.lower() not in (".html", ".htm"):
            try:
                out.mkdir(parents=True, exist_ok=True)
            except OSError:
                raise InputError(f"--out must be an .html file or a folder, not {out}.") from None
            out /= "report.html"
        page.write_text(out, page.page(*runs, examples=not no_examples, names=names), overwrite)
    if len(runs) == 1:
        return json.dumps(as_json.as_json(runs[0])) if as_object else repr(
            as_json.summarised(runs[0])
        ), 0
    return json.dumps(comparison.as_json(*runs)) if as_object else comparison.as_text(
        runs[0], runs[1], names
    ), 0


@with_groups
def trace(
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="One for each output.")],
    at: Annotated[str, Option(help="The point: a=2,b=5, or 2,5 in alphabetical order.")],
    mode: Annotated[str, Option(help="auto, forward, reverse, numerical or symbolic.")] = "auto",
    as_object: Json = False,
) -> tuple[str, int]:
    """Differentiate formulas at a point, and show the working.

    \b
    Example:
      feint trace "ln(a) + a*b - sin(b)" --at a=2,b=5 --mode reverse
    """
    from feint import autodiff
    from feint.json_values import SCHEMA, plain

    pairs = [part.rpartition("=") for part in at.split(",")]
    point = {name.strip(): number("--at", value) for name, _, value in pairs}
    if ("" in point and len(point) > 1) or ("" not in point and len(point) < len(pairs)):
        raise InputError(f"--at must name each input once, or none of them: {at!r}.")
    values = tuple(number("--at", value) for *_, value in pairs) if "" in point else point
    done = autodiff.trace(formulas if len(formulas) > 1 else formulas[0], values, mode)  # type: ignore[arg-type]
    if not as_object:
        return repr(done), 0
    names = ("value", "jacobian", "inputs", "outputs", "mode", "passes", "table")
    return json.dumps(
        plain({"schema": SCHEMA, "kind": "trace"} | {name: getattr(done, name) for name in names})
    ), 0
