"""Tables as data frames."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from feint.files.data.delimited import TextSheet
from feint.files.data.labels import take_labels
from feint.files.data.records import Data, Request
from feint.files.data.roles import choose, own_names
from feint.files.data.sheets import ParquetSheet, Sheet


def open_sheet(path: Path, request: Request, expected: Iterable[str] = ()) -> Sheet:
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetSheet(path)
    return TextSheet(path, request, expected)


def read_table(sheet: Sheet, request: Request) -> Data:
    features, label = choose(sheet, request)
    names = request.columns or own_names(sheet, features)
    known = request.encoded(names) if request.encoded else {}
    columns = [sheet.column(at, known.get(to), request.findings) for to, at in enumerate(features)]
    reference = pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)
    rows = request.sample(len(reference))
    labels: dict[str, Any] = {"y": None, "class_names": request.class_names}
    if request.labelled and label is not None:
        labels = sheet_labels(sheet, [label], rows, request)
        labels["label_name"] = str(sheet.names[label]) if sheet.headed else None
        labels["label_first"] = label < min(features)
    return Data(
        x=reference if len(rows) == len(reference) else reference.iloc[rows],
        kind="table",
        rows=rows,
        total=len(reference),
        reference=reference,
        findings=request.findings,
        named_by_model=request.columns is not None,
        **labels,
    )


def sheet_labels(sheet: Sheet, places: list[int], rows: Any, request: Request) -> dict[str, Any]:
    columns = [sheet.column(at, request.classes) for at in places]
    source = f"Column {sheet.names[places[0]]!r} of {sheet.path}"
    return take_labels(columns, rows, request, source, lambda at, row: sheet.where(places[at], row))
