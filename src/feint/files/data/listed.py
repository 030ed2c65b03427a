"""A table that lists images and their labels."""

from pathlib import Path, PurePosixPath
from typing import Any

from feint.errors import InputError
from feint.files.data.pictures import SUFFIXES
from feint.files.data.records import Request
from feint.files.data.roles import called, place_of
from feint.files.data.sheets import Sheet
from feint.files.data.spelling import tidy
from feint.files.data.tables import sheet_labels
from feint.threats.tabular.frames import listing

_FILE_NAMES = ("file", "filename", "file name", "path", "image", "image id", "imageid", "id")
_LABEL_NAMES = ("label", "labels", "true label", "truelabel", "class", "class id", "classid", "y")
HEADINGS = (*_FILE_NAMES, *_LABEL_NAMES)


def file_column(sheet: Sheet) -> int | None:
    """The column that names the images."""
    places = range(len(sheet.names))
    pictured = [at for at in places if sheet.text(at, 1)[0].lower().endswith(SUFFIXES)]
    named = called(sheet, pictured or places, _FILE_NAMES)
    return next(iter(pictured), None) if named is None else named


def listed_labels(sheet: Sheet, files: int, rows: Any, request: Request) -> dict[str, Any]:
    others = [at for at, name in enumerate(sheet.names) if at != files and name != "Unnamed: 0"]
    label = called(sheet, others, (*_LABEL_NAMES, "category"))
    target = called(sheet, others, ("target", "target class", "targetclass"))
    if request.label is not None:
        label = place_of(sheet, request.label, "--label")
    elif label is None and len(others) == 1:
        label = others[0]
    if label is None:
        raise InputError(
            f"{sheet.path} has the columns {listing(sheet.names)}. It needs one of file names and "
            "one called label; name another with --label, or give --no-labels."
        )
    if target is None or target == label or not any(sheet.text(target)):
        return sheet_labels(sheet, [label], rows, request)
    return sheet_labels(sheet, [label, target], rows, request)


def listed_images(folder: Path, images: list[str], sheet: Sheet, place: int) -> list[str]:
    """The image for each row. Only the folder's own images are ever named."""
    exact, index = set(images), dict[str, list[str]]()
    rows: dict[str, int] = {}
    for row, cell in enumerate(sheet.text(place)):
        found = [cell] if cell in exact else []
        if not found:
            index = index or _by_ending(images)
            parts = PurePosixPath(tidy(cell).casefold().replace("\\", "/")).parts
            endings = ("/".join(parts[at:]) for at in range(len(parts)))
            found = next((index[ending] for ending in endings if ending in index), [])
        if len(found) != 1:
            problem = f"could be any of {listing(found)}" if found else "is not among the images"
            raise InputError(
                f"{sheet.where(place, row)} names {cell!r}, which {problem} in {folder}. "
                "Give its path within that folder, or remove the row."
            )
        if rows.setdefault(found[0], row) != row:
            raise InputError(
                f"{sheet.where(place, row)} names {found[0]!r}, as row "
                f"{sheet.rows[rows[found[0]]]} does. Keep one of them."
            )
    return list(rows)


def _by_ending(images: list[str]) -> dict[str, list[str]]:
    """Images by each ending of their path, in lower case, with and without the suffix."""
    index: dict[str, list[str]] = {}
    for name in images:
        parts = tidy(name).casefold().split("/")
        for ending in ("/".join(parts[at:]) for at in range(len(parts))):
            for key in (ending, ending.rpartition(".")[0]):
                index.setdefault(key, []).append(name)
    return index
