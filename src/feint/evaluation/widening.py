"""Widens rules that were inferred from the rows under test, so that they hide none of the model.

Those rows may span less than the model was trained on: a column that never varies in them, a split
beyond their range, or a category that they lack.
"""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.errors import InputError
from feint.models.estimators import UnpackedPipeline
from feint.models.estimators.copies import Copy, make_copy
from feint.models.estimators.ensembles import TreeEnsemble
from feint.models.estimators.forest import Forest
from feint.models.estimators.libraries import Unsupported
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
    pipeline, columns = model if isinstance(model, UnpackedPipeline) else None, threat.domain
    if frames.is_frame(x) and isinstance(columns, str):
        frame = frames.as_frame(x, "x")
        columns = Columns.of(frame, frozen=_ignored_text(pipeline, frame)).sourced(under_test=True)
    if not (isinstance(columns, Columns) and columns.origin and columns.origin.under_test):
        return x, threat
    frame, origin = frames.as_frame(x, "x"), columns.origin
    rules = rules_of(columns, frame, named=frames.is_frame(x))
    evidence = [_Evidence() for _ in rules]
    if pipeline is not None:
        evidence = _from_steps(pipeline, frame)
        pairs = zip(rules, evidence, strict=True)
        rules = [_with_categories(column, shown.categories, origin) for column, shown in pairs]
        x = _holding_categories(x, rules) if frames.is_frame(x) else x
        try:
            copy = make_copy(pipeline, _without_bounds(pipeline, x, threat, rules))
        except Unsupported:
            # The run's own copy reports its reason, and `hides_splits` forbids proofs on trees.
            copy = None
        if copy is not None:
            _add_structure(evidence, copy)
        has_trees = isinstance(pipeline.ensemble, TreeEnsemble)
        origin = replace(origin, hides_splits=has_trees and copy is None)
    wider = [_with_range(*pair, origin) for pair in zip(rules, evidence, strict=True)]
    guessed = tuple(
        after.name
        for before, after, shown in zip(rules, wider, evidence, strict=True)
        if before.frozen and not after.frozen and not (after.kind == "flag" and shown.reaches)
    )
    return x, replace(threat, domain=Columns(tuple(wider), replace(origin, guessed=guessed)))


def _ignored_text(pipeline: UnpackedPipeline | None, frame: "pd.DataFrame") -> list[Any]:
    """Identifiers and free text that a pipeline drops."""
    if pipeline is None:
        return []
    used = pipeline.lineage(list(frame)).used
    columns = enumerate(frame.items())
    return [name for at, (name, series) in columns if at not in used and frames.is_free(series)]


def _from_steps(pipeline: UnpackedPipeline, frame: "pd.DataFrame") -> list[_Evidence]:
    used, known = pipeline.lineage(list(frame)).used, pipeline.categories(frame)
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
            f"{MOST_CATEGORIES:,}.",
            cure="Freeze that column or list some of them, with "
            "`feint.Columns.of(..., frozen=[...], categorical=...)`.",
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
    pipeline: UnpackedPipeline, x: Any, threat: Threat, rules: list[Column]
) -> TableSpace:
    """The rows without the inferred bounds, which would hide the splits beyond them."""
    encoded = pipeline.encoded(list(frames.as_frame(x, "x")))
    opened = [column if at in encoded else _opened(column) for at, column in enumerate(rules)]
    unbounded = replace(threat, domain=Columns(tuple(opened)), mask=None)
    return TableSpace(x, unbounded, pipeline.encoded)


def _add_structure(evidence: list[_Evidence], copy: Copy[Any]) -> None:
    if isinstance(forest := copy.classifier, Forest):
        for at, column in enumerate(forest.numbers.tolist()):
            own = slice(*forest.first[at : at + 2])
            sides = np.append(forest.least[own], forest.most[own])
            sides = sides[np.abs(sides) < _NO_REAL_SPLIT]
            evidence[column].matters = bool(len(sides))
            evidence[column].reaches = (sides.min(), sides.max()) if len(sides) else ()
    elif isinstance(copy.classifier, Linear):
        weights = copy.preprocessor.gradients(copy.classifier.weights.numpy())
        for column in np.flatnonzero(copy.preprocessor.plain).tolist():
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
