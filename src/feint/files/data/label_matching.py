"""Matches the labels in a file to the model's classes."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.data.cells import BOOLEANS, NUMBER, name_key, tidy
from feint.files.data.records import Request
from feint.files.spec import ModelSpec
from feint.threats.tabular.frames import listing

_SIGNED = Finding(
    "labels_signed", "The labels are -1 and 1, so -1 was taken as the model's class 0."
)


class Matching:
    """The model's label for each label in a file.

    All of a file's labels are matched, so that a sample of it cannot change the result.

    Args:
        found: The labels in the file, each once.
        source: Where they stand, for messages.
        folders: Whether they are the names of folders.

    Attributes:
        class_names: What to call each class, where there is more to say than its label.
        are_numbers: Whether all the file's labels are.
        findings: What had to be assumed.
    """

    def __init__(
        self, found: Sequence[Any], spec: ModelSpec, source: str, folders: bool = False
    ) -> None:
        self._source = source
        self.class_names, self.findings = spec.class_names, list[Finding]()
        names, classes = spec.class_names or [], spec.classes
        self._classes = classes or list(range(len(names)))
        by_label, by_name = _indices(self._classes, names)
        numbers = [_number(label) for label in found]
        self.are_numbers = None not in numbers
        # A hub model trained on folders has their names, and "10" sorts before "2".
        indices = (by_name, by_label) if folders else (by_label, by_name)
        for index in indices:
            if all(matches := [index[label] for label in found]):
                self._labels = dict(zip(found, map(self._only, found, matches), strict=True))
                return
        if self.are_numbers and not self._classes:
            self._labels = dict(zip(found, map(self._whole, found, numbers), strict=True))
            return
        if set(numbers) == {-1, 1} and self._classes == [0, 1]:
            self._labels = {label: self._classes[_number(label) > 0] for label in found}
            self.findings.append(_SIGNED)
            return
        unknown = [label for label in found if not (by_label[label] or by_name[label])]
        numbered = [number is not None for number in numbers]
        worded = any(isinstance(label, str) for label in self._classes)
        if len(unknown) < len(found) or all(numbered) or (worded and not folders):
            raise InputError(
                f"{source} has the labels {listing(unknown or found)}, which the model cannot "
                f"give: its classes are {listing(names or self._classes)}.",
                cure="Rename them, leave those samples out, or name the right ones with `label=`.",
            )
        if any(numbered):
            raise InputError(
                f"{source} has both numbers and names as labels: {found[numbered.index(True)]!r} "
                f"and {found[numbered.index(False)]!r}. Give each class its number in the model."
            )
        self._labels = self._in_sorted_order(sorted(found))

    def __call__(self, labels: Iterable[Any]) -> np.ndarray:
        return np.array([self._labels[label] for label in labels])

    def _only(self, label: Any, matches: list[Any]) -> Any:
        if len(matches) > 1:
            raise InputError(
                f"The label {label!r} in {self._source} could be any of the model's classes "
                f"{listing(matches)}. Write the one that is meant."
            )
        return matches[0]

    def _whole(self, label: Any, number: Any) -> int:
        if not float(number).is_integer():
            raise InputError(
                f"{self._source} has the label {label!r}, which is not a whole number or a name.",
                cure="Name the right labels with `label=`. Feint attacks classifiers only.",
            )
        return int(number)

    def _in_sorted_order(self, names: list[str]) -> dict[str, Any]:
        classes = self._classes or list(range(len(names)))
        if len(classes) != len(names) or len(names) < 2:
            count = f"its {len(classes):,}" if self._classes else "its"
            raise InputError(
                f"{self._source} has {len(names):,} labels that the model does not know by name "
                f"({listing(names)}), which does not show which of {count} classes they are. "
                "Give each class its number in the model instead."
            )
        labels = dict(zip(names, classes, strict=True))
        self.class_names = names
        shown = ", ".join(f"{name!r} is {labels[name]!r}" for name in names[:4])
        if len(names) > 4:
            shown += ", and so on"
        text = (
            f"The model does not know the labels by name, so all {len(names):,} were taken in "
            f"sorted order, as ImageFolder and LabelEncoder have them: {shown}. If it was trained "
            "on other classes or in another order, give each class its number instead."
        )
        self.findings.append(Finding("labels_sorted", text))
        return labels


class _Index:
    """Finds classes by a spelling: exactly if it can, else by value or in any letter case."""

    def __init__(self, spellings: Iterable[tuple[Any, list[Any]]]) -> None:
        self._found: dict[tuple[int, Any], list[Any]] = {}
        for label, names in spellings:
            for key in {(0, names[0]), *((1, _loose(name)) for name in names)}:
                self._found.setdefault(key, []).append(label)

    def __getitem__(self, name: Any) -> list[Any]:
        return self._found.get((0, name)) or self._found.get((1, _loose(name)), [])


def _indices(classes: list[Any], names: list[str]) -> tuple[_Index, _Index]:
    by_label = _Index((label, [label]) for label in classes)
    return by_label, _Index(zip(classes, ([n, *n.split(", ")] for n in names), strict=False))


def labels_called(text: str, classes: list[Any], names: list[str]) -> list[Any]:
    by_label, by_name = _indices(classes, names)
    return by_name[text] or by_label[text]


def _number(label: Any) -> Any:
    if not isinstance(label, str):
        return label if isinstance(label, int | float) else None
    text = tidy(label).lower()
    is_plain = NUMBER["."].match(text) and not set(text) & set(", '\u2019")
    return float(text) if is_plain else BOOLEANS.get(text)


def _loose(label: Any) -> Any:
    number = _number(label)
    return name_key(label) if number is None else number


def take_labels(
    columns: Sequence[Any],
    rows: np.ndarray,
    request: Request,
    source: str,
    where: Callable[[int, int], str],
) -> dict[str, Any]:
    """The fields of `Data` that come from a column of labels, and a second of targets if any.

    `where` names a cell from its column's place in `columns` and its row.
    """
    coded = [pd.factorize(column) for column in columns]
    for place, (codes, _) in enumerate(coded):
        if (codes < 0).any():
            raise InputError(
                f"{where(place, int(codes.argmin()))} has no label. Fill it in, or remove the row."
            )
    found = [distinct.tolist() for _, distinct in coded]
    matching = Matching(list(dict.fromkeys(chain(*found))), request.spec, source)
    request.findings.extend(matching.findings)
    taken = [matching(own)[codes[rows]] for own, (codes, _) in zip(found, coded, strict=True)]
    fields = {"class_names": matching.class_names, "all_labels": matching(found[0])}
    return fields | dict(zip(("y", "targets"), taken, strict=False))
