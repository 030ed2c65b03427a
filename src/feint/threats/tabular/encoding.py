"""A table as a matrix of exact values, and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.arrays import whole_range
from feint.errors import InputError
from feint.threats.tabular import frames
from feint.threats.tabular.columns import MOST_CATEGORIES, Column, change_cost

if TYPE_CHECKING:
    import pandas as pd

# The columns that a model treats as categories, each with the values that it accepts, if not all.
Encoded = Mapping[int, Any]


@dataclass(frozen=True)
class Choice:
    """Columns that together hold one of a few options: a category, or a one-hot group.

    Attributes:
        options: The columns' values under each option. Whatever the table holds is among them.
        offered: Whether an attacker may move to each option.
        cost: What any change counts for. With `None`, a change is measured as a number's is.
    """

    columns: list[int]
    options: np.ndarray
    offered: np.ndarray
    cost: float | None

    def which(self, values: np.ndarray) -> np.ndarray:
        """Each row's option."""
        weights = np.arange(1.0, len(self.columns) + 1)
        keys = self.options @ weights
        order = keys.argsort()
        return order[np.searchsorted(keys[order], values[:, self.columns] @ weights)]


class Table:
    """The user's rows, in float64. Text is coded by its place among the column's categories.

    Attributes:
        whole: Whether each column takes whole numbers only.
        precision: The dtype whose values each column can hold.
        choices: The columns that are not quantities or flags. Those that can change come first.
        narrowed: The columns whose dtype cannot hold all the categories that can exist.
    """

    def __init__(
        self, frame: "pd.DataFrame", columns: list[Column], norm: str, encoded: Encoded
    ) -> None:
        self.frame, self.columns = frame, columns
        self.codes: dict[int, pd.Series] = {}
        self.narrowed: list[Any] = []
        self._kinds = list(frame.dtypes)
        self.values = np.empty(frame.shape)
        for place, (_, series) in enumerate(frame.items()):
            self._learn(place, series)
            self.values[:, place] = self._encode(place, series, "x")
        kinds = [getattr(kind, "numpy_dtype", kind) for kind in self._kinds]
        self.precision: list[Any] = [
            kind if kind.kind in "fiub" else np.dtype(float) for kind in kinds
        ]
        exact = (np.isnan(self.values) | (self.values == self.values.round())).all(0)
        self.whole = exact & [
            column.kind != "number" or kind.kind in "iub"
            for column, kind in zip(columns, kinds, strict=True)
        ]
        self.low, self.high = np.array([self._range(place) for place in range(len(columns))]).T
        choices = self._choices(norm, encoded)
        self.choices = sorted(choices, key=lambda choice: not choice.offered.any())

    def encode(self, frame: "pd.DataFrame", name: str) -> np.ndarray:
        """Other rows with the same columns. A category that cannot exist becomes -1."""
        pairs = enumerate(frame[self.frame.columns].items())
        return np.stack([self._encode(place, series, name) for place, (_, series) in pairs], 1)

    def decode(self, values: np.ndarray, *, wide: bool = False) -> "pd.DataFrame":
        """A frame in the user's dtypes, or with `wide` in float64 for all but the choices."""
        import pandas as pd

        kinds = self._kinds
        if wide:
            chosen = {place for choice in self.choices for place in choice.columns}
            kinds = [kind if at in chosen else np.dtype(float) for at, kind in enumerate(kinds)]
        if not self.codes and len(set(kinds)) == 1 and isinstance(kinds[0], np.dtype):
            return pd.DataFrame(values.astype(kinds[0]), columns=self.frame.columns)
        series = {at: self._decode(at, values[:, at], kind) for at, kind in enumerate(kinds)}
        return pd.DataFrame(series, copy=False).set_axis(self.frame.columns, axis=1)

    def restore(self, values: np.ndarray, span: slice) -> "pd.DataFrame":
        """The user's own rows, with only the cells that changed written over."""
        import pandas as pd

        frame, before = self.frame.iloc[span].copy(), self.values[span]
        changed = (values != before) & ~np.isnan(before)
        for place in np.flatnonzero(changed.any(0)).tolist():
            column, rows = frame.iloc[:, place].array.copy(), changed[:, place]
            new = self._decode(place, values[rows, place], self._kinds[place])
            column[rows] = getattr(new, "array", new)
            frame.isetitem(place, pd.Series(column, frame.index, self._kinds[place]))
        return frame

    def _learn(self, place: int, series: "pd.Series") -> None:
        import pandas as pd

        column = self.columns[place]
        if _is_numeric(series):
            return
        if column.kind != "category":
            raise InputError(
                f"Column {column.name!r} of x holds {series.dtype}, but its domain is one of "
                "numbers. Convert it, or use domain=feint.Columns.of(x)."
            )
        known = list(column.categories)
        if isinstance(series.dtype, pd.CategoricalDtype):
            known = [value for value in known if value in series.dtype.categories]
            self.narrowed += [column.name] * (len(known) < len(column.categories))
        known = list(dict.fromkeys([*known, *series.dropna().unique()]))
        # The last code is the table's own way of writing a missing value.
        known += series[series.isna()].iloc[:1].tolist()
        self.codes[place] = pd.Series(known, dtype=series.dtype)

    def _encode(self, place: int, series: "pd.Series", name: str) -> np.ndarray:
        import pandas as pd

        if place in self.codes:
            known = pd.Index(self.codes[place].astype(object), dtype=object)
            codes = known.get_indexer(pd.Index(series.astype(object), dtype=object))
            return np.where(series.isna(), np.nan, codes)
        if not _is_numeric(series):
            raise InputError(f"Column {series.name!r} of {name} must hold numbers.")
        return series.astype("Float64" if series.dtype == object else float).to_numpy(
            float, na_value=np.nan
        )

    def _decode(self, place: int, values: np.ndarray, kind: Any) -> Any:
        import pandas as pd

        if place in self.codes:
            known = self.codes[place]
            codes = np.nan_to_num(values, nan=len(known) - 1).astype(int)
            return pd.Series(known.array.take(codes), dtype=known.dtype)
        if isinstance(kind, np.dtype) and kind.kind != "O":
            return values.astype(kind)
        series = pd.Series(values)
        if kind == np.dtype(object):
            boolean = frames.is_boolean(self.frame.iloc[:, place])
            native = "boolean" if boolean else "Int64" if self.whole[place] else "Float64"
            return series.astype(native).astype(object).where(series.notna(), np.nan)
        return series.astype(kind)

    def _range(self, place: int) -> tuple[float, float]:
        """A column's bounds, within what its dtype can hold."""
        column, kind, values = self.columns[place], self.precision[place], self.values[:, place]
        low, high = column.low, column.high
        # The bounds may have been read off data in a higher precision.
        slack = np.abs(np.nan_to_num(values, posinf=0, neginf=0)) * (
            np.finfo(kind).eps if kind.kind == "f" else 0
        )
        outside = (values + slack < low) & column.stated[0]
        outside |= (values - slack > high) & column.stated[1] | np.isinf(values)
        if outside.any():
            row = int(outside.argmax())
            raise InputError(
                f"Column {column.name!r} holds {values[row]:g} in row {row}, but must be finite "
                f"and within its bounds, {low:g} to {high:g}. Mend the row, or widen the bounds."
            )
        if self.whole[place]:
            low, high = np.ceil(low), np.floor(high)
        if kind.kind == "b" or frames.is_boolean(self.frame.iloc[:, place]):
            return max(low, 0), min(high, 1)
        if kind.kind == "f":
            return low, high
        least, most = whole_range(np.iinfo(kind).min, np.iinfo(kind).max)
        return max(low, least), min(high, most)

    def _choices(self, norm: str, encoded: Encoded) -> list[Choice]:
        groups: dict[str, list[int]] = {}
        choices = []
        for place, column in enumerate(self.columns):
            if column.group is not None:
                groups.setdefault(column.group, []).append(place)
            elif (offered := self._offered(place, encoded)) is not None:
                cost = None if column.is_quantity else change_cost(column, norm)
                choices.append(self._choice([place], offered[:, None], cost))
        for places in groups.values():
            members = [self.columns[place] for place in places]
            frames.check_one_hot(self.values[:, places], [member.name for member in members])
            priced = next((member for member in members if member.cost is not None), members[0])
            offered = np.eye(len(places) + members[0].optional, len(places))
            choices.append(self._choice(places, offered, change_cost(priced, norm)))
        return choices

    def _offered(self, place: int, encoded: Encoded) -> np.ndarray | None:
        """The values that a column may move to, if it is a choice."""
        import pandas as pd

        column, low, high = self.columns[place], self.low[place], self.high[place]
        accepted = encoded.get(place)
        if column.kind != "category" and place not in encoded:
            return None
        if column.frozen:
            return np.empty(0)
        if column.kind == "category":
            offered = pd.Series(column.categories, name=column.name)
        else:
            low = np.fmin(low, np.fmin.reduce(self.values[:, place]))
            high = np.fmax(high, np.fmax.reduce(self.values[:, place]))
            if accepted is not None:
                offered = pd.Series(accepted, dtype=float)
                offered = offered[offered.between(low, high)]
            elif self.whole[place] and high - low < MOST_CATEGORIES:
                offered = pd.Series(np.arange(low, high + 1))
            else:
                return None
        offered = offered if accepted is None else offered[offered.isin(accepted)]
        values = self._encode(place, offered, "the domain") if len(offered) else np.empty(0)
        if place in self.codes:
            return values[values >= 0]
        kind = self._kinds[place]
        if isinstance(kind, pd.CategoricalDtype):
            fits = np.isin(values, kind.categories)
            self.narrowed += [column.name] * (not fits.all())
            return values[fits]
        held = values.astype(self.precision[place]).astype(float)
        return held[np.isclose(held, values, rtol=1e-3 * (not self.whole[place]), atol=0)]

    def _choice(self, places: list[int], offered: np.ndarray, cost: float | None) -> Choice:
        if all(self.columns[place].frozen for place in places):
            offered = offered[:0]
        rows = np.vstack([offered, self.values[:, places]])
        keys = rows @ np.arange(1.0, len(places) + 1)
        first = np.sort(np.unique(keys, return_index=True)[1])
        return Choice(places, rows[first], first < len(offered), cost)


def _is_numeric(series: "pd.Series") -> bool:
    """Whether a column's values stand for themselves, as numbered categories do too."""
    categories = getattr(series.dtype, "categories", None)
    return frames.holds_numbers(series if categories is None else categories.to_series())
