"""What kinds of values a data frame's columns hold."""

import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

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
_VALUES_AT_ONCE = 2**22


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
    if len(series.unique()) < _FEW_TEXTS:
        return False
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


class Seen(NamedTuple):
    """What a column's finite values show. `usual` spans the 1st to the 99th percentile."""

    low: float
    high: float
    usual: float
    whole: bool


def numbers_in(frame: "pd.DataFrame") -> dict[int, Seen]:
    """What each column of numbers shows, by its place. Plain ones are read many at a time."""
    kinds, plain = list(frame.dtypes), plain_numbers(frame)
    seen: dict[int, Seen] = {}
    booleans = {place for place, kind in enumerate(kinds) if kind.kind == "b"}
    parts = np.array_split(np.flatnonzero(plain), 1 + frame.size // _VALUES_AT_ONCE)
    for places in parts:
        columns = frame.iloc[:, places].to_numpy(float).T
        complete = np.isfinite(columns).all(1)
        seen.update(zip(places[complete].tolist(), _seen(columns[complete]), strict=True))
        for place, values in zip(places[~complete].tolist(), columns[~complete], strict=True):
            [seen[place]] = _seen(values[None, np.isfinite(values)])
    for place in np.flatnonzero(~plain).tolist():
        if holds_numbers(series := frame.iloc[:, place]):
            values = series.to_numpy(float, na_value=np.nan)
            [seen[place]] = _seen(values[None, np.isfinite(values)])
            if is_boolean(series):
                booleans.add(place)
    for place, one in seen.items():
        if place in booleans:
            seen[place] = one._replace(low=0.0, high=1.0)
        elif one.low == one.high and kinds[place].kind not in "iu":
            # One value says nothing about whether a column of floats is whole.
            seen[place] = one._replace(whole=False)
    return seen


def _seen(columns: np.ndarray) -> list[Seen]:
    """For columns of finite values, each given as a row."""
    if not columns.size:
        return [Seen(0.0, 0.0, 0.0, True)] * len(columns)
    first, last = np.percentile(columns, (1, 99), axis=1)
    facts = columns.min(1), columns.max(1), last - first, (columns == columns.round()).all(1)
    return [Seen(*one) for one in zip(*(fact.tolist() for fact in facts), strict=True)]


def check_one_hot(values: np.ndarray, names: Iterable[Any]) -> None:
    valid = np.isin(values, (0, 1)).all(1) & (values.sum(1) <= 1) | np.isnan(values).all(1)
    if not valid.all():
        raise InputError(
            f"The columns {listing(names)} are not one-hot in row {valid.argmin()}: "
            "each must be 0 or 1, with at most one 1."
        )
