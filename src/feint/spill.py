"""Arrays that may be larger than memory."""

import math
import mmap
import shutil
import tempfile
from typing import Any

import numpy as np

from feint.errors import InputError

IN_MEMORY_BYTES = 2**28


def roomy(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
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
        return np.memmap(file, dtype, "w+", shape=shape)


def release(array: Any) -> None:
    """Lets go of the memory that a mapped file has taken so far. Its contents stay."""
    shared = isinstance(array, np.memmap) and array.mode in ("r", "r+", "w+")
    if shared and hasattr(mmap, "MADV_DONTNEED"):
        array._mmap.madvise(mmap.MADV_DONTNEED)
