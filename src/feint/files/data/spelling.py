"""What the text of a cell can stand for, and how text is kept from standing for anything else."""

import re
import unicodedata
from typing import Any

# In a column of numbers. These are pandas' words, and the UCI repository's question mark.
MISSING = frozenset(
    ["", "?", "na", "n/a", "nan", "-nan", "null", "none", "<na>", "#n/a", "#na", "1.#qnan", "\\n"]
)
BOOLEANS = {"true": True, "false": False}
LABEL_NAMES = ("label", "labels", "class", "target", "y")
_FORMULA_STARTS = ("=", "+", "-", "@")


def number_pattern(mark: str | None) -> str:
    """Numbers with this decimal mark. With `None` it is a point, and commas are not accepted."""
    point, groups = {".": (r"\.", "[, '\u2019]"), ",": (",", "[. '\u2019]"), None: (r"\.", " ")}[
        mark
    ]
    whole = f"(?:[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+|[0-9]+)"
    return (
        f"(?i)^[+-]?(?:(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)$"
    )


NUMBER = {mark: re.compile(number_pattern(mark)) for mark in ".,"}
# Most cells, for speed. Three decimals could be a group of thousands.
_PLAIN = re.compile(r"-?(?:0\.[0-9]+|[0-9]+(?:\.(?![0-9]{3}$)[0-9]+)?)")
# Accountants' negatives, as patterns with their replacements.
SIGNS = (("\u2212", "-"), (r"^\((.+)\)$", r"-\1"), (r"^(.+)-$", r"-\1"))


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
        for pattern, replacement in SIGNS:
            text = re.sub(pattern, replacement, text)
    return "".join(mark for mark, pattern in NUMBER.items() if pattern.match(text))


def is_value(text: str) -> bool:
    return bool(decimal_marks(text)) or text.strip().lower() in BOOLEANS


def is_word(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).strip().lower() not in MISSING and not is_value(text)


def name_key(name: Any) -> str:
    """Equal for names that differ only in case, or in spaces against underscores."""
    return re.sub(r"[\s_]+", " ", tidy(str(name)).removeprefix("# ")).casefold()


def protect(text: str) -> str:
    """Puts a spreadsheet's apostrophe before text that would be run, or read as something else.

    >>> [protect(text) for text in ("=1+1", "007", "NA", "plain", "'tis")]
    ["'=1+1", "'007", "'NA", 'plain', "'tis"]
    """
    return f"'{text}" if _at_risk(text) else text


def is_protected(cell: str) -> bool:
    return cell.startswith("'") and _at_risk(cell)


def as_text(cell: str) -> str:
    """The inverse of `protect`. Any other cell is tidied."""
    return cell[1:] if is_protected(cell) else tidy(cell)


def _at_risk(text: str) -> bool:
    text = text.lstrip("'")
    formula = unicodedata.normalize("NFKC", text[:1]).startswith(_FORMULA_STARTS)
    return formula or text != tidy(text) or not is_word(text)
