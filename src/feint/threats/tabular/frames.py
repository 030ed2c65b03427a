"""What kinds of values a data frame's columns hold."""

import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.arrays import as_array, is_sparse, samples
from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")
# Fewer distinct values than these can all differ by chance.
_FEW_TEXTS, _FEW_NAMES = 8, 20
_GAPS_IN_PROSE = 3
_MOST_SPARSE_CELLS = 100_000_000


def is_frame(x: Any) -> bool:
    # pandas is slow to import, and without it there is no frame.
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def as_frame(x: Any, name: str) -> "pd.DataFrame":
    """A frame with uniquely named columns and at least one cell, from a frame or a matrix."""
    import pandas as pd

    if not is_frame(x):
        x = samples(x, name)
        if is_sparse(x) and math.prod(x.shape) > _MOST_SPARSE_CELLS:
            raise InputError(
                f"{name} is sparse, with {math.prod(x.shape):,} cells. Columns works on dense "
                f"tables, of up to {_MOST_SPARSE_CELLS:,}.",
                cure="Use fewer rows, or `domain=(low, high)`.",
            )
        values = as_array(x)
        if values.ndim != 2:
            raise InputError(f"{name} has shape {values.shape}, but a table is (rows, columns).")
        return pd.DataFrame(values)
    if x.empty:
        raise InputError(f"{name} is empty: it has no samples to attack (shape {x.shape}).")
    if any(isinstance(kind, pd.SparseDtype) for kind in x.dtypes):
        raise InputError(
            f"{name} has columns of pandas' sparse dtype. Pass a SciPy matrix, as from "
            f"{name}.sparse.to_coo(), or make those columns dense."
        )
    if not x.columns.is_unique:
        twice = x.columns[x.columns.duplicated()][0]
        raise InputError(f"{name} has more than one column named {twice!r}. Rename them.")
    return x


def listing(names: Iterable[Any]) -> str:
    names = list(names)
    first = ", ".join(map(repr, names[:12]))
    return f"{first} and {len(names) - 12} more" if len(names) > 12 else first


def places_of(kinds: Iterable[Any]) -> dict[Any, list[int]]:
    """The places at which each dtype occurs."""
    places: dict[Any, list[int]] = {}
    for place, kind in enumerate(kinds):
        places.setdefault(kind, []).append(place)
    return places


def is_plain(kind: Any) -> bool:
    """Whether a dtype is one of NumPy's own for real numbers."""
    return isinstance(kind, np.dtype) and kind.kind in "fiub"


def plain_numbers(frame: "pd.DataFrame") -> np.ndarray:
    """Whether each column has a plain dtype, and values that float64 holds exactly."""
    plain = np.zeros(frame.shape[1], bool)
    for kind, places in places_of(
        kind if is_plain(kind) else None for kind in frame.dtypes
    ).items():
        plain[places] = kind is not None
        if kind is not None and kind.kind in "iu" and kind.itemsize == 8:
            values = frame.iloc[:, places].to_numpy()
            plain[places] = (values.min(0) >= -(2**53)) & (values.max(0) <= 2**53)
    return plain


def _contents(series: "pd.Series") -> str:
    from pandas.api.types import infer_dtype

    return infer_dtype(series, skipna=True)


def is_boolean(series: "pd.Series") -> bool:
    return _contents(series) == "boolean"


def holds_numbers(series: "pd.Series") -> bool:
    """Whether every value is a number that float64 holds exactly."""
    contents = _contents(series)
    if contents == "integer" and series.notna().any():
        return max(-int(series.dropna().min()), int(series.dropna().max())) <= 2**53
    return contents in _NUMBERS


def is_opaque(series: "pd.Series") -> bool:
    """Whether the values are neither numbers nor categories, as dates are."""
    known = ("string", "categorical", "empty", "bytes", "mixed", "mixed-integer")
    return not holds_numbers(series) and _contents(series) not in known


def is_free(series: "pd.Series") -> bool:
    """Whether a column holds identifiers or free text, in which hardly any value comes twice."""
    values = series.dropna().astype(object)
    if _contents(values) != "string":
        return False
    distinct = values.drop_duplicates()
    is_prose = distinct.str.count(r"\s+").median() >= _GAPS_IN_PROSE
    if is_prose:
        return len(distinct) >= _FEW_TEXTS and 2 * len(distinct) > len(values)
    return len(distinct) >= _FEW_NAMES and len(distinct) >= 0.9 * len(values)


def categories(series: "pd.Series") -> list[Any]:
    """The values that occur, in order, or all those of a categorical dtype."""
    import pandas as pd

    return pd.Categorical(series).categories.tolist()


def check_one_hot(values: np.ndarray, names: Iterable[Any]) -> None:
    valid = np.isin(values, (0, 1)).all(1) & (values.sum(1) <= 1) | np.isnan(values).all(1)
    if not valid.all():
        raise InputError(
            f"The columns {listing(names)} are not one-hot in row {valid.argmin()}: "
            "each must be 0 or 1, with at most one 1."
        )
