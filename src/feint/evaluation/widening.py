"""Widens rules that were inferred from the rows under test, so that they hide none of the model.

Those rows may span less than the model was trained on: a column that never varies in them, a split
beyond their range, or a category that they lack.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.options import Options
from feint.errors import InputError
from feint.models.estimators import Estimator, UnpackedPipeline
from feint.models.estimators.ensembles import Ensemble
from feint.models.estimators.forest import Forest
from feint.models.estimators.smooth import Linear
from feint.threats.norms import Threat
from feint.threats.tabular import frames
from feint.threats.tabular.columns import MOST_CATEGORIES, Column, Columns
from feint.threats.tabular.origin import Origin
from feint.threats.tabular.space import TableSpace, rules_of

if TYPE_CHECKING:
    import pandas as pd

# LightGBM sets missing values apart from all others by a split this far out.
_NO_REAL_SPLIT = 1e299


@dataclass
class _Evidence:
    """What a model shows of one column.

    Attributes:
        reaches: Values that it tells apart from their neighbours, such as both sides of a split.
    """

    matters: bool = True
    categories: tuple[Any, ...] = ()
    reaches: tuple[float, ...] = ()


def widened(model: Any, x: Any, threat: Any) -> tuple[Any, Any]:
    """The samples and the threat. A categorical dtype gains the categories that it lacked."""
    if not isinstance(threat, Threat):
        return x, threat
    parts, columns = model if isinstance(model, UnpackedPipeline) else None, threat.domain
    if frames.is_frame(x) and isinstance(columns, str):
        frame = frames.as_frame(x, "x")
        columns = Columns.of(frame, frozen=_ignored_text(parts, frame)).sourced(under_test=True)
    if not (isinstance(columns, Columns) and columns.origin and columns.origin.under_test):
        return x, threat
    frame, origin = frames.as_frame(x, "x"), columns.origin
    rules = rules_of(columns, frame, named=frames.is_frame(x))
    evidence = [_Evidence() for _ in rules]
    if parts is not None:
        evidence = _from_steps(parts, frame)
        pairs = zip(rules, evidence, strict=True)
        rules = [_with_categories(column, shown.categories, origin) for column, shown in pairs]
        x = _holding_categories(x, rules) if frames.is_frame(x) else x
        model = _without_bounds(parts, x, threat, rules)
        _add_structure(evidence, model)
        has_trees = isinstance(parts.ensemble, Ensemble)
        origin = replace(origin, hides_splits=has_trees and model.structure is None)
    wider = [_with_range(*pair, origin) for pair in zip(rules, evidence, strict=True)]
    guessed = tuple(
        after.name
        for before, after, shown in zip(rules, wider, evidence, strict=True)
        if before.frozen and not after.frozen and not (after.kind == "flag" and shown.reaches)
    )
    return x, replace(threat, domain=Columns(tuple(wider), replace(origin, guessed=guessed)))


def _ignored_text(parts: UnpackedPipeline | None, frame: "pd.DataFrame") -> list[Any]:
    """Identifiers and free text that a pipeline drops."""
    if parts is None:
        return []
    used = parts.flow(list(frame)).used
    columns = enumerate(frame.items())
    return [name for at, (name, series) in columns if at not in used and frames.is_free(series)]


def _from_steps(parts: UnpackedPipeline, frame: "pd.DataFrame") -> list[_Evidence]:
    used, known = parts.flow(list(frame)).used, parts.categories(frame)
    return [_Evidence(at in used, tuple(known.get(at, ()))) for at in range(frame.shape[1])]


def _with_categories(column: Column, known: tuple[Any, ...], origin: Origin) -> Column:
    import pandas as pd

    known = tuple(value for value in known if not pd.isna(value))
    if not known or column.moves == "frozen" or origin.listed.get(column.name) is not None:
        return column
    if column.kind != "category":
        numbers = tuple(float(value) for value in known if isinstance(value, Real))
        return _with_range(column, _Evidence(bool(numbers), reaches=numbers), origin)
    categories = tuple(dict.fromkeys([*column.categories, *known]))
    if len(categories) > MOST_CATEGORIES:
        raise InputError(
            f"The model knows {len(categories):,} categories of {column.name!r}, and the limit is "
            f"{MOST_CATEGORIES:,}. Use feint.Columns.of(..., frozen=[{column.name!r}]), or list "
            "some with categorical=."
        )
    moves = origin.moves.get(column.name, "any") if len(categories) > 1 else column.moves
    return replace(column, categories=categories, moves=moves)


def _holding_categories(x: "pd.DataFrame", rules: list[Column]) -> "pd.DataFrame":
    x = x.copy(deep=False)
    for at, (column, kind) in enumerate(zip(rules, x.dtypes, strict=True)):
        held = getattr(kind, "categories", column.categories)
        if lacking := [value for value in column.categories if value not in held]:
            x.isetitem(at, x.iloc[:, at].cat.add_categories(lacking))
    return x


def _without_bounds(
    parts: UnpackedPipeline, x: Any, threat: Threat, rules: list[Column]
) -> Estimator:
    """The model, read as it is without the inferred bounds."""
    encoded = parts.encoded(list(frames.as_frame(x, "x")))
    opened = [column if at in encoded else _opened(column) for at, column in enumerate(rules)]
    unbounded = replace(threat, domain=Columns(tuple(opened)), mask=None)
    return Estimator(parts, TableSpace(x, unbounded, parts.encoded), Options())


def _add_structure(evidence: list[_Evidence], model: Estimator) -> None:
    if isinstance(forest := model.structure, Forest):
        for at, column in enumerate(forest.numbers.tolist()):
            own = slice(*forest.first[at : at + 2])
            sides = np.append(forest.least[own], forest.most[own])
            sides = sides[np.abs(sides) < _NO_REAL_SPLIT]
            evidence[column].matters = bool(len(sides))
            evidence[column].reaches = (sides.min(), sides.max()) if len(sides) else ()
    elif isinstance(model.structure, Linear):
        weights = model.front.slopes(model.structure.weights.numpy())
        for column in np.flatnonzero(model.front.plain).tolist():
            evidence[column].matters = bool(weights[:, column].any())


def _opened(column: Column) -> Column:
    if column.kind in ("category", "one-hot") or column.moves == "frozen":
        return column
    low = column.low if column.stated[0] else -math.inf
    high = column.high if column.stated[1] else math.inf
    kind = "number" if column.kind == "number" else "integer"
    return replace(column, kind=kind, moves="any", low=low, high=high)


def _with_range(column: Column, shown: _Evidence, origin: Origin) -> Column:
    if column.kind in ("category", "one-hot") or column.moves == "frozen" or not shown.matters:
        return column
    reaches, was_constant = shown.reaches, column.moves == "constant"
    if was_constant and not reaches:
        # Nothing says how far it can go. A count stays a count.
        span = max(abs(column.low), 1.0)
        reaches = (column.low - span if column.low < 0 else 0.0, column.low + span)
    low = column.low if column.stated[0] else float(min((column.low, *reaches)))
    high = column.high if column.stated[1] else float(max((column.high, *reaches)))
    if (low, high) == (column.low, column.high):
        return column
    kind = column.kind
    if kind != "number":
        low, high = float(math.floor(low)), float(math.ceil(high))
        kind = "flag" if (low, high) == (0, 1) else "integer"
    scale = column.scale
    if column.name in origin.scaled and (was_constant or column.kind == "flag"):
        scale = high - low
    moves = origin.moves.get(column.name, "any")
    return replace(column, kind=kind, moves=moves, low=low, high=high, scale=scale)
