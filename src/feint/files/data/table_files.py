"""A table as a data frame: its label, and its features in the model's order."""

import re
from typing import Any

import pandas as pd

from feint.errors import InputError
from feint.files.data.cells import LABEL_NAMES, name_key
from feint.files.data.label_matching import Matching, take_labels
from feint.files.data.records import Data, Request
from feint.files.data.sheets import Sheet
from feint.files.spec import ModelSpec
from feint.threats.tabular.frames import listing

# The names that libraries make up for the columns of a matrix.
_MADE_UP = re.compile(r"(x|f|Column_|feature_)?\d+")


def read_table(sheet: Sheet, request: Request) -> Data:
    spec = request.spec
    features, label = _choose(sheet, request)
    names = spec.columns or _own_names(sheet, features)
    known = spec.categories(names) if spec.categories else {}
    columns = [sheet.column(at, known.get(to), request.note) for to, at in enumerate(features)]
    reference = pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)
    rows = request.sample(len(reference))
    fields = {"reference": reference, "named_by_model": spec.columns is not None}
    if request.labelled and label is not None:
        fields |= sheet_labels(sheet, [label], rows, request)
        fields["label_name"] = str(sheet.names[label]) if sheet.headed else None
        fields["label_first"] = label < min(features)
    x = reference if len(rows) == len(reference) else reference.iloc[rows]
    return request.data(x, "table", rows, len(reference), **fields)


def sheet_labels(sheet: Sheet, places: list[int], rows: Any, request: Request) -> dict[str, Any]:
    columns = [sheet.column(at, request.spec.classes) for at in places]
    source = f"Column {sheet.names[places[0]]!r} of {sheet.path}"
    return take_labels(columns, rows, request, source, lambda at, row: sheet.where(places[at], row))


def _choose(sheet: Sheet, request: Request) -> tuple[list[int], int | None]:
    """The places of the features, and of the label if there is one."""
    dropped = {sheet.place_of(name) for name in request.drop}
    label = None if request.label is None else sheet.place_of(request.label)
    free = [at for at in range(len(sheet.names)) if at not in dropped and at != label]
    features = _by_name(sheet, free, request.spec.columns)
    spare = sorted(set(free) - set(features or ()))
    to_find = request.labelled and label is None
    # pandas and R write their index as a first column without a name.
    if sheet.names[0] == "Unnamed: 0" and request.spec.features != len(free) - to_find:
        spare = [at for at in spare if at != 0]
    if to_find:
        label = _guess_label(sheet, spare, features is not None, request)
    elif label is None and request.spec.features != len(spare):
        label = sheet.called(spare, ["label"])
    if features is None:
        features = _by_position(sheet, [at for at in spare if at != label], label, request)
    if unused := sorted(set(free) - {*features, label if request.labelled else None}):
        request.note(
            "columns_left_out",
            "These columns were left out, since the model does not take them: "
            f"{listing(sheet.names[at] for at in unused)}.",
        )
    return features, label


def _by_name(sheet: Sheet, free: list[int], columns: list[Any] | None) -> list[int] | None:
    """The column for each of the model's names, unless columns have to go by position."""
    if columns is None or not sheet.headed:
        return None
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at in free:
        exact.setdefault(str(sheet.names[at]), []).append(at)
        loose.setdefault(_squeezed(sheet.names[at]), []).append(at)
    found = [exact.get(str(name)) or loose.get(_squeezed(name), []) for name in columns]
    made_up = (
        all(_MADE_UP.fullmatch(str(name)) for name in side)
        for side in (columns, sheet.names[1:-1] or sheet.names[:1])
    )
    if not any(found) and any(made_up):
        return None
    owned = {places[0] for name in columns if (places := exact.get(str(name)))}
    pairs = zip(columns, found, strict=True)
    if missing := [
        name for name, at in pairs if not at or (str(name) not in exact and at[0] in owned)
    ]:
        raise InputError(
            f"{sheet.path} lacks the columns {listing(missing)}, which the model was fitted on. "
            f"Its columns that could be features are {listing(sheet.names[at] for at in free)}."
        )
    return [sheet.only(places) for places in found]


def _squeezed(name: Any) -> str:
    """Equal for fixed_acidity, FixedAcidity and R's fixed.acidity."""
    return re.sub(r"[ .-]+(?![0-9])| ", "", name_key(name))


def _by_position(sheet: Sheet, spare: list[int], label: int | None, request: Request) -> list[int]:
    count = request.spec.features or len(spare)
    if not spare:
        raise InputError(
            f"{sheet.path} has no column besides the label. Fields must be separated by commas, "
            "semicolons, tabs, bars or spaces."
        )
    # What follows both the features and the label is a remark, as NSL-KDD's difficulty is.
    if len(spare) == count or (label is not None and sum(at < label for at in spare) == count):
        return spare[:count]
    cure = "Leave the others out with `drop=`" if len(spare) > count else "Add what is missing"
    besides = "" if label is None else " besides the label"
    if label is not None and len(spare) + 1 == count:
        cure += ", or give `labelled=False`"
    raise InputError(
        f"The model takes {count:,} features, and {sheet.path} has {len(spare):,}{besides}.",
        cure=f"{cure}.",
    )


def _guess_label(sheet: Sheet, spare: list[int], by_name: bool, request: Request) -> int:
    spec = request.spec
    if not spare or (not by_name and len(spare) == spec.features):
        raise InputError(
            f"{sheet.path} has only the model's features, and no label.",
            cure="Add one, or give `labelled=False` to measure how stable the model's own "
            "predictions are.",
        )
    if by_name and len(spare) == 1:
        return spare[0]
    coordinates = not by_name and sheet.called(spare, ["x"]) is not None
    names = [name for name in LABEL_NAMES if not (name == "y" and coordinates)]
    label = sheet.called(spare, names)
    if label is not None and sheet.called(set(spare) - {label}, names) is None:
        return label
    if sheet.called(spare[-1:], names) is not None:
        label = spare[-1]
    elif label is None:
        count = spec.features or len(spare)
        likely = spare[::-1] if by_name else [spare[-1], *spare[count : count + 1], spare[0]]
        fitting = (at for at in likely if spec.classes and _holds_classes(sheet, at, spec))
        label = next(fitting, spare[-1])
    last = ", the last," if label == len(sheet.names) - 1 else ""
    request.note(
        "label_guessed",
        f"Column {sheet.names[label]!r}{last} was taken as the label. If that is wrong, name it "
        "with the label option.",
    )
    return label


def _holds_classes(sheet: Sheet, place: int, spec: ModelSpec) -> bool:
    try:
        found = pd.Series(sheet.column(place, spec.classes)).dropna().unique().tolist()
        Matching(found, spec, "")
    except InputError:
        return False
    return len(found) > 0


def _own_names(sheet: Sheet, features: list[int]) -> list[Any]:
    names, numbers = [sheet.names[at] for at in features], list(range(len(features)))
    if not sheet.headed or list(map(str, names)) == list(map(str, numbers)):
        return numbers
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()][0]
        sheet.only([at for at in features if sheet.names[at] == twice])
    return names
