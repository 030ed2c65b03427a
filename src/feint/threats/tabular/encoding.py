"""Samples as a matrix of exact values, and back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feint.core.arrays import Data, as_array, as_stored, like, samples, whole_range
from feint.errors import InputError
from feint.threats.tabular import frames

if TYPE_CHECKING:
    import pandas as pd


class Encoding:
    """A frame's rows, or any samples flattened, in float64. Text is coded by its category's place.

    Columns of one NumPy dtype are converted together, so a wide frame costs what its array does.

    Args:
        x: A frame, a series, an array, a tensor or a sparse matrix, which is never written to.
        name: What errors call it.
        categories: For each column that may hold text, by place, values that it may come to hold.

    Attributes:
        frame: x, or else its flat samples, as a frame.
        values: The matrix, with NaN where a value is missing.
        codes: For each column of text, by place, what its codes stand for.
        precision: The NumPy dtype whose values each column can hold.
        by_precision: For each of those dtypes, whether each column has it.
        integer: Whether each column's dtype holds whole numbers only.

    >>> encoding = Encoding(np.array([[[1, 2]], [[3, 4]]], np.uint8), "x")
    >>> encoding.like_x(encoding.values[:1] + 0.9)
    array([[[2, 3]]], dtype=uint8)
    """

    def __init__(
        self, x: Any, name: str, categories: Mapping[int, Sequence[Any]] | None = None
    ) -> None:
        self.x = x if hasattr(x, "iloc") else samples(x, name)
        self.frame = _flat_frame(self.x, name)
        self._kinds = list(self.frame.dtypes)
        self.codes: dict[int, pd.Series] = {}
        for place, known in (categories or {}).items():
            if not _is_numeric(series := self.frame.iloc[:, place]):
                self.codes[place] = _codes(series, known)
        self.values = self._encode(self.frame, name)
        kinds = [getattr(kind, "numpy_dtype", kind) for kind in self._kinds]
        self.precision = [kind if kind.kind in "fiub" else np.dtype(float) for kind in kinds]
        self.by_precision = {
            kind: np.isin(range(len(kinds)), places)
            for kind, places in frames.places_of(self.precision).items()
        }
        self.integer = np.array([kind.kind != "f" for kind in self.precision])

    def encode(self, other: Any, name: str) -> np.ndarray:
        """Other samples with these columns: by name if both have names. Unknown text becomes -1."""
        frame = _flat_frame(other if hasattr(other, "iloc") else samples(other, name), name)
        ours = self.frame.columns
        if frames.is_frame(other) and frames.is_frame(self.x):
            if missing := [label for label in ours if label not in frame]:
                raise InputError(f"{name} lacks the columns {frames.listing(missing)}.")
            frame = frame[ours]
        elif frame.shape[1] != len(ours):
            raise InputError(
                f"{name} has {frame.shape[1]} features, but should have {len(ours)}. Prepare all "
                "samples in the same way."
            )
        return self._encode(frame.set_axis(ours, axis=1), name)

    def encode_column(self, place: int, series: "pd.Series", name: str) -> np.ndarray:
        import pandas as pd

        if place in self.codes:
            known, values = (one.to_numpy(object) for one in (self.codes[place], series))
            codes = pd.Index(known, dtype=object).get_indexer(pd.Index(values, dtype=object))
            return np.where(pd.isna(values), np.nan, codes)
        if not _is_numeric(series):
            raise InputError(
                f"Column {series.name!r} of {name} holds {series.dtype}, but must hold numbers.",
                cure="Convert or encode it; attacks take text under `domain=feint.Columns.of(x)`.",
            )
        numbers = series.astype("Float64" if series.dtype == object else float)
        return numbers.to_numpy(float, na_value=np.nan)

    def _encode(self, frame: "pd.DataFrame", name: str) -> np.ndarray:
        values, at_once = np.empty(frame.shape), frames.plain_numbers(frame)
        at_once[list(self.codes)] = False
        values[:, at_once] = frame.iloc[:, at_once].to_numpy(float)
        for place in np.flatnonzero(~at_once).tolist():
            values[:, place] = self.encode_column(place, frame.iloc[:, place], name)
        return values

    def decode(self, values: np.ndarray, widened: Iterable[int] = ()) -> "pd.DataFrame":
        """New rows as a frame in the user's dtypes, but for the `widened` columns, in float64."""
        import pandas as pd

        kinds = list(self._kinds)
        for place in widened:
            kinds[place] = np.dtype(float)
        together, apart = self._sorted(kinds, range(len(kinds)))
        parts = [
            pd.DataFrame(values[:, places].astype(kind), columns=places, copy=False)
            for kind, places in together.items()
        ]
        if apart:
            series = {at: self._decode(at, values[:, at], kinds[at]) for at in apart}
            parts.append(pd.DataFrame(series, copy=False))
        frame = parts[0] if len(parts) == 1 else pd.concat(parts, axis=1).sort_index(axis=1)
        frame.columns = self.frame.columns
        return frame

    def like_x(self, values: np.ndarray) -> Data:
        """New rows in the type, dtypes and shape of x, on its device. A full set has its index."""
        x, values = self.x, np.where(self.integer, values.round(), values)
        if isinstance(x, torch.Tensor):
            return like(x, torch.from_numpy(values).to(x.dtype).reshape(len(values), *x.shape[1:]))
        if not hasattr(x, "iloc"):
            return as_stored(x, values.astype(x.dtype).reshape(len(values), *x.shape[1:]))
        frame = self.decode(values)
        if len(frame) == len(x):
            frame.index = x.index
        return frame if frames.is_frame(x) else frame.iloc[:, 0].rename(x.name)

    def restore(self, values: np.ndarray, span: slice) -> "pd.DataFrame":
        """The user's own rows, with only the cells that changed written over."""
        import pandas as pd

        frame, before = self.frame.iloc[span].copy(), self.values[span]
        changed = (values != before) & ~np.isnan(before)
        together, apart = self._sorted(self._kinds, np.flatnonzero(changed.any(0)).tolist())
        for kind, places in together.items():
            old, new = frame.iloc[:, places].to_numpy(), values[:, places].astype(kind)
            frame.iloc[:, places] = np.where(changed[:, places], new, old)
        for place in apart:
            column, rows = frame.iloc[:, place].array.copy(), changed[:, place]
            column[rows] = self._decode(place, values[rows, place], self._kinds[place]).array
            frame.isetitem(place, pd.Series(column, frame.index, self._kinds[place]))
        return frame

    def _sorted(
        self, kinds: list[Any], places: Iterable[int]
    ) -> tuple[dict[np.dtype, list[int]], list[int]]:
        """The columns that NumPy can convert, by dtype, and the others."""
        together: dict[np.dtype, list[int]] = {}
        apart = []
        for place in places:
            if frames.is_plain(kinds[place]) and place not in self.codes:
                together.setdefault(kinds[place], []).append(place)
            else:
                apart.append(place)
        return together, apart

    def _decode(self, place: int, values: np.ndarray, kind: Any) -> "pd.Series":
        import pandas as pd

        if place in self.codes:
            known = self.codes[place]
            codes = np.nan_to_num(values, nan=len(known) - 1).astype(int)
            return pd.Series(known.array.take(codes), dtype=known.dtype)
        series = pd.Series(values)
        if kind == np.dtype(object):
            native = "Int64" if self._is_whole(place) else "Float64"
            if frames.is_boolean(self.frame.iloc[:, place]):
                native = "boolean"
            return series.astype(native).astype(object).where(series.notna(), np.nan)
        return series.astype(kind)

    def _is_whole(self, place: int) -> bool:
        """Whether a column of Python's numbers is decoded to integers."""
        return False

    def dtype_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of each column's dtype. Floats have none."""
        low, high = np.full((2, len(self._kinds)), [[-math.inf], [math.inf]])
        for kind, held in self.by_precision.items():
            if kind.kind == "b":
                low[held], high[held] = 0, 1
            elif kind.kind != "f":
                low[held], high[held] = whole_range(np.iinfo(kind).min, np.iinfo(kind).max)
        for place, kind in enumerate(self._kinds):
            if not frames.is_plain(kind) and frames.is_boolean(self.frame.iloc[:, place]):
                low[place], high[place] = 0, 1
        return low, high

    def inwards(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The widest bounds within these that each column's dtype can hold."""
        least, most = self.dtype_bounds()
        low = np.where(self.integer, np.ceil(low), low).clip(min=least)
        high = np.where(self.integer, np.floor(high), high).clip(max=most)
        for kind, held in self.by_precision.items():
            if kind.kind == "f":
                low[held], high[held] = (
                    _rounded_up(low[held], kind),
                    -_rounded_up(-high[held], kind),
                )
        return low, high


def _rounded_up(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    nearest = values.astype(kind)
    return np.where(nearest < values, np.nextafter(nearest, kind.type(np.inf)), nearest)


def _flat_frame(x: Data, name: str) -> "pd.DataFrame":
    if hasattr(x, "to_frame"):
        x = x.to_frame()
    elif not frames.is_frame(x) and x.ndim != 2:
        x = as_array(x).reshape(len(x), -1)
    return frames.as_frame(x, name)


def _codes(series: "pd.Series", categories: Sequence[Any]) -> "pd.Series":
    """The categories that the column's dtype can hold, and then its other values."""
    import pandas as pd

    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = [value for value in categories if value in series.dtype.categories]
    values, missing = series.array, pd.isna(series.array)
    known = list(dict.fromkeys([*categories, *values[~missing].unique()]))
    # The last code is the table's own way of writing a missing value.
    known += list(values[missing][:1])
    return pd.Series(known, dtype=series.dtype)


def _is_numeric(series: "pd.Series") -> bool:
    """Whether a column's values stand for themselves, as numbered categories do too."""
    categories = getattr(series.dtype, "categories", None)
    return frames.holds_numbers(series if categories is None else categories.to_series())
