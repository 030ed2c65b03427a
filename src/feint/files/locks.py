"""Keeps a folder for one run at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from feint.errors import InputError

LOCK = ".feint.lock"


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
