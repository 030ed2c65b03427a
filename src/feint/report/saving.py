"""Stores any run, and opens it again."""

import os
from pathlib import Path
from typing import Any

from feint.errors import InputError
from feint.files.store import archive, outcomes, read_result, write_result
from feint.report.report import Report
from feint.search.privacy import without_examples
from feint.search.result import Result
from feint.transfer.crafted import Crafted


def kind_of(run: Any) -> str:
    if isinstance(run, Report):
        return "evaluation"
    if isinstance(run, Result):
        return "transfer" if isinstance(run, Crafted) else "attack"
    if (kind := outcomes.kind_of(run)) is None:
        raise InputError(
            f"This takes a report or a result of Feint's, then a path, not a {type(run).__name__}."
        )
    return kind


def save(run: Any, path: str | os.PathLike[str], *, examples: bool = True) -> None:
    """Stores a report or any other outcome in one file, atomically and without pickle.

    It replaces a file only if Feint stored that one too. A retrained `.model` is not stored, nor
    with `examples=False` any value of the inputs.
    """
    kind, path = kind_of(run), Path(path).expanduser()
    if not examples:
        run = without_examples(run)
    if kind in outcomes.KINDS:
        outcomes.write_outcome(path, kind, run)
    else:
        write_result(path, kind, run.result if isinstance(run, Report) else run)


def load(path: str | os.PathLike[str]) -> Any:
    """Opens what `save` stored. Tensors come back on the CPU."""
    path = Path(path).expanduser()
    with archive.reading(path) as (kind, _, _):
        pass
    if kind in outcomes.KINDS:
        return outcomes.read_outcome(path)
    if kind.startswith("checkpoint"):
        raise InputError(f"{path} is part of an unfinished run. Repeat that run to finish it.")
    if kind not in ("evaluation", "attack", "transfer"):
        raise InputError(f"{path} holds a kind of run, {kind!r}, that needs a newer Feint.")
    result = read_result(path)[1]
    if kind == "transfer":
        return Crafted(**vars(result))
    return Report(result) if kind == "evaluation" else result
