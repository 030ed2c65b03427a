"""Turns a column of text into numbers, booleans or categories."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from feint.errors import InputError
from feint.files.data import spelling

# A few words among many different numbers are mistakes. Among a few numbers they are categories.
_MOST_STRAYS = 5
_MOST_CODES = 20
_WITH_UNIT = re.compile(r"[-+]?[$€£¥]? ?[-+]?\d[\d., ]*[%$€£¥]?")
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3})\1\d{1,4}($|[ T])")


def typed(
    cells: pa.ChunkedArray,
    mark: str | None,
    known: Iterable[Any] | None,
    where: Callable[[int], str],
    note: Callable[[str], None],
) -> pd.Series:
    """The values that a column's cells stand for.

    Args:
        mark: The decimal mark, if the file has shown one.
        known: The categories that the model has for the column. Their spelling is the one used.
        where: Names the cell at a place, for messages.
        note: Takes the rest of a sentence about the column.
    """
    categories = [value for value in ([] if known is None else known) if isinstance(value, str)]
    if not categories and mark != "," and (plain := _plain_numbers(cells)) is not None:
        return pd.Series(plain)
    coded = cells.combine_chunks().dictionary_encode()
    distinct, codes = coded.dictionary, coded.indices.to_numpy()
    if categories:
        return _spread(_as_the_model_has_them(distinct.to_pylist(), categories, note), codes)

    # Arrow's normalisation is slow, and most columns need none.
    is_ascii = pc.all(pc.string_is_ascii(distinct)).as_py()
    text = distinct if is_ascii else pc.utf8_normalize(distinct, "NFKC")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    missing = _flags(pc.is_in(text, pa.array(sorted(spelling.MISSING))))
    truth = _flags(pc.is_in(text, pa.array(list(spelling.BOOLEANS))))
    if truth.any() and (truth | missing).all():
        return _spread([spelling.BOOLEANS.get(cell, np.nan) for cell in text.to_pylist()], codes)
    for pattern, replacement in spelling.SIGNS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    number = _flags(pc.match_substring_regex(text, spelling.number_pattern(mark)))
    text = pc.replace_substring_regex(
        text, "^\\+|[ '\u2019" + ("." if mark == "," else ",") + "]", ""
    )
    numbers = _plain_numbers(pc.if_else(pa.array(number), pc.replace_substring(text, ",", "."), ""))
    assert numbers is not None
    stray = ~(number | missing)
    if not stray.any():
        return pd.Series(numbers[codes])

    words = distinct.to_pylist()
    if number[codes].sum() > stray[codes].sum() and not any(map(spelling.is_protected, words)):
        place = int(stray[codes].argmax())
        word, found = words[codes[place]], numbers[number]
        measured = len(found) > _MOST_CODES or (found != found.round()).any()
        if spelling.decimal_marks(word) or (measured and stray.sum() <= _MOST_STRAYS):
            raise InputError(
                f"{where(place)} holds {word[:80]!r} among numbers. Mend it, or empty it if the "
                "value is missing. If the decimal mark is the cause, give --decimal. To keep the "
                "column as text, put an apostrophe before one of its numbers."
            )
        note(f"was read as text, since it holds {word[:80]!r} among its numbers.")
    elif all(_WITH_UNIT.fullmatch(word.strip()) for word in np.array(words, object)[~missing]):
        note(f"was read as text, since {words[stray.argmax()]!r} is no plain number.")
    return _spread(_as_words(words, missing, note), codes)


def _flags(mask: pa.Array) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def _spread(distinct: list[Any], codes: np.ndarray) -> pd.Series:
    return pd.Series(distinct).take(codes).reset_index(drop=True)


def _plain_numbers(cells: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """int64 or correctly rounded float64, if each cell is empty or a number as code writes one."""
    try:
        pc.cast(cells[:64].filter(pc.not_equal(cells[:64], "")), pa.float64())  # fails sooner
        if pc.any(empty := pc.equal(cells, "")).as_py():
            cells = pc.if_else(empty, "nan", cells)
        numbers = np.array(pc.cast(cells, pa.float64()))
    except pa.ArrowInvalid:
        return None
    whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2.0**63
    if not whole or pc.any(pc.match_substring_regex(cells, "[^0-9-]")).as_py():
        return numbers
    return np.array(pc.cast(cells, pa.int64()))


def _as_words(cells: list[str], missing: np.ndarray, note: Callable[[str], None]) -> list[Any]:
    words = [spelling.as_text(cell) if cell.strip() else np.nan for cell in cells]
    pairs = [(cell, str(word)) for cell, word in zip(cells, words, strict=True) if cell.strip()]
    if tidied := [pair for pair in pairs if pair[0] not in (pair[1], f"'{pair[1]}")]:
        note("had its text tidied, such as {!a} to {!a}.".format(*tidied[0]))
    if kept := [cell for cell, gap in zip(cells, missing, strict=True) if gap and cell.strip()]:
        note(f"holds text, so {kept[0]!r} is a category. Only an empty cell is missing there.")
    first: dict[str, str] = {}
    if twins := [word for _, word in pairs if first.setdefault(_loosely(word), word) != word]:
        note(f"has {first[_loosely(twins[0])]!r} and {twins[0]!r}, taken as two categories.")
    if pairs and all(_DATE.match(word) for _, word in pairs):
        note("holds dates, which stay text as they are spelled. Parquet keeps them as dates.")
    return words


def _loosely(text: str) -> str:
    return unicodedata.normalize("NFKC", spelling.tidy(text)).casefold()


def _as_the_model_has_them(
    cells: list[str], categories: list[str], note: Callable[[str], None]
) -> list[Any]:
    exact, alike = set(categories), dict[str, list[str]]()
    for name in categories:
        alike.setdefault(_loosely(name), []).append(name)

    def value(cell: str) -> Any:
        text, protected = spelling.as_text(cell), spelling.is_protected(cell)
        spellings = (text, cell) if protected else (cell, text)
        if cell and (found := [name for name in spellings if name in exact]):
            return found[0]
        if protected:
            return text
        if text and len(similar := alike.get(_loosely(text), [])) == 1:
            return similar[0]
        return np.nan if text.lower() in spelling.MISSING else text

    values = [value(cell) for cell in cells]
    if new := [value for value in values if value == value and value not in exact]:
        note(f"holds {len(new):,} values that the model does not know, such as {new[0]!r}.")
    return values
