"""Stores any run, and opens it again."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feint.core.outcome import Outcome
from feint.errors import InputError
from feint.files.store import archive, read_outcome, write_outcome
from feint.report.report import Report
from feint.search.result import Result


def check_outcome(run: Any) -> None:
    if not isinstance(run, Outcome):
        raise InputError(
            f"This takes a report or a result of Feint's, then a path, not a {type(run).__name__}."
        )


def save(run: Outcome, path: str | os.PathLike[str], *, examples: bool = True) -> None:
    """Stores a report or any other outcome in one file, atomically and without pickle.

    It replaces a file only if Feint stored that one too. A retrained `.model` is not stored, nor
    with `examples=False` any value of the inputs.
    """
    check_outcome(run)
    if isinstance(run, Report):
        run.save(path, examples=examples)
    else:
        write_outcome(
            Path(path).expanduser(), run.kind, run if examples else run.without_examples()
        )


def load(path: str | os.PathLike[str]) -> Any:
    """Opens what `save` stored. Tensors come back on the CPU."""
    path = Path(path).expanduser()
    with archive.reading(path) as (kind, _, _):
        if str(kind).startswith("checkpoint"):
            raise InputError(f"{path} is part of an unfinished run. Repeat that run to finish it.")
    if kind == Report.kind:
        return Report(read_outcome(path, Result))
    # A file names only its kind, so it cannot make Feint build anything else.
    for known in _kinds():
        if known.kind == kind:
            return read_outcome(path, known)
    raise InputError(f"{path} holds a kind of run, {kind!r}, that needs a newer Feint.")


def _kinds() -> Iterator[type[Outcome]]:
    """`Result`, and then what the topics export, which take longer to import."""
    yield Result
    from feint import physical, poison, transfer

    for topic in (transfer, poison, physical):
        for name in topic.__all__:
            if isinstance(export := getattr(topic, name), type) and issubclass(export, Outcome):
                yield export
