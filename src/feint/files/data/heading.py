"""Finds the separator, the header and the decimal mark of a text table from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from feint.errors import InputError
from feint.files.data.cells import (
    are_plain,
    as_text,
    decimal_marks,
    is_value,
    is_word,
    name_key,
    tidy,
)

Rows = list[list[str]]
_HEAD_CHARACTERS = 2**23
_HEAD_CELLS = 10_000
_LEAST_ROWS = 20


def records(text: str, separator: str) -> Iterator[list[str]]:
    lines: Iterator[str] = io.StringIO(text, newline="")
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def first_rows(text: str) -> tuple[str, Rows]:
    """The separator that splits the first rows most evenly, and those rows."""
    text = text[:_HEAD_CHARACTERS]
    if stated := re.match(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]', text):
        return stated[1], [[], *_head(text, stated[1])[1:]]

    def evenness(rows: Rows) -> tuple[float, int]:
        widths = [len(row) for row in rows if not (is_blank(row) or row[0].startswith("#"))]
        stray_quotes = sum('"' in cell for row in rows if '"' in "".join(row) for cell in row)
        width = usual_width(rows)
        return (widths.count(width) / max(1, len(widths)), -stray_quotes) if width > 1 else (-1, 0)

    # On a tie the comma loses, since it also stands inside numbers.
    heads = {separator: _head(text, separator) for separator in "\t;|," if separator in text}
    best = max(heads, key=lambda separator: evenness(heads[separator]), default=None)
    if best is None or usual_width(heads[best]) < 2:
        return " ", _head(text, " ")
    return best, heads[best]


def _head(text: str, separator: str) -> Rows:
    rows, cells = [], 0
    try:
        for row in records(text, separator):
            rows.append(row)
            cells += max(len(row), 10)
            if cells > _HEAD_CELLS and len(rows) >= _LEAST_ROWS:
                break
    except csv.Error:  # A field past the module's size limit: a wide row under a wrong separator.
        pass
    return rows


def filled(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def usual_width(rows: Rows) -> int:
    rows = [row for row in rows if not is_blank(row)]
    uncommented = [row for row in rows if not row[0].startswith("#")] or rows
    widths = Counter(len(row) for row in reversed(uncommented))
    return widths.most_common(1)[0][0] if widths else 0


def find_header(
    path: Path, rows: Rows, known: set[str], header: bool | None
) -> tuple[int | None, int]:
    """The header's place among the rows, if there is one, and the place where the data start.

    Args:
        known: The `name_key` of each name that a column may be expected to have.
        header: Whether there is one, if the user has said.
    """
    width = usual_width(rows)
    places = [place for place, row in enumerate(rows) if not is_blank(row)]
    while len(places) > 1 and _is_title(rows, places[0], width):
        places.pop(0)
    if header is False:
        return None, places[0]
    first = rows[places[0]]
    below = [rows[at] for at in places[1:] if len(rows[at]) == width and rows[at] != first]
    columns = [[row[at] for row in below] for at in range(width)]
    numeric = [at for at, cells in enumerate(columns) if _mostly_values(cells[-50:])]

    def words(row: list[str]) -> int:
        """How many stand above numbers, in a row where no number does."""
        cells = [row[at] for at in numeric if at < len(row)]
        return 0 if any(map(is_value, cells)) else sum(map(is_word, cells))

    @cache
    def likeness(place: int) -> tuple[int, int]:
        names = {name_key(as_text(cell)) for cell in rows[place] if is_word(cell)}
        return len(names & known), filled(rows[place])

    # A name does not come again in its column.
    fresh = ["" if cell in cells else cell for cell, cells in zip(first, columns, strict=False)]
    named = words(first) and any(is_word(fresh[at]) for at in numeric if at < len(fresh))
    if not (header or named or _has_names(path, first, fresh, columns, numeric, known)):
        return None, places[0]
    # Group names may stand above the header, and units below it.
    count = 1
    for place in places[1:3]:
        better = not header and likeness(place)[0] > max(1, likeness(places[0])[0])
        if not (better or words(rows[place]) > 1 or 0 < words(rows[place]) == filled(rows[place])):
            break
        count += 1
    return max(places[:count], key=likeness), places[count - 1] + 1


def _is_title(rows: Rows, place: int, width: int) -> bool:
    row = rows[place]
    if len(row) != width and row[0].startswith("#"):
        return True
    if any(map(is_value, row[:1])) or width < 2:
        return False
    apart = is_blank(rows[place + 1])
    if filled(row) == 1:
        return bool(row[0].strip()) and (width > 2 or len(row) == 1 or apart)
    return filled(row) == 2 and width > 3 and is_blank(row[2:])


def _mostly_values(cells: list[str]) -> bool:
    if cells and are_plain(cells):
        return True
    values = sum(map(is_value, cells))
    return values > 0 and (values == len(cells) or values >= sum(map(is_word, cells)))


def _has_names(
    path: Path, row: list[str], fresh: list[str], columns: Rows, numeric: list[int], known: set[str]
) -> bool:
    """Whether a first row is a header, although it does not put words above all numbers."""
    if any(is_word(cell) and name_key(as_text(cell)) in known for cell in fresh):
        return True
    counted = [tidy(cell) for cell in (row[:-1] if row[0] else row[1:-1])]
    if len(counted) > 2 and counted == [str(number) for number in range(len(counted))]:
        return True
    if numeric and not any(is_word(fresh[at]) for at in numeric if at < len(fresh)):
        return False
    if not numeric and filled(fresh) < filled(row):
        return False
    if not numeric and any(len(set(cells)) * 2 <= len(cells) for cells in columns if cells):
        return True
    raise InputError(
        f"The first row of {path} could be names or data: {', '.join(row)[:200]!r}.",
        cure="Say which with `header=True` or `header=False`.",
    )


def decimal_mark(path: Path, rows: Rows, separator: str) -> str | None:
    """The mark that the numbers in these rows show, or `None` if they show neither."""
    # A cell for each pair of the marks that it allows, and whether it holds a comma.
    shown: dict[tuple[str, bool], str] = {}
    for cells in zip(*(row for row in rows if not is_blank(row)), strict=False):
        marked = [cell for cell in cells if "," in cell or "." in cell]
        if marked and _mostly_values(list(cells[:_LEAST_ROWS])):
            for cell in marked:
                shown.setdefault((decimal_marks(cell), "," in cell), cell)
        if separator == "," and (".", False) in shown:  # No further column can change that.
            break
    point = shown.get((".", False)) or shown.get((".", True))
    comma = shown.get((",", True)) or shown.get((",", False))
    if point and (not comma or separator == ","):
        return "."
    if comma and not point:
        return ","
    # Where commas separate fields, nobody reads 1.234 as a thousand.
    unclear = comma or shown.get((".,", True)) or (separator == ";" and shown.get((".,", False)))
    if unclear:
        beside = f" beside {point!r}" if point else ""
        raise InputError(
            f"{path} holds {unclear!r}{beside}, so its decimal mark could be a point or a comma.",
            cure='Say which with `decimal="."` or `decimal=","`',
        )
    return None
