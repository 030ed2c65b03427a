"""The folder that `--out` names. Feint replaces and deletes only what its record there lists."""

import hashlib
import json
import os
import stat
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from feint.errors import InputError
from feint.files.drafts import (
    LOCK,
    check_free,
    drafting,
    locked,
    put_in_place,
    remove_drafts,
    replacing,
)
from feint.report.html import is_page, write_page

RUN, PAGE, EXAMPLES, UNFINISHED = "run.feint", "report.html", "examples", "unfinished"
RECORD = ".feint.json"
_FORMAT = "feint record"


class OutputFolder:
    """A locked folder, found fit for the command.

    The record has a digest of each file's name and content, so it gives neither away. While files
    are put in place, it has the old and the new ones and says what command is at work, so that a
    repeat of that one can go on.
    """

    def __init__(self, path: Path, command: list[str], overwrite: bool) -> None:
        self.path = path
        self._command = hashlib.sha256(json.dumps(command).encode()).hexdigest()
        for name in (RUN, PAGE, RECORD):
            remove_drafts(path / name)
        check_free(path / RECORD, _is_record)
        record = _read_record(path / RECORD)
        self._recorded = set(record.get("files", ()))
        self._overwrite = overwrite or record.get("writing") == self._command
        self._own_files()

    def write(self, draw_up: Callable[[Path], None], tidy: Callable[[], None]) -> None:
        """Has all files drawn up in another folder, and only then swaps them in.

        `tidy` runs while a repeat of the command would still go on.
        """
        with drafting(self.path / RUN) as draft:
            draw_up(draft)
            new, old = _digests(draft), self._own_files()
            self._write_record([*old.values(), *new.values()], writing=self._command)
            self._swap(draft, old, new)
        tidy()
        remaining = [own for name, own in (old | new).items() if (self.path / name).exists()]
        self._write_record(remaining, writing=None)

    def _swap(self, draft: Path, old: dict[str, str], new: dict[str, str]) -> None:
        # Examples under new names are no more public than any of those that they succeed.
        allowed = 0o777
        for name in filter(_is_example, old):
            allowed &= (self.path / name).stat().st_mode
        for name in new:
            if name == EXAMPLES:
                (self.path / name).mkdir(exist_ok=True)
                continue
            if _is_example(name):
                (draft / name).chmod((draft / name).stat().st_mode & allowed)
            put_in_place(draft / name, self.path / name)
        for name in filter(_is_example, old.keys() - new):
            (self.path / name).unlink()
        if EXAMPLES in old.keys() - new:
            with suppress(OSError):  # It stays if it holds hidden files.
                (self.path / EXAMPLES).rmdir()

    def _own_files(self) -> dict[str, str]:
        """The digests of what the run would replace. It refuses if one of those must stay."""
        found = _digests(self.path)
        for name, own in found.items():
            if own not in self._recorded and not _is_sealed_page(self.path, name):
                raise InputError(
                    f"{self.path / name} is in the way: Feint has no record of writing it, or it "
                    "has changed since. Move or delete it, or name another folder."
                )
        if found and not self._overwrite:
            raise InputError(
                f"{self.path / next(iter(found))} already exists. Name another folder, or pass "
                "--overwrite."
            )
        return found

    def _write_record(self, files: list[str], writing: str | None) -> None:
        record = {"format": _FORMAT, "writing": writing, "files": files}
        with replacing(self.path / RECORD, _is_record) as file:
            file.write(json.dumps(record, indent=1).encode())


def stored_run(path: Path) -> Path:
    """The run's file, given that or its folder."""
    return path / RUN if path.is_dir() else path


def page_path(out: Path, overwrite: bool) -> Path:
    """Where `feint report` may write, given a page's name or its folder's."""
    if out.suffix.lower() not in (".html", ".htm"):
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError:
            raise InputError(f"--out must be an .html file or a folder, not {out}.") from None
        out /= PAGE
    check_free(out, is_page if overwrite else None)
    return out


def write_page_in_turn(path: Path, text: str, overwrite: bool) -> None:
    """Holds the folder's lock, since a run that is at work there will need the page's name."""
    is_shared = path.name == PAGE and (path.parent / LOCK).exists()
    with locked(path.parent) if is_shared else nullcontext():
        write_page(path, text, overwrite=overwrite)


def _read_record(path: Path) -> dict[str, Any]:
    """Empty if there is no record of Feint's."""
    with suppress(OSError, ValueError):
        match record := json.loads(path.read_bytes()):
            case {"format": name, "files": list()} if name == _FORMAT:
                return record
    return {}


def _is_record(path: Path) -> bool:
    return not path.is_symlink() and bool(_read_record(path))


def _is_sealed_page(folder: Path, name: str) -> bool:
    """`feint report` writes pages too, and they are their own record."""
    return name == PAGE and _is_plain_file(folder / name) and is_page(folder / name)


def _is_example(name: str) -> bool:
    return name.startswith(f"{EXAMPLES}/")


def _is_plain_file(path: Path) -> bool:
    return stat.S_ISREG(path.lstat().st_mode) and os.access(path, os.R_OK)


def _digests(folder: Path) -> dict[str, str]:
    """What lies where a run's files go. Hidden files, such as a file manager's, are left alone."""
    names = [name for name in (RUN, PAGE, EXAMPLES) if os.path.lexists(folder / name)]
    names += [f"{EXAMPLES}/{path.name}" for path in sorted(folder.glob(f"{EXAMPLES}/[!.]*"))]
    return {name: _digest(folder / name, name) for name in names}


def _digest(path: Path, name: str) -> str:
    # The type tells a folder from a link to one.
    digest = hashlib.sha256(json.dumps([name, stat.S_IFMT(path.lstat().st_mode)]).encode())
    if _is_plain_file(path):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
