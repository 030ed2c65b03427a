"""`feint demo`, `feint report` and `feint trace`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import feint
from feint.cli.commands import command
from feint.cli.options import Json, NoExamples, Seed, number, read_by
from feint.cli.replies import Reply


@command()
def demo(
    out: Annotated[
        Path | None, Option(help="Where the picture goes. By default, a new feint-demo.png here.")
    ] = None,
    seed: Seed = 0,
    as_object: Json = False,
) -> Reply:
    """Attack an ordinary and an adversarially trained network on small digits.

    \b
    Example:
      feint demo --out digits.png
    """
    from feint.cli.demo import run_demo

    return run_demo(out, seed, as_object)


@command()
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A stored run, or the folder that has it.")],
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A second one, to set beside it.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="PAGE", help="An .html file, or a folder, for the page.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a page of Feint's.")] = False,
    no_examples: NoExamples = False,
    as_object: Json = False,
) -> Reply:
    """Show a stored run, or two side by side, and write its page.

    \b
    Examples:
      feint report results --out shareable.html --no-examples
      feint report results hardened --out comparison.html
    """
    from feint.cli.folder import page_path, stored_run, write_page_in_turn
    from feint.cli.session import printed
    from feint.report import comparison, html

    paths = [path.expanduser() for path in (run, other) if path is not None]
    names = tuple(map(str, paths))
    runs = [feint.load(stored_run(path)) for path in paths]
    if no_examples:
        runs = [run.without_examples() for run in runs]
    if len(runs) == 1:
        text = printed(runs[0], as_object)
    elif as_object:
        text = json.dumps(comparison.as_json(*runs))
    else:
        text = comparison.as_text(runs[0], runs[1], names)
    if out is None:
        return Reply(text)
    path, page = page_path(out.expanduser(), overwrite), html.page(*runs, names=names)
    return Reply(text, path, partial(write_page_in_turn, path, page, overwrite))


def point(text: str) -> Any:
    pairs = [part.rpartition("=") for part in text.split(",")]
    names, values = [name.strip() for name, *_ in pairs], [number(value) for *_, value in pairs]
    if not any(names):
        return tuple(values)
    if not all(names) or len(set(names)) < len(names):
        raise BadParameter(f"It must name each input once, or none of them: {text!r}.")
    return dict(zip(names, values, strict=True))


@command()
def trace(
    formulas: Annotated[list[str], Argument(metavar="FORMULA...", help="One for each output.")],
    at: Annotated[Any, read_by(point, "As in a=2,b=5, or 2,5 in alphabetical order.")],
    mode: Literal["auto", "forward", "reverse", "numerical", "symbolic"] = "auto",
    as_object: Json = False,
) -> Reply:
    """Differentiate formulas at a point, and show the working.

    \b
    Example:
      feint trace "ln(a) + a*b - sin(b)" --at a=2,b=5 --mode reverse
    """
    from feint.core.json_values import SCHEMA, plain

    done = feint.autodiff.trace(formulas if len(formulas) > 1 else formulas[0], at, mode)
    if not as_object:
        return Reply(repr(done))
    names = ("value", "jacobian", "inputs", "outputs", "mode", "passes", "table")
    facts = {"schema": SCHEMA, "kind": "trace"} | {name: getattr(done, name) for name in names}
    return Reply(json.dumps(plain(facts)))
