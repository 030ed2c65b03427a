"""Folders of images: one folder for each class, or a table that lists the images."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from feint.errors import InputError
from feint.files.data import limits
from feint.files.data.cells import name_key, tidy
from feint.files.data.image_files import SUFFIXES, may_be_image, read_pictures
from feint.files.data.label_matching import Matching
from feint.files.data.records import Data, Request
from feint.files.data.sheets import Sheet, open_sheet
from feint.files.data.table_files import sheet_labels
from feint.files.spec import ModelSpec
from feint.threats.tabular.frames import listing

_LABELS_FILES = ("labels", "label", "metadata", "annotations")
_TABLES = (".csv", ".tsv", ".parquet")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_FILE_NAMES = ("file", "filename", "file name", "path", "image", "image id", "imageid", "id")
_LABEL_NAMES = ("label", "labels", "true label", "truelabel", "class", "class id", "classid", "y")
HEADINGS = (*_FILE_NAMES, *_LABEL_NAMES)


class ImageTree:
    """What a folder holds, without hidden files and the clutter of operating systems.

    Attributes:
        images, others: Files at any depth, by their path within the folder, in natural order.
        folders: The folders directly inside.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.images: list[str] = []
        self.others: list[str] = []
        self.folders: list[str] = []
        self._seen = 0
        with limits.reading(path, "a folder"):
            self._walk(path, "", {path.resolve()})

    def _walk(self, path: Path, prefix: str, above: set[Path]) -> None:
        with os.scandir(path) as found:
            entries = sorted(found, key=lambda entry: _natural(entry.name))
        self._seen += len(entries)
        limits.check(self.path, self._seen, limits.FOLDER_FILES, "files", "Use a part of it.")
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name.lower() in _CLUTTER:
                continue
            if not entry.is_dir():
                is_image = name.lower().endswith(SUFFIXES)
                (self.images if is_image else self.others).append(prefix + name)
            elif (real := (path / name).resolve()) not in above:  # A link may lead in a circle.
                if not prefix:
                    self.folders.append(name)
                self._walk(path / name, f"{prefix}{name}/", above | {real})

    def check_readable(self) -> None:
        """Refuses a folder that holds images which Feint would pass over."""
        paths = {name: self.path / name for name in self.others}
        if broken := [name for name, path in paths.items() if not path.exists()]:
            raise InputError(
                f"{self.path} has links that lead nowhere: {listing(broken)}. Any images behind "
                "them would be left out. Mend the links, or remove them."
            )
        if unread := [name for name, path in paths.items() if may_be_image(path)]:
            raise InputError(
                f"{self.path} has images that would be left out: {listing(unread)}. Feint reads "
                f"{', '.join(SUFFIXES)}. Convert or rename them, or move them away."
            )

    def labels_file(self) -> Path | None:
        """A table that is named as one, or else the only table where images lie beside it."""
        files = [self.path / name for name in self.others if "/" not in name]
        tables = [file for file in files if file.suffix.lower() in _TABLES]
        texts = [file for file in files if file.suffix.lower() == ".txt"]
        by_class = len({name.partition("/")[0] for name in self.images if "/" in name}) > 1
        # Beside class folders, labels.txt is a list of the classes.
        for file in tables + ([] if by_class else texts):
            if name_key(file.stem) in _LABELS_FILES[: 2 if by_class else None]:
                return file
        if len(tables) > 1 and not by_class:
            raise InputError(
                f"{self.path} holds the tables {listing(file.name for file in tables)}. Name the "
                "one with the labels labels.csv, or give its path as the data."
            )
        return tables[0] if tables and not by_class else None


def read_folder(folder: ImageTree, request: Request, sheet: Sheet | None = None) -> Data:
    """All of a folder's images, or those that `sheet` lists."""
    is_whole = sheet is None
    if is_whole:
        folder.check_readable()
    if not folder.images:
        raise InputError(f"{folder.path} holds no images ({', '.join(SUFFIXES)}).")
    if is_whole and request.labelled and (file := folder.labels_file()):
        sheet = open_sheet(file, request, HEADINGS)
    names = folder.images
    if sheet is not None:
        place = file_column(sheet) or 0
        names = _listed_images(folder.path, folder.images, sheet, place)
        _account_for_unlisted(folder, names, sheet, is_whole, request)
    elif others := [name for name in folder.others if "/" in name]:
        request.note(
            "files_left_out",
            f"{len(others):,} files were left out as not images, such as {others[0]!r}.",
        )
    rows = request.sample(len(names))
    labels = {}
    if request.labelled and sheet is not None:
        labels = _listed_labels(sheet, place, rows, request)
    elif request.labelled:
        labels = _of_folders(folder, rows, request)
    taken = [names[row] for row in rows]
    x, layout = read_pictures([folder.path / name for name in taken], request)
    return request.data(x, "images", rows, len(names), names=taken, layout=layout, **labels)


def _account_for_unlisted(
    folder: ImageTree, names: list[str], sheet: Sheet, is_whole: bool, request: Request
) -> None:
    """Naming the table as the data chooses its images. Naming the folder asks for all."""
    taken = set(names)
    unlisted = [name for name in folder.images if name not in taken]
    if unlisted and is_whole:
        raise InputError(
            f"{sheet.path.name} does not list {len(unlisted):,} of the images, which would be left "
            f"out: {listing(unlisted)}. List them, or give {sheet.path} as the data to take only "
            "those that it lists."
        )
    if unlisted:
        request.note(
            "images_unlisted",
            f"{len(unlisted):,} images were left out, since {sheet.path.name} does not list them, "
            f"such as {unlisted[0]!r}.",
        )


def _natural(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def _check_order(folder: ImageTree, matching: Matching, spec: ModelSpec) -> None:
    """A folder's number may be its output, or ImageFolder may have sorted it as text."""
    by_text = sorted(folder.folders)
    labels = matching(by_text).tolist()
    # transformers calls classes LABEL_0 and so on until it is given their names.
    has_names = any(not re.fullmatch(r"LABEL_\d+", name) for name in spec.class_names or ())
    is_settled = spec.classes is not None or spec.flat or has_names or len(labels) == 1
    if is_settled or labels == list(range(len(labels))) or not matching.are_numbers:
        return
    place = next(place for place, label in enumerate(labels) if label != place)
    order = ", ".join(map(str, labels if len(labels) <= 50 else [*labels[:50], "..."]))
    raise InputError(
        f"The class folders in {folder.path} are numbers, whose order is ambiguous: "
        f"{by_text[place]!r} may be the model's output {labels[place]}, but it is output {place} "
        "for torchvision's ImageFolder, which sorts names as text.",
        cure=f"Give the label of each of the model's outputs: `classes=[{order}]` for "
        "ImageFolder's order, or 0, 1, 2 and so on up to the last if a folder's number is its "
        "output. Or add a labels.csv with the columns file and label, where each label is the "
        "number of an output.",
    )


def _of_folders(folder: ImageTree, rows: Any, request: Request) -> dict[str, Any]:
    if loose := [name for name in folder.images if "/" not in name]:
        raise InputError(
            f"{folder.path / loose[0]} has no label.",
            cure="Put each image in a folder named after its class, add a labels.csv with the "
            "columns file and label, or give `labelled=False`.",
        )
    if {name.lower() for name in folder.folders} <= _SPLITS:
        raise InputError(
            f"{folder.path} holds the splits {listing(folder.folders)}, and not classes. Give the "
            f"path of one, such as {folder.path / folder.folders[0]}."
        )
    matching = Matching(folder.folders, request.spec, str(folder.path), folders=True)
    _check_order(folder, matching, request.spec)
    request.findings.extend(matching.findings)
    y = matching(folder.images[row].partition("/")[0] for row in rows)
    return {"y": y, "class_names": matching.class_names}


def file_column(sheet: Sheet) -> int | None:
    """The column that names the images."""
    places = range(len(sheet.names))
    pictured = [at for at in places if sheet.text(at, 1)[0].lower().endswith(SUFFIXES)]
    named = sheet.called(pictured or places, _FILE_NAMES)
    return next(iter(pictured), None) if named is None else named


def _listed_labels(sheet: Sheet, files: int, rows: Any, request: Request) -> dict[str, Any]:
    others = [at for at, name in enumerate(sheet.names) if at != files and name != "Unnamed: 0"]
    label = sheet.called(others, (*_LABEL_NAMES, "category"))
    target = sheet.called(others, ("target", "target class", "targetclass"))
    if request.label is not None:
        label = sheet.place_of(request.label)
    elif label is None and len(others) == 1:
        label = others[0]
    if label is None:
        raise InputError(
            f"{sheet.path} has the columns {listing(sheet.names)}.",
            cure="It needs one of file names and one called label; name another with `label=`, or "
            "give `labelled=False`.",
        )
    if target is None or target == label or not any(sheet.text(target)):
        return sheet_labels(sheet, [label], rows, request)
    return sheet_labels(sheet, [label, target], rows, request)


def _listed_images(folder: Path, images: list[str], sheet: Sheet, place: int) -> list[str]:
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
