"""The `feint` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import sys
import traceback
import warnings
from typing import Annotated, Any

import typer

from feint import __version__
from feint.cli import evasion, physical, poison, tools, transfer
from feint.cli.commands import new_app
from feint.cli.options import as_flag
from feint.cli.replies import BAD_INPUT, FAILURE, tell
from feint.core.redaction import redacted
from feint.core.terminal import printable
from feint.errors import InputError

app = new_app(
    """Shows how your own classifier fails under attack.

    The exit status is 0 when done, 1 for a figure below --fail-under, 2 for bad input and 3 for
    any other failure.

    \b
    Example:
      feint evaluate model.onnx test.npz --norm linf --eps 8/255 --out results
    """
)
for command in (tools.demo, evasion.evaluate, evasion.attack, tools.report):
    app.command()(command)
# A formula may begin with a minus sign.
app.command("trace", context_settings={"ignore_unknown_options": True})(tools.trace)
for name, group in (("transfer", transfer), ("poison", poison), ("physical", physical)):
    app.add_typer(group.app, name=name)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"feint {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments

    def shareable(message: str) -> str:
        return redacted(message, arguments) if "--no-examples" in arguments else message

    def warn(message: Any, category: type[Warning], *_: Any) -> None:
        tell(f"{category.__name__}: {shareable(str(message))}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            app(arguments, prog_name="feint", obj=["feint", *arguments])
    except InputError as error:
        tell(f"Error: {shareable(printable(error.worded(as_flag)))}")
        sys.exit(BAD_INPUT)
    except Exception as error:
        for part in traceback.format_exception(error):
            is_source = part.startswith("  File ")
            tell((part if is_source else shareable(part)).removesuffix("\n"))
        sys.exit(FAILURE)
