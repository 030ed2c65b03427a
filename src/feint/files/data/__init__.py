"""Data files, read as a model needs them, and examples written so that they read back the same."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.core import checks
from feint.errors import InputError
from feint.files.data.array_files import read_arrays, shaped
from feint.files.data.column_rules import read_columns
from feint.files.data.image_files import SUFFIXES, read_pictures
from feint.files.data.image_folders import HEADINGS, ImageTree, file_column, read_folder
from feint.files.data.records import Data, Request
from feint.files.data.sheets import open_sheet
from feint.files.data.table_files import read_table
from feint.files.data.writing import write_examples, write_poison
from feint.files.spec import ModelSpec
from feint.threats.tabular import frames

__all__ = ["Data", "open_data", "read_columns", "write_examples", "write_poison"]

_ARRAYS = (".npz", ".npy")
_ALONE_IN_A_FOLDER = (".parquet", ".npz", ".csv")
_UNREAD = {
    (".xlsx", ".xls", ".xlsm", ".ods", ".json", ".jsonl", ".arff"): "Save it as CSV or Parquet.",
    (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar", ".bz2", ".xz"): "Unpack it first.",
    (".pt", ".pth", ".pkl", ".pickle", ".joblib", ".h5", ".hdf5", ".mat", ".feather", ".onnx"): (
        "Save the data with numpy.savez(path, x=x, y=y), or as Parquet."
    ),
}


def open_data(
    path: str | os.PathLike[str],
    spec: ModelSpec | None = None,
    *,
    label: str | int | None = None,
    drop: Iterable[str | int] | str | int = (),
    labelled: bool = True,
    limit: int | None = None,
    seed: int = 0,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    **needs: Any,
) -> Data:
    """Reads arrays (.npz, .npy), a table (CSV and its relatives, Parquet) or a folder of images.

    Args:
        spec: What the model takes, as `feint.files.models.open_model` gives it.
        label: A table's label column by name or position, an .npz key, or an .npy file.
        drop: Columns to leave out. Positions count the file's columns from 0, or back from -1.
        labelled: Whether to read labels.
        limit, seed: Takes a random sample of this size, in file order.
        header, decimal, encoding: How a text table is written. The first two are worked out, and
            the encoding is UTF-8.
        needs: Fields of `ModelSpec`, such as `shape`, `columns` and `classes`, in place of its own.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "mail.csv")
    ...     _ = file.write_text("spam;Size;links\\n1;2,5;9\\n0;0,5;1\\n")
    ...     data = open_data(file, columns=["links", "size"])
    >>> data.x.to_dict("list"), data.y.tolist()
    ({'links': [9, 1], 'size': [2.5, 0.5]}, [1, 0])
    """
    if limit is not None:
        checks.integer("limit", limit)
    checks.integer("The seed", seed, least=0)
    checks.one_of("decimal", decimal, (None, ".", ","))
    spec = _checked(replace(spec or ModelSpec(), **needs))
    drop = (drop,) if isinstance(drop, str | int) else tuple(drop or ())
    request = Request(spec, label, drop, labelled, limit, seed, header, decimal, encoding)
    return _read(Path(path), request)


def _checked(spec: ModelSpec) -> ModelSpec:
    """With lists and tuples of Python's own values, in place of whatever arrays users have."""
    if spec.size is not None and np.shape(spec.size) != (2,):
        raise InputError(f"size must be a height and a width, not {spec.size!r}.")
    for side in _plain(spec.size) or ():
        checks.integer("Each side of size", side)
    return replace(
        spec,
        shape=None if spec.shape is None else tuple(spec.shape),
        size=None if spec.size is None else (int(spec.size[0]), int(spec.size[1])),
        columns=_plain(spec.columns),
        classes=_plain(spec.classes),
        class_names=None if spec.class_names is None else list(map(str, spec.class_names)),
    )


def _plain(values: Iterable[Any] | None) -> list[Any] | None:
    if values is None:
        return None
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _read(path: Path, request: Request) -> Data:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of a data file or a folder.")
    if path.is_dir():
        folder = ImageTree(path)
        if not folder.images and len({Path(name).stem for name in folder.others}) == 1:
            files = {Path(name).suffix.lower(): path / name for name in folder.others}
            if suffix := next((suffix for suffix in _ALONE_IN_A_FOLDER if suffix in files), None):
                return _read(files[suffix], request)
        return read_folder(folder, request)
    name = path.name.lower()
    if name.endswith(_ARRAYS):
        return read_arrays(path, request)
    if name.endswith(SUFFIXES):
        if request.labelled:
            cure = "Give `labelled=False`, or a folder."
            raise InputError(f"{path} is one image, without a label.", cure=cure)
        x, layout = read_pictures([path], request)
        return request.data(x, "images", np.arange(1), 1, names=[path.name], layout=layout)
    for suffixes, cure in _UNREAD.items():
        if name.endswith(suffixes):
            raise InputError(f"Feint does not read data from files such as {path.name}. {cure}")
    return _tabular(path, request)


def _tabular(path: Path, request: Request) -> Data:
    """A table holds features, or the names of images beside it, or one image's pixels a row."""
    spec = request.spec
    takes_rows = spec.shape is None or len(spec.shape) == 1
    may_list = not takes_rows or (spec.features is None and not spec.flat)
    sheet = open_sheet(path, request, HEADINGS if may_list else ())
    if may_list and (place := file_column(sheet)) is not None:
        narrow = not takes_rows and len(sheet.names) < (spec.features or np.inf)
        if narrow or sheet.text(place, 1)[0].lower().endswith(SUFFIXES):
            return read_folder(ImageTree(path.parent), request, sheet)
    data = read_table(sheet, request)
    if takes_rows or spec.flat:
        return data
    if text := [name for name, column in data.x.items() if not frames.holds_numbers(column)]:
        raise InputError(f"The model takes numbers, and {path} has text in {frames.listing(text)}.")
    x, layout = shaped(data.x.to_numpy(), str(path), request)
    return replace(data, x=x, kind="images" if layout else "array", layout=layout, reference=None)
