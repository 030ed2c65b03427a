"""Arrays that may be larger than memory."""

import math
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from feint.errors import InputError

IN_MEMORY_BYTES = 2**28

_OWN_MAPS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def empty_or_memmap(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array. A large one lives in a temporary file, which goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    folder = tempfile.gettempdir()
    # A mapped file on a full disk ends the process, and raises nothing.
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"This needs {size / 1e9:.1f} GB of temporary space, and {folder} has "
            f"{free / 1e9:.1f}. Set TMPDIR to a larger disk, or use fewer samples."
        )
    with tempfile.TemporaryFile() as file:
        return _mapped(file, dtype, shape)


def stacked(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Batches of samples as one array, in a temporary file if they are many."""
    count, first = 0, None
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        for batch in batches:
            first = batch if first is None else first
            if (batch.shape[1:], batch.dtype) != (
                first.shape[1:],
                first.dtype,
            ) or batch.dtype == object:
                raise InputError(
                    f"The samples must all be numbers of one shape and dtype, but those from row "
                    f"{count} are {batch.dtype}, shaped {batch.shape[1:]}."
                )
            file.write(batch.tobytes())
            count += len(batch)
        if first is None:
            raise InputError("x is empty: it has no samples to attack.")
        if file.tell() > IN_MEMORY_BYTES:
            return _mapped(file, first.dtype, (count, *first.shape[1:]))
        file.seek(0)
        values = np.empty((count, *first.shape[1:]), first.dtype)
        file.readinto(values.data.cast("B"))
        return values


def _mapped(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    file.flush()
    array = np.memmap(file, dtype, "r+", shape=shape)
    _OWN_MAPS.add(array._mmap)  # type: ignore[attr-defined]
    return array


def release(array: Any = None) -> None:
    """Lets go of the memory that Feint's mapped files, and this one, have taken. Contents stay."""
    shared = isinstance(array, np.memmap) and array.mode in ("r", "r+", "w+")
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in [*_OWN_MAPS, *([array._mmap] if shared else [])]:
            if mapping is not None:
                mapping.madvise(mmap.MADV_DONTNEED)
