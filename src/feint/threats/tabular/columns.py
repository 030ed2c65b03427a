"""What an attacker may do to each column of a table."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core import checks
from feint.errors import InputError
from feint.threats.tabular import frames
from feint.threats.tabular.origin import Origin

if TYPE_CHECKING:
    import pandas as pd

MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Column:
    """The rules of one column.

    Attributes:
        kind: `"number"`, `"integer"`, `"flag"`, `"category"` or `"one-hot"`.
        moves: `"any"`, `"rise"`, `"fall"`, `"frozen"`, or `"constant"` if it was frozen for
            never varying.
        stated: Whether the user gave `low`, and `high`. A row widens a bound that was inferred.
        scale: How far one unit of eps moves a number.
        cost: What a change of category or flag counts for. `None` is the norm's default.
        group, optional: A one-hot column's group, and whether that may be all zeros.
    """

    name: Hashable
    kind: str
    moves: str = "any"
    low: float = -math.inf
    high: float = math.inf
    stated: tuple[bool, bool] = (False, False)
    scale: float = 1.0
    cost: float | None = None
    categories: tuple[Any, ...] = ()
    group: str | None = None
    optional: bool = False

    @property
    def frozen(self) -> bool:
        return self.moves in ("frozen", "constant")

    @property
    def is_quantity(self) -> bool:
        return self.kind in ("number", "integer")


@dataclass(frozen=True, repr=False)
class Columns:
    """The domain of a table: the rows that can exist, and what one unit of eps buys in each column.

    Make one with `Columns.of`.
    """

    columns: tuple[Column, ...]
    origin: Origin | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        reference: Any,
        *,
        bounds: Any = None,
        scale: Any = None,
        frozen: Any = (),
        rise: Any = (),
        fall: Any = (),
        categorical: Any = (),
        one_hot: Any = (),
        cost: Any = None,
        continuous: Any = (),
    ) -> "Columns":
        """Infers the rules from a data frame or matrix, such as the training data.

        Columns go by name, or by position in a matrix. `bounds`, `scale` and `cost` take a
        dict by column, or one value for all. Text, booleans and 0/1 columns are categories and
        flags; whole-number columns stay whole; constant ones are frozen.

        Args:
            bounds: `(low, high)`, where `None` leaves an end to be inferred. By default the
                reference's range, which a row outside it widens for itself.
            scale: How far one unit of eps moves a number. By default the span from the 1st to
                the 99th percentile, or the full range where that is 0.
            frozen, rise, fall: Columns that cannot change, can only rise, or can only fall.
            categorical: Columns of codes. A dict also gives each one's categories.
            one_hot: Groups of 0/1 columns that hold a single 1: lists, or a dict of named lists.
            cost: What changing a category, flag or group counts for. By default nothing under
                Linf, and 1 under L1 and L2. Under L0 it is always 1.
            continuous: Columns that may take fractions although the reference's are whole.

        >>> import pandas as pd
        >>> table = pd.DataFrame({"links": [0, 2, 9], "sender": ["new", "known", "new"]})
        >>> [column.kind for column in Columns.of(table, rise="links").columns]
        ['integer', 'category']
        """
        frame = frames.as_frame(reference, "The reference")
        names = list(frame.columns)
        groups = _groups(one_hot, names)
        pick = _Picker(names, groups)
        moves = _moves(pick("frozen", frozen), pick("rise", rise), pick("fall", fall))
        if not isinstance(categorical, Mapping):
            categorical = dict.fromkeys(pick("categorical", categorical))
        listed = pick.values("categorical", categorical)
        fractions = set(pick("continuous", continuous))
        ends, units = pick.values("bounds", _ends(bounds, names)), pick.values("scale", scale)
        prices = pick.values("cost", cost)
        members = {name: group for group, inside in groups.items() for name in inside}
        may_be_empty = {group: _check_group(frame[inside]) for group, inside in groups.items()}

        columns, numbers = [], frames.numbers_in(frame)
        for place, name in enumerate(names):
            column = Column(name, "number", moves.get(name, "any"), group=members.get(name))
            if column.group is not None:
                optional = may_be_empty[column.group]
                column = replace(column, kind="one-hot", low=0, high=1, optional=optional)
            elif name in listed or place not in numbers:
                column = _category(column, frame.iloc[:, place], listed.get(name), name in listed)
            else:
                column = _quantity(column, numbers[place], ends.get(name), name in fractions)
            for option, given, fits in (
                ("scale", scale, column.kind not in ("category", "one-hot")),
                ("bounds", bounds, column.kind not in ("category", "one-hot")),
                ("cost", cost, not column.is_quantity),
            ):
                if not fits and isinstance(given, Mapping) and name in given:
                    raise InputError(
                        f"{option} does not apply to {name!r}, a column of kind {column.kind}. "
                        "Numbers take bounds and scale; categories and flags take cost."
                    )
            if column.is_quantity and name in units:
                checks.positive(f"The scale of {name!r}", units[name])
                column = replace(column, scale=float(units[name]))
            if not column.is_quantity and name in prices:
                checks.positive(f"The cost of {name!r}", prices[name], or_zero=True)
                column = replace(column, cost=float(prices[name]))
            columns.append(column)
        if all(column.moves == "constant" for column in columns):
            raise InputError(
                f"No column varies in these {len(frame)} rows, so they cannot show what an "
                "attacker could write.",
                cure="Use `domain=feint.Columns.of(training_data)`.",
            )
        origin = Origin(len(frame), frozenset(names) - units.keys(), listed, moves)
        return cls(tuple(columns), origin)

    def sourced(self, **facts: Any) -> "Columns":
        """The same rules, with more said of the rows that they were inferred from."""
        assert self.origin is not None
        return replace(self, origin=replace(self.origin, **facts))

    @property
    def scales_from(self) -> Origin | None:
        """Where the scales come from, if that of some column that can move was inferred."""
        moving = {one.name for one in self.columns if one.is_quantity and not one.frozen}
        return self.origin if self.origin and moving & self.origin.scaled else None

    def reach(self, norm: str = "Linf", eps: float | None = None) -> "pd.DataFrame":
        """How far each column may fall and rise under a threat, in its own units.

        A category, flag or one-hot column has 1 if it may change, and 0 if not.
        """
        import pandas as pd

        def row(column: Column) -> dict[str, Any]:
            budget = math.inf if eps is None or (norm == "L0" and eps >= 1) else eps
            if column.is_quantity:
                far = min(budget * column.scale, column.high - column.low)
                far = float(np.floor(far * (1 + 1e-12))) if column.kind == "integer" else far
            else:
                far = float(change_cost(column, norm) <= budget)
            limits = {"low": column.low, "high": column.high, "scale": column.scale}
            return {
                "kind": column.kind,
                "may_fall": far if column.moves in ("any", "fall") else 0.0,
                "may_rise": far if column.moves in ("any", "rise") else 0.0,
            } | (limits if column.is_quantity else dict.fromkeys(limits, math.nan))

        names = pd.Index([column.name for column in self.columns], tupleize_cols=False)
        return pd.DataFrame([row(column) for column in self.columns], names.rename("column"))

    def __repr__(self) -> str:
        return f"Columns({len(self.columns)} columns)"


# A free change counts for this, so that it is still a change: eps 0 returns the inputs.
FREE = 2.0**-60


def change_cost(column: Column, norm: str) -> float:
    """What a change of category or flag counts for."""
    if norm == "L0":
        return 1.0
    return max(FREE, float(norm != "Linf") if column.cost is None else column.cost)


class _Picker:
    """Reads the options that name columns. A group's name stands for its members."""

    def __init__(self, names: list[Hashable], groups: dict[Any, list[Hashable]]) -> None:
        self._names, self._groups = dict.fromkeys(names), groups

    def __call__(self, option: str, given: Any) -> list[Hashable]:
        alone = isinstance(given, str) or not isinstance(given, Iterable)
        picked: list[Hashable] = []
        for name in [] if given is None else [given] if alone else given:
            if not isinstance(name, Hashable) or not (name in self._names or name in self._groups):
                raise InputError(
                    f"{option} names {name!r}, which is not a column. The columns are "
                    f"{frames.listing(self._names)}."
                )
            picked += [name] if name in self._names else self._groups[name]
        return picked

    def values(self, option: str, given: Any) -> dict[Hashable, Any]:
        if hasattr(given, "items"):
            return {name: value for key, value in given.items() for name in self(option, [key])}
        if np.ndim(given) and len(given) != len(self._names):
            raise InputError(f"{option} has {len(given)} values for {len(self._names)} columns.")
        each = given if np.ndim(given) else [given] * len(self._names)
        return {} if given is None else dict(zip(self._names, each, strict=True))


def _ends(bounds: Any, names: list[Hashable]) -> Any:
    """One pair of bounds, of numbers or arrays, as a pair for each column."""
    if bounds is None or hasattr(bounds, "items"):
        return bounds
    try:
        low, high = (np.broadcast_to(end, len(names)).tolist() for end in bounds)
    except (TypeError, ValueError):
        raise InputError(f"bounds must be (low, high) or a dict of them, not {bounds!r}.") from None
    return dict(zip(names, zip(low, high, strict=True), strict=True))


def _moves(frozen: list[Hashable], rise: list[Hashable], fall: list[Hashable]) -> dict[Any, str]:
    falling = set(fall)
    if both := [name for name in rise if name in falling]:
        raise InputError(
            f"{both[0]!r} is in both rise and fall. Leave it out of both, or freeze it."
        )
    kinds = {"rise": rise, "fall": fall, "frozen": frozen}
    return {name: move for move, names in kinds.items() for name in names}


def _groups(one_hot: Any, names: list[Hashable]) -> dict[str, list[Hashable]]:
    if not isinstance(one_hot, Mapping):
        lists = [] if one_hot is None else list(one_hot)
        if lists and (isinstance(lists[0], str) or not isinstance(lists[0], Iterable)):
            lists = [lists]
        one_hot = {f"group {number}": inside for number, inside in enumerate(lists, 1)}
    pick = _Picker(names, {})
    groups = {name: pick("one_hot", inside) for name, inside in one_hot.items()}
    members = [name for inside in groups.values() for name in inside]
    if len(set(members)) < len(members):
        twice = next(name for name in members if members.count(name) > 1)
        raise InputError(f"one_hot names {twice!r} twice; a column is in one group at most.")
    return groups


def _check_group(members: "pd.DataFrame") -> bool:
    """Says whether some row of a valid group is all zeros, as when a category was dropped."""
    if not all(frames.holds_numbers(series) for _, series in members.items()):
        raise InputError(f"The one-hot columns {frames.listing(members.columns)} must be 0 or 1.")
    values = members.to_numpy(float, na_value=np.nan)
    frames.check_one_hot(values, members.columns)
    return bool((values.sum(1) == 0).any())


def free_text_error(name: Hashable, problem: str) -> InputError:
    return InputError(
        f"Column {name!r} {problem}, which Feint cannot attack: it would only swap one row's text "
        "for another's.",
        cure=f"Use {_freezing(name)}, or if these really are categories, "
        f"categorical=[{_quoted(name)}].",
    )


def _freezing(name: Hashable) -> str:
    """The option that freezes a column, for an error's cure."""
    return f"`feint.Columns.of(..., frozen=[{_quoted(name)}])`"


def _quoted(name: Hashable) -> str:
    """A name as Python spells it, without the backticks that mark a cure's options."""
    return repr(name).replace("`", r"\x60")


def _category(column: Column, series: "pd.Series", listed: Any, is_stated: bool) -> Column:
    column = replace(column, kind="category")
    if column.frozen:
        return column
    if listed is None and frames.is_opaque(series):
        raise InputError(
            f"Column {column.name!r} holds {series.dtype} values, which Feint cannot move.",
            cure=f"Turn them into numbers, or use {_freezing(column.name)}.",
        )
    if not is_stated and frames.is_free(series):
        raise free_text_error(column.name, "holds identifiers or free text")
    categories = tuple(frames.categories(series) if listed is None else dict.fromkeys(listed))
    if len(categories) > MOST_CATEGORIES:
        raise InputError(
            f"Column {column.name!r} has {len(categories):,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}.",
            cure=f"If it is an identifier or free text, use {_freezing(column.name)}; or list "
            "some with categorical=.",
        )
    ordered = listed is not None or getattr(series.dtype, "ordered", frames.holds_numbers(series))
    if column.moves != "any" and not ordered:
        raise InputError(
            f"Column {column.name!r} cannot {column.moves}: its categories have no order. List "
            f"them from lowest to highest, with categorical={{{column.name!r}: [...]}}."
        )
    constant = len(categories) < 2 and listed is None
    return replace(column, categories=categories, moves="constant" if constant else column.moves)


def _quantity(column: Column, seen: frames.Seen, ends: Any, fractions: bool) -> Column:
    try:
        given = (None, None) if ends is None else tuple(ends)
        low, high = (float(a if b is None else b) for a, b in zip(seen[:2], given, strict=True))
    except (TypeError, ValueError):
        raise InputError(f"The bounds of {column.name!r} must be (low, high): {ends!r}.") from None
    stated = (given[0] is not None, given[1] is not None)
    if all(stated) and not low <= high:
        raise InputError(f"The low bound of {column.name!r} exceeds its high bound, or is NaN.")
    low, high = low if stated[0] else min(low, high), high if stated[1] else max(low, high)
    column = replace(column, low=low, high=high, stated=stated)
    if seen.whole and not fractions:
        column = replace(column, kind="flag" if (low, high) == (0, 1) else "integer")
    if column.kind == "flag":
        return column
    if low == high:
        return replace(column, moves="frozen" if column.frozen else "constant")
    spans = (seen.usual, seen.high - seen.low, high - low, 1)
    return replace(column, scale=float(next(span for span in spans if 0 < span < math.inf)))
