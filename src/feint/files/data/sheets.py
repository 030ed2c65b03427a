"""A CSV or Parquet file as columns, before any is chosen as a feature or the label."""

import csv
import gzip
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feint.errors import InputError
from feint.files.data import heading, limits
from feint.files.data.cells import LABEL_NAMES, Column, Note, as_text, name_key, typed
from feint.files.data.records import Request
from feint.threats.tabular.frames import listing

_SMALLER = "Save a sample of its rows, or its numbers as an .npz file, which streams from disk."


class Sheet(ABC):
    """The columns of a file.

    Attributes:
        names: One for each column; its position if the file is not `headed`.
        rows: The number of each row, as a spreadsheet would show it.
    """

    path: Path
    names: list[Any]
    headed: bool
    rows: np.ndarray

    @abstractmethod
    def column(self, place: int, known: Any = None, note: Note | None = None) -> Column:
        """A column's values. `known` are the model's categories, and `note` takes findings."""

    @abstractmethod
    def text(self, place: int, count: int | None = None) -> list[str]:
        """A column's first cells, or all, as text."""

    def called(self, places: Iterable[int], names: Iterable[str]) -> int | None:
        """The column among these that has the earliest of the names."""
        keys = {name_key(self.names[at]): at for at in reversed(list(places))}
        return next((keys[name] for name in names if name in keys), None)

    def place_of(self, name: str | int) -> int:
        """The column with this name, or else at this position: from 0, or from -1 at the end."""
        count = len(self.names)
        if isinstance(name, str):
            exact = [at for at, own in enumerate(self.names) if own == name]
            loose = [at for at, own in enumerate(self.names) if name_key(own) == name_key(name)]
            if exact or loose:
                return self.only(exact or loose)
        if re.fullmatch(r"-?[0-9]+", str(name)) and -count <= int(name) < count:
            return int(name) % count
        names = f"Its columns are {listing(self.names)}" if self.headed else "It has no header"
        raise InputError(
            f"{name!r} is not a column of {self.path}. {names}.",
            cure=f"Positions for `label=` and `drop=` run from 0 to {count - 1}, or back from -1.",
        )

    def only(self, places: list[int]) -> int:
        """The one place among those of a name."""
        if len(places) > 1:
            raise InputError(
                f"{self.path} has more than one column named {self.names[places[0]]!r}, at "
                f"positions {listing(places)}.",
                cure="Rename them, or give all but one to `drop=` by position.",
            )
        return places[0]

    def where(self, place: int, row: int) -> str:
        return f"Row {self.rows[row]} of {self.path}, in column {self.names[place]!r},"

    def _check_size(self, rows: int, columns: int) -> None:
        if not (rows and columns):
            raise InputError(f"{self.path} has no rows of data. Export it again.")
        limits.check(self.path, columns, limits.TABLE_COLUMNS, "columns", _SMALLER)
        limits.check(self.path, rows * columns, limits.TABLE_CELLS, "cells", _SMALLER)


def open_sheet(path: Path, request: Request, expected: Iterable[str] = ()) -> Sheet:
    """`expected` are more names that would mark a row of text as the header."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetSheet(path)
    return TextSheet(path, request, expected)


class ParquetSheet(Sheet):
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self.path, self.headed = path, True
        with limits.reading(path, "a Parquet file"), path.open("rb") as file:
            found = pq.ParquetFile(file)
            about, schema = found.metadata, found.schema_arrow
            self._check_size(about.num_rows, about.num_columns)
            groups = [about.row_group(at) for at in range(about.num_row_groups)]
            size = sum(group.total_byte_size for group in groups)
            limits.check(path, size, 2 * limits.TABLE_BYTES, "bytes unpacked", _SMALLER)
            # One long text can be repeated in every row at almost no cost in the file.
            texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
            repeated = [field.name for field in schema if field.type in texts]
            table = pq.ParquetFile(file, read_dictionary=repeated).read()
            for chunk in (chunk for name in repeated for chunk in table[name].chunks):
                size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
            limits.check(path, size, 2 * limits.TABLE_BYTES, "bytes unpacked", _SMALLER)
            self._frame = table.cast(schema).to_pandas().reset_index(drop=True)
        self.names, self.rows = list(self._frame.columns), np.arange(1, len(self._frame) + 1)

    def column(self, place: int, known: Any = None, note: Note | None = None) -> Column:
        series = self._frame.iloc[:, place]
        if pd.api.types.infer_dtype(series) == "decimal":
            return series.astype(float)
        if isinstance(next(iter(series.dropna()), None), dict | list | np.ndarray):
            raise InputError(
                f"Column {self.names[place]!r} of {self.path} holds lists or records.",
                cure="Give each value a column of its own, save arrays as .npz, or leave it out "
                "with `drop=`.",
            )
        return series

    def text(self, place: int, count: int | None = None) -> list[str]:
        return [str(value) for value in self._frame.iloc[:count, place]]


class TextSheet(Sheet):
    def __init__(self, path: Path, request: Request, expected: Iterable[str]) -> None:
        self.path = path
        text = _read_text(path, request.encoding)
        separator, head = heading.first_rows(text)
        width = heading.usual_width(head)
        if not width and len(text.strip()) > csv.field_size_limit():
            raise InputError(
                f"{path} begins with a field of over {csv.field_size_limit():,} characters. Close "
                "its quote, or separate the fields with commas."
            )
        self._check_size(1, width)
        columns = request.spec.columns or ()
        named = [*LABEL_NAMES, *expected, *columns, request.label, *request.drop]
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
            request.note(
                "rows_left_out",
                f"These rows of {path.name} were left out as titles, comments or units: "
                f"{listing(self._skipped)}.",
            )
        self.headed = header is not None
        self.names = list(range(width)) if header is None else self._named(head[header], header)
        while len(self.names) > 1 and self._is_padding(len(self.names) - 1):
            self.names.pop()

    def column(self, place: int, known: Any = None, note: Note | None = None) -> Column:
        def about(code: str, rest: str) -> None:
            if note is not None:
                note(code, f"Column {self.names[place]!r} {rest}")

        return typed(
            self._cells.column(place), self._mark, known, partial(self.where, place), about
        )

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


def _read_text(path: Path, encoding: str | None) -> str:
    limit = limits.TABLE_BYTES
    with limits.reading(path, "text"):
        limits.check(path, path.stat().st_size, limit, "bytes", _SMALLER)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
    if len(content) > limit:
        raise InputError(f"{path} unpacks to more than the limit of {limit:,} bytes. {_SMALLER}")
    try:
        text = content.decode(encoding or "utf-8")
        if text.count("\0", 0, 1000) * 4 > len(text[:1000]):
            raise UnicodeError("much of it is zero bytes")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}).",
            cure='Save it as UTF-8, or name its encoding, such as `encoding="cp1252"` or '
            '`encoding="utf-16"`.',
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is no text encoding. Try utf-8 or cp1252.") from None
    return text.removeprefix("\ufeff")
