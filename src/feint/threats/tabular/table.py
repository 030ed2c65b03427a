"""A table's rows together with the rules of its columns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.errors import InputError
from feint.threats.tabular import frames
from feint.threats.tabular.choices import Choice
from feint.threats.tabular.columns import MOST_CATEGORIES, Column, change_cost
from feint.threats.tabular.encoding import Encoding

if TYPE_CHECKING:
    import pandas as pd

# The columns that a model treats as categories, each with the values that it accepts, if not all.
Encoded = Mapping[int, Any]


class Table(Encoding):
    """The user's rows, checked against their rules, and those rules as arrays.

    Attributes:
        whole: Whether each column takes whole numbers only.
        low, high: Each column's bounds, within what its dtype can hold.
        scale, cost: A column's move counts for move * cost / scale.
        choices: The columns that are not quantities or flags. The `open_choices`, which can
            change, come first.
        plain: Whether each column is outside all choices.
        narrowed: The columns whose dtype cannot hold all the categories that can exist.
    """

    def __init__(
        self, frame: "pd.DataFrame", columns: list[Column], norm: str, encoded: Encoded
    ) -> None:
        listed = {at: one.categories for at, one in enumerate(columns) if one.kind == "category"}
        super().__init__(frame, "x", listed)
        self.columns = columns
        self.narrowed = [
            columns[place].name
            for place in self.codes
            if hasattr(kind := self._kinds[place], "categories")
            and any(value not in kind.categories for value in listed[place])
        ]
        exact = (np.isnan(self.values) | (self.values == self.values.round())).all(0)
        self.whole = exact & (self.integer | [column.kind != "number" for column in columns])
        self.low, self.high = self._bounds()
        self.scale = np.array([one.scale if one.is_quantity else 1.0 for one in columns])
        self.cost = np.array(
            [1.0 if one.is_quantity else change_cost(one, norm) for one in columns]
        )

        choices = self._choices(norm, encoded)
        self.open_choices = [choice for choice in choices if choice.offered.any()]
        self.choices = sorted(choices, key=lambda choice: not choice.offered.any())
        self.plain = np.ones(len(columns), bool)
        self.plain[[place for choice in choices for place in choice.columns]] = False

    def _is_whole(self, place: int) -> bool:
        return bool(self.whole[place])

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        values = self.values
        low, high = np.array([(column.low, column.high) for column in self.columns], float).T
        low_stated, high_stated = np.array([column.stated for column in self.columns]).T
        # The bounds may have been read off data in a higher precision.
        rounding = np.zeros(len(low))
        for kind, held in self.by_precision.items():
            if kind.kind == "f":
                rounding[held] = np.finfo(kind).eps
        slack = np.abs(np.nan_to_num(values, posinf=0, neginf=0)) * rounding
        outside = (values + slack < low) & low_stated
        outside |= (values - slack > high) & high_stated | np.isinf(values)
        if outside.any():
            place, row = np.argwhere(outside.T)[0]
            raise InputError(
                f"Column {self.columns[place].name!r} holds {values[row, place]:g} in row {row}, "
                f"but must be finite and within its bounds, {low[place]:g} to {high[place]:g}. "
                "Mend the row, or widen the bounds."
            )
        least, most = self.dtype_bounds()
        return (
            np.maximum(np.where(self.whole, np.ceil(low), low), least),
            np.minimum(np.where(self.whole, np.floor(high), high), most),
        )

    def _choices(self, norm: str, encoded: Encoded) -> list[Choice]:
        groups: dict[str, list[int]] = {}
        choices = []
        for place, column in enumerate(self.columns):
            if column.group is not None:
                groups.setdefault(column.group, []).append(place)
            elif column.kind != "category" and place not in encoded:
                continue
            elif (offered := self._offered(place, encoded.get(place))) is not None:
                cost = None if column.is_quantity else change_cost(column, norm)
                choices.append(self._choice([place], offered[:, None], cost))
        for places in groups.values():
            members = [self.columns[place] for place in places]
            frames.check_one_hot(self.values[:, places], [member.name for member in members])
            priced = next((member for member in members if member.cost is not None), members[0])
            offered = np.eye(len(places) + members[0].optional, len(places))
            choices.append(self._choice(places, offered, change_cost(priced, norm)))
        return choices

    def _offered(self, place: int, accepted: Any) -> np.ndarray | None:
        """The values that a column may move to, unless they are too many to be a choice."""
        import pandas as pd

        column, low, high = self.columns[place], self.low[place], self.high[place]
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
        values = self.encode_column(place, offered, "the domain") if len(offered) else np.empty(0)
        if place in self.codes:
            return values[values >= 0]
        kind = self._kinds[place]
        if isinstance(kind, pd.CategoricalDtype):
            fits = np.isin(values, kind.categories)
            if not fits.all():
                self.narrowed.append(column.name)
            return values[fits]
        held = values.astype(self.precision[place]).astype(float)
        return held[np.isclose(held, values, rtol=0 if self.whole[place] else 1e-3, atol=0)]

    def _choice(self, places: list[int], offered: np.ndarray, cost: float | None) -> Choice:
        if all(self.columns[place].frozen for place in places):
            offered = offered[:0]
        rows = np.vstack([offered, self.values[:, places]])
        keys = rows @ np.arange(1.0, len(places) + 1)
        first = np.sort(np.unique(keys, return_index=True)[1])
        return Choice(places, rows[first], first < len(offered), cost)
