"""The folder that `--out` names. Feint replaces and deletes only what its record there lists."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from feint.drafts import drafting, put_in_place, remove_drafts, replacing
from feint.errors import InputError
from feint.report.page.files import is_page

RUN, PAGE, EXAMPLES, UNFINISHED = "run.feint", "report.html", "examples", "unfinished"
RECORD = ".feint.json"
_FORMAT = "feint record"
_FOLDER = "folder"  # what the record has for a folder, in place of a digest


class Folder:
    """A locked folder, found fit for the command.

    The record has the SHA-256 of each file written. While files are put in place, it has the old
    and the new ones and says what command is at work, so that a repeat of that one can go on.
    """

    def __init__(self, path: Path, command: list[str], overwrite: bool) -> None:
        self.path = path
        self._command = hashlib.sha256(json.dumps(command).encode()).hexdigest()
        for name in (RUN, PAGE, RECORD):
            remove_drafts(path / name)
        record = _read_record(path / RECORD) or {}
        self._recorded: dict[str, list[str]] = record.get("files", {})
        self._overwrite = overwrite or record.get("writing") == self._command
        self._own_files()

    def write(self, draw_up: Callable[[Path], None], tidy: Callable[[], None]) -> None:
        """Has all files drawn up in another folder, and only then swaps them in.

        `tidy` runs while a repeat of the command would still go on.
        """
        with drafting(self.path / RUN) as draft:
            draw_up(draft)
            new = {name: _digest(draft / name) for name in _names(draft)}
            old = self._own_files()
            both = {name: [side[name] for side in (old, new) if name in side] for name in old | new}
            self._write_record(both, writing=self._command)
            self._swap(draft, old, new)
        tidy()
        self._write_record(
            {name: [own] for name, own in (old | new).items() if (self.path / name).exists()},
            writing=None,
        )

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
        found = {name: _digest(self.path / name) for name in _names(self.path)}
        for name, own in found.items():
            # `feint report` writes pages too, and they are their own record.
            is_sealed = name == PAGE and own not in ("", _FOLDER) and is_page(self.path / name)
            if own not in self._recorded.get(name, ()) and not is_sealed:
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

    def _write_record(self, files: dict[str, list[str]], writing: str | None) -> None:
        record = {"format": _FORMAT, "writing": writing, "files": files}
        with replacing(self.path / RECORD, lambda path: bool(_read_record(path))) as file:
            file.write(json.dumps(record, indent=1).encode())


def _read_record(path: Path) -> dict | None:
    if not os.path.lexists(path):
        return None
    with suppress(OSError, ValueError):
        match record := json.loads(path.read_bytes()):
            case {"format": name, "files": dict()} if name == _FORMAT and not path.is_symlink():
                return record
    raise InputError(f"{path} is no record of Feint's. Move it, or name another folder.")


def _names(folder: Path) -> Iterator[str]:
    """What lies where a run's files go. Hidden files, such as a file manager's, are left alone."""
    yield from (name for name in (RUN, PAGE, EXAMPLES) if os.path.lexists(folder / name))
    yield from (f"{EXAMPLES}/{path.name}" for path in sorted(folder.glob(f"{EXAMPLES}/[!.]*")))


def _is_example(name: str) -> bool:
    return name.startswith(f"{EXAMPLES}/")


def _digest(path: Path) -> str:
    """Empty for a link or a device, which Feint never writes."""
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):
        return _FOLDER if stat.S_ISDIR(mode) else ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
