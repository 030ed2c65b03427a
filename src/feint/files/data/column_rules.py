"""A file that says what an attacker may do to each column."""

import inspect
import json
import os
import tomllib
from pathlib import Path
from typing import Any

from feint.errors import InputError
from feint.files.data import limits
from feint.files.data.cells import name_key
from feint.threats.tabular import frames
from feint.threats.tabular.columns import Columns

_KEYS = list(inspect.signature(Columns.of).parameters)[1:]


def read_columns(path: str | os.PathLike[str] | None, reference: Any) -> Columns:
    """The rules that a table shows, overridden by a TOML or JSON file of `Columns.of`'s arguments.

    A bound may also be written `{low = 0}`, since TOML has no way to leave an end out of a pair.
    """
    if path is None:
        return Columns.of(reference)
    file = Path(path)
    is_json = file.suffix.lower() == ".json"
    with limits.reading(file, "JSON" if is_json else "TOML"):
        limits.check(file, file.stat().st_size, limits.RULES_BYTES, "bytes", "Is it the data?")
        rules = (json.loads if is_json else tomllib.loads)(file.read_text(encoding="utf-8-sig"))
    unknown = [key for key in rules if key not in _KEYS] if isinstance(rules, dict) else [rules]
    if unknown:
        raise InputError(
            f"{file} holds {frames.listing(unknown)[:200]}, but its keys must be among "
            f"{frames.listing(_KEYS)}."
        )
    names = _Names(list(frames.as_frame(reference, "The reference").columns))
    try:
        return Columns.of(reference, **{key: names.within(key, rules[key]) for key in rules})
    except InputError as error:
        raise InputError(f"In {file}: {error.cause}", cure=error.cure) from error
    except (TypeError, ValueError) as error:
        raise InputError(f"In {file}: {error}") from error


class _Names:
    """Finds columns by the text that a file has for them, in which a position is text too."""

    def __init__(self, names: list[Any]) -> None:
        self._names = {name_key(name): name for name in names} | {name: name for name in names}

    def within(self, key: str, value: Any) -> Any:
        if key == "one_hot" and isinstance(value, dict):
            return {group: self._each(inside) for group, inside in value.items()}
        if isinstance(value, dict):
            read = _ends if key == "bounds" else lambda given: given
            return {self._each(name): read(given) for name, given in value.items()}
        return value if key in ("bounds", "scale", "cost") else self._each(value)

    def _each(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._each(name) for name in value]
        return self._names.get(value, self._names.get(name_key(value), value))


def _ends(given: Any) -> Any:
    if isinstance(given, dict) and set(given) <= {"low", "high"}:
        return given.get("low"), given.get("high")
    return given
