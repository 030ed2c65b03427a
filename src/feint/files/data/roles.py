"""Chooses a table's label, and its features in the model's order."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from feint.errors import InputError
from feint.files.data.labels import Matching
from feint.files.data.records import Request
from feint.files.data.sheets import Sheet
from feint.files.data.spelling import LABEL_NAMES, name_key
from feint.threats.tabular.frames import listing

# The names that libraries make up for the columns of a matrix.
_MADE_UP = re.compile(r"(x|f|Column_|feature_)?\d+")


def choose(sheet: Sheet, request: Request) -> tuple[list[int], int | None]:
    """The places of the features, and of the label if there is one."""
    dropped = {place_of(sheet, name, "--drop") for name in request.drop}
    label = None if request.label is None else place_of(sheet, request.label, "--label")
    free = [at for at in range(len(sheet.names)) if at not in dropped and at != label]
    features = _by_name(sheet, free, request)
    spare = sorted(set(free) - set(features or ()))
    to_find = request.labelled and label is None
    # pandas and R write their index as a first column without a name.
    if sheet.names[0] == "Unnamed: 0" and request.features != len(free) - to_find:
        spare = [at for at in spare if at != 0]
    if to_find:
        label = _guess_label(sheet, spare, features is not None, request)
    elif label is None and request.features != len(spare):
        label = called(sheet, spare, ["label"])
    if features is None:
        features = _by_position(sheet, [at for at in spare if at != label], label, request)
    if unused := sorted(set(free) - {*features, label if request.labelled else None}):
        request.findings.append(
            "These columns were left out, since the model does not take them: "
            f"{listing(sheet.names[at] for at in unused)}."
        )
    return features, label


def place_of(sheet: Sheet, name: str | int, option: str) -> int:
    """The column with this name, or else at this position: from 0, or from -1 at the end."""
    count = len(sheet.names)
    if isinstance(name, str):
        places = [at for at, own in enumerate(sheet.names) if own == name]
        places = places or [
            at for at in range(count) if name_key(sheet.names[at]) == name_key(name)
        ]
        if places:
            return _only(sheet, places)
    if re.fullmatch(r"-?[0-9]+", str(name)) and -count <= int(name) < count:
        return int(name) % count
    cure = f"Its columns are {listing(sheet.names)}" if sheet.headed else "It has no header"
    raise InputError(
        f"{option} names {name!r}, which is not a column of {sheet.path}. {cure}. Positions run "
        f"from 0 to {count - 1}, or back from -1."
    )


def called(sheet: Sheet, places: Iterable[int], names: Iterable[str]) -> int | None:
    """The column with the earliest of these names."""
    keys = {name_key(sheet.names[at]): at for at in reversed(list(places))}
    return next((keys[name] for name in names if name in keys), None)


def _only(sheet: Sheet, places: list[int]) -> int:
    if len(places) > 1:
        raise InputError(
            f"{sheet.path} has more than one column named {sheet.names[places[0]]!r}, at positions "
            f"{listing(places)}. Rename them, or --drop all but one by position."
        )
    return places[0]


def _by_name(sheet: Sheet, free: list[int], request: Request) -> list[int] | None:
    """The column for each of the model's names, unless columns have to go by position."""
    if request.columns is None or not sheet.headed:
        return None
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at in free:
        exact.setdefault(str(sheet.names[at]), []).append(at)
        loose.setdefault(_squeezed(sheet.names[at]), []).append(at)
    found = [exact.get(str(name)) or loose.get(_squeezed(name), []) for name in request.columns]
    made_up = (
        all(_MADE_UP.fullmatch(str(name)) for name in side)
        for side in (request.columns, sheet.names[1:-1] or sheet.names[:1])
    )
    if not any(found) and any(made_up):
        return None
    owned = {places[0] for name in request.columns if (places := exact.get(str(name)))}
    pairs = zip(request.columns, found, strict=True)
    if missing := [
        name for name, at in pairs if not at or (str(name) not in exact and at[0] in owned)
    ]:
        raise InputError(
            f"{sheet.path} lacks the columns {listing(missing)}, which the model was fitted on. "
            f"Apart from --label and --drop, it has {listing(sheet.names[at] for at in free)}."
        )
    return [_only(sheet, places) for places in found]


def _squeezed(name: Any) -> str:
    """Equal for fixed_acidity, FixedAcidity and R's fixed.acidity."""
    return re.sub(r"[ .-]+(?![0-9])| ", "", name_key(name))


def _by_position(sheet: Sheet, spare: list[int], label: int | None, request: Request) -> list[int]:
    count = request.features or len(spare)
    if not spare:
        raise InputError(
            f"{sheet.path} has no column besides the label. Fields must be separated by commas, "
            "semicolons, tabs, bars or spaces."
        )
    # What follows both the features and the label is a remark, as NSL-KDD's difficulty is.
    if len(spare) == count or (label is not None and sum(at < label for at in spare) == count):
        return spare[:count]
    cure = "Leave the others out with --drop" if len(spare) > count else "Add what is missing"
    raise InputError(
        f"The model takes {count:,} features, and {sheet.path} has {len(spare):,}"
        + (f" besides the label. {cure}" if label is not None else f". {cure}")
        + (", or give --no-labels." if label is not None and len(spare) + 1 == count else ".")
    )


def _guess_label(sheet: Sheet, spare: list[int], by_name: bool, request: Request) -> int:
    if not spare or (not by_name and len(spare) == request.features):
        raise InputError(
            f"{sheet.path} has only the model's features, and no label. Add one, or give "
            "--no-labels to measure how stable the model's own predictions are."
        )
    if by_name and len(spare) == 1:
        return spare[0]
    coordinates = not by_name and called(sheet, spare, ["x"]) is not None
    names = [name for name in LABEL_NAMES if not (name == "y" and coordinates)]
    label = called(sheet, spare, names)
    if label is not None and called(sheet, set(spare) - {label}, names) is None:
        return label
    if called(sheet, spare[-1:], names) is not None:
        label = spare[-1]
    elif label is None:
        count = request.features or len(spare)
        likely = spare[::-1] if by_name else [spare[-1], *spare[count : count + 1], spare[0]]
        fitting = (at for at in likely if request.classes and _holds_classes(sheet, at, request))
        label = next(fitting, spare[-1])
    request.findings.append(
        f"Column {sheet.names[label]!r}{', the last,' * (label == len(sheet.names) - 1)} was taken "
        "as the label. If that is wrong, name it with --label."
    )
    return label


def _holds_classes(sheet: Sheet, place: int, request: Request) -> bool:
    try:
        found = sheet.column(place, request.classes).dropna().unique().tolist()
        Matching(found, request, "")
    except InputError:
        return False
    return len(found) > 0


def own_names(sheet: Sheet, features: list[int]) -> list[Any]:
    names, numbers = [sheet.names[at] for at in features], list(range(len(features)))
    if not sheet.headed or list(map(str, names)) == list(map(str, numbers)):
        return numbers
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()][0]
        _only(sheet, [at for at in features if sheet.names[at] == twice])
    return names
