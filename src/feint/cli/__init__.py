"""The `feint` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from feint import __version__
from feint.errors import InputError

_BAD_INPUT, _FAILURE = 2, 3

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"feint {__version__}")
        raise typer.Exit


@app.callback()
def feint(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Shows how your own classifier fails under attack."""


@app.command("demo")
def demo_command(
    out: Annotated[
        Path | None,
        typer.Option(help="Where the picture goes. By default, a new feint-demo.png here."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds training and attack.")] = 0,
) -> None:
    """Attack an ordinary and an adversarially trained network on small digits.

    Example: feint demo --out digits.png
    """
    from feint.cli.demo import run_demo

    run_demo(out, seed)


def main() -> None:
    try:
        app()
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(_BAD_INPUT)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(_FAILURE)
