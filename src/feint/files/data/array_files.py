"""Samples and labels in .npz and .npy files, in the shape and type that the model takes."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feint.core import memmaps
from feint.core.images import FILE_DEPTHS, ImageLayout, channel_ends
from feint.errors import InputError
from feint.files.data import limits
from feint.files.data.label_matching import take_labels
from feint.files.data.npz import Stored, members, spans
from feint.files.data.records import Data, Request
from feint.files.data.resizing import Resizer
from feint.files.spec import ModelSpec, fits, is_row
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
# Images of 0 to 255 pass this somewhere. Counts, spectrograms and 4-bit digits mostly do not.
_LEAST_BRIGHTEST = 64


def read_arrays(path: Path, request: Request) -> Data:
    if request.drop:
        raise InputError(f"{path} holds arrays.", cure="`drop=` is for the columns of a table.")
    find = _in_npy if path.suffix.lower() == ".npy" else _in_npz
    stored, columns, written_axis = find(path, request)
    if stored.dtype.kind not in "biuf":
        raise InputError(f"{stored.name} holds text. Save a table with text as CSV or Parquet.")
    total = stored.shape[0]
    rows = request.sample(total)
    labels = {}
    if columns:
        labels = take_labels(
            [_labels(column, total, request) for column in columns],
            rows,
            request,
            columns[0].name,
            lambda place, row: f"Row {row} of {columns[place].name}",
        )

    spec = request.spec
    is_matrix = len(stored.shape) == 2 and (stored.dtype != np.uint8 or bool(spec.columns))
    if not (is_matrix and spec.takes_table and math.prod(stored.shape) <= limits.TABLE_CELLS):
        x, layout = shaped(stored.take(rows), stored.name, request, written_axis)
        kind = "images" if layout else "array"
        return request.data(x, kind, rows, total, layout=layout, **labels)
    reference, _ = shaped(stored.take(), stored.name, request)
    if spec.columns is None:
        x = reference if len(rows) == total else reference[rows]
        return request.data(x, "array", rows, total, reference=reference, **labels)
    frame = pd.DataFrame(reference, columns=spec.columns)
    return request.data(
        frame.iloc[rows], "table", rows, total, reference=frame, named_by_model=True, **labels
    )


def _in_npz(path: Path, request: Request) -> tuple[Stored, list[Stored], int | None]:
    found = members(path)
    keys = {key.lower(): key for key in found} | {key: key for key in found}
    x = next((key for key in _PAIRS if key in keys), None)
    y = _PAIRS.get(x or "") if request.label is None else str(request.label)
    if x is None and len(others := [key for key in found if key != y]) == 1:
        x = others[0]
    if x is None or (request.labelled and y not in keys):
        wanted = "x and y, or x_test and y_test" if x is None else repr(y or "y")
        raise InputError(
            f"{path} must hold {wanted}, but has {listing(found) or 'none'}.",
            cure="" if x is None else "Name the labels with `label=`, or give `labelled=False`.",
        )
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
        absent = f", and {tried[0]} does not exist" if tried else ""
        raise InputError(
            f"{path} holds no labels{absent}.",
            cure="Name an .npy file of them with `label=`, or give `labelled=False`.",
        )
    if request.label is None:
        request.note("labels_file_guessed", f"The labels were taken from {labels.name}.")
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
    classes, places = request.spec.classes or [], values.argmax(1)
    return np.array(classes)[places] if len(classes) == shape[1] else places


def shaped(
    x: np.ndarray, name: str, request: Request, written_axis: int | None = None
) -> tuple[np.ndarray, ImageLayout | None]:
    """The samples, and their layout if they are images.

    Args:
        written_axis: The channel axis of Feint's own examples, or 0 if they have none. Their
            values are never rescaled.
    """
    x, spec = x[:, None] if x.ndim == 1 else x, request.spec
    if x.ndim == 2 and spec.shape and len(spec.shape) > 1 and not spec.flat:
        x = _reshaped(x, name, request)
    axis = written_axis or _channel_axis(x, spec)
    if axis is not None and written_axis is None and not spec.flat:
        x = _in_levels(x, request)
    if x.dtype.kind != "f" and x.dtype != np.uint8:
        exact = spec.flat or _extremes(x, np.abs)[1] > 2**24
        x = _each(x, x.shape[1:], np.float64 if exact else np.float32, lambda rows: rows)
    if axis is None:
        return _reshaped(x, name, request), None

    pictures = x[..., None] if x.ndim == 3 else np.moveaxis(x, axis, -1)
    height, width, channels = pictures.shape[1:]
    # Channels come first only in arrays that were saved for such a model, so they stay first.
    as_planes = axis == 1 and channels > 1 and (spec.takes_table or is_row(spec.shape))
    resizer = Resizer.of(replace(spec, flat=True) if as_planes else spec, height, width, channels)
    request.findings.extend(resizer.changes({(height, width, channels)}))
    if as_planes and resizer.layout.channels > 1:
        planes = ImageLayout.of((resizer.layout.channels, *resizer.layout.size), 1)
        x = _arranged(pictures, replace(resizer, layout=planes, flat=False))
        return _reshaped(x, name, request), None
    return _arranged(pictures, resizer), resizer.layout


def _arranged(pictures: np.ndarray, resizer: Resizer) -> np.ndarray:
    is_sized = pictures.shape[1:] == (*resizer.layout.size, resizer.layout.channels)
    if is_sized and (arranged := resizer.arrange(pictures)).flags.c_contiguous:
        return arranged

    def convert(rows: np.ndarray) -> np.ndarray:
        return resizer.arrange(rows if is_sized else np.stack(list(map(resizer.fit_array, rows))))

    return _each(pictures, resizer.shape, pictures.dtype, convert)


def _channel_axis(x: np.ndarray, spec: ModelSpec) -> int | None:
    """Where the array's own channels are, if it holds images: -1 also if they have no axis."""
    own, wanted = x.shape[1:], spec.shape or ()
    if is_row(wanted) and not is_row(own):
        wanted = (spec.features,)
    if len(own) == 2:
        asked = spec.size is not None or len(wanted) == 3
        square = own[0] == own[1] and (len(wanted) != 2 or fits(own, wanted))
        return -1 if x.dtype == np.uint8 or asked or square else None
    takes_no_images = len(wanted) == 3 and not {wanted[0], wanted[-1]} & {None, *FILE_DEPTHS}
    if len(own) != 3 or takes_no_images or not (ends := channel_ends(own, FILE_DEPTHS)):
        return None
    # Where either end could hold them, the model's own shape decides, or else the usual order.
    return (spec.channel_axis or ends[0]) if own == wanted else ends[-1]


def _reshaped(x: np.ndarray, name: str, request: Request) -> np.ndarray:
    """Only where values keep their order: to or from rows, or by axes of length 1."""
    own, spec = x.shape[1:], request.spec
    wanted = (spec.features or math.prod(own),) if spec.takes_table else spec.shape
    if wanted is None or fits(own, wanted):
        return x
    long = [[size for size in shape if size != 1] for shape in (own, wanted)]
    is_evident = long[0] == long[1] or is_row(wanted)
    sizes = list(filter(None, wanted))
    has_count = None not in wanted and math.prod(sizes) == math.prod(own)
    if has_count and (is_evident or len(own) == 1):
        if not is_evident:
            request.note("rows_reshaped", f"Rows of {own[0]:,} values were reshaped to {wanted}.")
        return x.reshape(len(x), *sizes)
    raise InputError(
        f"The samples of {name} are shaped {own}, but the model takes {wanted}. Save them in that "
        "shape, with one sample for each place on the first axis."
    )


def _in_levels(x: np.ndarray, request: Request) -> np.ndarray:
    """Images of 0 to 255 as uint8, whatever type they were saved in."""
    if x.dtype == np.uint8:
        return x
    low, high = _extremes(x, np.asarray)
    if not (low >= 0 and _LEAST_BRIGHTEST <= high <= 255):
        return x
    request.note(
        "images_taken_as_8_bit",
        f"The images are {x.dtype} from {low:g} to {high:g}, so they were taken as 8-bit images, "
        "rounded to whole levels.",
    )
    return _each(x, x.shape[1:], np.uint8, np.round)


def _extremes(x: np.ndarray, of: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    ends = np.array([(part.min(), part.max()) for part in (of(x[at]) for at in spans(x))], float)
    return ends[:, 0].min(), ends[:, 1].max()


def _each(
    x: np.ndarray, shape: tuple[int, ...], dtype: Any, convert: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    converted = memmaps.empty_or_memmap((len(x), *shape), dtype)
    for span in spans(converted, x):
        converted[span] = convert(x[span])
    return converted
