"""Arrays in .npy and .npz files, read a few rows at a time and never with pickle."""

import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from feint.core import memmaps
from feint.errors import InputError
from feint.files.data import limits

_CHUNK_BYTES = 2**24
# zipfile unpacks all the LZMA that it reads, to thousands of times the size.
_READ_BYTES = {zipfile.ZIP_DEFLATED: 2**20, zipfile.ZIP_LZMA: 2**13}
_LOCAL_HEADER = struct.Struct("<26xHH")


def members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with limits.reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        arrays = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    return {info.filename.removesuffix(".npy"): info for info in arrays}


class Stored:
    """An array of which only the header has been read.

    Attributes:
        mapped: The array itself, if it lies in the file uncompressed.
    """

    def __init__(self, path: Path, member: zipfile.ZipInfo | None = None) -> None:
        self._path, self._member = path, member
        self.name = f"{member.filename.removesuffix('.npy')!r} in {path}" if member else str(path)
        self.mapped: np.ndarray | None = None
        packing = member.compress_type if member else zipfile.ZIP_STORED
        if packing not in (zipfile.ZIP_STORED, *_READ_BYTES):
            raise InputError(f"{self.name} has an unusual compression. Save it with numpy.savez.")
        with limits.reading(self.name, "a NumPy array"), self._open() as file:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            self.shape, self._by_column, self.dtype = read_header(file)
            self._start, self.size = file.tell(), math.prod(self.shape) * self.dtype.itemsize
            self._check()
            if packing == zipfile.ZIP_STORED:
                order = "F" if self._by_column else "C"
                start = self._start + self._offset()
                self.mapped = np.memmap(path, self.dtype, "r", start, self.shape, order)  # type: ignore[call-overload]

    def _check(self) -> None:
        if self.dtype.kind not in "biufUS":
            held = "Python objects, which only pickle can load" if self.dtype.hasobject else None
            raise InputError(
                f"{self.name} holds {held or self.dtype}. Save plain numbers or text of one "
                "shape, such as x.astype('float32') and y.astype(str)."
            )
        if not self.shape or self.size <= 0 or min(self.shape) < 0:
            raise InputError(f"{self.name} has no samples: its shape is {self.shape}.")
        cure = "Save a part of it."
        limits.check(self.name, self.size, limits.ARRAY_BYTES, "bytes", cure)
        limits.check(self.name, self.shape[0], limits.SAMPLES, "samples", cure)
        values = math.prod(self.shape[1:])
        limits.check(self.name, values, limits.SAMPLE_VALUES, "values in a sample", cure)
        on_disk = self._path.stat().st_size
        if self._start + self.size > (self._member.file_size if self._member else on_disk):
            raise ValueError(f"it is too short for its shape, {self.shape}")
        packed = min(on_disk, self._member.compress_size) if self._member else on_disk
        if self.size > max(limits.PACKED_BYTES, limits.PACKING_RATIO * packed):
            raise InputError(
                f"{self.name} unpacks from {packed:,} to {self.size:,} bytes. Past "
                f"{limits.PACKED_BYTES:,} bytes the limit is {limits.PACKING_RATIO} times. If "
                "that is real data, save it uncompressed with numpy.savez."
            )

    def _open(self) -> IO[bytes]:
        if self._member is None:
            return self._path.open("rb")
        with zipfile.ZipFile(self._path) as archive:  # An open member keeps the file open.
            return archive.open(self._member)

    def _offset(self) -> int:
        """Where an uncompressed member begins in its archive."""
        if self._member is None:
            return 0
        with self._path.open("rb") as file:
            file.seek(self._member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return file.tell() + sum(lengths)

    def take(self, rows: np.ndarray | None = None) -> np.ndarray:
        """These rows, given in rising order, or all. A large result is a mapped file."""
        rows = np.arange(self.shape[0]) if rows is None else rows
        whole = self.mapped
        if whole is None and self._by_column:
            whole = self._unpack(self.shape[::-1], np.arange(self.shape[-1])).T
        if whole is None:
            return self._unpack(self.shape, rows)
        if len(rows) == len(whole) and self.size > memmaps.IN_MEMORY_BYTES and self.dtype.isnative:
            return whole
        taken = memmaps.empty_or_memmap((len(rows), *self.shape[1:]), self.dtype.newbyteorder("="))
        for span in spans(taken, whole):
            taken[span] = whole[rows[span]]
        return taken

    def _unpack(self, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        taken = memmaps.empty_or_memmap((len(rows), *shape[1:]), self.dtype.newbyteorder("="))
        row_bytes = self.size // shape[0]
        step = max(1, _CHUNK_BYTES // row_bytes)
        with limits.reading(self.name, "a NumPy array"), self._open() as file:
            file.read(self._start)
            for start in range(0, rows[-1] + 1, step):
                count = min(step, rows[-1] + 1 - start)
                chunk = np.frombuffer(self._read(file, count * row_bytes), self.dtype)
                first, last = np.searchsorted(rows, (start, start + count))
                taken[first:last] = chunk.reshape(count, *shape[1:])[rows[first:last] - start]
                memmaps.release(taken)
        return taken

    def _read(self, file: IO[bytes], size: int) -> bytearray:
        assert self._member is not None
        content, most = bytearray(), _READ_BYTES[self._member.compress_type]
        while len(content) < size:
            if not (piece := file.read(min(most, size - len(content)))):
                raise ValueError("it ends early")
            content += piece
        return content


def spans(*arrays: np.ndarray) -> Iterator[slice]:
    """Runs of the first array's rows. After each, all the arrays let go of their memory."""
    step = max(1, _CHUNK_BYTES // max(array[:1].nbytes for array in arrays))
    for start in range(0, len(arrays[0]), step):
        yield slice(start, start + step)
        for array in arrays:
            memmaps.release(array)
