"""Writes examples so that they read back exactly, and so are still adversarial."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from feint.core import memmaps
from feint.core.arrays import as_array
from feint.errors import InputError
from feint.files.data.array_files import WRITTEN_AXIS
from feint.files.data.cells import LABEL_NAMES, name_key, protect
from feint.files.data.records import Data
from feint.search.result import Result
from feint.threats.tabular import frames

_CELLS_AT_ONCE = 2**20
_QUOTED = re.compile(r'[,;|"\s]')


def write_examples(folder: str | os.PathLike[str], data: Data, result: Result) -> list[Path]:
    """Writes `result.adversarial`, with the labels that it was attacked away from.

    8-bit images become PNG files and labels.csv, a table examples.csv, and all else examples.npz.
    A table with types that CSV cannot hold, such as float32, is also written as examples.parquet.
    `open_data(folder)` reads them back, given what it was given of the model the first time.

    Args:
        folder: An empty one.
        data: What was attacked.
    """
    folder = Path(folder)
    if not folder.is_dir() or any(folder.iterdir()):
        raise InputError(f"{folder} must be an empty folder, so that nothing is overwritten.")
    if result.adversarial is None:
        raise InputError("This run was kept without its examples, so there are none to write.")
    if len(result.label) != len(data):
        raise InputError(f"The result has {len(result.label)} samples, and the data {len(data)}.")
    if frames.is_frame(result.adversarial):
        return _write_table(folder, data, result.adversarial, result.label)
    labels = {"label": result.label}
    if result.target is not None and (result.target != result.label).all():
        labels["target"] = result.target
    x = result.adversarial
    x = x if isinstance(x, np.ndarray) else as_array(x)
    if data.kind == "table":
        return _write_table(folder, data, pd.DataFrame(x, columns=data.x.columns), result.label)
    if data.layout is not None and x.dtype == np.uint8 and data.layout.channels != 4:
        return _write_images(folder, data, np.moveaxis(data.layout.images(x), 1, -1), labels)
    arrays: dict[str, Any] = {"x": x, "y": labels.pop("label"), **labels}
    arrays[WRITTEN_AXIS] = [data.channel_axis or 0]
    with (folder / "examples.npz").open("xb") as file:
        np.savez(file, **arrays)
    return [folder / "examples.npz"]


def write_poison(folder: Path, x: Any, y: Any) -> None:
    """Writes labelled poison: a frame as CSV, and all else as .npz."""
    if frames.is_frame(x):
        name = next(name for name in (*LABEL_NAMES, "label 1") if name not in x)
        _write_csv(folder / "poison.csv", x.assign(**{name: as_array(y)}))
    else:
        with (folder / "poison.npz").open("xb") as file:
            np.savez(file, x=as_array(x), y=np.array(as_array(y).tolist()))


def _write_images(folder: Path, data: Data, x: np.ndarray, labels: dict[str, Any]) -> list[Path]:
    names, digits = [], len(str(data.total - 1))
    for place, row in enumerate(data.rows):
        stem = PurePosixPath(data.names[place]).stem if data.names else ""
        # The row makes the name unique, also where letter case is ignored.
        words = [f"{row:0{digits}}", *re.findall(r"[A-Za-z0-9_]+", stem)]
        names.append("-".join(words)[:80] + ".png")
        with (folder / names[-1]).open("xb") as file:
            pixels = x[place, ..., 0] if x.shape[-1] == 1 else x[place]
            # Perturbed images hardly compress, however long one tries.
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        if place % 256 == 255:
            memmaps.release(x)
    columns = {"file": names, **labels}
    if data.names:
        columns["source"] = [name.encode(errors="replace").decode() for name in data.names]
    _write_csv(folder / "labels.csv", pd.DataFrame(columns))
    return [folder / name for name in (*names, "labels.csv")]


def _write_table(folder: Path, data: Data, x: pd.DataFrame, y: np.ndarray) -> list[Path]:
    table, name = x.reset_index(drop=True), _label_name(data, x)
    first = data.label_first and (data.named_by_model or (name == "label" and not _rivals(x)))
    table.insert(0 if first else table.shape[1], name, y)
    paths = [folder / "examples.csv"]
    _write_csv(paths[0], table)
    if not _survives_csv(x):
        paths.append(folder / "examples.parquet")
        with paths[1].open("xb") as file:
            table.set_axis(list(map(str, table.columns)), axis=1).to_parquet(file)
    return paths


def _label_name(data: Data, x: pd.DataFrame) -> str:
    """The label's own name, unless the column or the header would then need pointing out."""
    taken = {name_key(name) for name in x.columns}
    evident = not _rivals(x) and any(
        isinstance(name, str) and frames.holds_numbers(column) and column.notna().any()
        for name, column in x.items()
    )
    own = [data.label_name] if data.label_name and (data.named_by_model or evident) else []
    names = [*own, *LABEL_NAMES, *(f"label {number}" for number in range(len(taken) + 1))]
    return next(name for name in names if name_key(name) not in taken)


def _rivals(x: pd.DataFrame) -> bool:
    """Whether a feature has a name that labels usually have."""
    return any(name_key(name) in LABEL_NAMES for name in x.columns)


def _survives_csv(x: pd.DataFrame) -> bool:
    others = (at for at, dtype in enumerate(x.dtypes) if dtype not in (np.float64, np.int64, bool))
    kinds = {pd.api.types.infer_dtype(x.iloc[:, at]) for at in others}
    return kinds <= {"string", "boolean", "empty"}


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    step = max(1, _CELLS_AT_ONCE // table.shape[1])
    # Spreadsheets take a file without a byte-order mark for their local code page.
    with path.open("x", encoding="utf-8-sig", newline="") as file:
        file.write(",".join(map(_cell, table.columns)) + "\n")
        for start in range(0, len(table), step):
            columns = [_cells(column) for _, column in table.iloc[start : start + step].items()]
            file.writelines(",".join(row) + "\n" for row in zip(*columns, strict=True))


def _cells(column: pd.Series) -> Iterable[str]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        # A Python float's repr reads back to the bit, and holds a float32 exactly.
        return [repr(value) if value == value else "" for value in column.tolist()]
    codes, distinct = pd.factorize(column)
    return np.array([*map(_cell, distinct.tolist()), ""], object)[codes].tolist()


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return str(value)
    text = protect(str(value))
    return '"{}"'.format(text.replace('"', '""')) if _QUOTED.search(text) else text
