"""The one way in: any data file or folder, as the model takes it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.core import checks
from feint.errors import InputError
from feint.files.data import listed
from feint.files.data.arrays import read_arrays
from feint.files.data.folders import Folder, read_folder
from feint.files.data.layout import FILTERS
from feint.files.data.pictures import SUFFIXES, read_pictures
from feint.files.data.records import Data, Request
from feint.files.data.shaping import shaped
from feint.files.data.tables import open_sheet, read_table
from feint.threats.tabular import frames
from feint.threats.tabular.space import Encoder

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
    *,
    label: str | int | None = None,
    drop: Iterable[str | int] | str | int = (),
    limit: int | None = None,
    seed: int = 0,
    shape: Sequence[int | None] | None = None,
    channel_axis: int | None = None,
    resizing: Mapping[str, Any] | None = None,
    columns: Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
    class_names: Iterable[str] | None = None,
    encoded: Encoder | None = None,
    flat: bool = False,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    labelled: bool = True,
) -> Data:
    """Reads arrays (.npz, .npy), a table (CSV and its relatives, Parquet) or a folder of images.

    Args:
        label: A table's label column by name or position, an .npz key, or an .npy file.
        drop: Columns to leave out. Positions count the file's columns from 0, or back from -1.
        limit, seed: Takes a random sample of this size, in file order.
        shape: One sample's shape as the model takes it, with `None` for a free axis.
        channel_axis: 1 if the model takes channels first, -1 if last.
        resizing: `size` as (height, width), and any of `crop_share`, `keep_aspect` and
            `interpolation`, or else `resize`, a function from one Pillow image to another. An
            image that has the size already is left as it is.
        columns: The names of the features that the model was fitted on.
        classes, class_names: The model's own labels (by default 0, 1, 2...), and their names.
        encoded: Given the column names, finds the model's categories by position, as
            `UnpackedPipeline.encoded` does. Text then takes the model's spelling.
        flat: Whether the model is an estimator, for which images become rows.
        header, decimal, encoding: How a text table is written. The first two are worked out, and
            the encoding is UTF-8.
        labelled: Whether to read labels.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "mail.csv")
    ...     _ = file.write_text("spam;Size;links\\n1;2,5;9\\n0;0,5;1\\n")
    ...     data = open_data(file, columns=["links", "size"])
    >>> data.x.to_dict("list"), data.y.tolist()
    ({'links': [9, 1], 'size': [2.5, 0.5]}, [1, 0])
    """
    if limit is not None:
        checks.integer("--limit", limit)
    checks.integer("The seed", seed, least=0)
    checks.one_of("--decimal", decimal, (None, ".", ","))
    if resizing is not None:
        for side in resizing["size"]:
            checks.integer("Each side of --size", side)
        checks.positive("crop_share", resizing.get("crop_share", 1))
        checks.one_of("interpolation", resizing.get("interpolation", "bilinear"), FILTERS)
    request = Request(
        label=label,
        drop=(drop,) if isinstance(drop, str | int) else tuple(drop or ()),
        limit=limit,
        seed=seed,
        shape=None if shape is None else tuple(shape),
        channel_axis=channel_axis,
        resizing=resizing,
        columns=_plain(columns),
        classes=_plain(classes),
        class_names=None if class_names is None else [str(name) for name in class_names],
        encoded=encoded,
        flat=flat,
        header=header,
        decimal=decimal,
        encoding=encoding,
        labelled=labelled,
    )
    return _read(Path(path), request)


def read_images(path: str | os.PathLike[str], **options: Any) -> Data:
    """Images without labels, from an array file, one image, or a folder in natural order.

    The options are those of `open_data`.
    """
    data = open_data(path, labelled=False, **options)
    if data.kind != "images":
        raise InputError(f"{path} holds no images: its samples are shaped {data.x.shape[1:]}.")
    return data


def _plain(values: Iterable[Any] | None) -> list[Any] | None:
    if values is None:
        return None
    return [value.item() if isinstance(value, np.generic) else value for value in values]


def _read(path: Path, request: Request) -> Data:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of a data file or a folder.")
    if path.is_dir():
        folder = Folder(path)
        if not folder.images and len({Path(name).stem for name in folder.others}) == 1:
            files = {Path(name).suffix.lower(): path / name for name in folder.others}
            if suffix := next((suffix for suffix in _ALONE_IN_A_FOLDER if suffix in files), None):
                return _read(files[suffix], request)
        return read_folder(folder, request)
    name = path.name.lower()
    if name.endswith(_ARRAYS):
        return read_arrays(path, request)
    if name.endswith(SUFFIXES):
        return _one_image(path, request)
    for suffixes, cure in _UNREAD.items():
        if name.endswith(suffixes):
            raise InputError(f"Feint does not read data from files such as {path.name}. {cure}")
    return _tabular(path, request)


def _one_image(path: Path, request: Request) -> Data:
    if request.labelled:
        raise InputError(f"{path} is one image, without a label. Give --no-labels, or a folder.")
    x, layout = read_pictures([path], request)
    return Data(
        x=x,
        y=None,
        kind="images",
        rows=np.arange(1),
        total=1,
        names=[path.name],
        layout=layout,
        class_names=request.class_names,
        findings=request.findings,
    )


def _tabular(path: Path, request: Request) -> Data:
    """A table holds features, or the names of images beside it, or one image's pixels a row."""
    takes_rows = request.shape is None or len(request.shape) == 1
    may_list = not takes_rows or (request.features is None and not request.flat)
    sheet = open_sheet(path, request, listed.HEADINGS if may_list else ())
    if may_list and (place := listed.file_column(sheet)) is not None:
        narrow = not takes_rows and len(sheet.names) < (request.features or np.inf)
        if narrow or sheet.text(place, 1)[0].lower().endswith(SUFFIXES):
            return read_folder(Folder(path.parent), request, sheet)
    data = read_table(sheet, request)
    if takes_rows or request.flat:
        return data
    if text := [name for name, column in data.x.items() if not frames.holds_numbers(column)]:
        raise InputError(f"The model takes numbers, and {path} has text in {frames.listing(text)}.")
    x, layout = shaped(data.x.to_numpy(), str(path), request)
    return replace(data, x=x, kind="images" if layout else "array", layout=layout, reference=None)
