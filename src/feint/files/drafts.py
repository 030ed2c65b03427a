"""Writes files so that none is seen half written, lost or made more public, one run at a time."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from feint.errors import InputError

IsOwn = Callable[[Path], bool]  # whether a file shows that Feint wrote it
_PREFIX, _DIGITS, _SUFFIX = ".feint-", 16, ".draft"
LOCK = ".feint.lock"


@contextmanager
def replacing(path: Path, is_own: IsOwn | None = None) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole.

    Args:
        is_own: Says whether a file that is there may be replaced. By default, none may.
    """
    check_free(path, is_own)
    target = path.resolve()
    with drafting(target) as folder:
        draft = folder / target.name
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Another file may have come meanwhile.
        check_free(path, is_own)
        put_in_place(draft, target)


def check_free(path: Path, is_own: IsOwn | None = None) -> None:
    """Refuses a path that cannot be written, or whose file must stay."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if os.path.lexists(path):
        if is_own is None:
            raise InputError(f"{path} already exists. Name another file, or move that one.")
        # An empty file, such as `tempfile` hands out, has nothing to lose.
        if not (path.is_file() and (path.stat().st_size == 0 or is_own(path))):
            raise InputError(
                f"{path} is in the way: it does not show that Feint wrote it, or it has changed "
                "since. Move or delete it, or name another file."
            )
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InputError(f"Cannot write {path}: it is in a folder that does not exist.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only.")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A folder beside `path` for its draft, which only its owner can enter."""
    remove_drafts(path)
    with tempfile.TemporaryDirectory(_SUFFIX, _prefix(path), path.parent) as folder:
        yield Path(folder)


def remove_drafts(path: Path) -> None:
    """Removes what a process left that was killed while it wrote `path`."""
    _remove(path.parent, _prefix(path))


def remove_all_drafts(folder: Path) -> None:
    """The same for every file of a folder, which the caller must have locked."""
    _remove(folder, f"{_PREFIX}{'[0-9a-f]' * _DIGITS}-")


def _remove(folder: Path, prefix: str) -> None:
    for draft in folder.glob(f"{prefix}*{_SUFFIX}"):
        shutil.rmtree(draft, ignore_errors=True)


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a draft, which first takes on the permissions of the file that it replaces."""
    if path.exists():
        _copy_permissions(path, draft)
    draft.replace(path)


def _copy_permissions(source: Path, draft: Path) -> None:
    wanted, own = source.stat(), draft.stat()
    # Unlike chmod, this brings access control lists along.
    shutil.copystat(source, draft)
    os.utime(draft, ns=(own.st_atime_ns, own.st_mtime_ns))
    if wanted.st_gid != own.st_gid:
        try:
            os.chown(draft, -1, wanted.st_gid)
        except PermissionError:  # The group's rights must not pass to another group.
            draft.chmod(wanted.st_mode & ~stat.S_IRWXG)
    if wanted.st_uid != own.st_uid:
        with suppress(PermissionError):  # Only root can give a file away.
            os.chown(draft, wanted.st_uid, -1)


def _prefix(path: Path) -> str:
    # A digest is short enough for any name, and is in no name that a user would choose.
    return f"{_PREFIX}{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:_DIGITS]}-"


@contextmanager
def locked(folder: Path, mode: int = 0o777) -> Iterator[None]:
    """Makes the folder if need be, and holds it. The system lets go if the process dies."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it to end, or name another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
