"""What a command has to say, and the one way by which that reaches the terminal."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import typer

from feint.core.terminal import printable_lines

GATE_FAILED, BAD_INPUT, FAILURE = 1, 2, 3


class Reply(NamedTuple):
    """The outcome of a command whose work is done.

    Attributes:
        text: For standard output.
        path, write: The file or folder that is still to be written, and what writes it.
        failures: Each figure that is below `--fail-under`, as a sentence.
    """

    text: str
    path: Path | None = None
    write: Callable[[], None] = lambda: None
    failures: tuple[str, ...] = ()


def deliver(reply: Reply) -> int:
    """Writes the files, prints the text whatever becomes of them, and gives the exit status."""
    status, remarks = GATE_FAILED if reply.failures else 0, list(reply.failures)
    try:
        with redirect_stdout(sys.stderr):
            reply.write()
    except OSError as error:
        status = FAILURE
        remarks.append(f"Error: Cannot write {reply.path}: {error.strerror or error}.")
    finally:
        show(reply.text)
    for remark in remarks:
        tell(remark)
    return status


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(printable_lines(text).encode(encoding, "replace").decode(encoding))


def tell(text: str) -> None:
    typer.echo(printable_lines(text), err=True)
