"""Samples and labels in .npz and .npy files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feint.errors import InputError
from feint.files.data import limits
from feint.files.data.labels import take_labels
from feint.files.data.npz import Stored, members
from feint.files.data.records import Data, Request
from feint.files.data.shaping import shaped
from feint.threats.tabular.frames import listing

# In examples that Feint wrote: their channel axis, or 0.
WRITTEN_AXIS = "feint_channel_axis"
_PAIRS = {
    "x": "y",
    "x_test": "y_test",
    "test_x": "test_y",
    "images": "labels",
    "test_images": "test_labels",
}


def read_arrays(path: Path, request: Request) -> Data:
    if request.drop:
        raise InputError(f"--drop is for the columns of a table, and {path} holds arrays.")
    find = _in_npy if path.suffix.lower() == ".npy" else _in_npz
    stored, columns, written_axis = find(path, request)
    if stored.dtype.kind not in "biuf":
        raise InputError(f"{stored.name} holds text. Save a table with text as CSV or Parquet.")
    total = stored.shape[0]
    rows = request.sample(total)
    fields: dict[str, Any] = {"y": None, "class_names": request.class_names}
    if columns:
        fields = take_labels(
            [_labels(column, total, request) for column in columns],
            rows,
            request,
            columns[0].name,
            lambda place, row: f"Row {row} of {columns[place].name}",
        )
    fields |= {"rows": rows, "total": total, "findings": request.findings}

    is_matrix = len(stored.shape) == 2 and (stored.dtype != np.uint8 or bool(request.columns))
    if not (is_matrix and request.for_estimator and total * stored.shape[1] <= limits.TABLE_CELLS):
        x, layout = shaped(stored.take(rows), stored.name, request, written_axis)
        return Data(x=x, kind="images" if layout else "array", layout=layout, **fields)
    reference, _ = shaped(stored.take(), stored.name, request)
    if request.columns is None:
        x = reference if len(rows) == total else reference[rows]
        return Data(x=x, kind="array", reference=reference, **fields)
    frame = pd.DataFrame(reference, columns=request.columns)
    return Data(x=frame.iloc[rows], kind="table", reference=frame, named_by_model=True, **fields)


def _in_npz(path: Path, request: Request) -> tuple[Stored, list[Stored], int | None]:
    found = members(path)
    keys = {key.lower(): key for key in found} | {key: key for key in found}
    x = next((key for key in _PAIRS if key in keys), None)
    y = _PAIRS.get(x or "") if request.label is None else str(request.label)
    if x is None and len(others := [key for key in found if key != y]) == 1:
        x = others[0]
    if x is None or (request.labelled and y not in keys):
        wanted = "x and y, or x_test and y_test" if x is None else repr(y or "y")
        cure = "" if x is None else " Name the labels with --label, or give --no-labels."
        raise InputError(f"{path} must hold {wanted}, but has {listing(found) or 'none'}.{cure}")
    names = [y, *(["target"] if y != "target" else [])] if request.labelled else []
    columns = [Stored(path, found[keys[name]]) for name in names if name in keys]
    axis = None
    if WRITTEN_AXIS in found:
        axis = Stored(path, found[WRITTEN_AXIS]).take(np.arange(1)).flat[0]
        axis = int(axis) if axis in (1, -1) else 0
    return Stored(path, found[keys[x]]), columns, axis


def _in_npy(path: Path, request: Request) -> tuple[Stored, list[Stored], None]:
    """Labels are in the file that `label` names, or for x_test.npy in y_test.npy."""
    stored = Stored(path)
    if not request.labelled:
        return stored, [], None
    if request.label is not None:
        tried = [Path(str(request.label)), path.parent / str(request.label)]
    else:
        stems = (re.sub("(?i)(?<![a-z])x(?![a-z])", y, path.stem) for y in "yY")
        tried = [path.with_stem(stem) for stem in stems if stem != path.stem]
    if (labels := next((file for file in tried if file.is_file()), None)) is None:
        raise InputError(
            f"{path} holds no labels"
            + (f", and {tried[0]} does not exist" if tried else "")
            + ". Name an .npy file of them with --label, or give --no-labels."
        )
    if request.label is None:
        request.findings.append(f"The labels were taken from {labels.name}.")
    return stored, [Stored(labels)], None


def _labels(stored: Stored, total: int, request: Request) -> np.ndarray:
    """One label for each sample, from a flat array, a column, a row or one-hot rows."""
    shape = stored.shape
    if shape != (1, total) and (shape[0] != total or len(shape) > 2):
        raise InputError(
            f"{stored.name} is shaped {shape}, but there are {total:,} samples. Give one label "
            "for each."
        )
    limits.check(stored.name, stored.size, limits.LABEL_BYTES, "bytes", "Save flat labels.")
    values = stored.take()
    if values.size == total:
        with limits.reading(stored.name, "labels"):
            return (np.char.decode(values) if values.dtype.kind == "S" else values).reshape(total)
    one_hot = ((values == 1).sum(1) == 1) & ((values == 0).sum(1) == shape[1] - 1)
    if not one_hot.all():
        raise InputError(
            f"{stored.name} has {shape[1]} columns but is not one-hot, first in row "
            f"{one_hot.argmin()}. Save one label for each sample, such as y.argmax(1)."
        )
    # A one-hot row gives a place among the model's outputs.
    in_order = request.classes is not None and len(request.classes) == shape[1]
    return np.array(request.classes)[values.argmax(1)] if in_order else values.argmax(1)
