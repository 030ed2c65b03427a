"""Folders of images: one folder for each class, or a labels file."""

import os
import re
from pathlib import Path
from typing import Any

from feint.errors import InputError
from feint.files.data import limits, listed
from feint.files.data.labels import Matching
from feint.files.data.pictures import SUFFIXES, read_pictures
from feint.files.data.records import Data, Request
from feint.files.data.sheets import Sheet
from feint.files.data.spelling import name_key
from feint.files.data.tables import open_sheet
from feint.threats.frames import listing

_LABELS_FILES = ("labels", "label", "metadata", "annotations")
_TABLES = (".csv", ".tsv", ".parquet")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


class Folder:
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
                self.folders += [] if prefix else [name]
                self._walk(path / name, f"{prefix}{name}/", above | {real})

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


def read_folder(folder: Folder, request: Request, sheet: Sheet | None = None) -> Data:
    if not folder.images:
        raise InputError(f"{folder.path} holds no images ({', '.join(SUFFIXES)}).")
    if sheet is None and request.labelled and (file := folder.labels_file()):
        sheet = open_sheet(file, request, listed.HEADINGS)
    if sheet is not None:
        place = listed.file_column(sheet) or 0
        names = listed.listed_images(folder.path, folder.images, sheet, place, request)
    else:
        loose = [name for name in folder.images if "/" not in name]
        names = folder.images if request.labelled else loose or folder.images
    rows = request.sample(len(names))
    labels: dict[str, Any] = {"y": None, "class_names": request.class_names}
    if request.labelled and sheet is not None:
        labels = listed.listed_labels(sheet, place, rows, request)
    elif request.labelled:
        labels = _of_folders(folder, rows, request)
    taken = [names[row] for row in rows]
    x, layout = read_pictures([folder.path / name for name in taken], request)
    return Data(
        x=x,
        kind="images",
        rows=rows,
        total=len(names),
        names=taken,
        layout=layout,
        findings=request.findings,
        **labels,
    )


def _natural(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def _of_folders(folder: Folder, rows: Any, request: Request) -> dict[str, Any]:
    if loose := [name for name in folder.images if "/" not in name]:
        raise InputError(
            f"{folder.path / loose[0]} has no label. Put each image in a folder named after its "
            "class, add a labels.csv with the columns file and label, or give --no-labels."
        )
    if {name.lower() for name in folder.folders} <= _SPLITS:
        raise InputError(
            f"{folder.path} holds the splits {listing(folder.folders)}, and not classes. Give the "
            f"path of one, such as {folder.path / folder.folders[0]}."
        )
    matching = Matching(folder.folders, request, str(folder.path), folders=True)
    request.findings.extend(matching.findings)
    if others := [name for name in folder.others if "/" in name]:
        request.findings.append(
            f"{len(others):,} files were left out as not images, such as {others[0]!r}."
        )
    y = matching(folder.images[row].partition("/")[0] for row in rows)
    return {"y": y, "class_names": matching.class_names}
