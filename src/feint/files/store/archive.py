"""The container: a zip file of JSON and safetensors members. Nothing in it is ever run."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
from torch import Tensor

from feint.core.arrays import as_tensor, is_sparse
from feint.core.memmaps import release
from feint.errors import InputError
from feint.files.drafts import replacing
from feint.files.store import matrices, tables
from feint.threats.tabular.frames import is_frame

VERSION = 3
_MEMBER = re.compile(r"format\.json|(run|blocks/\d+)\.(json|safetensors)")

Part = dict[str, Any]  # JSON values, with tensors, arrays and frames at any depth


def write(path: Path, kind: str, run: Part, blocks: Iterable[Part]) -> None:
    """Writes atomically: a reader sees the old file or the new one, whatever happens."""
    with replacing(path, is_archive) as file, zipfile.ZipFile(file, "w") as archive:
        header = {"format": "feint", "version": VERSION, "kind": kind}
        archive.writestr("format.json", json.dumps(header))
        _write_part(archive, "run", run)
        for index, block in enumerate(blocks):
            _write_part(archive, f"blocks/{index}", block)
            release()


def is_archive(path: Path, kind: str | None = None) -> bool:
    """Whether the file says that Feint wrote it, as that kind if one is given, and has no more."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read("format.json"))
            untouched = all(map(_MEMBER.fullmatch, archive.namelist()))
            return untouched and header["format"] == "feint" and kind in (None, header["kind"])
    except _DAMAGE:
        return False


@contextmanager
def reading(path: Path) -> Iterator[tuple[str, Part, Iterator[Part]]]:
    """The kind, the run and its blocks. A fault in what they hold becomes an `InputError`."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                # Without compression, a file cannot take much more memory than disk.
                raise ValueError("its members are compressed")
            header = json.loads(archive.read("format.json"))
            if header["version"] > VERSION:
                raise InputError(
                    f"{path} is in format version {header['version']}, and this Feint reads up "
                    f"to version {VERSION}. Upgrade Feint."
                )
            count = sum(n.startswith("blocks/") and n.endswith(".json") for n in archive.namelist())
            blocks = (_read_part(archive, f"blocks/{index}") for index in range(count))
            yield header["kind"], _read_part(archive, "run"), blocks
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a run that Feint saved, or it is damaged ({error})."
        ) from error


_DAMAGE = (
    *(zipfile.BadZipFile, safetensors.SafetensorError, EOFError, OSError, RuntimeError),
    *(LookupError, ValueError, TypeError, UnboundLocalError),
)


def _write_part(archive: zipfile.ZipFile, name: str, part: Part) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "to_frame") and not is_frame(value):
            return {"$series": value.to_frame(0), "name": value.name}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"$objects": value.tolist()}
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            return {"$text": value.tolist()}
        if is_sparse(value):
            return {"$sparse": matrices.pack(value)}
        if is_frame(value):
            return {"$frame": tables.pack(value)}
        key = str(len(tensors))
        tensors[key] = as_tensor(value).cpu()
        return {"$tensor" if isinstance(value, Tensor) else "$array": key}

    archive.writestr(f"{name}.json", json.dumps(part, default=encode))
    archive.writestr(f"{name}.safetensors", safetensors.torch.save(tensors))


def _read_part(archive: zipfile.ZipFile, name: str) -> Part:
    tensors = safetensors.torch.load(archive.read(f"{name}.safetensors"))

    def decode(value: dict[str, Any]) -> Any:
        match value:
            case {"$text": text}:
                return np.array(text, dtype=str)
            case {"$objects": items}:
                return np.array(items, dtype=object)
            case {"$series": frame, "name": name}:
                return frame[0].rename(name)
            case {"$frame": packed}:
                return tables.unpack(packed)
            case {"$sparse": packed}:
                return matrices.unpack(packed)
            case {"$tensor": key}:
                return tensors[key]
            case {"$array": key}:
                return tensors[key].numpy()
        return value

    return json.loads(archive.read(f"{name}.json"), object_hook=decode)
