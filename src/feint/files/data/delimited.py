"""CSV files and their relatives."""

import csv
import gzip
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feint.errors import InputError
from feint.files.data import heading, limits, values
from feint.files.data.records import Request
from feint.files.data.sheets import SMALLER, Sheet
from feint.files.data.spelling import LABEL_NAMES, as_text, name_key
from feint.threats.tabular.frames import listing


class TextSheet(Sheet):
    """A table in text. `expected` are more names that would mark a row as the header."""

    def __init__(self, path: Path, request: Request, expected: Iterable[str] = ()) -> None:
        self.path = path
        text = read_text(path, request.encoding, limits.TABLE_BYTES)
        separator, head = heading.first_rows(text)
        width = heading.usual_width(head)
        if not width and len(text.strip()) > csv.field_size_limit():
            raise InputError(
                f"{path} begins with a field of over {csv.field_size_limit():,} characters. Close "
                "its quote, or separate the fields with commas."
            )
        self._check_size(1, width)
        named = [*LABEL_NAMES, *expected, *(request.columns or ()), request.label, *request.drop]
        known = {name_key(name) for name in named if name is not None}
        header, start = heading.find_header(path, head, known, request.header)
        if len(text) * width > limits.TABLE_CELLS:
            self._check_size(max([1, *(text.count(end) for end in "\r\n" if end in text)]), width)
        self._skipped = [at + 1 for at in range(start) if at != header and heading.filled(head[at])]
        self._mark = request.decimal or heading.decimal_mark(path, head[start:], separator)
        with limits.reading(path, "a table"):
            self._cells = self._split(text, separator, width, start)
        self._check_size(len(self.rows), width)
        if self._skipped:
            request.findings.append(
                f"These rows of {path.name} were left out as titles, comments or units: "
                f"{listing(self._skipped)}."
            )
        self.headed = header is not None
        self.names = list(range(width)) if header is None else self._named(head[header], header)
        while len(self.names) > 1 and self._is_padding(len(self.names) - 1):
            self.names.pop()

    def column(self, place: int, known: Any = None, notes: list[str] | None = None) -> pd.Series:
        def note(rest: str) -> None:
            if notes is not None:
                notes.append(f"Column {self.names[place]!r} {rest}")

        cells = self._cells.column(place)
        return values.typed(cells, self._mark, known, lambda row: self.where(place, row), note)

    def text(self, place: int, count: int | None = None) -> list[str]:
        return [as_text(cell) for cell in self._cells.column(place)[:count].to_pylist()]

    def _split(self, text: str, separator: str, width: int, start: int) -> pa.Table:
        if separator == " " or (' "' in text and re.search(f'{re.escape(separator)} +"', text)):
            # Arrow reads neither runs of spaces nor a space before a quote.
            even = io.StringIO()
            csv.writer(even).writerows(heading.records(text, separator))
            text, separator = even.getvalue(), ","
        uneven: list[Any] = []
        passed: list[int] = []

        def meet(row: Any) -> str:
            if row.number > start and row.text.strip(f' \t\xa0\x1a"{separator}'):
                if not row.text.startswith("#"):
                    uneven.append(row)
                    return "error"
                self._skipped.append(row.number)
            passed.append(row.number)
            return "skip"

        names = [str(place) for place in range(width)]
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(text.encode()),
                # Rows are numbered only without threads.
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=meet,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            if not uneven:
                raise
            raise InputError(
                f"Row {uneven[0].number} of {self.path} has {uneven[0].actual_columns} fields, and "
                f"the others have {width}: {uneven[0].text[:80]!r}. Mend or remove it; text that "
                f"holds {separator!r} needs quotes."
            ) from None
        rows = np.delete(np.arange(1, len(cells) + len(passed) + 1), np.array(passed, int) - 1)
        if "\n" in cells.column(width - 1)[-1].as_py() and not text.rstrip().endswith('"'):
            raise InputError(f"Row {rows[-1]} of {self.path} opens a quote that is never closed.")
        blank = np.arange(len(cells))
        for column in cells.columns:
            blank = blank[_are_blank(column.take(blank))] if len(blank) else blank
        kept = rows > start
        kept[blank] = False
        self.rows, first = rows[kept], int(kept.argmax())
        return cells[first:] if kept[first:].all() else cells.filter(kept)

    def _named(self, cells: list[str], place: int) -> list[Any]:
        width = self._cells.num_columns
        if len(cells) == width - 1:
            # R leaves the column of row names out of the header.
            padded = _are_blank(self._cells.column(width - 1)).all()
            cells = [*cells, ""] if padded else ["", *cells]
        if len(cells) < width or heading.filled(cells[width:]):
            raise InputError(
                f"Row {place + 1} of {self.path} has {len(cells)} names, and the rows below have "
                f"{width} fields. Mend it, or remove it if it is not the header."
            )
        return [as_text(cell) or f"Unnamed: {at}" for at, cell in enumerate(cells[:width])]

    def _is_padding(self, place: int) -> bool:
        unnamed = self.names[place] in (place, f"Unnamed: {place}")
        return unnamed and bool(_are_blank(self._cells.column(place)).all())


def _are_blank(cells: pa.ChunkedArray) -> np.ndarray:
    return np.array(pc.equal(pc.utf8_trim_whitespace(cells), ""), bool)


def read_text(path: Path, encoding: str | None, limit: int) -> str:
    with limits.reading(path, "text"):
        limits.check(path, path.stat().st_size, limit, "bytes", SMALLER)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
    if len(content) > limit:
        raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. {SMALLER}")
    try:
        text = content.decode(encoding or "utf-8")
        if text.count("\0", 0, 1000) * 4 > len(text[:1000]):
            raise UnicodeError("much of it is zero bytes")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or name its "
            "encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is no text encoding. Try utf-8 or cp1252.") from None
    return text.removeprefix("\ufeff")
