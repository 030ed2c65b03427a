"""A table's file as columns, before any is chosen as a feature or the label."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feint.errors import InputError
from feint.files.data import limits

SMALLER = "Save a sample of its rows, or its numbers as an .npz file, which streams from disk."


class Sheet:
    """The columns of a file.

    Attributes:
        names: One for each column; its position if the file is not `headed`.
        rows: The number of each row, as a spreadsheet would show it.
    """

    path: Path
    names: list[Any]
    headed: bool
    rows: np.ndarray

    def column(self, place: int, known: Any = None, notes: list[str] | None = None) -> pd.Series:
        """A column's values. `known` are the model's categories, and `notes` takes findings."""
        raise NotImplementedError

    def text(self, place: int, count: int | None = None) -> list[str]:
        """A column's first cells, or all, as text."""
        raise NotImplementedError

    def where(self, place: int, row: int) -> str:
        return f"Row {self.rows[row]} of {self.path}, in column {self.names[place]!r},"

    def _check_size(self, rows: int, columns: int) -> None:
        if not (rows and columns):
            raise InputError(f"{self.path} has no rows of data. Export it again.")
        limits.check(self.path, columns, limits.TABLE_COLUMNS, "columns", SMALLER)
        limits.check(self.path, rows * columns, limits.TABLE_CELLS, "cells", SMALLER)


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
            limits.check(path, size, 2 * limits.TABLE_BYTES, "bytes unpacked", SMALLER)
            # One long text can be repeated in every row at almost no cost in the file.
            texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
            repeated = [field.name for field in schema if field.type in texts]
            table = pq.ParquetFile(file, read_dictionary=repeated).read()
            for chunk in (chunk for name in repeated for chunk in table[name].chunks):
                size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
            limits.check(path, size, 2 * limits.TABLE_BYTES, "bytes unpacked", SMALLER)
            self._frame = table.cast(schema).to_pandas().reset_index(drop=True)
        self.names, self.rows = list(self._frame.columns), np.arange(1, len(self._frame) + 1)

    def column(self, place: int, known: Any = None, notes: list[str] | None = None) -> pd.Series:
        series = self._frame.iloc[:, place]
        if pd.api.types.infer_dtype(series) == "decimal":
            return series.astype(float)
        if isinstance(next(iter(series.dropna()), None), dict | list | np.ndarray):
            raise InputError(
                f"Column {self.names[place]!r} of {self.path} holds lists or records. Give each "
                "value a column of its own, save arrays as .npz, or leave it out with --drop."
            )
        return series

    def text(self, place: int, count: int | None = None) -> list[str]:
        return [str(value) for value in self._frame.iloc[:count, place]]
