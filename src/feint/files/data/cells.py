"""What the text of a cell stands for, and how text is kept from standing for anything else."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from feint.errors import InputError

# In a column of numbers. These are pandas' words, and the UCI repository's question mark.
_MISSING = frozenset(
    ["", "?", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "#na", "1.#qnan", "\\n"]
)
BOOLEANS = {"true": True, "false": False}
LABEL_NAMES = ("label", "labels", "class", "target", "y")
_FORMULA_STARTS = ("=", "+", "-", "@")
# A few words among many different numbers are mistakes. Among a few numbers they are categories.
_MOST_STRAYS = 5
_MOST_CODES = 20
_WITH_UNIT = re.compile(r"[-+]?[$€£¥]? ?[-+]?\d[\d., ]*[%$€£¥]?")
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3})\1\d{1,4}($|[ T])")
_EMPTY = pa.scalar("")  # Made once, since making one costs as much as a short column's cast.

Column: TypeAlias = pd.Series | np.ndarray
Note = Callable[[str, str], None]


def _number_pattern(mark: str | None) -> str:
    """Numbers with this decimal mark. With `None` it is a point, and commas are not accepted."""
    point = "," if mark == "," else r"\."
    groups = {".": "[, '\u2019]", ",": "[. '\u2019]", None: " "}[mark]
    whole = f"(?:[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+|[0-9]+)"
    return (
        f"(?i)^[+-]?(?:(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)$"
    )


NUMBER = {mark: re.compile(_number_pattern(mark)) for mark in ".,"}
# Most cells, for speed. Three decimals could be a group of thousands.
_PLAIN = re.compile(r"-?(?:0\.[0-9]+|[0-9]+(?:\.(?![0-9]{3}$)[0-9]+)?)")
# Accountants' negatives, as patterns with their replacements.
_SIGNS = (("\u2212", "-"), (r"^\((.+)\)$", r"-\1"), (r"^(.+)-$", r"-\1"))


def tidy(text: str) -> str:
    """Without differences that cannot be seen: outer and no-break spaces, and split accents."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\0", "").strip()


def decimal_marks(text: str) -> str:
    """The decimal marks under which the text is a number.

    >>> [decimal_marks(text) for text in ("1,5", "1,234.5", "1.234", "(12)", "12 kg")]
    [',', '.', '.,', '.,', '']
    """
    if _PLAIN.fullmatch(text):
        return "." if "." in text else ".,"
    text = unicodedata.normalize("NFKC", text).strip()
    if not text[-1:].isdigit() or not text.isascii():
        for pattern, replacement in _SIGNS:
            text = re.sub(pattern, replacement, text)
    return "".join(mark for mark, pattern in NUMBER.items() if pattern.match(text))


def are_plain(cells: list[str]) -> bool:
    """A quick way to tell that all are values, which holds for most columns of numbers."""
    return all(map(_PLAIN.fullmatch, cells))


def is_value(text: str) -> bool:
    return bool(decimal_marks(text)) or text.strip().lower() in BOOLEANS


def is_word(text: str) -> bool:
    is_missing = unicodedata.normalize("NFKC", text).strip().lower() in _MISSING
    return not (is_missing or is_value(text))


def name_key(name: Any) -> str:
    """Equal for names that differ only in case, or in spaces against underscores."""
    return re.sub(r"[\s_]+", " ", tidy(str(name)).removeprefix("# ")).casefold()


def protect(text: str) -> str:
    """Puts a spreadsheet's apostrophe before text that would be run, or read as something else.

    >>> [protect(text) for text in ("=1+1", "007", "NA", "plain", "'tis")]
    ["'=1+1", "'007", "'NA", 'plain', "'tis"]
    """
    return f"'{text}" if _at_risk(text) else text


def _is_protected(cell: str) -> bool:
    return cell.startswith("'") and _at_risk(cell)


def as_text(cell: str) -> str:
    """The inverse of `protect`. Any other cell is tidied."""
    return cell[1:] if _is_protected(cell) else tidy(cell)


def _at_risk(text: str) -> bool:
    text = text.lstrip("'")
    formula = unicodedata.normalize("NFKC", text[:1]).startswith(_FORMULA_STARTS)
    return formula or text != tidy(text) or not is_word(text)


def typed(
    cells: pa.ChunkedArray,
    mark: str | None,
    known: Iterable[Any] | None,
    where: Callable[[int], str],
    note: Note,
) -> Column:
    """The values that a column's cells stand for.

    Args:
        mark: The decimal mark, if the file has shown one.
        known: The categories that the model has for the column. Their spelling is the one used.
        where: Names the cell at a place, for messages.
        note: Takes a code, and the rest of a sentence about the column.
    """
    categories = [value for value in ([] if known is None else known) if isinstance(value, str)]
    if not categories and mark != "," and (plain := _plain_numbers(cells)) is not None:
        return plain
    coded = cells.combine_chunks().dictionary_encode()
    distinct, codes = coded.dictionary, coded.indices.to_numpy()
    if categories:
        return _spread(_as_the_model_has_them(distinct.to_pylist(), categories, note), codes)

    # Arrow's normalisation is slow, and most columns need none.
    is_ascii = pc.all(pc.string_is_ascii(distinct)).as_py()
    text = distinct if is_ascii else pc.utf8_normalize(distinct, "NFKC")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    missing = _flags(pc.is_in(text, pa.array(sorted(_MISSING))))
    truth = _flags(pc.is_in(text, pa.array(list(BOOLEANS))))
    if truth.any() and (truth | missing).all():
        return _spread([BOOLEANS.get(cell, np.nan) for cell in text.to_pylist()], codes)
    for pattern, replacement in _SIGNS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    number = _flags(pc.match_substring_regex(text, _number_pattern(mark)))
    text = pc.replace_substring_regex(
        text, "^\\+|[ '\u2019" + ("." if mark == "," else ",") + "]", ""
    )
    numbers = _plain_numbers(pc.if_else(pa.array(number), pc.replace_substring(text, ",", "."), ""))
    assert numbers is not None
    stray = ~(number | missing)
    if not stray.any():
        return numbers[codes]

    words = distinct.to_pylist()
    if number[codes].sum() > stray[codes].sum() and not any(map(_is_protected, words)):
        place = int(stray[codes].argmax())
        word, found = words[codes[place]], numbers[number]
        measured = len(found) > _MOST_CODES or (found != found.round()).any()
        if decimal_marks(word) or (measured and stray.sum() <= _MOST_STRAYS):
            raise InputError(
                f"{where(place)} holds {word[:80]!r} among numbers.",
                cure="Mend it, or empty it if the value is missing. If the decimal mark is the "
                "cause, give `decimal=`. To keep the column as text, put an apostrophe before one "
                "of its numbers.",
            )
        note("column_is_text", f"was read as text, since it holds {word[:80]!r} among numbers.")
    elif all(_WITH_UNIT.fullmatch(word.strip()) for word in np.array(words, object)[~missing]):
        word = words[stray.argmax()]
        note("column_is_text", f"was read as text, since {word!r} is no plain number.")
    return _spread(_as_words(words, missing, note), codes)


def _flags(mask: pa.Array) -> np.ndarray:
    return mask.to_numpy(zero_copy_only=False)


def _spread(distinct: list[Any], codes: np.ndarray) -> pd.Series:
    return pd.Series(distinct).take(codes).reset_index(drop=True)


def _plain_numbers(cells: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """int64 or correctly rounded float64, if each cell is empty or a number as code writes one."""
    if pc.any(empty := pc.equal(cells, _EMPTY)).as_py():
        cells = pc.if_else(empty, "nan", cells)
    try:
        if len(cells) > 64:
            cells[:64].cast(pa.float64())  # fails sooner
        numbers = np.array(cells.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        return None
    whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2.0**63
    if not whole or pc.any(pc.match_substring_regex(cells, "[^0-9-]")).as_py():
        return numbers
    return np.array(pc.cast(cells, pa.int64()))


def _as_words(cells: list[str], missing: np.ndarray, note: Note) -> list[Any]:
    words = [as_text(cell) if cell.strip() else np.nan for cell in cells]
    pairs = [(cell, str(word)) for cell, word in zip(cells, words, strict=True) if cell.strip()]
    if tidied := [pair for pair in pairs if pair[0] not in (pair[1], f"'{pair[1]}")]:
        note("text_tidied", "had its text tidied, such as {!a} to {!a}.".format(*tidied[0]))
    if kept := [cell for cell, gap in zip(cells, missing, strict=True) if gap and cell.strip()]:
        rest = f"holds text, so {kept[0]!r} is a category. Only an empty cell is missing there."
        note("missing_word_kept", rest)
    first: dict[str, str] = {}
    if alike := [word for _, word in pairs if first.setdefault(_loosely(word), word) != word]:
        both = f"{first[_loosely(alike[0])]!r} and {alike[0]!r}"
        note("categories_alike", f"has {both}, taken as two categories.")
    if pairs and all(_DATE.match(word) for _, word in pairs):
        note("dates_as_text", "holds dates, which stay text. Parquet keeps them as dates.")
    return words


def _loosely(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def _as_the_model_has_them(cells: list[str], categories: list[str], note: Note) -> list[Any]:
    exact, alike = set(categories), dict[str, list[str]]()
    for name in categories:
        alike.setdefault(_loosely(name), []).append(name)

    def value(cell: str) -> Any:
        text, protected = as_text(cell), _is_protected(cell)
        spellings = (text, cell) if protected else (cell, text)
        if cell and (found := [name for name in spellings if name in exact]):
            return found[0]
        if protected:
            return text
        if text and len(similar := alike.get(_loosely(text), [])) == 1:
            return similar[0]
        return np.nan if text.lower() in _MISSING else text

    values = [value(cell) for cell in cells]
    if new := [value for value in values if value == value and value not in exact]:
        rest = f"holds {len(new):,} values that the model does not know, such as {new[0]!r}."
        note("categories_unknown", rest)
    return values
